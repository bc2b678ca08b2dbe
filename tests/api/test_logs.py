"""The service's log on standard error."""

import json
import logging

import pytest

from clew.service.common.log_config import RedactingFormatter
from clew.service.engine.commands.tokens import generate_secret
from tests.support.service import wait_until

TOKEN = generate_secret()


def format_log_record(format, message, error=None):
    exc_info = error and (type(error), error, None)
    record = logging.LogRecord("clew.test", logging.ERROR, "", 0, "%s", (message,), exc_info)
    return RedactingFormatter(format, ["chosen-secret"]).format(record)


@pytest.mark.parametrize("format", ["text", "json"])
@pytest.mark.parametrize(
    ("text", "secret"),
    [
        pytest.param(f"a bad {TOKEN}.", TOKEN[10:], id="a token"),
        ("it is chosen-secret", "chosen-secret"),
        ("Authorization: Bearer hunter2", "hunter2"),
        ("postgresql://clew:hun@ter2@db/clew", "ter2"),
        ("postgresql://db/clew?password=hunter2&ssl=1", "hunter2"),
    ],
)
def test_secrets_are_redacted_in_messages_and_exceptions(format, text, secret):
    line = format_log_record(format, text, ValueError(text))
    assert secret not in line
    assert line.count("***") == 2


def test_control_characters_in_log_message_are_escaped():
    assert format_log_record("text", "a\nERROR b\x1b[2J").endswith(r"clew.test: a\nERROR b\x1b[2J")


def test_json_log_has_significant_events_and_requests_but_no_secret(start_service):
    service = start_service("--log-format", "json", "--access-log")
    client, token = service.create_client(), service.create_token("ada")
    launch = {"command": ["private-program"], "env": {"KEY": "private-value"}}
    client.submit({"requests": [{"resources": {"cpu": 1}, **launch}]})
    client.register_node({"id": "n", "capacity": {"cpu": 1}, "heartbeat_timeout": "1s"})
    service.send_request("GET", f"/v1/{service.token}?key=private-query", token=token)
    wait_until(lambda: "node.lost" in service.stderr)
    service.stop()

    entries = [json.loads(line) for line in service.stderr.splitlines()]
    [lost] = [entry for entry in entries if entry["message"] == "node.lost"]
    assert (lost["level"], lost["logger"], lost["node"]) == ("warning", "clew.events", "n")
    assert {"path": "/v1/***", "status": 404} in [
        {name: entry.get(name) for name in ("path", "status")} for entry in entries
    ]
    for secret in (token, service.token, "private"):
        assert secret not in service.stderr

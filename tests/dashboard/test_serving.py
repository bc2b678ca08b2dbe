"""The service features that the dashboard depends on, tested without a browser."""

import json
import re
import shutil
import stat
from importlib.resources import files

import pytest

from clew.events.public_events import EVENT_TYPES
from clew.service.agent.supervisor import output
from clew.service.api import dashboard
from clew.service.api.login_tickets import LoginTicketStore
from clew.service.wire.errors import NotFoundError


def test_page_needs_no_token_and_has_same_origin_policy(shared_service):
    response = shared_service.send_request("GET", "/", token="")
    policy = dict(
        part.split(" ", 1) for part in response.headers["Content-Security-Policy"].split("; ")
    )

    assert response.status == 200
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert "clew.service.cli dashboard" in shared_service.startup_output


@pytest.mark.parametrize(
    "name", ["../../server.py", "%2e%2e%2fserver.py", "views", "missing.js", "../old/main.js"]
)
def test_path_outside_the_assets_returns_404(shared_service, name):
    directory = find_asset_directory(shared_service.send_request("GET", "/", token="").body)

    assert shared_service.send_request("GET", f"/{directory}main.js", token="").status == 200
    assert shared_service.send_request("GET", f"/{directory}{name}", token="").status == 404


def find_asset_directory(page):
    [directory] = set(re.findall(r'"(dashboard/\w+/)', page.decode()))
    return directory


def test_asset_urls_change_when_any_asset_changes(shared_service, monkeypatch, tmp_path):
    page = shared_service.send_request("GET", "/", token="")
    script = shared_service.send_request(
        "GET", f"/{find_asset_directory(page.body)}main.js", token=""
    )
    monkeypatch.setattr(
        dashboard,
        "_STATIC_DIRECTORY",
        shutil.copytree(dashboard._STATIC_DIRECTORY, tmp_path / "new"),
    )
    assert find_asset_directory(
        dashboard._load_files.__wrapped__()["/"][0]
    ) == find_asset_directory(page.body)

    (tmp_path / "new" / "views" / "usage.js").write_text("")

    assert find_asset_directory(
        dashboard._load_files.__wrapped__()["/"][0]
    ) != find_asset_directory(page.body)
    assert page.headers["Cache-Control"] == "no-cache"
    assert "immutable" in script.headers["Cache-Control"]


def test_every_event_type_has_a_formatter():
    source = (files("clew.service") / "dashboard" / "event-messages.js").read_text()
    assert set(re.findall(r'^  "([a-z_.]+)":', source, re.MULTILINE)) == set(EVENT_TYPES)


@pytest.mark.parametrize(
    "filters", ["", "type=container.*", "application=a&until=9", "container=one", "user=nobody"]
)
@pytest.mark.parametrize("count", [1, 3, 100])
def test_last_parameter_returns_tail_of_matching_events(shared_service, filters, count):
    client = shared_service.create_client()
    requests = [{"resources": {"cpu": 1}, "count": 5}, {"resources": {"cpu": 1}, "id": "one"}]
    client.cancel(client.submit({"id": "a", "requests": requests}).id)

    def list_events(extra_query):
        return shared_service.send_request("GET", f"/v1/events?{filters}&{extra_query}").json[
            "items"
        ]

    assert list_events(f"last={count}") == list_events("limit=1000")[-count:]


def test_an_explanation_pages_through_every_container(shared_service):
    submitted = shared_service.create_client().submit(
        {"requests": [{"resources": {"cpu": 1}, "count": 1003}]}
    )
    response = shared_service.send_request(
        "GET", f"/v1/applications/{submitted.id}/explain?offset=1000"
    )
    assert [attempt["id"] for attempt in response.json["attempts"]] == submitted.containers[1000:]


@pytest.mark.parametrize(("size", "lines"), [(1, 1), (100, 10), (105, 11), (10**9, 80)])
def test_output_tail_starts_at_chunk_boundary(tmp_path, size, lines):
    written = [b"%04d\n" % number for number in range(200)]
    # With its header a line takes 10 bytes, so the last 80 are kept.
    writer = output.OutputWriter(str(tmp_path), limit=800)
    for line in written:
        writer.write(1, line)
    writer.close()

    excerpt = output.read_excerpt(tmp_path, output.find_tail_offset(tmp_path, size), 2**20)

    assert [piece.data for piece in excerpt.pieces] == written[-lines:]


def test_browser_argument_is_private_file_without_ticket(shared_service, tmp_path):
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o700)

    link = shared_service.run_cli("dashboard", BROWSER=str(browser)).stdout.split()[-1]

    [page] = shared_service.directory.rglob("dashboard.html")
    assert opened.read_text().strip() == page.as_uri()
    assert link in page.read_text()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    assert "#ticket=" in json.loads(shared_service.run_cli("dashboard", "--json").stdout)["url"]


def test_a_ticket_expires():
    tickets = LoginTicketStore(lifetime=0)
    with pytest.raises(NotFoundError):
        tickets.redeem_ticket(tickets.issue_ticket("token"))


def test_ticket_limit_evicts_only_tickets_of_same_token():
    tickets = LoginTicketStore()
    other = tickets.issue_ticket("other")
    first, *_, last = (tickets.issue_ticket("greedy") for _ in range(100))

    assert (tickets.redeem_ticket(other), tickets.redeem_ticket(last)) == ("other", "greedy")
    with pytest.raises(NotFoundError):
        tickets.redeem_ticket(first)

"""Starting and stopping `clew serve`."""

import json
import signal
import subprocess

import pytest

from clew.service.client import InvalidError
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from tests.support.programs import require_program
from tests.support.service import make_isolated_environment, run_clew

FREE_PORT = ("--listen", "127.0.0.1:0")


def build_queue_file(name):
    return BUILT_IN_QUEUE_FILE.replace(
        "- name: default\n            submit", f"- name: {name}\n            submit"
    )


def get_startup_error(tmp_path, *arguments):
    result = run_clew("serve", "--data", tmp_path / "data", *arguments, home=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    return line


def test_with_the_default_data_directory_commands_need_no_login(start_service):
    service = start_service(data=None, CLEW_ADMIN_TOKEN=None)

    result = run_clew("whoami", "--json", home=service.directory)

    assert json.loads(result.stdout)["role"] == "admin"
    [token_file] = service.directory.rglob("admin.token")
    assert token_file.read_text().strip() not in service.startup_output
    assert [p for p in token_file.parent.rglob("*") if p.stat().st_mode & 0o077] == []
    assert service.stop(signal.SIGINT) == 0


def test_suggested_commands_run_and_an_uncommitted_token_is_replaced(start_service, tmp_path):
    data = tmp_path / "odd $name"
    data.mkdir()
    (data / "admin.token").write_text("clew_never-commit")
    service = start_service(data=data, CLEW_ADMIN_TOKEN=None)
    first = (data / "admin.token").read_text()
    service.variables["CLEW_ADMIN_TOKEN"] = "too-late"

    commands = service.kill_and_restart().startup_output.partition("terminal:\n")[2]

    assert f"CLEW_URL={service.url}" in commands
    environment = make_isolated_environment(service.directory)
    output = subprocess.check_output(["sh", "-ec", commands], env=environment, text=True)
    assert service.url in output
    assert (data / "admin.token").read_text() == first
    assert service.send_request("GET", "/v1/whoami", token="too-late").status == 401


def test_config_option_is_applied_only_when_the_file_changed(start_service, tmp_path):
    path = tmp_path / "queues.yaml"
    path.write_text(build_queue_file("first"))
    service = start_service("--config", path)
    client = service.create_client()
    assert client.config() == build_queue_file("first")

    client.apply_config(build_queue_file("live"))
    service.kill_and_restart()
    assert client.config() == build_queue_file("live")

    path.write_text(build_queue_file("second"))
    service.kill_and_restart()
    assert client.config() == build_queue_file("second")


def test_busy_port_locked_directory_and_corrupt_log_give_one_line_errors(service, tmp_path):
    port_error = get_startup_error(tmp_path, "--listen", f"127.0.0.1:{service.port}")
    assert port_error == f"clew: cannot listen on 127.0.0.1:{service.port}: Address already in use"
    assert "already using" in get_startup_error(service.directory, *FREE_PORT)

    service.stop()
    (service.data / "log.db").write_bytes(b"not a database" * 1000)
    assert "damaged" in get_startup_error(service.directory, *FREE_PORT)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--listen", "7420"), "expected HOST:PORT"),
        ((*FREE_PORT, "--config", "missing.yaml"), "missing.yaml: No such file"),
        ((*FREE_PORT, "--config", __file__), "test_serve.py: line"),
        ((*FREE_PORT, "--tls-cert", __file__, "--tls-key", __file__), "not a PEM certificate"),
    ],
)
def test_invalid_option_is_rejected_before_the_data_directory_is_created(
    tmp_path, arguments, expected
):
    assert expected in get_startup_error(tmp_path, *arguments)
    assert not (tmp_path / "data").exists()


async def test_tls_requires_a_trusted_certificate(start_service, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=clew"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key)
    subprocess.run([require_program("openssl"), *request.split(), *names], check=True)
    service = start_service("--tls-cert", certificate, "--tls-key", key)

    assert "is not trusted" in service.run_cli("status").stderr
    assert service.run_cli("login", service.url, "--ca", certificate).returncode == 0
    assert "admin" in service.run_cli("whoami", CLEW_URL=None, CLEW_TOKEN=None).stdout
    async with (
        service.create_async_client(ca=certificate) as client_with_ca,
        service.create_async_client() as client_without_ca,
    ):
        assert (await client_with_ca.whoami()).role == "admin"
        with pytest.raises(InvalidError, match="is not trusted"):
            await client_without_ca.whoami()
    with pytest.raises(ConnectionError):
        service.send_request("GET", "/healthz")

"""`clew run` and `clew submit` against a service of release 1.0.0."""

import os
from contextlib import closing

import pytest

from tests.compatibility.conftest import release_command  # noqa: F401
from tests.support.service import ServiceProcess


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory, release_command):  # noqa: F811
    with closing(ServiceProcess(tmp_path_factory.mktemp("release"))) as service:
        service.command = release_command
        yield service.start()


def test_ordinary_submission_works_and_reports_what_is_not_applied(invoke):
    result = invoke("run", "--wait", "-d", "--queue", "default", "--", "true")

    assert "release 1.0.0, so the umask and resource limits are the agent's" in result.stderr
    assert result.stdout.startswith("app-")
    result = invoke("submit", "-", "--queue", "default", stdin="keep_open: true")
    assert "placement rules may override the queue" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--", "echo", os.fsdecode(b"caf\xe9")],
        ["--gang", "--on-member-failure", "stop_gang", "--", "true"],
    ],
)
def test_unsupported_request_is_rejected(invoke, arguments):
    result = invoke("run", "--wait", "-d", *arguments, status=1)

    assert "the service is release 1.0.0" in result.stderr

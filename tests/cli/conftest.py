"""Runs client commands in this process, against one real service for each test file."""

import io
import json
import logging
import signal
import sys
from dataclasses import dataclass

import pytest

from clew.service.cli.main import run_command


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def invoke(shared_service, monkeypatch, capsys):
    """Return a function that runs `clew ARGUMENTS` as the admin and checks its exit status."""
    monkeypatch.setenv("CLEW_URL", shared_service.url)
    monkeypatch.setenv("CLEW_TOKEN", shared_service.token)

    def invoke_command(*arguments, status=0, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        actual_status = run_command([*map(str, arguments)])
        result = CommandResult(actual_status, *capsys.readouterr())
        assert result.status == status, result
        return result

    # An attached `clew run` installs its own handlers.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    # `clew simulate` raises the log level, which would hide warnings from later tests.
    log_level = logging.getLogger("clew").level
    yield invoke_command
    logging.getLogger("clew").setLevel(log_level)
    for number, handler in handlers.items():
        signal.signal(number, handler)

"""`clew run` shows all of a command's output, or does not exit with status 0."""

import threading

import pytest

from clew.service.cli import output_copier
from clew.service.cli.log_printer import LogPrinter
from clew.service.client import Client
from clew.service.client.method_descriptors import run_blocking
from clew.service.wire.output import OutputExcerpt
from tests.support.agent import stop_supervisor
from tests.support.service import TIMEOUT, ServiceProcess


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    options = ("--local-node", "--resources", "cpu=2,memory=1Gi")
    with ServiceProcess(tmp_path_factory.mktemp("service"), *options) as service:
        yield service
    stop_supervisor(service.data / "node")


@pytest.mark.parametrize("loss", [{"dropped": 1000}, {"removed": True}])
@pytest.mark.parametrize(("program", "expected_status"), [("true", 125), ("false", 1)])
def test_missing_output_is_never_status_0(invoke, monkeypatch, loss, program, expected_status):
    def read_output(_client, offsets, **_):
        return [OutputExcerpt(id, 0, complete=True, **loss) for id in offsets]

    monkeypatch.setattr(Client, "read_output", read_output)

    assert "output" in invoke("run", "-q", "--", program, status=expected_status).stderr


def test_reader_stays_attached_while_printing_blocks(invoke, monkeypatch):
    is_blocked, keepalive_sent = threading.Event(), threading.Event()
    readers, read_output = set(), Client.read_output.run

    def record_read(client, offsets, **options):
        readers.add(options["reader"])
        if is_blocked.is_set():
            keepalive_sent.set()
        return run_blocking(read_output(client, offsets, **options))

    def block_printing(_printer, _excerpt):
        is_blocked.set()
        assert keepalive_sent.wait(TIMEOUT)

    monkeypatch.setattr(output_copier, "_KEEPALIVE_INTERVAL", 0.05)
    monkeypatch.setattr(Client, "read_output", record_read)
    monkeypatch.setattr(LogPrinter, "print_excerpt", block_printing)

    invoke("run", "-q", "--", "echo", "hello")

    assert len(readers) == 1
    assert None not in readers

"""Validation of the options and the data directory of `clew agent`."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from clew.service.agent.data_directory import find_default_directory, resolve_node_id
from clew.service.agent.supervisor.clock import read_boot_id
from clew.service.agent.supervisor.journal import Journal, JournalEntry
from clew.service.cli.commands import agent as agent_command
from clew.service.cli.main import run_command
from clew.service.wire.errors import ConflictError
from tests.support.agent import make_work
from tests.support.service import run_clew


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--resources memory=64000m", "64000Mi"),
        ("--resources gpus=4", "gpu"),
        ("--output-limit 128m", "128Mi"),
        ("--taint gpu,ssd", "repeat the option"),
        ("--taint gpu=PreferNoSchedule", "write gpu:PreferNoSchedule"),
        ("--taint clew/agent-away", "only the service sets"),
        ("--taint gpu-", "remove a taint"),
        ("--host https://scheduler:7420", "goes in --url"),
        ("--host scheduler:7420", "goes in --url"),
        ("--token-file /dev/null", "is empty"),
    ],
)
def test_invalid_option_is_rejected(monkeypatch, capsys, arguments, expected):
    monkeypatch.setattr(agent_command, "_serve_until_stopped", lambda *_, **__: None)
    assert run_command(["agent", "--host", "fd00::1"]) == 0
    assert run_command(["agent", *arguments.split()]) != 0
    assert expected in capsys.readouterr().err


def test_directory_with_unrelated_output_is_rejected(tmp_path):
    (tmp_path / "output" / "results").mkdir(parents=True)
    arguments = ("--url", "http://127.0.0.1:1", "--id", "n1", "--data", tmp_path)
    result = run_clew("agent", *arguments, home=tmp_path)
    assert (result.returncode, "is not an agent's data directory" in result.stderr) == (1, True)


def test_node_id_changes_only_while_the_journal_is_empty(tmp_path):
    assert [resolve_node_id(tmp_path, id) for id in ("old", "n1", None)] == ["old", "n1", "n1"]
    Journal(tmp_path / "journal", read_boot_id()).add_entry(JournalEntry(make_work()))
    with pytest.raises(ConflictError, match="use --id n1"):
        resolve_node_id(tmp_path, "n2")


def test_default_directory_is_the_same_with_and_without_id(tmp_path):
    directory = find_default_directory(tmp_path, None)
    directory.mkdir()
    assert find_default_directory(tmp_path, resolve_node_id(directory, None)) == directory


def test_machines_that_share_a_home_directory_get_separate_data(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
    assert find_default_directory(tmp_path, None).name == socket.gethostname()


def test_overcommitted_resources_are_reported(shared_service, start_agent):
    agent = start_agent(shared_service, "overcommitted", "--resources", "memory=64Ti")
    assert "--resources offers memory=64Ti, but the agent may use only" in agent.stderr

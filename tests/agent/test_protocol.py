"""Retention and recall of outcomes, and their persistence across agent restarts."""

from contextlib import closing

import pytest

from clew.events.specs import AgentInfo
from clew.service.agent import protocol, state_file
from clew.service.agent.protocol import Outcome, ProtocolState
from clew.service.agent.state_file import STATE_FILE, StateFile
from clew.service.wire.agent_protocol import (
    ContainerExit,
    ExitAcknowledgment,
    LogHead,
    StartCommand,
    StopCommand,
    Welcome,
)
from clew.service.wire.requests import NodeSpec
from tests.support.agent import make_work


def make_head(position, incarnation="first", log_id="log"):
    return LogHead(log_id, incarnation, position, b"hash")


def run_container(state, id, log_head):
    """Start a container, end it at uptime 100, and acknowledge it with `ExitAcknowledgment`."""
    assert state.accept_welcome(Welcome())
    assert state.accept_command(StartCommand(make_work(id), ("true",)))
    state.record_outcomes([Outcome(ContainerExit(id, 0, runtime=2), end_time=100)])
    acknowledgment = ExitAcknowledgment([id], log_head)
    assert state.accept_command(acknowledgment)
    return state.retain_outcomes(acknowledgment, wall_time=0)


def build_hello(state, recall=None):
    return state.build_hello(NodeSpec("n1", {}), AgentInfo(), 130, recall=recall)


def recall_ends(state, positions):
    welcome = Welcome(make_head(1, "new"), recall=positions)
    assert not state.accept_welcome(welcome)
    return build_hello(state, welcome).ends


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ({"first": 20, "second": 30}, []),
        ({"first": 20}, ["c"]),
        ({"first": 19}, ["b", "c"]),
        ({}, ["a", "b", "c"]),
    ],
)
def test_recall_returns_what_was_acknowledged_by_missing_commits(positions, expected):
    state = ProtocolState()
    run_container(state, "unlabelled", None)
    run_container(state, "foreign", make_head(99, log_id="other"))
    run_container(state, "a", make_head(10))
    run_container(state, "b", make_head(20))
    run_container(state, "c", make_head(30, "second"))

    assert build_hello(state).ended == []
    assert recall_ends(state, positions) == [
        ContainerExit(id, 0, runtime=2, age=30) for id in expected
    ]
    assert state.log_head == make_head(30, "second")


def test_acknowledgment_updates_the_log_head_of_a_recalled_outcome():
    state = ProtocolState()
    run_container(state, "a", make_head(10))
    state.retain_outcomes(ExitAcknowledgment(["a"], make_head(7, "new")), wall_time=0)
    assert recall_ends(state, {"first": 5, "new": 7}) == []


def test_paused_service_changes_nothing():
    state = ProtocolState(make_head(10))
    state.begin_connection([make_work("a")], [Outcome(ContainerExit("a", 0))])
    before, head = build_hello(state), make_head(50, "copy")

    assert state.accept_welcome(Welcome(head, paused=True))

    commands = [
        StartCommand(make_work("b"), ("true",), log_head=head),
        StopCommand("a", 0),
        ExitAcknowledgment(["a"], head),
    ]
    assert not any(map(state.accept_command, commands))
    assert build_hello(state) == before


def test_retention_is_bounded_by_count_and_age(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_RETAINED_OUTCOMES", 2)
    state = ProtocolState()
    for id in "abc":
        run_container(state, id, make_head(1))
    state.expire_outcomes(protocol.RETENTION_SECONDS - 1)
    assert list(state.retained) == ["b", "c"]
    state.expire_outcomes(protocol.RETENTION_SECONDS + 1)
    assert not state.retained


@pytest.mark.parametrize(("boot_id", "age"), [("same", 30), ("next", None)])
def test_state_survives_a_restart_and_a_torn_write(tmp_path, monkeypatch, boot_id, age):
    monkeypatch.setattr(state_file, "read_boot_id", lambda: "same")
    with closing(StateFile(tmp_path)) as file:
        for position, id in enumerate("ab"):
            file.save_changes(run_container(file.state, id, make_head(position)))
    with (tmp_path / STATE_FILE).open("ab") as raw_file:
        raw_file.write(b"\0\0\1\0torn")
    monkeypatch.setattr(state_file, "read_boot_id", lambda: boot_id)

    with closing(StateFile(tmp_path)) as file:
        assert file.state.log_head == make_head(1)
        file.save_changes(run_container(file.state, "c", make_head(2)))

    ends = recall_ends(StateFile(tmp_path).state, {})
    assert [(end.id, end.age) for end in ends] == [("a", age), ("b", age), ("c", 30)]

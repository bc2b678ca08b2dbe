"""Reconciliation of the state with a connecting agent's containers, and its later reports."""

import pytest
from msgspec.structs import replace

from clew.events.event_types import ServiceStarted
from clew.events.specs import AGENT_DISCONNECTED_TAINT, AgentInfo
from clew.service.api.agents.launch_failures import LaunchFailureTracker
from clew.service.api.agents.start_command import build_start_command
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.agents import MarkAgentDisconnected, RecordNodeReport
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.reconciliation import ReconcileNode
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.engine.commands.transaction import Caller
from clew.service.wire.agent_protocol import ContainerDescriptor, ContainerExit, Hello
from clew.service.wire.errors import ForbiddenError, InvalidError
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness

AGENT_INFO = AgentInfo(seat="here", journal="j1")
UNKNOWN_WORKLOAD = ContainerDescriptor(
    "old", "old-app", "alice", "root.default", {"cpu": 1}, priority=9, master=True
)


def create_node_caller(node, role="node"):
    return Caller(node, role, node=node)


def connect_agent(scheduler, *running, node="n1", role="node", agent_info=AGENT_INFO, cpu=1):
    hello = Hello(NodeSpec(node, {"cpu": cpu}, confirms=True), agent_info, list(running))
    return scheduler.run(ReconcileNode(hello), create_node_caller(node, role))


def send_report(scheduler, *ends, started=(), node="n1", **fields):
    return scheduler.run(
        RecordNodeReport(node, list(started), list(ends), **fields), create_node_caller(node)
    )


def submit_job(scheduler, id, **fields):
    request = RequestSpec({"cpu": 1}, id=id, command=("true",), **fields)
    scheduler.run(
        SubmitApplications([ApplicationSpec(f"{id}-app", requests=[request])]), Caller("alice")
    )
    return build_start_command(scheduler.cluster.containers[id], {}).work


def get_live_states(scheduler):
    return [(c.state, c.request.attempt) for c in scheduler.cluster.containers.values()]


@pytest.fixture
def scheduler():
    scheduler = SchedulerHarness(BUILT_IN_QUEUE_FILE)
    connect_agent(scheduler)
    return scheduler


def test_reconciling_a_consistent_node_emits_no_event(scheduler):
    workload = submit_job(scheduler, "a")
    send_report(scheduler, started=["a"])
    position = scheduler.cluster.position
    assert not connect_agent(scheduler, workload).ids
    assert scheduler.cluster.position == position


@pytest.mark.parametrize(
    ("started", "agent_info", "expected"),
    [
        pytest.param(False, AGENT_INFO, [("allocated", 1)], id="never sent: still to be started"),
        pytest.param(True, AGENT_INFO, [], id="started and missing: lost"),
        pytest.param(False, replace(AGENT_INFO, journal="j2"), [], id="rebooted: may have run"),
        pytest.param(True, AgentInfo(seat="there", journal="j2"), [], id="may still run elsewhere"),
    ],
)
def test_unreported_container_is_lost_unless_it_provably_never_started(
    scheduler, started, agent_info, expected
):
    submit_job(scheduler, "a")
    send_report(scheduler, started=["a"] if started else [])
    connect_agent(scheduler, agent_info=agent_info)
    assert get_live_states(scheduler) == expected


def test_disconnected_node_keeps_only_containers_that_may_have_been_sent(scheduler):
    connect_agent(scheduler, cpu=4)
    sent, since = submit_job(scheduler, "sent"), scheduler.now
    scheduler.advance_time(1)
    submit_job(scheduler, "unsent")
    submit_job(scheduler, "cancelled")
    scheduler.run(CancelWorkload("cancelled"))

    scheduler.run(MarkAgentDisconnected("n1", since))
    submit_job(scheduler, "later")

    assert get_live_states(scheduler) == [("allocated", 1), ("pending", 2), ("pending", 1)]
    assert scheduler.cluster.finished["cancelled-app"].outcome == "cancelled"
    position = scheduler.cluster.position
    scheduler.run(MarkAgentDisconnected("n1", since))
    assert scheduler.cluster.position == position

    connect_agent(scheduler, sent, cpu=4)
    assert AGENT_DISCONNECTED_TAINT not in scheduler.cluster.nodes["n1"].spec.taints
    assert get_live_states(scheduler) == [("allocated", 1), ("allocated", 2), ("allocated", 1)]


def test_restored_log_starts_no_attempt_twice(scheduler):
    submit_job(scheduler, "finished-since", requeue=False)
    started_since = submit_job(scheduler, "started-since")
    scheduler.core.record_service_start(ServiceStarted("restored", "0"))

    assert not connect_agent(scheduler, started_since).ids
    assert scheduler.cluster.finished["finished-since"].state == "lost"
    assert list(scheduler.cluster.nodes["n1"].containers) == ["started-since"]


def test_orphan_occupies_resources_until_it_ends(scheduler):
    workload = submit_job(scheduler, "a")
    send_report(scheduler, ContainerExit("a", lost=True, never_started=True))
    send_report(scheduler, ContainerExit(next(iter(scheduler.cluster.containers)), 0))

    assert connect_agent(scheduler, workload).ids_to_stop == {"a"}
    submit_job(scheduler, "b")
    assert get_live_states(scheduler) == [("pending", 1)]
    send_report(scheduler, orphan_ends=[ContainerExit("a", signalled=True)])
    assert get_live_states(scheduler) == [("allocated", 1)]


def test_container_with_the_same_id_from_another_log_is_an_orphan(scheduler):
    local_workload = submit_job(scheduler, "a")
    assert connect_agent(
        scheduler, replace(local_workload, requested_at=1, submitted_at=1)
    ).ids_to_stop == {"a"}


@pytest.mark.parametrize(
    ("role", "user", "priority"), [("admin", "alice", 9), ("node", "node:n1", 0)]
)
def test_adoption_keeps_the_reported_user_only_with_an_admin_token(scheduler, role, user, priority):
    connect_agent(scheduler, UNKNOWN_WORKLOAD, role=role)
    request = scheduler.cluster.containers["old"].request
    assert (request.application.spec.user, request.options.priority) == (user, priority)
    assert request.master and request.application.spec.force


def test_node_token_cannot_change_containers_on_other_nodes(scheduler):
    other_workload = submit_job(scheduler, "a")
    forged_workload = replace(UNKNOWN_WORKLOAD, application=other_workload.application)

    assert connect_agent(scheduler, other_workload, forged_workload, node="n2").ids_to_stop == {"a"}
    send_report(scheduler, ContainerExit("a", 0), ContainerExit("old", 1), started=["a"], node="n2")

    assert get_live_states(scheduler) == [("allocated", 1)]
    assert scheduler.cluster.applications["a-app"].outcome is None
    error = scheduler.run(
        RecordNodeReport("n1", [], [ContainerExit("a", 0)]), create_node_caller("n2")
    )
    assert isinstance(error, ForbiddenError)


@pytest.mark.parametrize(("role", "adopted"), [("admin", True), ("node", False)])
def test_id_that_the_log_would_generate_again_never_collides(scheduler, role, adopted):
    orphans = connect_agent(scheduler, replace(UNKNOWN_WORKLOAD, id="c-test-2"), role=role)
    assert not orphans.ids_to_stop
    assert ("c-test-2" in scheduler.cluster.containers) == adopted
    assert (scheduler.cluster.incarnation != "test") == adopted
    assert not scheduler.cluster.nodes["n1"].available


def test_invalid_hello_emits_no_event(scheduler):
    position = scheduler.cluster.position
    error = connect_agent(
        scheduler, UNKNOWN_WORKLOAD, replace(UNKNOWN_WORKLOAD, id="b", resources={"cpu": -1}), cpu=2
    )
    assert isinstance(error, InvalidError)
    assert scheduler.cluster.position == position


def test_failing_node_is_drained_before_its_containers_are_requeued(scheduler):
    submit_job(scheduler, "a")
    send_report(
        scheduler, ContainerExit("a", lost=True, blame="node"), drain_reason="its disk is full"
    )
    assert (scheduler.cluster.nodes["n1"].state, get_live_states(scheduler)) == (
        "draining",
        [("pending", 2)],
    )


@pytest.mark.parametrize(
    ("failure_source", "users", "expected_failure_count"),
    [("node", "a", 5), ("request", "abc", 10), ("request", "ab", None)],
)
def test_consecutive_failures_drain_a_node_depending_on_their_source(
    failure_source, users, expected_failure_count
):
    health = LaunchFailureTracker()
    failures = (
        health.record_failure(ContainerExit("c", blame=failure_source), users[n % len(users)])
        for n in range(100)
    )
    assert (
        next((n for n, reason in enumerate(failures, 1) if reason), None) == expected_failure_count
    )

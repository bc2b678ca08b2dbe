"""Scheduling while the service is paused, a node is unavailable or a gang is stopping."""

import pytest

from clew.events import event_types
from clew.events.specs import (
    AGENT_DISCONNECTED_TAINT,
    PROBLEM_TAINT_KEY,
    AgentInfo,
    Taint,
    Toleration,
)
from clew.events.units import SECOND
from clew.projections.invariants import find_violations
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.applications import AddRequests, CancelWorkload
from clew.service.engine.commands.containers import ReleaseContainers, StartContainers
from clew.service.engine.commands.nodes import DrainNode, RegisterNodes
from clew.service.engine.commands.submit import DryRunSubmit, SubmitApplications
from clew.service.wire.requests import ApplicationSpec, NodeSpec, ReleaseSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness
from tests.scheduling.workloads import emit_events

GUARANTEED_QUEUES = """
partitions:
  - queues:
      - {name: default}
      - {name: owner, resources: {guaranteed: {cpu: 2}}}
"""


def create_harness(*node_ids, cpu=1, config=BUILT_IN_QUEUE_FILE, agent=None):
    harness = SchedulerHarness(config)
    nodes = [NodeSpec(node_id, {"cpu": cpu}, confirms=bool(agent)) for node_id in node_ids]
    harness.run(RegisterNodes(nodes, agent))
    return harness


def build_application(name, queue="root.default", cpu=1, **options):
    return ApplicationSpec(id=name, queue=queue, requests=[RequestSpec({"cpu": cpu}, **options)])


def submit_application(harness, name, **options):
    [submission] = harness.run(SubmitApplications([build_application(name, **options)]))
    return [harness.cluster.containers[item] for item in submission.containers]


def get_dry_run_reason(harness, **options):
    [dry_run] = harness.run(DryRunSubmit([build_application("dry-run", **options)]))
    return dry_run.requests[0].reason


def test_a_pause_suspends_every_decision_until_the_resume():
    harness = create_harness("n1", cpu=3, config=GUARANTEED_QUEUES)
    [timed] = submit_application(harness, "timed", max_runtime=100)
    [victim] = submit_application(harness, "victim", cpu=2)
    [preemptor] = submit_application(harness, "preemptor", queue="root.owner", cpu=2)
    harness.advance_time(31)
    assert victim.state == "preempting"
    harness.records.clear()

    harness.run(emit_events(event_types.ServicePaused()))
    harness.run(RegisterNodes([NodeSpec("n2", {"cpu": 1})]))
    [small] = submit_application(harness, "small")
    harness.advance_time(3600)

    decisions = {type(record.event) for record in harness.records if record.cause.kind == "rule"}
    assert decisions == {event_types.RequestWaiting}
    for container in (preemptor, small):
        assert container.request.equivalence_class.pending_reason == "restored"
        assert harness.core.scheduler.explain_container(container).code == "restored"
    reason = get_dry_run_reason(harness)
    assert (reason.code, reason.never) == ("restored", False)

    harness.run(emit_events(event_types.ServiceResumed()))

    states = [container.state for container in (timed, victim, preemptor, small)]
    assert states == ["released", "preempted", "allocated", "allocated"]


@pytest.mark.parametrize("wait_seconds, state", [(0, "pending"), (3, "reserved")])
def test_an_allocation_by_a_command_counts_against_its_node(wait_seconds, state):
    harness = create_harness("n1", "n2")
    harness.run(DrainNode("n2"))
    submit_application(harness, "blocker")
    [restored] = submit_application(harness, "restored")
    harness.advance_time(wait_seconds)
    assert restored.state == state

    harness.run(
        emit_events(
            event_types.NodeUndrained("n2"),
            event_types.ContainerAllocated("restored", [restored.id], ["n2"]),
        )
    )
    [later] = submit_application(harness, "later")

    assert later.state == "pending"
    assert find_violations(harness.cluster) == []
    harness.run(CancelWorkload("blocker"))
    assert (later.state, later.node.id) == ("allocated", "n1")


def test_a_deallocated_container_is_placed_again():
    harness = create_harness("n1")
    [container] = submit_application(harness, "job", max_runtime=10)
    harness.advance_time(5)

    harness.run(emit_events(event_types.ContainerDeallocated("job", [container.id], ["n1"])))

    harness.advance_time(9)
    assert container.state == "allocated"
    harness.advance_time(1)
    assert container.termination.reason == "expired"


def test_the_max_runtime_of_a_command_counts_from_its_start():
    harness = create_harness("n1", agent=AgentInfo())
    [container] = submit_application(harness, "job", command=["true"], max_runtime=10)
    harness.advance_time(3600)
    assert container.state == "allocated"

    harness.run(StartContainers([container.id]))
    harness.advance_time(60)

    [stopped_at] = [
        r.at for r in harness.records if isinstance(r.event, event_types.ContainerStopping)
    ]
    assert stopped_at == container.started_at + 10 * SECOND


def taint_node(taint):
    return emit_events(event_types.NodeRegistered("n2", {"cpu": 1}, taints=(taint,)))


@pytest.mark.parametrize(
    "command, expected_text",
    [
        (taint_node(AGENT_DISCONNECTED_TAINT), "is disconnected"),
        (taint_node(Taint(PROBLEM_TAINT_KEY, "disk full")), "has a problem (disk full)"),
        (DrainNode("n2"), "is draining"),
        (emit_events(event_types.NodeLost("n2")), "is lost"),
    ],
)
@pytest.mark.parametrize("options", [{"count": 2, "gang": "all"}, {"node": "n2"}])
def test_work_waits_for_an_unavailable_node_that_it_needs(command, expected_text, options):
    harness = create_harness("n1", "n2")
    harness.run(command)
    options = options | {"tolerations": (Toleration(operator="Exists"),)}

    reason = get_dry_run_reason(harness, **options)
    containers = submit_application(harness, "job", **options)
    harness.advance_time(60)

    assert not reason.never
    assert f"node n2 {expected_text}" in reason.summary
    assert {container.state for container in containers} == {"pending"}
    harness.run(
        emit_events(event_types.NodeRegistered("n2", {"cpu": 1}), event_types.NodeUndrained("n2"))
    )
    assert {container.state for container in containers} == {"allocated"}


@pytest.mark.parametrize("options", [{"count": 3, "gang": "all"}, {"cpu": 2}])
def test_a_lost_node_that_would_not_suffice_leaves_work_infeasible(options):
    harness = create_harness("n1", "n2")
    harness.run(emit_events(event_types.NodeLost("n2")))

    assert get_dry_run_reason(harness, **options).never


def test_work_waits_under_a_percentage_maximum_that_a_lost_node_has_lowered():
    config = "partitions: [{queues: [{name: default, resources: {max: {cpu: 50%}}}]}]"
    harness = create_harness("n1", "n2", config=config)
    harness.run(emit_events(event_types.NodeLost("n2")))

    reason = get_dry_run_reason(harness)

    assert (reason.code, reason.never) == ("queue_max", False)


def test_a_gang_with_a_host_port_needs_a_node_for_each_member():
    harness = create_harness("n1", "n2", cpu=8)

    assert get_dry_run_reason(harness, count=2, gang="all", ports=(80,)) is None
    assert get_dry_run_reason(harness, count=3, gang="all", ports=(80,)).never


def test_pending_members_wait_while_another_member_is_stopping():
    harness = create_harness("n1", cpu=4, agent=AgentInfo())
    [stopping, _] = submit_application(harness, "job", count=2, gang="all")
    harness.run(CancelWorkload(stopping.id))

    harness.run(AddRequests("job", [RequestSpec({"cpu": 1}, id="added", gang="all")]))
    harness.advance_time(10)

    added = harness.cluster.containers["added"]
    assert (added.state, added.request.equivalence_class.pending_reason) == (
        "pending",
        "gang_incomplete",
    )
    harness.run(ReleaseContainers(ReleaseSpec([stopping.id])))
    assert added.state == "allocated"

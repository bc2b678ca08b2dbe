"""For each invariant of the checker, a log that violates it."""

import pytest
from msgspec.structs import replace

from clew.events import event_types
from clew.events.records import Cause, Record
from clew.events.specs import Constraints, SchedulingOptions
from clew.events.units import SECOND
from clew.service.config.queue_file import parse_queue_file
from clew.service.testing.checker.checker import LogChecker
from clew.service.testing.checker.reference_model import ViolationError

QUEUE_FILE = """
partitions:
  - queues:
      - {name: a, submitacl: sue, resources: {guaranteed: {cpu: 1}}}
      - {name: b, submitacl: sue, properties: {preemption.policy: disabled}}
      - {name: stopped, submitacl: sue, state: stopped}
"""
INITIAL_EVENTS = [
    event_types.ConfigChanged(QUEUE_FILE, parse_queue_file(QUEUE_FILE).config),
    event_types.NodeRegistered("n1", {"cpu": 4}),
    event_types.ApplicationSubmitted("a", "root.a", "sue", lease=100),
    event_types.ApplicationSubmitted("b", "root.b", "sue"),
]


def build_request(id, cpu=2, replaces=None, **options):
    """Build a request event. The first character of `id` is the application id."""
    return event_types.ContainerRequested(
        id[0], [id], {"cpu": cpu}, terms=SchedulingOptions(**options), replaces=replaces
    )


def build_node_event(event_type, id, **fields):
    return event_type(id[0], [id], ["n1"], **fields)


def build_allocation(id, cpu=2, **options):
    return [build_request(id, cpu, **options), build_node_event(event_types.ContainerAllocated, id)]


def build_notice(id, by=None, grace=15):
    return build_node_event(event_types.ContainerPreempting, id, by=by, deadline=grace * SECOND)


def build_release(id, reason="completed"):
    return build_node_event(event_types.ContainerReleased, id, reason=reason)


def build_resize(id, previous, **resources):
    return build_node_event(
        event_types.ContainerResized, id, resources=resources, previous={"cpu": previous}
    )


A1_PREEMPTED = build_node_event(event_types.ContainerPreempted, "a1")
PINNED_OPTIONS = {"privileged": True, "constraints": Constraints(node="n1")}

# By expected message. A number sets the time in seconds, and a string sets the rule that causes the
# following events.
INVALID_LOGS = {
    "is out of order": [5, build_request("a1"), 4, build_request("a2")],
    "names a1, which is not live": [build_release("a1")],
    "the id a1 is used twice": [*build_allocation("a1"), build_release("a1"), build_request("a1")],
    "is invalid for a1 in state allocated": [
        *build_allocation("a1"),
        build_node_event(event_types.ContainerAllocated, "a1"),
    ],
    "a1 is on n1, not n2": [*build_allocation("a1"), replace(build_release("a1"), nodes=["n2"])],
    "a ends with live containers": [
        build_request("a1"),
        event_types.ApplicationEnded("a", "failed"),
    ],
    "a outlives its last container": [*build_allocation("a1"), build_release("a1")],
    "a1 outlives node n1": [*build_allocation("a1"), event_types.NodeRemoved("n1")],
    "which fails the node filters": [event_types.NodeDrained("n1"), *build_allocation("a1")],
    "a2 overcommits n1": [*build_allocation("a1", 3), *build_allocation("a2")],
    "lacks a free port": [
        *build_allocation("a1", ports=(80,)),
        *build_allocation("a2", ports=(80,)),
    ],
    "a size that it did not have": [*build_allocation("a1"), build_resize("a1", 3, cpu=1)],
    "another amount of GPU": [*build_allocation("a1"), build_resize("a1", 2, cpu=2, gpu=1)],
    "accepts no applications": [event_types.ApplicationSubmitted("c", "root.stopped", "sue")],
    "whose ACLs deny its user": [event_types.ApplicationSubmitted("c", "root.a", "bob")],
    "killed before its deadline": [*build_allocation("a1"), build_notice("a1"), 14, A1_PREEMPTED],
    "shorter than preemption.grace": [*build_allocation("a1"), build_notice("a1", grace=14)],
    "it is exempt": [*build_allocation("a1", **PINNED_OPTIONS), build_notice("a1")],
    "b1 does not preempt": [
        *build_allocation("a1"),
        build_request("b1", preempts=False),
        build_notice("a1", "b1"),
    ],
    "may not preempt in root.a": [
        *build_allocation("a1"),
        build_request("a2"),
        build_notice("a1", "a2"),
    ],
    "may not preempt in root.b": [
        *build_allocation("b1"),
        build_request("a1"),
        build_notice("b1", "a1"),
    ],
    "is within its guarantee": [
        *build_allocation("a1", 1),
        build_request("b1"),
        build_notice("a1", "b1"),
    ],
    "no resources are reserved for b1": [
        *build_allocation("a1"),
        build_request("b1"),
        build_notice("a1", "b1"),
    ],
    "without a2 of its gang": [
        *build_allocation("a1", gang="g"),
        *build_allocation("a2", gang="g"),
        build_notice("a1"),
    ],
    "a1 requires another attempt": [*build_allocation("a1"), build_notice("a1"), 15, A1_PREEMPTED],
    "a2 requires another attempt": [
        *build_allocation("a2", retries=1),
        build_release("a2", "failed"),
    ],
    "is not eligible for a retry": [
        *build_allocation("a1"),
        build_release("a1", "failed"),
        build_request("a2", replaces="a1"),
    ],
    "before its max_runtime": [
        *build_allocation("a1", max_runtime=9),
        8,
        "max-runtime",
        build_release("a1"),
    ],
    "before its lease": [99, "lease", event_types.ApplicationEnded("a", "failed")],
    "the max_runtime of a1 has passed": [*build_allocation("a1", max_runtime=9), 9],
    "the gang_timeout of a1 has passed": [build_request("a1", 5, gang="g", gang_timeout=9), 9],
    "the lease of a has passed": [100],
    "a0 is preempted in a loop": [
        *build_allocation("a0"),
        *(
            entry
            for n in range(5)
            for entry in (
                build_notice(f"a{n}", grace=15 * n + 15),
                15 * n + 15,
                build_node_event(event_types.ContainerPreempted, f"a{n}"),
                *build_allocation(f"a{n + 1}", replaces=f"a{n}"),
            )
        ),
    ],
}


def check_log(log):
    checker, records, at, rule = LogChecker(), [], 0, "any"
    for entry in (*INITIAL_EVENTS, *log):
        if isinstance(entry, int):
            at = entry * SECOND
        elif isinstance(entry, str):
            rule = entry
        else:
            records.append(Record(len(records) + 1, at, Cause("rule", rule), entry))
    checker.check_commit(records)
    checker.check_idle_state(at)


def test_valid_log_passes():
    check_log(
        [
            *build_allocation("a1"),
            build_notice("a1"),
            15,
            A1_PREEMPTED,
            *build_allocation("a2", replaces="a1"),
            99,
        ]
    )


@pytest.mark.parametrize("expected_message", INVALID_LOGS)
def test_invalid_log_raises_the_matching_violation(expected_message):
    with pytest.raises(ViolationError, match=expected_message):
        check_log(INVALID_LOGS[expected_message])

import pytest

from clew.projections import snapshot
from clew.projections.invariants import find_violations
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness


@pytest.fixture
def cluster():
    harness = SchedulerHarness(BUILT_IN_QUEUE_FILE)
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 2, "gpu": 1})]))
    harness.run(
        SubmitApplications(
            [ApplicationSpec("a", requests=[RequestSpec({"cpu": 1, "gpu": 0.5}, 4)])]
        )
    )
    harness.advance_time(3)
    assert find_violations(harness.cluster) == []
    return harness.cluster


TOTALS = {
    "allocated of queue root": (lambda c: c.partitions["default"].root, "allocated"),
    "pending of queue root.default": (lambda c: c.applications["a"].queue, "pending"),
    "reserved of a": (lambda c: c.applications["a"], "reserved"),
    "running_application_count of queue root": (
        lambda c: c.partitions["default"].root,
        "running_application_count",
    ),
    "allocated of n": (lambda c: c.nodes["n"], "allocated"),
    "occupied of n": (lambda c: c.nodes["n"], "occupied"),
    "the size of default": (lambda c: c.partitions["default"], "capacity"),
}


@pytest.mark.parametrize("name", TOTALS)
def test_incorrect_total_is_reported(cluster, name):
    find_owner, field = TOTALS[name]
    setattr(find_owner(cluster), field, getattr(find_owner(cluster), field) + 1)

    assert [violation[: len(name)] for violation in find_violations(cluster)] == [name]


def test_incorrect_device_usage_is_reported(cluster):
    cluster.nodes["n"].device_usage[0] -= 500

    assert [violation[:12] for violation in find_violations(cluster)] == ["GPU use on n"]


def test_corrupt_snapshot_is_rejected(cluster):
    data = bytearray(snapshot.encode_snapshot(cluster))
    data[len(data) // 2] ^= 1

    with pytest.raises(snapshot.InvalidSnapshotError):
        snapshot.decode_snapshot(bytes(data))

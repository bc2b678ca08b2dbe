"""Every state field is in the snapshot or derived, and every timestamp follows a clock step."""

import msgspec
import pytest
import zstandard

from clew.events import event_types
from clew.events.units import SECOND
from clew.projections import snapshot
from clew.projections.state.cluster import Cluster
from clew.projections.state.nodes import Node
from clew.projections.state.queues import Partition, Queue
from clew.projections.state.workloads import Application, Container, Request
from clew.service.engine.commands.tokens import CreateToken
from clew.service.wire.requests import TokenSpec
from tests.audit.audit_fixtures import AuditLogBuilder, build_request, build_two_queue_config
from tests.scheduling.scheduler_harness import START

# The fields that no snapshot row has under the same name: `snapshot.load` derives them, or they
# describe finished work.
DERIVED_FIELDS = {
    Cluster: "application_sequence reservation_sequence container_sequence node_sequence containers"
    " container_counts drained_nodes equivalence_classes previous_event_at finished"
    " _finished_positions _correction_positions",
    Partition: "capacity config resource_registry node_count quota_version root has_stale_quotas",
    Queue: "accounts effective_guarantee percent_base effective_max children guaranteed"
    " path_to_root parent partition policy",
    Node: "allocated capacity reserved_containers containers device_usage id occupied",
    Application: "accounts allocated containers ended_at id usage_account reserved",
    Request: "accounts application cursor equivalence_class members pending_count reserved_count"
    " requirement",
    Container: "termination request",
}


def get_field_names(value):
    return set(getattr(value, "__slots__", None) or vars(value))


@pytest.fixture
def harness():
    """A state with a token, a reservation, a preemption under way and a finished application."""
    harness = AuditLogBuilder(build_two_queue_config(delay="10s", grace="1h"))
    harness.execute_or_raise(CreateToken(TokenSpec("ann", expires="1d")))
    harness.register_node("n1", cpu=4)
    harness.submit_application("finished", build_request(cpu=1), queue="root.prod")
    harness.cancel_application("finished")
    harness.submit_application("victim", build_request(cpu=4), queue="root.batch", lease="1d")
    harness.submit_application("preemptor", build_request(cpu=4), queue="root.prod")
    harness.advance_time(20)
    assert {c.state for c in harness.cluster.containers.values()} == {"preempting", "reserved"}
    return harness


def test_each_field_is_stored_or_listed_as_derived(harness):
    cluster = harness.cluster
    partition, container = cluster.partitions["default"], next(iter(cluster.containers.values()))
    for value, *row_types in (
        (cluster, snapshot._SnapshotRow, snapshot._SchedulingRow),
        (partition, snapshot._PartitionRow),
        (partition.root, snapshot._QueueRow),
        (container.node, snapshot._NodeRow),
        (container.request.application, snapshot._ApplicationRow),
        (container.request, snapshot._RequestRow),
        (container, snapshot._ContainerRow),
    ):
        stored = {name for row_type in row_types for name in row_type.__struct_fields__}
        assert get_field_names(value) - stored == set(DERIVED_FIELDS[type(value)].split())


def list_instants(cluster):
    def iterate_instants(value):
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from iterate_instants(item)
        elif isinstance(value, int) and value >= START:
            yield value

    return list(
        iterate_instants(
            msgspec.msgpack.decode(zstandard.decompress(snapshot.encode_snapshot(cluster)))
        )
    )


def test_clock_step_shifts_every_timestamp_except_logged_at(harness):
    offset, before = 1000 * SECOND, list_instants(harness.cluster)

    harness.core.record_clock_step(
        event_types.ClockStepped(offset), harness.cluster.last_event_at + offset
    )

    after = list_instants(harness.cluster)
    unmoved = [old for old, new in zip(before, after, strict=True) if new != old + offset]
    requests = [container.request for container in harness.cluster.containers.values()]
    identities = [
        workload.logged_at for workload in (*harness.cluster.applications.values(), *requests)
    ]
    assert sorted(unmoved) == sorted(identities)

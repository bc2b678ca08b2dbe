import pytest

from clew.service.engine.commands.containers import AdoptContainers
from clew.service.wire.errors import ConflictError
from clew.service.wire.requests import AdoptionSpec
from tests.audit.audit_fixtures import AuditLogBuilder, build_request, build_two_queue_config


def _resize_container(builder, id, cpu):
    builder.execute_or_raise(AdoptContainers([AdoptionSpec(id, "app", "n1", {"cpu": cpu})]))


def test_usage_counts_each_size_for_its_duration(tmp_path):
    builder = AuditLogBuilder()
    since = builder.timestamp
    [id] = builder.submit_application("app", build_request(cpu=1))
    builder.advance_time(10)
    builder.register_node("n1", cpu=4)
    _resize_container(builder, id, 2)
    builder.advance_time(10)
    _resize_container(builder, id, 6)
    builder.advance_time(10)
    builder.release_containers(id)

    with builder.open_offline_client(tmp_path) as client:
        (row,) = client.usage().items
        timeline = client.timeline(buckets=3, since=since, until=builder.timestamp)
        explanation = client.explain(id)

    assert (row.resource_seconds, row.attempts) == ({"cpu": 80}, 1)
    assert (timeline.pending["cpu"], timeline.allocated["cpu"]) == ([1, 0, 0], [0, 2, 6])
    assert [step.type for step in explanation.story].count("container.resized") == 2
    assert explanation.attempts[0].resources == {"cpu": 6}


def test_a_victims_lost_work_counts_each_size(tmp_path):
    builder = AuditLogBuilder(build_two_queue_config(delay="10s", grace="0s"))
    builder.register_node("n1", cpu=4)
    [id] = builder.submit_application("app", build_request(cpu=1), queue="root.batch")
    builder.advance_time(100)
    _resize_container(builder, id, 4)
    builder.advance_time(10)
    since = builder.timestamp
    builder.submit_application("urgent", build_request(cpu=4), queue="root.prod", user="bob")
    builder.advance_time(60)

    with builder.open_offline_client(tmp_path) as client:
        [preemptor] = client.starvation(queue="batch", since=since).takers
        billed = client.usage(application="app").total.preempted_resource_seconds

    assert preemptor.resource_seconds == billed == {"cpu": 100 + 4 * 20}


def test_resize_of_a_container_in_a_multi_container_request_is_rejected():
    builder = AuditLogBuilder()
    builder.register_node("n1", cpu=4)
    first, _ = builder.submit_application("app", build_request(cpu=1, count=2))
    with pytest.raises(ConflictError, match="one of 2, not alone"):
        _resize_container(builder, first, 2)

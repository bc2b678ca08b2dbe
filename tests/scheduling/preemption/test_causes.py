"""The cause that the events of a preemption record."""

from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.scheduling.event_emitter import create_rule_cause
from clew.service.wire.requests import ReleaseSpec
from tests.scheduling.rule_support import create_harness, submit_containers


def test_pinned_takeover_of_a_reservation_records_one_cause():
    harness = create_harness({"name": "a"})
    [running] = submit_containers(harness, cpu=4, priority=1)
    [holder] = submit_containers(harness, cpu=4)
    harness.advance_time(5)
    [pinned] = submit_containers(harness, "a", cpu=4, node="n0")
    assert (holder.state, pinned.state) == ("reserved", "pending")
    harness.records.clear()

    harness.run(ReleaseContainers(ReleaseSpec([running.id])))

    causes = {}
    for record in harness.records:
        causes.setdefault(type(record.event).__name__, record.cause)
    expected = create_rule_cause("pinned-preemption")
    assert pinned.state == "allocated"
    assert (causes["ContainerUnreserved"], causes["ContainerReserved"]) == (expected, expected)

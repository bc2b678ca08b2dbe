"""The node filter protocol, through its implementation for host ports."""

from clew.service.scheduling.nodes.host_ports import HostPortFilter, UsedPorts
from clew.service.scheduling.nodes.node_filter import count_fitting, select_filters
from clew.service.scheduling.nodes.node_snapshot import NodeSnapshot
from clew.service.scheduling.nodes.wake_event import WakeEvent


def test_filter_applies_only_if_its_option_is_set(harness):
    capacity = harness.register_node("n1", cpu=4).node.capacity
    plain_request = harness.submit_container().request
    port_request = harness.submit_container(ports=(80,)).request

    assert select_filters(plain_request) == ()
    assert [item.reason for item in select_filters(port_request)] == ["ports"]
    assert count_fitting(plain_request, capacity) == 4
    assert count_fitting(port_request, capacity) == 1


def test_request_waits_until_its_port_is_released(harness):
    harness.register_node("n1", cpu=4)
    first, second, other = (
        harness.submit_container(ports=ports) for ports in [(80,), (80, 443), (443,)]
    )
    assert [first.state, second.state, other.state] == ["allocated", "pending", "allocated"]

    harness.release_container(first)
    assert second.state == "pending"
    harness.release_container(other)
    assert second.state == "allocated"


def test_snapshot_copy_has_its_own_filter_state(harness):
    node = harness.register_node("n1", cpu=4).node
    container = harness.submit_container(ports=(80,))
    snapshot = NodeSnapshot(node)
    assert snapshot.find_rejecting_filter(container.request).reason == "ports"

    duplicate = snapshot.copy().remove_containers([container])

    assert duplicate.fits_request(container.request)
    assert not snapshot.fits_request(container.request)
    duplicate.restore_container(container)
    assert not duplicate.fits_request(container.request)


def test_port_stays_in_use_until_its_last_user_is_removed(harness):
    request = harness.submit_container(ports=(80,)).request
    shared, foreign = UsedPorts(frozenset(), [80, 80]), UsedPorts(frozenset({80}), [80])

    shared.remove_container(request)
    foreign.remove_container(request)

    assert not shared.accepts_request(request)
    assert not foreign.accepts_request(request)
    shared.remove_container(request)
    assert shared.accepts_request(request)


def test_backfill_does_not_take_a_port_of_the_reservation(harness):
    harness.register_node("n1", cpu=4)
    harness.submit_container(cpu=1, ports=(80,))
    reserved = harness.submit_container(cpu=1, ports=(80, 443))
    harness.advance_time(10)
    assert reserved.state == "reserved"

    assert harness.submit_container(ports=(443,)).state == "pending"
    assert harness.submit_container(ports=(8080,)).state == "allocated"


def test_filter_that_declares_node_change_is_woken_by_an_allocation(harness, monkeypatch):
    scheduler_node = harness.register_node("n1", cpu=4)
    # Like pod affinity, the filter now accepts a node only if it has another container.
    monkeypatch.setattr(HostPortFilter, "wake_event", WakeEvent.NODE_CHANGE)
    monkeypatch.setattr(UsedPorts, "accepts_request", lambda *_: bool(scheduler_node.used))
    container = harness.submit_container(ports=(80,))
    assert container.state == "pending"

    harness.submit_container()

    assert container.state == "allocated"

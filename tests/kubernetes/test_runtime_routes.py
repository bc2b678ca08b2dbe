"""The API routes for external runtimes, such as the Kubernetes controller."""

import pytest

from clew.service.client import NotFoundError
from tests.support.service import wait_until


def allocate_on_new_node(clew, node, **request):
    clew.register_node({"id": node, "capacity": {"cpu": 4}, "confirms": True})
    request = {"resources": {"cpu": 1}, "node": node, **request}
    ids = clew.submit({"requests": [request]}).containers
    wait_until(lambda: all(clew.container(id).state == "allocated" for id in ids))
    return ids


def test_recheck_invalidates_only_the_excess_allocations(shared_service):
    clew = shared_service.create_client()
    ids = allocate_on_new_node(clew, "full", count=3)
    assert clew.recheck(ids) == []

    clew.set_foreign("full", "other", {"cpu": 2})

    actual = [(invalid.id, invalid.reason) for invalid in clew.recheck([*ids, "unknown"])]
    assert actual == [(ids[2], "no_room"), ("unknown", "not_allocated")]


def test_recheck_detects_port_conflicts_drains_and_taints(shared_service):
    clew = shared_service.create_client()
    ids = allocate_on_new_node(clew, "changing", ports=[80])
    holds = {"resources": {"cpu": 1}, "ports": [80]}

    clew.report_foreign([{"node": "changing", "key": "web", "holds": holds}])
    assert clew.recheck(ids)[0].reason == "ports"
    clew.drain_node("changing")
    assert clew.recheck(ids)[0].reason == "draining"
    clew.register_node({"id": "changing", "capacity": {"cpu": 4}, "taints": [{"key": "bad"}]})
    assert clew.recheck(ids)[0].reason == "taints"


def test_foreign_report_batch_is_atomic(shared_service):
    clew = shared_service.create_client()
    clew.register_node({"id": "host", "capacity": {"cpu": 4}})
    valid_report = {"node": "host", "key": "a", "holds": {"resources": {"cpu": 1}}}

    with pytest.raises(NotFoundError):
        clew.report_foreign([valid_report, valid_report | {"node": "missing"}])
    assert clew.node("host").foreign == []

    clew.report_foreign([valid_report, valid_report | {"key": "b"}, {"node": "host", "key": "a"}])
    assert [allocation.key for allocation in clew.node("host").foreign] == ["b"]


def test_unprivileged_pinned_request_from_an_admin_does_not_preempt(shared_service):
    clew = shared_service.create_client()
    [victim] = allocate_on_new_node(clew, "pinned", resources={"cpu": 4}, privileged=False)
    request = {"resources": {"cpu": 1}, "node": "pinned"}

    [unprivileged] = clew.submit({"requests": [request | {"privileged": False}]}).containers
    wait_until(lambda: clew.container(unprivileged).waiting)
    assert clew.container(victim).state == "allocated"

    clew.submit({"requests": [request]})
    wait_until(lambda: clew.container(victim).state == "preempting")
    clew.refuse(victim)
    assert clew.container(victim).state == "allocated"
    clew.release(victim, cancelled=True)
    assert clew.container(victim).reason == "cancelled"

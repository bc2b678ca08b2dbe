"""No request may stall the engine. Cost is counted in function calls, not time."""

import cProfile
import json

import pytest

from clew.events.specs import Requirement
from clew.service.engine.command_processor import CommandProcessor
from clew.service.engine.commands.applications import AddRequests, CancelWorkload
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import DryRunSubmit, SubmitApplications
from clew.service.engine.commands.transaction import Caller
from clew.service.wire.admission_limits import Limits
from clew.service.wire.errors import BusyError, TooLargeError
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness

SUE = Caller("sue")


def create_harness(nodes, cpus, **partition):
    root = {
        "name": "root",
        "submitacl": "*",
        "properties": {"reservation.delay": "0s", "preemption.delay": "0s"},
        "queues": [{"name": "a"}, {"name": "assured", "resources": {"guaranteed": "100%"}}],
    }
    harness = SchedulerHarness(json.dumps({"partitions": [{"queues": [root], **partition}]}))
    harness.run(RegisterNodes([NodeSpec(f"n{n}", {"cpu": cpus}) for n in range(nodes)]))
    return harness


def submit_requests(harness, *requests, queue="a", command=SubmitApplications, caller=SUE):
    return harness.run(command([ApplicationSpec(queue=queue, requests=list(requests))]), caller)


def get_states(harness):
    return {container.state for container in harness.cluster.containers.values()}


def run_gang_of_many_requests(size):
    harness = create_harness(1, size)
    submit_requests(harness, *[RequestSpec({"cpu": 1}, gang="g")] * size)
    assert get_states(harness) == {"allocated"}


def run_gang_reserving_one_node(size):
    harness = create_harness(1, size)
    submit_requests(harness, RequestSpec({"cpu": 1}), RequestSpec({"cpu": 1}, size, gang="g"))
    assert get_states(harness) == {"allocated", "reserved"}


def run_gang_reserving_many_nodes(size):
    harness = create_harness(size, 1)
    pair = [RequestSpec({"cpu": 1}, gang="g", max_runtime=seconds) for seconds in (10, 20)]
    submit_requests(harness, RequestSpec({"cpu": 1}), *pair * (size // 2))
    assert get_states(harness) == {"allocated", "reserved"}


def run_many_victims_on_one_node(size):
    harness = create_harness(1, size)
    submit_requests(harness, RequestSpec({"cpu": 1}, size))
    submit_requests(harness, RequestSpec({"cpu": size}), queue="assured")
    assert get_states(harness) == {"preempting", "reserved"}


def run_preempting_gang(size):
    harness = create_harness(size, 1)
    submit_requests(harness, RequestSpec({"cpu": 1}, size))
    submit_requests(harness, RequestSpec({"cpu": 1}, size, gang="g"), queue="assured")
    assert get_states(harness) == {"preempting", "reserved"}


def run_dry_run_of_many_requests(size):
    harness = create_harness(size, 1)
    [run] = submit_requests(harness, *[RequestSpec({"cpu": 2})] * size, command=DryRunSubmit)
    assert {request.reason.code for request in run.requests} == {"too_large"}


def count_calls(workload, size):
    with cProfile.Profile() as profile:
        workload(size)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "workload",
    [
        run_gang_of_many_requests,
        run_gang_reserving_one_node,
        run_gang_reserving_many_nodes,
        run_many_victims_on_one_node,
        run_preempting_gang,
        run_dry_run_of_many_requests,
    ],
)
def test_work_grows_no_faster_than_the_request(workload):
    assert count_calls(workload, 400) < 5 * count_calls(workload, 100)


def test_the_broad_constraints_of_one_user_are_limited():
    harness = create_harness(500, 1)

    def build_requests_avoiding(racks):
        tests = [Requirement(f"k{number}", "DoesNotExist") for number in range(159)]
        terms = [(*tests, Requirement("rack", "NotIn", (str(rack),))) for rack in racks]
        return [RequestSpec({"cpu": 2}, node_affinity=(term,)) for term in terms]

    assert isinstance(submit_requests(harness, *build_requests_avoiding(range(46))), TooLargeError)
    assert isinstance(submit_requests(harness, *build_requests_avoiding([99])), list)
    assert isinstance(submit_requests(harness, *build_requests_avoiding(range(45))), BusyError)
    assert isinstance(submit_requests(harness, *build_requests_avoiding([99])), list)


def test_the_distinct_member_sizes_of_a_gang_are_limited_across_calls():
    harness = create_harness(1, 1)
    members = [RequestSpec({"cpu": cpus}, gang="g") for cpus in range(1, 66)]

    assert isinstance(submit_requests(harness, *members), TooLargeError)
    [admitted] = submit_requests(harness, *members[:64])
    assert isinstance(harness.run(AddRequests(admitted.id, members[:1]), SUE), list)
    assert isinstance(harness.run(AddRequests(admitted.id, members[64:]), SUE), TooLargeError)


@pytest.mark.parametrize("restarts", [False, True])
def test_one_user_cannot_use_up_the_limit_on_live_work(restarts):
    harness = create_harness(1, 1)

    def request_containers(count, caller=SUE):
        if restarts or not harness.cluster.applications:
            harness.core = CommandProcessor(
                harness.cluster, harness.now, Limits(live_containers=10)
            )
        return submit_requests(harness, RequestSpec({"cpu": 1}, count), caller=caller)

    [first], _ = request_containers(3), request_containers(2)
    assert isinstance(request_containers(1), BusyError)
    assert isinstance(request_containers(1, Caller("bob")), list)
    harness.run(CancelWorkload(first.id))
    assert isinstance(request_containers(3), list)


def test_no_name_makes_a_filter_backtrack():
    rule = {"name": "provided", "filter": {"type": "deny", "users": ["^([[:lower:]]+)+$"]}}
    harness = create_harness(1, 1, placementrules=[rule])

    assert isinstance(submit_requests(harness, caller=Caller("a" * 200 + "1")), list)
    assert "filter" in str(submit_requests(harness, caller=Caller("a" * 200)))

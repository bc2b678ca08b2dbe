"""The sort keys of each `OrderingPolicy`."""

import json
from typing import get_args

import pytest

from clew.events.queue_config import SortPolicy
from clew.events.units import SECOND
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.scheduling.pending.ordering_policy import (
    get_entity_name,
    get_ordering_policy,
    get_request_key,
)
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness


def create_harness(policy):
    properties = {"application.sort.policy": policy, "usage.halflife": "60s"}
    queues = [{"name": "default", "submitacl": "*", "properties": properties}]
    harness = SchedulerHarness(json.dumps({"partitions": [{"queues": queues}]}))
    harness.run(RegisterNodes([NodeSpec("n", {"cpu": 10, "memory": 10})]))
    return harness


def submit_request(harness, resources, **options):
    spec = ApplicationSpec(user="user", requests=[RequestSpec(resources, **options)])
    [result] = harness.run(SubmitApplications([spec]))
    return harness.cluster.containers[result.containers[0]].request


@pytest.mark.parametrize("policy", get_args(SortPolicy))
def test_only_short_first_orders_a_later_short_request_first(policy):
    harness = create_harness(policy)
    long, short = (submit_request(harness, {"cpu": 1}, max_runtime=s) for s in (36_000, 60))

    assert (get_request_key(short) < get_request_key(long)) == (policy == "short-first")


@pytest.mark.parametrize("policy", get_args(SortPolicy))
def test_only_fair_separates_the_started_applications_of_a_user(policy):
    harness = create_harness(policy)

    names = {get_entity_name(submit_request(harness, {"cpu": 1}).application) for _ in range(2)}

    assert len(names) == (2 if policy == "fair" else 1)


def test_a_fair_share_bound_holds_while_one_resource_decays_and_another_grows():
    harness = create_harness("fair-share")
    submit_request(harness, {"cpu": 8}, max_runtime=60)
    harness.advance_time(60)
    request = submit_request(harness, {"memory": 8})
    harness.advance_time(10)
    application, request_key = request.application, get_request_key(request)
    get_key = get_ordering_policy(application.queue).get_entity_key
    times = [harness.now + seconds * SECOND for seconds in range(61)]

    bound = get_key(application, request_key, times[0], times[-1])

    keys = [get_key(application, request_key, time, time) for time in times]
    assert 0 < bound[1] <= min(keys)[1] < min(keys[0], keys[-1])[1]

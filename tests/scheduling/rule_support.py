"""Small clusters for the tests of quotas, pending reasons and preemption."""

import json

from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness


def create_config(*queues, **partition):
    root = {"name": "root", "submitacl": "*", "queues": [{"name": "default"}, *queues]}
    return json.dumps({"partitions": [{"queues": [root], **partition}]})


def create_harness(*queues, node_cpus=(4,), **partition):
    """Return a harness with the leaves `default` and `queues`, and nodes `n0`, `n1` and so on."""
    harness = SchedulerHarness(create_config(*queues, **partition))
    nodes = [NodeSpec(f"n{index}", {"cpu": cpu}) for index, cpu in enumerate(node_cpus)]
    harness.run(RegisterNodes(nodes))
    return harness


def submit_containers(harness, queue="default", *, cpu=1, user="ann", **options):
    """Submit an application with one request, schedule, and return its containers."""
    request = RequestSpec(resources={"cpu": cpu}, **options)
    spec = ApplicationSpec(queue=f"root.{queue}", user=user, requests=[request])
    [submission] = harness.run(SubmitApplications([spec]))
    return [harness.cluster.containers[id] for id in submission.containers]


def get_index(harness):
    return harness.core.scheduler.get_partition_index("default")


def list_records(harness, event_type):
    return [record for record in harness.records if isinstance(record.event, event_type)]

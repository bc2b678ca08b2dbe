"""Builds a one-node cluster whose commands run without a scheduling pass."""

import json

from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import ADMIN, SchedulerHarness


def create_harness(cpu, policy="fifo"):
    queue = {"name": "default", "properties": {"application.sort.policy": policy}}
    harness = SchedulerHarness(json.dumps({"partitions": [{"queues": [queue]}]}))
    harness.run(RegisterNodes([NodeSpec("n1", {"cpu": cpu}, labels={"zone": "a"})]))
    return harness


def get_index(harness):
    return harness.core.scheduler.get_partition_index("default")


def submit_requests(harness, *cpus, **options):
    """Submit one application with a request for each of `cpus`, and return its containers."""
    requests = [RequestSpec({"cpu": cpu}, **options) for cpu in cpus]
    command = SubmitApplications([ApplicationSpec(queue="root.default", requests=requests)])
    container_ids = set(harness.cluster.containers)
    harness.core.execute(command, ADMIN, None, {})
    return [c for c in harness.cluster.containers.values() if c.id not in container_ids]


def list_queued_units(harness):
    """Return the units that the scheduling queue holds, without grouping any backlog."""
    queue_nodes = get_index(harness).scheduling_queue.queue_nodes.values()
    entities = (entity for queue_node in queue_nodes for entity in queue_node.entities.values())
    return [unit for entity in entities for unit in entity.units]

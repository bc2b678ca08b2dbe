"""A scheduler harness with access to the node index of the default partition."""

from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.wire.requests import ApplicationSpec, NodeSpec, ReleaseSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness


class NodeHarness(SchedulerHarness):
    def __init__(self):
        super().__init__(BUILT_IN_QUEUE_FILE)

    @property
    def nodes(self):
        return self.core.scheduler.get_partition_index("default").nodes

    def register_node(self, node_id, cpu, **labels):
        self.run(RegisterNodes([NodeSpec(node_id, {"cpu": cpu}, labels)]))
        return self.nodes.by_id[node_id]

    def submit_requests(self, *specs):
        [submission] = self.run(SubmitApplications([ApplicationSpec(requests=list(specs))]))
        return [self.cluster.containers[item] for item in submission.containers]

    def submit_container(self, cpu=1, **options):
        [container] = self.submit_requests(RequestSpec({"cpu": cpu}, **options))
        return container

    def release_container(self, container):
        self.run(ReleaseContainers(ReleaseSpec([container.id])))

    def place_containers(self, request, count):
        """Place `count` containers of `request` with no event, and return their nodes' ids."""
        fit_cache = self.nodes.get_fit_cache(request)
        placements = fit_cache.candidate_set.place_containers(fit_cache, request, count, self.now)
        return [scheduler_node.node.id for scheduler_node, _ in placements]

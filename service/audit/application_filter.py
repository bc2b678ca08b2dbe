"""The application filter shared by live lists and point-in-time queries."""

from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Application, Container
from .event_search import normalize_queue_path


class ApplicationFilter:
    """Selects applications, and their containers, by user, partition, queue and text.

    `queue` matches its whole subtree. `search` is a substring of an application's id or name.
    """

    def __init__(
        self,
        cluster: Cluster,
        *,
        user: str | None = None,
        partition: str | None = None,
        queue: str | None = None,
        search: str | None = None,
    ) -> None:
        self.user = user
        self.is_active = bool(user or partition or queue or search)
        # An upper bound on the number of matching applications, if one is known.
        self.max_count: int | None = None
        self._search = search
        self._queues = None
        if partition or queue:
            path = normalize_queue_path(queue) or "root"
            subtrees = [
                candidate.queues[path]
                for name, candidate in cluster.partitions.items()
                if (not partition or name == partition.lower()) and path in candidate.queues
            ]
            self._queues = {
                descendant
                for subtree in subtrees
                if subtree.application_count
                for descendant in subtree.walk_subtree()
            }
            self.max_count = sum(subtree.application_count for subtree in subtrees)

    def select_applications(self, applications: list[Application]) -> list[Application]:
        if (queues := self._queues) is not None:
            applications = [item for item in applications if item.queue in queues]
        if user := self.user:
            applications = [item for item in applications if item.spec.user == user]
        if search := self._search:
            applications = [item for item in applications if item.matches_search(search)]
        return applications

    def select_containers(self, containers: list[Container]) -> list[Container]:
        if not self.is_active:
            return containers
        selected = set(
            self.select_applications(list({item.request.application for item in containers}))
        )
        return [item for item in containers if item.request.application in selected]

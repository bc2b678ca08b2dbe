"""A cache of Clew's state for this cluster: listed once, then updated from the event stream."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from typing import cast

import msgspec
from msgspec import Struct

from ...events.queue_config import RECOVERY_QUEUE
from ...events.specs import Taint
from ...events.units import Resources
from ..client import AsyncClient
from ..wire.errors import GoneError, UnavailableError
from ..wire.requests import ForeignSpec, NodeSpec
from ..wire.responses import ClusterInfo, PublicEvent
from .applications import CLUSTER_TAG, FIRST_POD_TAG, GANGS_TAG, KEY_TAG
from .ids import parse_pod_uid
from .nodes import CLUSTER_KEY
from .work_queue import NameIndex, WorkQueue

_PAUSED_DETAIL = "the service is paused"


async def get_unpaused_cluster(client: AsyncClient) -> ClusterInfo:
    """Raise the `paused` error during a pause, even if the client's token is not suspended."""
    cluster = await client.cluster()
    if cluster.paused:
        raise UnavailableError(_PAUSED_DETAIL, "paused")
    return cluster


class CachedApplication(Struct, gc=False):
    """A Clew application that the controller submitted."""

    id: str
    key: str
    first_pod_uid: str | None
    task_groups: str
    # It was forced into the recovery queue to adopt bound pods, so pending pods must not join it.
    is_recovered: bool


class CachedContainer(Struct, eq=False, gc=False):
    """The Clew container that represents a pod."""

    id: str
    application: str
    resources: Resources
    gang: str | None
    # A reserved container counts as pending, with no node.
    state: str = "pending"
    node: str | None = None
    is_started: bool = False
    deadline: str | None = None
    # Why the allocation failed the pre-bind check, if it did.
    invalid_reason: str | None = None

    @property
    def must_be_evicted(self) -> bool:
        return self.state in ("preempting", "stopping")


class ClewCache:
    """Caches nodes, applications and containers, and enqueues the keys that change."""

    def __init__(self, client: AsyncClient, cluster_id: str, work_queue: WorkQueue) -> None:
        self._client, self._cluster_id, self._work_queue = client, cluster_id, work_queue
        self._cluster_taint = Taint(CLUSTER_KEY, cluster_id)
        self.nodes: dict[str, NodeSpec] = {}
        # Clew nodes that do not belong to this Kubernetes cluster.
        self.unmanaged_nodes: set[str] = set()
        # Foreign allocations by pod uid: the node, the key and the spec.
        self.foreign: dict[str, tuple[str, str, ForeignSpec]] = {}
        self.applications: dict[str, CachedApplication] = {}
        self._containers: dict[str, CachedContainer] = {}
        self._containers_by_pod: NameIndex[str] = NameIndex()
        self._applications_by_key: NameIndex[str] = NameIndex()
        # The uids of pods whose container a Clew user cancelled before it was bound.
        self.cancelled_pods: set[str] = set()
        # Containers on this cluster's nodes that represent no pod, and are being stopped or
        # preempted.
        self.non_pod_containers: set[str] = set()
        # Incremented when a pending reason changes, and when the queue configuration does.
        self.reasons_version = self.config_version = 0
        self._incarnation, self._position = "", 0
        self._position_changed = asyncio.Event()

    def get_pod_containers(self, uid: str) -> list[CachedContainer]:
        return [self._containers[id] for id in self._containers_by_pod[uid]]

    def find_application(self, key: str, *, running: bool = False) -> CachedApplication | None:
        """Return the application that a pod with `key` joins. `running` allows a recovered one."""
        applications = (self.applications[id] for id in self._applications_by_key[key])
        return next(
            (
                application
                for application in applications
                if running or not application.is_recovered
            ),
            None,
        )

    async def load_state(self) -> None:
        """List Clew's state.

        The lists are not an atomic snapshot. Replaying the events since the position at which they
        started makes the cache consistent.
        """
        client = self._client
        self._incarnation = (await get_unpaused_cluster(client)).incarnation
        self._position = client.position
        async for node in client.nodes():
            self._put_node(
                node.id,
                node.capacity,
                node.labels,
                node.partition or "",
                node.taints,
                node.confirms,
            )
            for allocation in node.foreign:
                self._put_foreign(
                    node.id,
                    allocation.key,
                    allocation.resources,
                    allocation.static,
                    allocation.ports,
                )
        async for application in client.applications():
            self._put_application(
                application.id, application.by_admin, application.tags, application.queue
            )
            if application.stopping:
                self._close_application(application.id)
        async for container in client.containers():
            self._put_container(
                CachedContainer(
                    container.id, container.application, container.resources, container.gang
                )
            )
            if container.allocated_at:
                self._set_container_state(
                    container.id,
                    container.state,
                    container.node,
                    container.deadline,
                    started=bool(container.started_at),
                )
        if (await get_unpaused_cluster(client)).incarnation != self._incarnation:
            raise GoneError("the log was restored while its state was being listed")

    async def follow_events(self) -> None:
        after = cast(int, f"{self._incarnation}:{self._position}")
        async with aclosing(self._client.follow(after=after)) as events:
            async for event in events:
                self._apply_event(event)
                self._position = event["position"]
                self._position_changed.set()

    async def wait_for_sync(self) -> None:
        """Wait until the cache reflects every write that the service has acknowledged."""
        await self._client.whoami()
        position = self._client.position
        while self._position < position:
            self._position_changed.clear()
            await self._position_changed.wait()

    def _apply_event(self, event: PublicEvent) -> None:
        category, _, action = event["type"].partition(".")
        if category == "container":
            self._apply_container_event(action, event)
        elif category == "application":
            self._apply_application_event(action, event)
        elif category == "node":
            self._apply_node_event(action, event)
        elif category == "foreign":
            self._apply_foreign_event(action, event)
        elif event["type"] == "service.paused":
            raise UnavailableError(_PAUSED_DETAIL, "paused")
        elif category == "request":
            self.reasons_version += 1
        elif category == "config":
            self.config_version += 1
            self._work_queue.has_work.set()

    def _apply_container_event(self, action: str, event: PublicEvent) -> None:
        id, node = event["container"], event.get("node")
        if action in ("requested", "adopted"):
            gang = event.get("gang")
            self._put_container(CachedContainer(id, event["application"], event["resources"], gang))
        if action in ("allocated", "adopted", "spared"):
            self._set_container_state(id, "allocated", node, started=action == "adopted")
        elif action in ("preempting", "stopping"):
            self._set_container_state(id, action, node, event["deadline"])
        elif action in ("reserved", "unreserved"):
            self.reasons_version += 1
        elif action == "resized" and id in self._containers:
            self._containers[id].resources = event["resources"]
            self._work_queue.add_pod(parse_pod_uid(id) or "")
        elif action == "started" and id in self._containers:
            self._containers[id].is_started = True
        elif action in ("released", "preempted", "lost") and id in self._containers:
            container, uid = self._containers.pop(id), parse_pod_uid(id) or ""
            self._containers_by_pod.discard(uid, id)
            # The controller's releases always have a message, so this one is a user's.
            if action == "released" and not (container.node or event.get("message")):
                self.cancelled_pods.add(uid)
            self._work_queue.add_pod(uid)

    def _put_container(self, container: CachedContainer) -> None:
        if container.application in self.applications and (uid := parse_pod_uid(container.id)):
            self._containers[container.id] = container
            self.non_pod_containers.discard(container.id)
            self._containers_by_pod.add(uid, container.id)
            self._work_queue.add_pod(uid)

    def _set_container_state(
        self,
        id: str,
        state: str,
        node: str | None,
        deadline: str | None = None,
        *,
        started: bool = False,
    ) -> None:
        if container := self._containers.get(id):
            container.state = "allocated" if state == "running" else state
            container.node, container.deadline = node, deadline
            container.is_started |= started
            self._work_queue.add_pod(parse_pod_uid(id) or "")
        elif deadline and node in self.nodes:
            self.non_pod_containers.add(id)
            self._work_queue.has_work.set()

    def _apply_application_event(self, action: str, event: PublicEvent) -> None:
        id = event.get("application", "")
        if action == "submitted":
            self._put_application(id, event["by_admin"], event["tags"], event["queue"])
        elif action == "moved" and id in self.applications:
            self.applications[id].is_recovered = False
        elif action in ("stopping", "ended"):
            self._close_application(id)
            if action == "ended":
                self.applications.pop(id, None)

    def _put_application(self, id: str, by_admin: bool, tags: dict[str, str], queue: str) -> None:
        # Any user can copy the tags, so `by_admin` is required before an application may affect
        # pods.
        if by_admin and tags.get(CLUSTER_TAG) == self._cluster_id:
            key, first_pod_uid, gangs = (
                tags.get(KEY_TAG, ""),
                tags.get(FIRST_POD_TAG),
                tags.get(GANGS_TAG),
            )
            self.applications[id] = CachedApplication(
                id, key, first_pod_uid, gangs or "", queue == RECOVERY_QUEUE
            )
            self._applications_by_key.add(key, id)

    def _close_application(self, id: str) -> None:
        """Stop new pods from joining the application `id`."""
        if application := self.applications.get(id):
            self._applications_by_key.discard(application.key, id)

    def _apply_node_event(self, action: str, event: PublicEvent) -> None:
        id = event["node"]
        if action == "registered":
            taints = msgspec.convert(event["taints"], tuple[Taint, ...])
            capacity, labels, partition = event["capacity"], event["labels"], event["partition"]
            self._put_node(id, capacity, labels, partition, taints, event["confirms"])
        elif action == "removed":
            self.nodes.pop(id, None)
            self.unmanaged_nodes.discard(id)
            self._work_queue.add_node(id)

    def _put_node(
        self,
        id: str,
        capacity: Resources,
        labels: dict[str, str],
        partition: str,
        taints: tuple[Taint, ...],
        confirms: bool,
    ) -> None:
        if self._cluster_taint in taints:
            self.nodes[id] = NodeSpec(id, {**capacity}, labels, partition, taints, confirms)
        else:
            self.nodes.pop(id, None)
            self.unmanaged_nodes.add(id)
        self._work_queue.add_node(id)

    def _apply_foreign_event(self, action: str, event: PublicEvent) -> None:
        node, key = event["node"], event["key"]
        if action != "removed":
            self._put_foreign(node, key, event["resources"], event["static"], tuple(event["ports"]))
        elif (uid := parse_pod_uid(key)) and self.foreign.get(uid, ())[:2] == (node, key):
            del self.foreign[uid]
            self._work_queue.add_pod(uid)

    def _put_foreign(
        self,
        node: str,
        key: str,
        resources: Mapping[str, float],
        static: bool,
        ports: tuple[int, ...],
    ) -> None:
        if node in self.nodes and (uid := parse_pod_uid(key)):
            self.foreign[uid] = (node, key, ForeignSpec({**resources}, static, ports))
            self._work_queue.add_pod(uid)

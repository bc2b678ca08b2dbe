"""Compares pods and nodes with Clew's state. It is level-triggered, and performs no I/O."""

import logging
from collections.abc import Collection, Iterable
from itertools import islice

from ..wire.quantities import Quantity
from ..wire.requests import AdoptionSpec, ForeignReport, ForeignSpec
from . import ids
from .applications import is_preemptible, parse_gang_sizes, resolve_identity
from .binder import Binder
from .clew_cache import CachedContainer, ClewCache
from .constraints import PodBlockedError
from .kube_cache import KubeCache
from .nodes import build_node_spec, build_unschedulable_spec
from .objects import KubeNode, Pod, TaskGroupKey
from .plan import PendingCondition, PodAdoption, ReconcilePlan, ReleaseOptions
from .pod_backoff import PodBackoff
from .pod_requests import PodRequest, build_pod_request
from .resources import compute_pod_resources, get_host_ports
from .settings import ControllerSettings
from .volumes import count_attachments
from .work_queue import WorkQueue

logger = logging.getLogger("clew.kubernetes")

# Limited so that binding starts while a large burst of pods is still being submitted.
_MAX_NEW_PODS_PER_CYCLE = 250
_STANDARD_RESOURCES = ("cpu", "memory", "gpu", "pods")

_CANCELLED_CONDITION = PendingCondition(
    "Cancelled", "its container was cancelled in Clew", is_final=True
)


def _get_creation_order(pod: Pod) -> tuple[str, int, str]:
    """Return a sort key. Timestamps are whole seconds, so the resource version breaks ties."""
    version = pod.metadata.resource_version
    return pod.metadata.creation_timestamp or "", len(version), version


class Reconciler:
    """Builds a `ReconcilePlan` from the two caches, for the keys in the work queue."""

    def __init__(
        self,
        kube_cache: KubeCache,
        clew_cache: ClewCache,
        binder: Binder,
        pod_backoff: PodBackoff,
        settings: ControllerSettings,
    ) -> None:
        self._kube_cache, self._clew_cache, self._binder = kube_cache, clew_cache, binder
        self._pod_backoff, self._settings = pod_backoff, settings
        # An ordered set of the uids of pending pods that have no container yet, oldest first.
        self.unsubmitted_pods: dict[str, None] = {}
        # The last request built for each pending pod, by uid.
        self._request_cache: dict[str, PodRequest] = {}
        # Task groups with pods that are blocked until other members exist or start.
        self._incomplete_groups: set[TaskGroupKey] = set()
        self._plan = ReconcilePlan()

    def build_plan(self, work_queue: WorkQueue) -> ReconcilePlan:
        """Drain `work_queue`, and return the actions that reconcile its keys."""
        self._plan = plan = ReconcilePlan()
        for name in sorted(work_queue.nodes):
            self._reconcile_node(name, work_queue)
        active_pods: list[Pod] = []
        for uid in work_queue.pods:
            pod = self._kube_cache.pods.get(uid)
            if pod and not pod.has_ended:
                active_pods.append(pod)
            else:
                self._reconcile_ended_pod(uid, pod or work_queue.deleted_pods.get(uid))
        for pod in sorted(active_pods, key=_get_creation_order):
            self._reconcile_active_pod(pod, work_queue)
        for group in sorted(work_queue.groups):
            self._reconcile_task_group(group)
        for uid in list(islice(self.unsubmitted_pods, _MAX_NEW_PODS_PER_CYCLE)):
            del self.unsubmitted_pods[uid]
            self._reconcile_single_pod(self._kube_cache.pods[uid])
        plan.reconciled_pods.update(work_queue.pods)
        work_queue.nodes.clear()
        work_queue.pods.clear()
        work_queue.groups.clear()
        work_queue.deleted_pods.clear()
        return plan

    def _reconcile_node(self, name: str, work_queue: WorkQueue) -> None:
        plan = self._plan
        node, cached = self._kube_cache.nodes.get(name), self._clew_cache.nodes.get(name)
        if node is None:
            if cached:
                plan.nodes_to_remove.append(name)
        elif name in self._clew_cache.unmanaged_nodes:
            logger.warning("node %s is ignored: Clew has another node with that id", name)
        elif (spec := build_node_spec(node, self._kube_cache, self._settings.partition)) != cached:
            plan.nodes_to_register.append(spec)
            if cached is None and (pods := self._kube_cache.pods_by_node[name]):
                # Keep the node unschedulable until Clew has recorded the pods that are bound to it.
                plan.unschedulable_nodes.append(build_unschedulable_spec(spec))
                work_queue.pods.update(dict.fromkeys(pods))

    def _reconcile_active_pod(self, pod: Pod, work_queue: WorkQueue) -> None:
        """Reconcile a pod that exists and has not ended, or defer it to its task group."""
        metadata = pod.metadata
        if pod.spec.node_name:
            self._reconcile_bound_pod(pod, work_queue)
            if (group := pod.task_group_key) and group in self._incomplete_groups:
                work_queue.groups.add(group)
        elif not (pod.is_pending and self._kube_cache.is_responsible_for(pod)):
            self._reconcile_ended_pod(metadata.uid, None)
        elif group := pod.task_group_key:
            self.unsubmitted_pods.pop(metadata.uid, None)
            work_queue.groups.add(group)
        elif self._clew_cache.get_pod_containers(metadata.uid):
            self.unsubmitted_pods.pop(metadata.uid, None)
            self._reconcile_single_pod(pod)
        else:
            self.unsubmitted_pods[metadata.uid] = None

    def _clear_pending_state(self, uid: str) -> None:
        self.unsubmitted_pods.pop(uid, None)
        self._request_cache.pop(uid, None)
        self._binder.forget_pod(uid)
        self._clew_cache.cancelled_pods.discard(uid)

    def _reconcile_ended_pod(self, uid: str, pod: Pod | None) -> None:
        """Release everything that Clew has for `uid`. `pod` is its final state, if known."""
        self._clear_pending_state(uid)
        self._pod_backoff.forget_pod(uid)
        if containers := self._clew_cache.get_pod_containers(uid):
            self._plan.add_releases(containers, _build_release_options(pod))
        self._remove_foreign(uid)

    def _remove_foreign(self, uid: str) -> None:
        if cached := self._clew_cache.foreign.get(uid):
            self._plan.foreign_to_remove.append(ForeignReport(*cached[:2]))

    def _reconcile_bound_pod(self, pod: Pod, work_queue: WorkQueue) -> None:
        """Make Clew account for `pod`: by its container, an adoption or a foreign allocation."""
        plan, uid, name = self._plan, pod.metadata.uid, pod.spec.node_name
        self._clear_pending_state(uid)
        node = self._kube_cache.nodes.get(name)
        containers = self._clew_cache.get_pod_containers(uid)
        if node is None or name in self._clew_cache.unmanaged_nodes:
            plan.add_releases(
                [c for c in containers if c.node != name],
                ReleaseOptions("its pod is bound to another node"),
            )
            return
        request = compute_pod_resources(pod)
        volumes = count_attachments(pod, self._kube_cache)
        charged = _filter_node_resources(node, request) | volumes
        request |= volumes
        matching = (c for c in containers if c.node == name and c.resources in (request, charged))
        is_responsible = self._kube_cache.is_responsible_for(pod)
        if is_responsible and (container := next(matching, None)):
            containers.remove(container)
            self._remove_foreign(uid)
            self._sync_container_state(pod, container)
        elif is_responsible and not self._pod_backoff.get_active_entry(uid, ""):
            plan.adoptions.append(self._build_adoption(pod, charged))
            work_queue.stale_nodes.add(name)
            # The outdated containers are released only after the adoption has succeeded.
            return
        else:
            is_static = any(owner.kind == "Node" for owner in pod.metadata.owner_references)
            desired = (
                name,
                ids.build_foreign_key(pod),
                ForeignSpec(charged, is_static, get_host_ports(pod)),
            )
            if self._clew_cache.foreign.get(uid) != desired:
                plan.foreign_to_put.append(ForeignReport(*desired))
                work_queue.stale_nodes.add(name)
        plan.add_releases(
            containers,
            ReleaseOptions("another allocation now accounts for its pod", signalled=False),
        )

    def _sync_container_state(self, pod: Pod, container: CachedContainer) -> None:
        """Report the start of `pod` to Clew, and evict it if Clew is ending `container`."""
        if pod.status.phase == "Running" and not container.is_started:
            self._plan.containers_to_start.append(container.id)
        if container.must_be_evicted and not pod.metadata.deletion_timestamp:
            self._plan.evictions[pod.metadata.uid] = container

    def _build_adoption(self, pod: Pod, resources: dict[str, Quantity]) -> PodAdoption:
        group = pod.metadata.annotations.task_group
        spec = AdoptionSpec(
            id=ids.generate_container_id(pod),
            application="",
            node=pod.spec.node_name,
            resources=resources,
            priority=pod.spec.priority,
            privileged=False,
            gang=_build_gang_name(group) if group else None,
            preemptible=is_preemptible(pod, self._kube_cache),
            requeue=False,
            ports=get_host_ports(pod),
        )
        return PodAdoption(
            pod, resolve_identity(pod, self._kube_cache, self._settings.trust_user_info), spec
        )

    def _reconcile_single_pod(self, pod: Pod) -> None:
        if pod_request := self._resolve_request(pod):
            self._reconcile_unit([pod_request])

    def _resolve_request(self, pod: Pod) -> PodRequest | None:
        """Return the request of a pending pod, or None if it is assumed, blocked or backing off."""
        uid = pod.metadata.uid
        self._plan.reconciled_pods.add(uid)
        if self._binder.is_assumed(uid):
            return None
        if any(
            container.state == "stopping" for container in self._clew_cache.get_pod_containers(uid)
        ):
            self._clew_cache.cancelled_pods.add(uid)
        if uid in self._clew_cache.cancelled_pods:
            return self._block_pod(uid, _CANCELLED_CONDITION)
        pod_request = self._request_cache.get(uid)
        if not (
            pod_request
            and pod_request.pod is pod
            and pod_request.revision == self._kube_cache.revision
        ):
            try:
                pod_request = self._request_cache[uid] = build_pod_request(
                    pod, self._kube_cache, self._settings
                )
            except PodBlockedError as error:
                return self._block_pod(uid, PendingCondition(error.reason, str(error)))
        if backoff_entry := self._pod_backoff.get_active_entry(uid, pod_request.spec_hash):
            return self._block_pod(
                uid, PendingCondition(backoff_entry.reason, backoff_entry.message)
            )
        return pod_request

    def _block_pod(self, uid: str, condition: PendingCondition) -> None:
        """Set `condition` on the pod `uid`, and release its containers."""
        self._plan.conditions[uid] = condition
        self._plan.add_releases(
            self._clew_cache.get_pod_containers(uid),
            ReleaseOptions(condition.message or condition.reason),
        )

    def _reconcile_unit(self, pod_requests: list[PodRequest], gang: str | None = None) -> None:
        """Reconcile a single pod or a whole gang.

        Submit the unit if it has no containers. If any container is missing or outdated, release
        all of them, so that a later cycle resubmits the unit. Otherwise bind the allocated ones.
        """
        plan = self._plan
        containers_by_uid = {
            pod_request.uid: self._clew_cache.get_pod_containers(pod_request.uid)
            for pod_request in pod_requests
        }
        if not any(containers_by_uid.values()):
            for pod_request in pod_requests:
                pod_request.spec.gang = gang
            plan.request_units.append(pod_requests)
        elif mismatch := next(
            filter(None, (self._find_mismatch(r, containers_by_uid[r.uid]) for r in pod_requests)),
            None,
        ):
            for containers in containers_by_uid.values():
                plan.add_releases(containers, ReleaseOptions(mismatch))
        else:
            for uid, (container, *duplicates) in containers_by_uid.items():
                (plan.bindings if container.node else plan.pending)[uid] = container
                plan.add_releases(duplicates, ReleaseOptions("its pod has another container"))

    def _find_mismatch(
        self, pod_request: PodRequest, containers: list[CachedContainer]
    ) -> str | None:
        """Return why `containers` do not satisfy `pod_request`, or None if the first one does."""
        if not containers:
            return "its gang has changed"
        container = containers[0]
        if ids.parse_spec_hash(container.id) != pod_request.spec_hash:
            return "its pod's request has changed"
        if container.must_be_evicted:
            return "it was preempted before its pod was bound"
        return (
            container.invalid_reason
            and f"its allocation failed the pre-bind check: {container.invalid_reason}"
        )

    def _reconcile_task_group(self, group: TaskGroupKey) -> None:
        """Reconcile `group`, which forms several gangs only if its pods differ in user or queue."""
        self._incomplete_groups.discard(group)
        if not self._kube_cache.pending_by_group[group]:
            return
        pods = (self._kube_cache.pods[uid] for uid in self._kube_cache.pods_by_group[group])
        by_key: dict[str, list[Pod]] = {}
        for pod in sorted(pods, key=lambda pod: (_get_creation_order(pod)[0], pod.metadata.name)):
            key = resolve_identity(pod, self._kube_cache, self._settings.trust_user_info).key
            by_key.setdefault(key, []).append(pod)
        for key, members in by_key.items():
            if any(pod.is_pending for pod in members):
                self._reconcile_gang(key, group[-1], members)

    def _reconcile_gang(self, key: str, group: str, members: list[Pod]) -> None:
        """Submit the first `minMember` pods as one gang, and block the others until it starts.

        After the start, pods are submitted singly, and join the gang while it has vacancies.
        """
        pod_requests = [
            pod_request
            for pod in members
            if pod.is_pending and (pod_request := self._resolve_request(pod))
        ]
        try:
            size = self._get_gang_size(key, group, members)
        except PodBlockedError as error:
            return self._block_pods(pod_requests, PendingCondition(error.reason, str(error)))
        gang = _build_gang_name(group)
        if started_count := self._count_started(members):
            vacancy_count = size - started_count - sum(map(self._is_in_gang, pod_requests))
            for pod_request in pod_requests:
                if vacancy_count > 0 and not self._clew_cache.get_pod_containers(pod_request.uid):
                    vacancy_count -= 1
                    self._reconcile_unit([pod_request], gang)
                else:
                    self._reconcile_unit([pod_request])
            return None
        size = max(1, size - _count_completed(members, pod_requests))
        if len(pod_requests) < size:
            message = (
                f"task group {group!r} has {len(pod_requests)} of the {size} pods that it needs"
            )
            return self._block_pods(pod_requests, PendingCondition("WaitingForGang", message))
        pod_requests.sort(key=self._is_in_gang, reverse=True)
        self._reconcile_unit(pod_requests[:size], gang)
        message = f"it waits for the first {size} pods of task group {group!r} to start"
        return self._block_pods(pod_requests[size:], PendingCondition("WaitingForGang", message))

    def _block_pods(self, pod_requests: Iterable[PodRequest], condition: PendingCondition) -> None:
        for pod_request in pod_requests:
            self._block_pod(pod_request.uid, condition)
            if group := pod_request.pod.task_group_key:
                self._incomplete_groups.add(group)

    def _is_in_gang(self, pod_request: PodRequest) -> bool:
        return any(
            container.gang for container in self._clew_cache.get_pod_containers(pod_request.uid)
        )

    def _count_started(self, members: list[Pod]) -> int:
        return sum(
            bool(pod.spec.node_name or self._binder.is_assumed(pod.metadata.uid))
            for pod in members
            if not (pod.has_ended or pod.metadata.deletion_timestamp)
        )

    def _get_gang_size(self, key: str, group: str, members: list[Pod]) -> int:
        """Return `minMember` from the annotation of a member or of the application's first pod."""
        annotations = [pod.metadata.annotations.task_groups for pod in members if not pod.has_ended]
        if application := self._clew_cache.find_application(key, running=True):
            annotations.append(application.task_groups)
        for annotation in annotations:
            if size := parse_gang_sizes(annotation).get(group):
                return size
        raise PodBlockedError("InvalidTaskGroups", f"no task-groups annotation defines {group!r}")


def _build_gang_name(group: str) -> str:
    return f"group:{ids.sanitize_name(group)}"


def _count_completed(members: Collection[Pod], pod_requests: list[PodRequest]) -> int:
    """Count the members that have succeeded, and that their Job will therefore not recreate."""
    owners = {pod_request.pod.controller for pod_request in pod_requests} - {None}
    return sum(pod.status.phase == "Succeeded" and pod.controller in owners for pod in members)


def _filter_node_resources(node: KubeNode, request: dict[str, Quantity]) -> dict[str, Quantity]:
    """Drop the extended resources that `node` lacks.

    They consume nothing on it, and Clew limits the number of distinct resource names.
    """
    allocatable = node.status.allocatable
    return {
        name: amount
        for name, amount in request.items()
        if name in _STANDARD_RESOURCES or name in allocatable
    }


def _build_release_options(pod: Pod | None) -> ReleaseOptions:
    was_deleted = bool(pod and pod.metadata.deletion_timestamp)
    if pod and pod.status.phase == "Succeeded":
        return ReleaseOptions("its pod succeeded", 0, signalled=was_deleted, cancelled=False)
    if pod and pod.status.phase == "Failed":
        statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
        code = next(filter(None, (status.state.terminated.exit_code for status in statuses)), 1)
        return ReleaseOptions("its pod failed", code, signalled=was_deleted, cancelled=was_deleted)
    return ReleaseOptions("its pod was deleted")

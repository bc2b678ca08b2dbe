"""The informer cache of Kubernetes objects, and the handlers that enqueue affected keys."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import replace

from .informer import Informer, get_namespaced_name
from .kube_client import KubeClient
from .objects import (
    CsiNode,
    KubeNode,
    KubeObject,
    PersistentVolume,
    PersistentVolumeClaim,
    Pod,
    TaskGroupKey,
)
from .work_queue import NameIndex, WorkQueue

K = TypeVar("K")

Label = tuple[str, str]
# A pseudo-label that every pod is indexed under.
_WILDCARD_LABEL: Label = ("", "")


class KubeCache:
    """Caches and indexes the objects that scheduling depends on."""

    def __init__(self, kube_client: KubeClient, scheduler_name: str, work_queue: WorkQueue) -> None:
        self.scheduler_name, self._work_queue = scheduler_name, work_queue
        classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
        self._informers: list[Informer[Any]] = [
            Informer(kube_client, "/api/v1/namespaces", KubeObject, self._on_namespace_change),
            Informer(kube_client, classes, KubeObject, self._on_priority_class_change),
            Informer(
                kube_client, "/api/v1/persistentvolumes", PersistentVolume, self._on_volume_change
            ),
            Informer(
                kube_client,
                "/api/v1/persistentvolumeclaims",
                PersistentVolumeClaim,
                self._on_claim_change,
            ),
            Informer(
                kube_client, "/apis/storage.k8s.io/v1/csinodes", CsiNode, self._on_csi_node_change
            ),
            Informer(kube_client, "/api/v1/nodes", KubeNode, self._on_node_change),
            Informer(kube_client, "/api/v1/pods", Pod, self._on_pod_change, attrgetter("uid")),
        ]
        self._synced_events = [informer.synced for informer in self._informers]
        self.namespaces: dict[str, KubeObject] = self._informers[0].items
        self.priority_classes: dict[str, KubeObject] = self._informers[1].items
        self.volumes: dict[str, PersistentVolume] = self._informers[2].items
        self.claims: dict[str, PersistentVolumeClaim] = self._informers[3].items
        self.csi_nodes: dict[str, CsiNode] = self._informers[4].items
        # The number of nodes that have each CSI driver.
        self.csi_driver_counts = Counter[str]()
        self.nodes: dict[str, KubeNode] = self._informers[5].items
        # Keyed by uid. The pod indexes below also contain uids.
        self.pods: dict[str, Pod] = self._informers[6].items
        self.pods_by_node: NameIndex[str] = NameIndex()
        # This and the `pending` indexes contain only the pods of this scheduler.
        self.pods_by_group: NameIndex[TaskGroupKey] = NameIndex()
        self.pending_by_group: NameIndex[TaskGroupKey] = NameIndex()
        self._pending_by_namespace: NameIndex[str] = NameIndex()
        self._pending_by_priority_class: NameIndex[str] = NameIndex()
        self._pending_by_claim: NameIndex[str] = NameIndex()
        self._pending_by_label: NameIndex[Label] = NameIndex()
        # Bound pods, by a label that their required anti-affinity may select.
        self._anti_affinity_by_label: NameIndex[Label] = NameIndex()
        self._claims_by_volume: NameIndex[str] = NameIndex()
        # Incremented by each change that could alter an unchanged pod's request, to invalidate
        # cached requests.
        self.revision = 0

    @property
    def cluster_id(self) -> str:
        """The uid of the kube-system namespace, since Kubernetes has no cluster id."""
        return self.namespaces["kube-system"].metadata.uid

    @property
    def is_synced(self) -> bool:
        return all(map(asyncio.Event.is_set, self._synced_events))

    async def wait_for_sync(self) -> None:
        for synced in self._synced_events:
            await synced.wait()

    async def list_objects(self) -> None:
        for informer in self._informers:
            await informer.list_objects()

    async def run_informers(self) -> None:
        await asyncio.gather(*(informer.run() for informer in self._informers))

    def is_responsible_for(self, pod: Pod) -> bool:
        return pod.spec.scheduler_name == self.scheduler_name

    def find_anti_affinity_candidates(self, pod: Pod) -> list[Pod]:
        """Return a superset of the bound pods whose required anti-affinity selects `pod`."""
        uids = {uid for label in _list_labels(pod) for uid in self._anti_affinity_by_label[label]}
        return [self.pods[uid] for uid in uids]

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        pod, work_queue = new or old, self._work_queue
        assert pod
        if old and new and _is_condition_only_update(old, new):
            return
        if old:
            self._update_indexes(old, is_present=False)
        if new:
            self._update_indexes(new, is_present=True)
        else:
            work_queue.deleted_pods[pod.metadata.uid] = pod
        if pod.spec.affinity.pod_anti_affinity.required and _is_on_node(old) != _is_on_node(new):
            self._invalidate_anti_affinity_targets(pod)
        if self.is_responsible_for(pod) and (pod.task_group_key or (old and old.task_group_key)):
            before, after = _get_membership(old), _get_membership(new)
            if before != after:
                work_queue.groups.update(group for group, *_ in (before, after) if group)
        if new and _is_on_node(new):
            # A pod that was pending for this scheduler is on the node that Clew allocated, so Clew
            # already accounts for it.
            is_expected = old and old.is_pending and self.is_responsible_for(old)
            if not (is_expected or (old and old.spec == new.spec)):
                work_queue.stale_nodes.add(new.spec.node_name)
        work_queue.add_pod(pod.metadata.uid)

    def _update_indexes(self, pod: Pod, *, is_present: bool) -> None:
        for index, key in self._list_index_keys(pod):
            index.set_membership(key, pod.metadata.uid, is_present)

    def _list_index_keys(self, pod: Pod) -> Iterator[tuple[NameIndex[Any], object]]:
        if _is_on_node(pod):
            yield self.pods_by_node, pod.spec.node_name
            for label in _list_anti_affinity_labels(pod):
                yield self._anti_affinity_by_label, label
        if not self.is_responsible_for(pod):
            return
        if group := pod.task_group_key:
            yield self.pods_by_group, group
        if pod.is_pending:
            if group:
                yield self.pending_by_group, group
            yield self._pending_by_namespace, pod.metadata.namespace
            if pod.spec.priority_class_name:
                yield self._pending_by_priority_class, pod.spec.priority_class_name
            for claim in pod.claim_keys:
                yield self._pending_by_claim, claim
            for label in _list_labels(pod):
                yield self._pending_by_label, label

    def _invalidate_pods(self, index: NameIndex[K], key: K) -> None:
        """Invalidate all cached requests, and enqueue the pods under `key` in `index`."""
        self.revision += 1
        self._work_queue.add_pods(index[key])

    def _invalidate_anti_affinity_targets(self, pod: Pod) -> None:
        for label in _list_anti_affinity_labels(pod):
            self._invalidate_pods(self._pending_by_label, label)

    def _on_node_change(self, old: KubeNode | None, new: KubeNode | None) -> None:
        if old and new and _get_scheduling_fields(old) == _get_scheduling_fields(new):
            return
        name = _get_object_key(old, new)
        self._enqueue_node_and_pods(name)
        for uid in self.pods_by_node[name]:
            self._invalidate_anti_affinity_targets(self.pods[uid])

    def _enqueue_node_and_pods(self, name: str) -> None:
        self._work_queue.add_node(name)
        self._work_queue.add_pods(self.pods_by_node[name])

    def _on_csi_node_change(self, old: CsiNode | None, new: CsiNode | None) -> None:
        before = set(+self.csi_driver_counts)
        if old:
            self.csi_driver_counts.subtract(driver.name for driver in old.spec.drivers or ())
        if new:
            self.csi_driver_counts.update(driver.name for driver in new.spec.drivers or ())
        self._enqueue_node_and_pods(_get_object_key(old, new))
        if set(+self.csi_driver_counts) != before:
            self._invalidate_pods(self._pending_by_label, _WILDCARD_LABEL)

    def _on_claim_change(
        self, old: PersistentVolumeClaim | None, new: PersistentVolumeClaim | None
    ) -> None:
        name = _get_object_key(old, new)
        if old:
            self._claims_by_volume.discard(old.spec.volume_name, name)
        if new:
            self._claims_by_volume.add(new.spec.volume_name, name)
        self._invalidate_pods(self._pending_by_claim, name)

    def _on_volume_change(self, old: PersistentVolume | None, new: PersistentVolume | None) -> None:
        for claim in self._claims_by_volume[_get_object_key(old, new)]:
            self._invalidate_pods(self._pending_by_claim, claim)

    def _on_namespace_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        self._invalidate_pods(self._pending_by_namespace, _get_object_key(old, new))

    def _on_priority_class_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        self._invalidate_pods(self._pending_by_priority_class, _get_object_key(old, new))


def _get_object_key(old: KubeObject | None, new: KubeObject | None) -> str:
    item = new or old
    assert item
    return get_namespaced_name(item.metadata)


def _is_on_node(pod: Pod | None) -> bool:
    return bool(pod and pod.spec.node_name and not pod.has_ended)


def _is_condition_only_update(old: Pod, new: Pod) -> bool:
    """Return whether a pending pod has changed only in its conditions and resource version."""
    return (
        new.is_pending
        and old.spec == new.spec
        and replace(old.status, conditions=new.status.conditions) == new.status
        and replace(old.metadata, resource_version=new.metadata.resource_version) == new.metadata
    )


def _get_membership(pod: Pod | None) -> tuple[TaskGroupKey | None, bool, bool]:
    """Return the state of `pod` that its task group depends on, apart from its binding."""
    if pod is None:
        return None, False, False
    return pod.task_group_key, pod.has_ended, bool(pod.metadata.deletion_timestamp)


def _list_labels(pod: Pod) -> tuple[Label, ...]:
    return _WILDCARD_LABEL, *pod.metadata.labels.items()


def _list_anti_affinity_labels(pod: Pod) -> Iterator[Label]:
    """Yield labels such that every pod that the anti-affinity of `pod` selects has one of them."""
    for term in pod.spec.affinity.pod_anti_affinity.required:
        if selector := term.label_selector:
            conditions = [(key, (value,)) for key, value in selector.match_labels.items()]
            conditions += [
                (t.key, t.values) for t in selector.match_expressions if t.operator == "In"
            ]
            if conditions:
                key, values = conditions[0]
                yield from ((key, value) for value in values)
            else:
                yield _WILDCARD_LABEL


def _get_scheduling_fields(node: KubeNode) -> tuple[object, ...]:
    """Return the fields of `node` that affect scheduling, which heartbeats do not change."""
    return node.metadata.labels, node.spec, node.status

"""Binds pods to their allocated nodes, after Clew has rechecked the allocations."""

import asyncio
import logging
from collections import OrderedDict
from itertools import islice

import msgspec

from ..client import AsyncClient
from . import ids
from .clew_cache import CachedContainer
from .kube_cache import KubeCache
from .kube_client import KubeClient, KubernetesError
from .objects import Pod
from .plan import ReconcilePlan
from .pod_backoff import PodBackoff
from .status_updater import StatusUpdater
from .work_queue import WorkQueue

logger = logging.getLogger("clew.kubernetes")

# High concurrency lets etcd and the API server batch writes, which lowers the cost per bind.
MAX_CONCURRENT_BINDS = 128
# Enough to keep the workers busy during a slow reconcile cycle. A change to a checked pod or its
# node sends it back for another recheck.
_MAX_CHECKED_PODS = 1024
_RETRY_SECONDS = 1


class Binder:
    """Queues allocations for the pre-bind check, and posts Bindings from concurrent workers."""

    def __init__(
        self,
        kube_client: KubeClient,
        kube_cache: KubeCache,
        work_queue: WorkQueue,
        pod_backoff: PodBackoff,
        status_updater: StatusUpdater,
    ) -> None:
        self._kube_client, self._kube_cache, self._work_queue = kube_client, kube_cache, work_queue
        self._pod_backoff, self._status_updater = pod_backoff, status_updater
        # A pod's uid moves through these three in order. It is assumed, as in kube-scheduler, from
        # when its Binding is sent until the informer shows the result.
        self._allocated: dict[str, CachedContainer] = {}
        self._checked = OrderedDict[str, CachedContainer]()
        self._assumed: set[str] = set()
        self._has_checked_pods = asyncio.Event()

    def is_assumed(self, uid: str) -> bool:
        return uid in self._assumed

    def forget_pod(self, uid: str) -> None:
        self._assumed.discard(uid)

    def clear_queues(self) -> None:
        """Drop the queued allocations. Assumed pods stay assumed."""
        self._allocated.clear()
        self._checked.clear()

    def apply_plan(self, plan: ReconcilePlan, stale_nodes: set[str]) -> None:
        """Queue the bindings of `plan`, and schedule a recheck of the pods on `stale_nodes`."""
        for uid in plan.reconciled_pods:
            self._allocated.pop(uid, None)
            self._checked.pop(uid, None)
        if stale_nodes:
            for uid in [
                uid for uid, container in self._checked.items() if container.node in stale_nodes
            ]:
                self._allocated[uid] = self._checked.pop(uid)
        self._allocated |= plan.bindings

    async def recheck_allocations(self, client: AsyncClient) -> None:
        """Run the pre-bind check on a batch of allocations, including whole gangs.

        Call this only after the current cycle's plan has been applied to Clew.
        """
        if not self._allocated or len(self._checked) > _MAX_CHECKED_PODS // 2:
            return
        batch = dict(islice(self._allocated.items(), _MAX_CHECKED_PODS))
        if gangs := {_get_gang_key(container) for container in batch.values() if container.gang}:
            batch |= {
                uid: member
                for uid, member in self._allocated.items()
                if _get_gang_key(member) in gangs
            }
        container_ids = [container.id for container in batch.values()]
        invalid_reasons: dict[str, str] = {}
        for start in range(0, len(container_ids), 10_000):
            invalid_allocations = await client.recheck(container_ids[start : start + 10_000])
            invalid_reasons |= {invalid.id: invalid.reason for invalid in invalid_allocations}
        for container in batch.values():
            container.invalid_reason = invalid_reasons.get(container.id)
        invalid_gangs = {
            _get_gang_key(member)
            for member in batch.values()
            if member.gang and self._needs_revalidation(member)
        }
        for uid, container in batch.items():
            del self._allocated[uid]
            if container.invalid_reason or _get_gang_key(container) in invalid_gangs:
                self._work_queue.add_pod(uid)
            else:
                self._checked[uid] = container
        self._has_checked_pods.set()

    def _needs_revalidation(self, container: CachedContainer) -> bool:
        return bool(container.invalid_reason) or container.node in self._work_queue.stale_nodes

    async def run(self) -> None:
        await asyncio.gather(*(self._run_bind_worker() for _ in range(MAX_CONCURRENT_BINDS)))

    async def _run_bind_worker(self) -> None:
        work_queue = self._work_queue
        while True:
            while not self._checked:
                self._has_checked_pods.clear()
                await self._has_checked_pods.wait()
            uid, container = self._checked.popitem(last=False)
            if self._allocated and len(self._checked) <= _MAX_CHECKED_PODS // 2:
                work_queue.has_work.set()
            if (
                uid in work_queue.pods
                or self._needs_revalidation(container)
                or not self._kube_cache.is_synced
            ):
                work_queue.add_pod(uid)
            else:
                self._assumed.add(uid)
                await self._bind_pod(self._kube_cache.pods[uid], container)

    async def _bind_pod(self, pod: Pod, container: CachedContainer) -> None:
        metadata = pod.metadata
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": metadata.name, "uid": metadata.uid},
            "target": {"kind": "Node", "name": container.node},
        }
        self._status_updater.throttle_requests()
        try:
            await self._kube_client.send_request("POST", f"{pod.api_path}/binding", binding)
            self._status_updater.record_event(
                pod, "Scheduled", f"Assigned {pod.namespaced_name} to {container.node}"
            )
        except KubernetesError as error:
            logger.warning(
                "binding %s to %s: %s", pod.namespaced_name, container.node, error.detail
            )
            if await self._is_still_pending(pod):
                self._assumed.discard(metadata.uid)
                if error.is_outcome_unknown:
                    # The bind may still take effect, so keep the allocation and retry this node.
                    self._work_queue.add_pod(metadata.uid)
                else:
                    spec_hash = ids.parse_spec_hash(container.id)
                    self._pod_backoff.record_failure(
                        metadata.uid, spec_hash, "BindingRejected", error.detail
                    )

    async def _is_still_pending(self, pod: Pod) -> bool:
        """Ask the API server, because a bind that returned an error may have taken effect."""
        while self.is_assumed(pod.metadata.uid):
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                current_pod = msgspec.json.decode(
                    await self._kube_client.send_request("GET", pod.api_path), type=Pod
                )
            except KubernetesError:
                continue
            return current_pod.metadata.uid == pod.metadata.uid and current_pod.is_pending
        return False


def _get_gang_key(container: CachedContainer) -> tuple[str, str | None]:
    return container.application, container.gang

"""Evicts pods through the Eviction API, which respects PodDisruptionBudgets."""

import asyncio
import logging
import math
import time
from datetime import datetime

from ..client import AsyncClient
from .clew_cache import CachedContainer
from .kube_cache import KubeCache
from .kube_client import KubeClient, KubernetesError
from .objects import Pod
from .status_updater import StatusUpdater
from .work_queue import WorkQueue

logger = logging.getLogger("clew.kubernetes")

_MAX_CONCURRENT_EVICTIONS = 16
_RETRY_SECONDS = 5

_Victims = list[tuple[Pod, CachedContainer]]


class Evictor:
    """Evicts the pods of preempted or stopped containers, and reports refusals to Clew."""

    def __init__(
        self,
        kube_client: KubeClient,
        client: AsyncClient,
        kube_cache: KubeCache,
        work_queue: WorkQueue,
        status_updater: StatusUpdater,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._kube_client, self._client, self._kube_cache = kube_client, client, kube_cache
        self._work_queue, self._status_updater, self._tasks = work_queue, status_updater, tasks
        self._in_progress: set[str] = set()
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_EVICTIONS)

    def start_evictions(self, evictions: dict[str, CachedContainer]) -> None:
        """Start a task for each pod in `evictions`, or one for all the pods of a preempted gang."""
        units: dict[object, _Victims] = {}
        for uid, container in evictions.items():
            if uid not in self._in_progress:
                self._in_progress.add(uid)
                is_gang_preemption = container.gang and container.state == "preempting"
                unit = (container.application, container.gang) if is_gang_preemption else uid
                units.setdefault(unit, []).append((self._kube_cache.pods[uid], container))
        for victims in units.values():
            self._tasks.create_task(self._evict_unit(victims))

    async def _evict_unit(self, victims: _Victims) -> None:
        async with self._semaphore:
            # Evict no member of a gang unless a dry run succeeds for all of them.
            if len(victims) > 1 and await self._evict_until_refused(victims, dry_run=True):
                refused = victims
            else:
                refused = await self._evict_until_refused(victims, dry_run=False)
        if refused_ids := [
            container.id for _, container in refused if container.state == "preempting"
        ]:
            await self._client.refuse(refused_ids)
        # After this delay the informer shows the pods as terminating, or the eviction is retried.
        await asyncio.sleep(_RETRY_SECONDS)
        uids = [pod.metadata.uid for pod, _ in victims]
        self._in_progress.difference_update(uids)
        self._work_queue.add_pods(uids)

    async def _evict_until_refused(self, victims: _Victims, *, dry_run: bool) -> _Victims:
        """Evict `victims` in order. Return the first refused one and all after it."""
        for index, (pod, container) in enumerate(victims):
            try:
                await self._evict_pod(pod, container, dry_run)
            except KubernetesError as error:
                logger.warning("evicting %s: %s", pod.namespaced_name, error.detail)
                if not (error.is_outcome_unknown or error.http_status in (404, 409)):
                    return victims[index:]
        return []

    async def _evict_pod(self, pod: Pod, container: CachedContainer, dry_run: bool) -> None:
        options: dict[str, object] = {"preconditions": {"uid": pod.metadata.uid}}
        if dry_run:
            options["dryRun"] = ["All"]
        if container.deadline:
            remaining_seconds = datetime.fromisoformat(container.deadline).timestamp() - time.time()
            # A grace period of 0 would delete the pod object while its processes still run.
            pod_grace = pod.spec.termination_grace_period_seconds
            options["gracePeriodSeconds"] = min(pod_grace, max(1, math.ceil(remaining_seconds)))
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.metadata.name},
            "deleteOptions": options,
        }
        await self._kube_client.send_request("POST", f"{pod.api_path}/eviction", eviction)
        if not dry_run:
            reason = "Preempted" if container.state == "preempting" else "Stopped"
            self._status_updater.record_event(
                pod, reason, f"{reason} by Clew: clew explain {container.id}"
            )

"""Writes pods' PodScheduled conditions and Events, rate-limited so that binds take priority."""

import asyncio
import logging
import time
from collections import deque
from datetime import UTC, datetime

from ...events.pending_reason import PendingReason
from ..client import AsyncClient
from . import ids
from .clew_cache import CachedContainer, ClewCache
from .kube_cache import KubeCache
from .kube_client import KubeClient, KubernetesError
from .objects import Pod
from .plan import PendingCondition, ReconcilePlan

logger = logging.getLogger("clew.kubernetes")

# In seconds: the delay between requests while pods are being bound, the delay otherwise, and the
# interval between polls of pending reasons.
_THROTTLED_INTERVAL, _REQUEST_INTERVAL, _POLL_INTERVAL = 0.2, 0.005, 0.5
# Beyond this many unsent events, the oldest are dropped.
_MAX_QUEUED_EVENTS = 10_000
_MAX_MESSAGE_LENGTH = 1000
# More nodes would not help these, and an autoscaler reacts only to `Unschedulable`.
_QUOTA_REASONS = {reason.value for reason in PendingReason if reason.is_quota}


class StatusUpdater:
    """Fetches pending reasons from Clew, and writes queued conditions and events to Kubernetes."""

    def __init__(self, kube_client: KubeClient, kube_cache: KubeCache) -> None:
        self._kube_client, self._kube_cache = kube_client, kube_cache
        self._pending: dict[str, CachedContainer] = {}
        self._pods_without_reason: set[str] = set()
        self._conditions: dict[str, PendingCondition] = {}
        self._events: deque[tuple[Pod, str, str, str, float]] = deque(maxlen=_MAX_QUEUED_EVENTS)
        self._throttled_until = 0.0

    def apply_plan(self, plan: ReconcilePlan) -> None:
        for uid in plan.reconciled_pods:
            container = plan.pending.get(uid)
            if container is None:
                self._pending.pop(uid, None)
                self._conditions.pop(uid, None)
            elif self._pending.get(uid) is not container:
                self._pending[uid] = container
                self._pods_without_reason.add(uid)
                self._conditions.pop(uid, None)
        self._conditions |= plan.conditions

    def record_event(self, pod: Pod, reason: str, message: str, event_type: str = "Normal") -> None:
        self._events.append((pod, event_type, reason, message, time.time()))

    def throttle_requests(self) -> None:
        """Lower the request rate briefly, because a bind is in progress."""
        self._throttled_until = time.monotonic() + _POLL_INTERVAL

    async def _wait_for_rate_limit(self) -> None:
        await asyncio.sleep(
            _THROTTLED_INTERVAL if time.monotonic() < self._throttled_until else _REQUEST_INTERVAL
        )

    async def poll_pending_reasons(self, client: AsyncClient, clew_cache: ClewCache) -> None:
        """Fetch new or changed pending reasons, for one pod per equivalence class."""
        seen_version = clew_cache.reasons_version
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            uids = (
                set(self._pending)
                if seen_version != clew_cache.reasons_version
                else self._pods_without_reason
            )
            seen_version, self._pods_without_reason = clew_cache.reasons_version, set()
            equivalence_classes: dict[object, dict[str, CachedContainer]] = {}
            for uid in uids:
                if container := self._pending.get(uid):
                    class_key = (
                        container.application,
                        container.gang,
                        ids.parse_spec_hash(container.id),
                    )
                    equivalence_classes.setdefault(class_key, {})[uid] = container
            for equivalent in equivalence_classes.values():
                await self._fetch_pending_reason(client, equivalent)

    async def _fetch_pending_reason(
        self, client: AsyncClient, equivalent: dict[str, CachedContainer]
    ) -> None:
        representative = next(
            (c for uid, c in equivalent.items() if self._pending.get(uid) is c), None
        )
        if representative is None:
            return
        if pending_reason := (await client.container(representative.id)).waiting:
            reason = "QuotaExceeded" if pending_reason.code in _QUOTA_REASONS else "Unschedulable"
            prefix = (
                f"{pending_reason.code}, preempting:"
                if pending_reason.figures.get("preempting")
                else f"{pending_reason.code}:"
            )
            condition = PendingCondition(reason, f"{prefix} {pending_reason.summary}", prefix)
            self._conditions |= {
                uid: condition for uid, c in equivalent.items() if self._pending.get(uid) is c
            }
        else:
            self._pods_without_reason.update(equivalent)
        await self._wait_for_rate_limit()

    async def run(self) -> None:
        while True:
            while self._conditions:
                uid = next(iter(self._conditions))
                if await self._patch_condition(uid, self._conditions.pop(uid)):
                    await self._wait_for_rate_limit()
                    break
            if self._events:
                await self._post_event(*self._events.popleft())
                await self._wait_for_rate_limit()
            elif not self._conditions:
                await asyncio.sleep(_THROTTLED_INTERVAL)

    async def _patch_condition(self, uid: str, desired: PendingCondition) -> bool:
        """Patch the pod's condition to `desired` if needed. Return whether a request was sent."""
        pod, message = self._kube_cache.pods.get(uid), desired.message[:_MAX_MESSAGE_LENGTH]
        if not (pod and pod.is_pending and message):
            return False
        current = pod.status.get_condition("PodScheduled")
        is_unchanged = current.reason == desired.reason and current.message.startswith(
            desired.message_prefix or message
        )
        if is_unchanged and not desired.is_final:
            return False
        condition = {"type": "PodScheduled", "status": "False", "reason": desired.reason}
        condition |= {"message": message}
        if not current.type:
            condition["lastTransitionTime"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        status: dict[str, object] = {"conditions": [condition]}
        if desired.is_final:
            status |= {"phase": "Failed", "reason": desired.reason, "message": message}
        # The resource version makes the patch fail if the pod has been bound meanwhile.
        patch = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
        try:
            await self._kube_client.send_request("PATCH", f"{pod.api_path}/status", patch)
            self.record_event(pod, "FailedScheduling", message, "Warning")
        except KubernetesError as error:
            self._conditions.setdefault(uid, desired)
            if error.http_status not in (404, 409):
                logger.warning("writing the condition of %s: %s", pod.namespaced_name, error.detail)
                await asyncio.sleep(1)
        return True

    async def _post_event(
        self, pod: Pod, event_type: str, reason: str, message: str, event_time: float
    ) -> None:
        metadata, scheduler = pod.metadata, self._kube_cache.scheduler_name
        names = {"namespace": metadata.namespace, "name": metadata.name, "uid": metadata.uid}
        event = {
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": f"{metadata.uid}.{time.time_ns():x}"},
            "eventTime": f"{datetime.fromtimestamp(event_time, UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            "reportingController": scheduler,
            "reportingInstance": scheduler,
            "action": "Scheduling",
            "type": event_type,
            "reason": reason,
            "note": message.encode()[:_MAX_MESSAGE_LENGTH].decode(errors="ignore"),
            "regarding": {"apiVersion": "v1", "kind": "Pod", **names},
        }
        path = f"/apis/events.k8s.io/v1/namespaces/{metadata.namespace}/events"
        try:
            await self._kube_client.send_request("POST", path, event)
        except KubernetesError as error:
            logger.warning("writing an event for %s: %s", pod.namespaced_name, error.detail)

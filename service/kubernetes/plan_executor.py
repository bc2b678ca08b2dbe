"""Applies a plan to Clew in batches. A rejected pod or node does not block the others."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import TypeVar

from ..client import AsyncClient
from ..wire.errors import (
    ClewError,
    ConflictError,
    ForbiddenError,
    InvalidError,
    NotFoundError,
    TooLargeError,
)
from ..wire.requests import ForeignReport, NodeSpec, RequestSpec
from . import ids
from .applications import build_application_spec, is_master
from .clew_cache import ClewCache
from .nodes import build_unschedulable_spec
from .plan import PodAdoption, ReconcilePlan
from .pod_backoff import PodBackoff
from .pod_requests import PodRequest

logger = logging.getLogger("clew.kubernetes")

T = TypeVar("T")

_REJECTION_ERRORS = (InvalidError, ForbiddenError, NotFoundError, ConflictError, TooLargeError)
_MAX_BATCH_SIZE = 1000
_MAX_CONCURRENT_CALLS = 32


class PlanExecutor:
    """Sends a plan's nodes, foreign allocations, adoptions, releases and requests to Clew."""

    def __init__(
        self,
        client: AsyncClient,
        clew_cache: ClewCache,
        pod_backoff: PodBackoff,
        cluster_id: str,
        partition: str,
    ) -> None:
        self._client, self._clew_cache, self._pod_backoff = client, clew_cache, pod_backoff
        self._cluster_id, self._partition = cluster_id, partition
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)

    async def execute_plan(self, plan: ReconcilePlan) -> set[str]:
        """Apply `plan`, and return the nodes with bound pods that Clew failed to record."""
        client = self._client
        await self._register_nodes(plan.unschedulable_nodes)
        stale_nodes = await self._report_foreign(plan.foreign_to_put)
        stale_nodes |= await self._adopt_pods(plan.adoptions)
        await self._register_nodes(plan.nodes_to_register)
        for node in plan.nodes_to_remove:
            with suppress(NotFoundError):
                await client.remove_node(node)
        await self._send_batches(plan.containers_to_start, client.start)
        for options, containers in plan.releases.items():
            await self._send_batches(
                containers, lambda ids, options=options: client.release(ids, **options._asdict())
            )
        await self._report_foreign(plan.foreign_to_remove)
        await self._submit_requests(plan.request_units)
        return stale_nodes

    async def _send_batches(
        self, items: Sequence[T], call: Callable[[list[T]], Awaitable[object]]
    ) -> list[tuple[T, ClewError]]:
        """Send `items` and return the rejected ones. A rejected batch is retried item by item."""
        rejected: list[tuple[T, ClewError]] = []

        async def send_batch(batch: list[T]) -> None:
            try:
                async with self._semaphore:
                    await call(batch)
            except _REJECTION_ERRORS as error:
                if len(batch) == 1:
                    rejected.append((batch[0], error))
                    return
                for item in batch:
                    await send_batch([item])

        for start in range(0, len(items), _MAX_BATCH_SIZE):
            await send_batch(list(items[start : start + _MAX_BATCH_SIZE]))
        return rejected

    async def _register_nodes(self, nodes: list[NodeSpec]) -> None:
        """Register `nodes`. A rejected node is registered as unschedulable instead."""
        rejected = await self._send_batches(nodes, self._client.register_nodes)
        for node, error in rejected:
            logger.warning("node %s takes no pods: %s", node.id, error.detail)
        await self._send_batches(
            [build_unschedulable_spec(node) for node, _ in rejected], self._client.register_nodes
        )

    async def _report_foreign(self, reports: list[ForeignReport]) -> set[str]:
        rejected = await self._send_batches(reports, self._client.report_foreign)
        for report, error in rejected:
            logger.warning("pod %s on node %s: %s", report.key, report.node, error.detail)
        return {report.node for report, _ in rejected}

    async def _adopt_pods(self, adoptions: list[PodAdoption]) -> set[str]:
        """Adopt bound pods, creating applications as needed. Return the nodes of rejected pods."""
        # By identity key: the application's id and its first pod's uid.
        applications: dict[str, tuple[str, str | None]] = {}
        new_specs = []
        for adoption in adoptions:
            pod, identity = adoption.pod, adoption.identity
            if cached := self._clew_cache.find_application(identity.key, running=True):
                applications[identity.key] = (cached.id, cached.first_pod_uid)
            elif identity.key not in applications:
                new_specs.append(
                    build_application_spec(identity, pod, self._cluster_id, self._partition, [])
                )
                applications[identity.key] = (new_specs[-1].id or "", pod.metadata.uid)
            adoption.spec.application, first_pod_uid = applications[identity.key]
            adoption.spec.master = is_master(pod, first_pod_uid)
        await self._send_batches(new_specs, self._client.submit_all)
        rejected = await self._send_batches(
            adoptions, lambda batch: self._client.adopt(*(adoption.spec for adoption in batch))
        )
        for adoption, error in rejected:
            logger.warning(
                "pod %s was not adopted, so it is reported as foreign: %s",
                adoption.pod.namespaced_name,
                error.detail,
            )
            self._pod_backoff.record_failure(
                adoption.pod.metadata.uid, "", "NotAdopted", error.detail
            )
        return {adoption.spec.node for adoption, _ in rejected}

    async def _submit_requests(self, units: list[list[PodRequest]]) -> None:
        """Add each of `units` to its application, submitting the application if it is new."""
        by_key: dict[str, list[list[PodRequest]]] = {}
        for unit in units:
            by_key.setdefault(unit[0].identity.key, []).append(unit)
        applications: dict[str, tuple[str, str | None]] = {}
        submissions = []
        for key, (first_unit, *_) in by_key.items():
            if cached := self._clew_cache.find_application(key):
                applications[key] = (cached.id, cached.first_pod_uid)
                continue
            # The other units are added afterwards, so that each can be rejected separately.
            del by_key[key][0]
            first = first_unit[0]
            has_master_label = any(
                is_master(pod_request.pod, None) for pod_request in chain(first_unit, *by_key[key])
            )
            requests = _build_request_specs(first_unit, None if has_master_label else first.uid)
            spec = build_application_spec(
                first.identity, first.pod, self._cluster_id, self._partition, requests
            )
            submissions.append((spec, first_unit))
            applications[key] = (spec.id or "", None)
        rejected = await self._send_batches(
            submissions, lambda batch: self._client.submit_all([spec for spec, _ in batch])
        )
        for (_, unit), error in rejected:
            del applications[unit[0].identity.key]
            self._handle_rejected_application(unit, by_key[unit[0].identity.key], error)
        await asyncio.gather(
            *(
                self._add_to_application(*application, by_key[key])
                for key, application in applications.items()
            )
        )

    def _handle_rejected_application(
        self, unit: list[PodRequest], others: list[list[PodRequest]], error: ClewError
    ) -> None:
        """Back off `unit`, and those of `others` that would fail alike. Requeue the rest."""
        self._back_off_unit(unit, error)
        for other in others:
            if error.code == "placement_rejected" and other[0].identity == unit[0].identity:
                self._back_off_unit(other, error)
            else:
                self._pod_backoff.requeue_pods(pod_request.uid for pod_request in other)

    async def _add_to_application(
        self, application: str, first_pod_uid: str | None, units: list[list[PodRequest]]
    ) -> None:
        def send_requests(batch: list[list[PodRequest]]) -> Awaitable[object]:
            return self._client.request(
                application, *_build_request_specs(chain(*batch), first_pod_uid)
            )

        for unit, error in await self._send_batches(units, send_requests):
            if isinstance(error, ConflictError):
                # The application has just ended, so the next cycle submits a new one.
                self._pod_backoff.requeue_pods(pod_request.uid for pod_request in unit)
            else:
                self._back_off_unit(unit, error)

    def _back_off_unit(self, unit: list[PodRequest], error: ClewError) -> None:
        for pod_request in unit:
            self._pod_backoff.record_failure(
                pod_request.uid,
                pod_request.spec_hash,
                "Rejected",
                f"Clew refused it: {error.detail}",
            )


def _build_request_specs(
    pod_requests: Iterable[PodRequest], first_pod_uid: str | None
) -> list[RequestSpec]:
    requests = []
    for pod_request in pod_requests:
        pod_request.spec.id = ids.generate_container_id(pod_request.pod, pod_request.spec_hash)
        pod_request.spec.master = is_master(pod_request.pod, first_pod_uid)
        requests.append(pod_request.spec)
    return requests

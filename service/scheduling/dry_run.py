"""Dry runs: whether and where a submission would start, by the checks that a pass makes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ...events.event_types import ApplicationSubmitted
from ...events.queue_config import QueueConfig
from ...events.specs import SchedulingOptions
from ...events.units import Instant, Resources
from ...projections.resource_vector import ResourceRegistry, ResourceVector
from ...projections.state.accounting import close_accounts, get_request_accounts, open_accounts
from ...projections.state.queues import Partition
from ...projections.state.workloads import Application, Request
from .allocator import Blocker, count_allowed_by_quotas, find_blocker, place_gang
from .nodes.candidate_set import Placement
from .pending.partition_index import PartitionIndex
from .pending.scheduling_unit import Gang, RequestGroup, SchedulingUnit
from .pending_reasons import build_brief_reason, build_pending_reason
from .reason_details import PendingExplanation, RequestForecast
from .scheduler import Scheduler

# Resources, scheduling options, whether it is a master, and the container count.
DryRunRequest = tuple[Resources, SchedulingOptions, bool, int]

# A reason's details take a scan of every node, so only this many of one call have them.
_MAX_DETAILED_REASONS = 32


class ReasonBuilder:
    """Builds the pending reasons of one call, the first few with details."""

    def __init__(self) -> None:
        self._reason_count = 0

    def __call__(
        self, index: PartitionIndex, unit: SchedulingUnit, blocker: Blocker, now: Instant
    ) -> PendingExplanation:
        self._reason_count += 1
        if self._reason_count <= _MAX_DETAILED_REASONS:
            return build_pending_reason(index, unit, blocker, now)
        return build_brief_reason(index, unit, blocker)


def simulate_submission(
    scheduler: Scheduler,
    spec: ApplicationSubmitted,
    new_queues: Mapping[str, QueueConfig],
    requests: list[DryRunRequest],
    build_reason: ReasonBuilder,
) -> list[RequestForecast]:
    """Return a forecast for each request, given those before it. The state is left unchanged."""
    cluster, now = scheduler.emitter.cluster, scheduler.emitter.now
    index = scheduler.get_partition_index(spec.partition)
    # An unknown resource name is registered only for the duration of the dry run.
    registry = index.partition.resource_registry = ResourceRegistry(cluster.resource_registry.names)
    charged: list[tuple[Request, ResourceVector]] = []
    with (
        admit_temporarily(index.partition, spec, new_queues, now) as application,
        index.nodes.begin_trial(),
    ):
        groups: dict[object, list[tuple[Request, int]]] = {}
        for number, (resources, options, master, count) in enumerate(requests):
            requirement = registry.get_requirement(resources)
            request = Request(
                application, requirement, options, master, None, number, 0, now, number, now
            )
            request.accounts = get_request_accounts(application, master)
            groups.setdefault(options.gang or number, []).append((request, count))
        try:
            results: dict[int, RequestForecast] = {}
            for counts in groups.values():
                results |= _simulate_unit(index, counts, now, charged, build_reason)
        finally:
            for request, vector in charged:
                _charge_accounts(index, request, -vector)
            index.partition.resource_registry = cluster.resource_registry
    # By now the accounts are closed, and the queues that a rule would create are removed.
    index.quotas.discard_dry_run(application, (request for request, _ in charged))
    return [results[number] for number in range(len(requests))]


def _simulate_unit(
    index: PartitionIndex,
    counts: list[tuple[Request, int]],
    now: Instant,
    charged: list[tuple[Request, ResourceVector]],
    build_reason: ReasonBuilder,
) -> dict[int, RequestForecast]:
    """Place one request or gang in a trial, and return forecasts by request serial.

    `charged` gains the charges that the caller must undo.
    """
    first, requested_count = counts[0]
    unit = Gang() if first.options.gang else RequestGroup()
    unit.compute_requirements(counts if unit.is_gang else [(first, 1)], index.nodes, index.quotas)
    placed: list[Placement] = []
    if find_blocker(index, unit, now) is None:
        if unit.is_gang:
            placed = place_gang(index, unit, now)
        else:
            fit_cache = unit.parts[0][1]
            placed = fit_cache.candidate_set.place_containers(
                fit_cache, first, count_allowed_by_quotas(unit, requested_count, now), now
            )
    names = iter([scheduler_node.node.id for scheduler_node, _ in placed])
    results: dict[int, RequestForecast] = {}
    for request, _, count in unit.parts:
        count = count if unit.is_gang else requested_count
        nodes = [name for _, name in zip(range(count), names, strict=False)]
        charged.append((request, request.requirement.vector * len(nodes)))
        _charge_accounts(index, *charged[-1])
        results[request.serial] = RequestForecast(count, nodes)
    if any(len(item.nodes) < item.count for item in results.values()):
        blocker = find_blocker(index, unit, now)
        pending_reason = blocker and build_reason(index, unit, blocker, now)
        for item in results.values():
            item.reason = pending_reason
    return results


def _charge_accounts(index: PartitionIndex, request: Request, change: ResourceVector) -> None:
    for account in request.accounts:
        account.allocated += change
    for quota in index.quotas.get_quotas(request):
        quota.handle_change(has_more_headroom=False)


@contextmanager
def admit_temporarily(
    partition: Partition,
    spec: ApplicationSubmitted,
    new_queues: Mapping[str, QueueConfig],
    now: Instant,
) -> Iterator[Application]:
    """Yield an application for `spec`, with its accounts and queues, and then remove them."""
    created_queues = [
        partition.add_queue(partition.queues[path.rpartition(".")[0]], config)
        for path, config in new_queues.items()
    ]
    partition.resolve_quotas()
    application = Application(spec.application, spec, partition.queues[spec.queue], 0, now, now)
    idle_times = [(queue, queue.idle_since) for queue in application.queue.path_to_root]
    open_accounts(application)
    try:
        yield application
    finally:
        close_accounts(application, now)
        for queue, since in idle_times:
            queue.idle_since = since
        for queue in reversed(created_queues):
            partition.remove_queue(queue)

"""Computes schedule metrics from a log. A job is a gang, or a container outside any gang."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import assert_never

from msgspec import Struct

from ...events import event_types
from ...events.queue_config import DEFAULT_PARTITION
from ...events.records import Record
from ...events.units import SECOND, Instant, Resources

# The lower bound on run time in bounded slowdown, so that short jobs do not dominate the mean.
_SLOWDOWN_MIN_RUNTIME = 10 * SECOND

_Totals = defaultdict[str, float]


class ScheduleSummary(Struct):
    placed: int
    preemptions: int
    # For each resource, the allocated fraction of the cluster's capacity.
    utilisation: dict[str, float]
    # In seconds, over the jobs that were allocated.
    mean_wait: float
    max_wait: float
    bounded_slowdown: float


class _JobRecord(Struct, gc=False):
    first_container: str
    queue: str
    submitted_at: Instant
    # When the latest attempt became pending. None after that attempt starts.
    waiting_since: Instant | None
    wait_time: int = 0
    started_at: Instant | None = None
    ended_at: Instant | None = None
    is_expired: bool = False
    # The value of `started_at` at the last preemption.
    preempted_start: Instant | None = None


class _Container(Struct, gc=False):
    """The usage of one container. A full `AttemptRecord` for each would slow every simulation."""

    job: _JobRecord
    resources: Resources
    allocated_since: Instant | None = None
    # Microseconds since its first allocation that have been added to its queue's usage.
    charged_time: int = 0


class ScheduleMetrics:
    """Accumulates metrics from records. Add the whole log before reading any metric."""

    def __init__(self) -> None:
        self._jobs: defaultdict[str, list[_JobRecord]] = defaultdict(list)
        self._live: dict[str, _Container] = {}
        # A correction may follow for each of these.
        self._lost: dict[str, _Container] = {}
        # For each application: its queue, and the jobs that a later request may continue, keyed by
        # gang name or by the id of the container that ended.
        self._queues: dict[str, str] = {}
        self._resumable_jobs: defaultdict[str, dict[tuple[str, str], _JobRecord]] = defaultdict(
            dict
        )
        self._preemptions: Counter[str] = Counter()
        self._nodes: dict[str, tuple[Resources, Instant]] = {}
        # In resource-microseconds: each queue's usage, and node capacity up to its last change.
        self._usage_by_queue: defaultdict[str, _Totals] = defaultdict(_create_totals)
        self._capacity_time = _create_totals()
        # The measured range: from the first request to the last request, start or end.
        self._start_time: Instant | None = None
        self._end_time: Instant = 0
        # True until an allocated container ends.
        self._is_filling = True

    def add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            event, at = record.event, record.at
            match event:
                case event_types.ContainerRequested():
                    self._add_request(event, event.replaces, at)
                case event_types.ContainerAllocated():
                    self._start_containers(event, at)
                case (
                    event_types.ContainerReleased()
                    | event_types.ContainerPreempted()
                    | event_types.ContainerLost()
                ):
                    self._end_containers(event, at)
                case event_types.ContainerCorrected():
                    self._correct_containers(event, at)
                case event_types.ContainerDeallocated():
                    self._deallocate_containers(event)
                case event_types.ApplicationSubmitted():
                    prefix = "" if event.partition == DEFAULT_PARTITION else f"{event.partition}:"
                    self._queues[event.application] = prefix + event.queue
                case event_types.ApplicationEnded():
                    del self._queues[event.application]
                    self._resumable_jobs.pop(event.application, None)
                case (
                    event_types.RequestWaiting()
                    | event_types.ContainerReserved()
                    | event_types.ContainerUnreserved()
                ):
                    # Listed before the other ignored types, because these are frequent.
                    pass
                case event_types.ContainerAdopted():
                    self._add_request(event, None, at)
                    self._start_containers(event, at)
                case event_types.ContainerResized():
                    self._resize_containers(event, at)
                case event_types.NodeRegistered():
                    self._resize_node(event.node, event.capacity, at)
                case event_types.NodeLost() | event_types.NodeRemoved():
                    self._resize_node(event.node, {}, at)
                case (
                    event_types.ContainerStarted()
                    | event_types.ContainerPreempting()
                    | event_types.ContainerSpared()
                    | event_types.ContainerStopping()
                    | event_types.PreemptionObserved()
                    | event_types.ApplicationRejected()
                    | event_types.ApplicationMoved()
                    | event_types.ApplicationRenewed()
                    | event_types.ApplicationStopping()
                    | event_types.ApplicationCorrected()
                    | event_types.ServiceStarted()
                    | event_types.ServicePaused()
                    | event_types.ServiceResumed()
                    | event_types.ClockStepped()
                    | event_types.ConfigChanged()
                    | event_types.TokenCreated()
                    | event_types.TokenRevoked()
                    | event_types.QueueCreated()
                    | event_types.QueueRemoved()
                    | event_types.QueueExceeded()
                    | event_types.QueueRestored()
                    | event_types.NodeDrained()
                    | event_types.NodeUndrained()
                    | event_types.DeviceChanged()
                    | event_types.ForeignAdded()
                    | event_types.ForeignRemoved()
                ):
                    pass
                case _:
                    assert_never(event)

    def _add_request(
        self,
        event: event_types.ContainerRequested | event_types.ContainerAdopted,
        replaces: str | None,
        at: Instant,
    ) -> None:
        self._start_time, self._end_time = self._start_time or at, at
        gang, resumable_jobs = event.terms.gang, self._resumable_jobs[event.application]
        for id in event.containers:
            job = resumable_jobs.get(("gang", gang) if gang else ("container", replaces or id))
            if job is None:
                job = _JobRecord(id, self._queues[event.application], at, at)
                self._jobs[job.queue].append(job)
                if gang:
                    resumable_jobs["gang", gang] = job
            job.waiting_since = job.waiting_since or at
            self._live[id] = _Container(job, event.resources)

    def _start_containers(self, event: event_types.BatchEvent, at: Instant) -> None:
        self._end_time = at
        for id in event.containers:
            container = self._live[id]
            container.allocated_since, job = at, container.job
            if job.waiting_since is not None:
                job.wait_time += at - job.waiting_since
                job.started_at, job.waiting_since, job.ended_at = at, None, None

    def _deallocate_containers(self, event: event_types.ContainerDeallocated) -> None:
        for container in map(self._live.__getitem__, event.containers):
            job = container.job
            if job.waiting_since is None:
                job.waiting_since, job.started_at = job.started_at, None
            container.allocated_since = None

    def _end_containers(self, event: event_types.ContainerEnded, at: Instant) -> None:
        for index, id in enumerate(event.containers):
            container = self._live.pop(id)
            ended_at = at - event.delays[index] if event.delays else at
            self._end_time = max(self._end_time, ended_at)
            job = self._resumable_jobs[event.application]["container", id] = container.job
            if container.allocated_since is not None:
                # A gang's members count as one preemption, though each may end at its own time.
                if (
                    isinstance(event, event_types.ContainerPreempted)
                    and job.preempted_start != job.started_at
                ):
                    self._preemptions[job.queue] += 1
                    job.preempted_start = job.started_at
                elif isinstance(event, event_types.ContainerLost):
                    self._lost[id] = container
                job.is_expired |= getattr(event, "reason", None) == "expired"
                job.ended_at, self._is_filling = max(job.ended_at or 0, ended_at), False
                if event.runtimes:
                    uncharged = max(0, event.runtimes[index] - container.charged_time)
                    self._charge_container(container, uncharged)
                else:
                    self._charge_container(container, at - container.allocated_since)

    def _correct_containers(self, event: event_types.ContainerCorrected, at: Instant) -> None:
        for id, runtime, delay in zip(event.containers, event.runtimes, event.delays, strict=False):
            if container := self._lost.pop(id, None):
                self._charge_container(container, runtime - container.charged_time)
                # Unless a retry has started, the job ended when this attempt did.
                if (container.job.started_at or 0) <= (container.allocated_since or 0):
                    container.job.ended_at = at - delay
                self._end_time = max(self._end_time, at - delay)

    def _charge_container(self, container: _Container, microseconds: int) -> None:
        container.charged_time += microseconds
        _add_resource_time(
            self._usage_by_queue[container.job.queue], container.resources, microseconds
        )

    def _resize_containers(self, event: event_types.ContainerResized, at: Instant) -> None:
        self._end_time = at
        for container in map(self._live.__getitem__, event.containers):
            self._charge_container(container, at - (container.allocated_since or at))
            container.resources, container.allocated_since = event.resources, at

    def _resize_node(self, node: str, capacity: Resources, at: Instant) -> None:
        if node in self._nodes and self._start_time is not None:
            before, since = self._nodes[node]
            _add_resource_time(self._capacity_time, before, at - max(since, self._start_time))
        self._nodes[node] = (capacity, at)

    def list_queues(self) -> list[str]:
        return sorted(self._jobs)

    def _get_jobs(self, queue: str | None) -> Iterable[_JobRecord]:
        return self._jobs.get(queue, ()) if queue else chain.from_iterable(self._jobs.values())

    def iter_unstarted_jobs(self, queue: str | None = None) -> Iterator[str]:
        """Return the first container id of each job that never started."""
        return (job.first_container for job in self._get_jobs(queue) if job.started_at is None)

    def count_expired_jobs(self) -> int:
        return sum(job.is_expired for job in self._get_jobs(None))

    def compute_cpu_seconds(self) -> float:
        """Return the CPU-seconds of all attempts, or 0 if no container has ended."""
        usage_by_queue, _ = self._usage
        total = sum(usage.get("cpu", 0) for usage in usage_by_queue.values())
        return 0.0 if self._is_filling else total / SECOND

    def summarize_schedule(self, queue: str | None = None) -> ScheduleSummary:
        """Return the metrics of the jobs in `queue`, or of all jobs if it is None."""
        jobs = [job for job in self._get_jobs(queue) if job.started_at is not None]
        waits = [job.wait_time / SECOND for job in jobs] or [0.0]
        return ScheduleSummary(
            placed=len(jobs),
            preemptions=self._preemptions[queue] if queue else self._preemptions.total(),
            utilisation=self._compute_utilization(queue),
            mean_wait=round(fmean(waits), 3),
            max_wait=round(max(waits), 3),
            bounded_slowdown=round(
                fmean([self._compute_slowdown(job) for job in jobs] or [1.0]), 3
            ),
        )

    def _compute_slowdown(self, job: _JobRecord) -> float:
        end = self._end_time if job.ended_at is None else job.ended_at
        return max(
            1.0, (end - job.submitted_at) / max(end - (job.started_at or 0), _SLOWDOWN_MIN_RUNTIME)
        )

    def _compute_utilization(self, queue: str | None) -> dict[str, float]:
        """Return the time-weighted mean utilization, or the final one if no container ended."""
        by_queue, capacity_time = self._usage
        usage = _create_totals()
        for totals in [by_queue[queue]] if queue else by_queue.values():
            _add_resource_time(usage, totals, 1)
        return {
            name: round(usage[name] / n, 4) if n else 0.0
            for name, n in sorted(capacity_time.items())
        }

    @cached_property
    def _usage(self) -> tuple[defaultdict[str, _Totals], _Totals]:
        """Usage by queue and total capacity, with open intervals closed at the end time."""
        first, filling = self._start_time or 0, self._is_filling
        usage: defaultdict[str, _Totals] = (
            defaultdict(_create_totals) if filling else self._usage_by_queue
        )
        capacity_time = _create_totals() if filling else self._capacity_time
        for container in self._live.values():
            if container.allocated_since is not None:
                duration = self._end_time - container.allocated_since
                _add_resource_time(
                    usage[container.job.queue], container.resources, 1 if filling else duration
                )
        for capacity, since in self._nodes.values():
            _add_resource_time(
                capacity_time,
                capacity,
                1 if filling else max(0, self._end_time - max(since, first)),
            )
        return usage, capacity_time


def _create_totals() -> _Totals:
    return defaultdict(float)


def _add_resource_time(totals: _Totals, resources: Resources, duration: int) -> None:
    for name, amount in resources.items():
        totals[name] += amount * duration

"""Simulates a workload trace, optionally with injected engine crashes."""

from collections import Counter
from collections.abc import Callable
from random import Random
from typing import Any

from msgspec.structs import asdict, replace

from ...events.event_types import ContainerAllocated
from ...events.memory_log import MemoryLog
from ...events.queue_config import ClusterConfig, PlacementRule
from ...events.records import Record
from ...events.units import to_instant, to_microseconds
from ...projections.state.workloads import Container
from ..config.queue_file import BUILT_IN_QUEUE_FILE, parse_queue_file
from ..engine.commands.config import ApplyConfig
from ..engine.commands.submit import SubmitApplications
from ..engine.commands.transaction import Caller
from ..wire.errors import InvalidError
from .engine_driver import VIRTUAL_START_TIME
from .schedule_metrics import ScheduleSummary
from .traces.workload import TraceJob, TraceWorkload
from .workload_runner import (
    AttemptOutcome,
    ScheduledCommand,
    WorkloadRunner,
    build_node_registration,
    list_leaf_paths,
)


class SimulationReport(ScheduleSummary):
    skipped: int
    skipped_reasons: dict[str, int]
    # Jobs that were stopped at their time limit, before their recorded run time.
    truncated: int
    # Jobs that ran at their requested size, where the trace records another.
    resized: int
    # Simulated and recorded usage. None if no job ever ends.
    cpu_hours: float | None
    recorded_cpu_hours: float | None
    crashes: int
    events: int


class _TraceRunner(WorkloadRunner):
    def __init__(
        self, workload: TraceWorkload, placement: dict[str, Any], crashes: int, seed: int
    ) -> None:
        start = to_instant(workload.start) if workload.start else VIRTUAL_START_TIME
        jobs = workload.jobs
        super().__init__("sim", start, [_build_submission(job, start, placement) for job in jobs])
        self.crashes = 0
        self.started_applications: set[str] = set()
        self._outcomes = {
            job.spec.id: AttemptOutcome(to_microseconds(job.runtime))
            for job in jobs
            if job.runtime is not None
        }
        self._random = Random(seed)
        # Indexes of the jobs after whose submission the engine crashes, in descending order.
        crash_points = self._random.choices(range(len(jobs)), k=crashes) if jobs else []
        self._crash_points = sorted(crash_points, reverse=True)

    def get_outcome(self, container: Container) -> AttemptOutcome | None:
        return self._outcomes.get(container.request.application.id)

    def on_commit(self, records: list[Record]) -> None:
        super().on_commit(records)
        for record in records:
            if isinstance(record.event, ContainerAllocated):
                self.started_applications.add(record.event.application)

    def should_snapshot(self) -> bool:
        return bool(self._crash_points) and self._random.random() < 0.5

    async def step_engine(self) -> None:
        if not self._crash_points or self.sent_count <= self._crash_points[-1]:
            await super().step_engine()
            return
        # Crash a few decisions into the scheduling pass. With probability 0.5, commit some first.
        self.engine.scheduling_budget = 1
        await super().step_engine()
        if self._random.random() < 0.5:
            await self.commit()
        for _ in range(self._random.randrange(3)):
            await super().step_engine()
        self._crash_points.pop()
        self.crashes += 1
        await self.crash_engine()


def _build_submission(job: TraceJob, start: int, placement: dict[str, Any]) -> ScheduledCommand:
    spec = replace(job.spec, **placement)
    caller = Caller(spec.user or "unknown", "user", spec.groups or ())
    return ScheduledCommand(
        start + to_microseconds(job.submit_time), SubmitApplications([spec]), caller, job_count=1
    )


def build_default_config() -> ApplyConfig:
    return ApplyConfig(BUILT_IN_QUEUE_FILE, parse_queue_file(BUILT_IN_QUEUE_FILE).config)


def _find_only_queue(config: ClusterConfig) -> str | None:
    """Return the only leaf queue if `config` has one and no custom rules, or else None.

    Trace jobs specify no queue, so this is their default.
    """
    paths = [path for partition in config.partitions for path in list_leaf_paths(partition.root)]
    has_default_rules = all(
        partition.rules == (PlacementRule("provided"),) for partition in config.partitions
    )
    return paths[0] if has_default_rules and len(paths) == 1 else None


def _convert_to_hours(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds / 3600, 3)


async def simulate_workload(
    workload: TraceWorkload,
    config: ApplyConfig,
    *,
    queue: str | None = None,
    crashes: int = 0,
    seed: int = 0,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[SimulationReport, MemoryLog]:
    """Run `workload` under `config`, and return the report and the resulting log."""
    placement = {"queue": queue or _find_only_queue(config.config), "require_queue": bool(queue)}
    runner = _TraceRunner(workload, placement, crashes, seed)
    await runner.run_workload([config, build_node_registration(workload.nodes)], progress)
    if queue and 0 < len(workload.jobs) == runner.rejections.total():
        raise InvalidError(
            f"queue: every job was rejected: {runner.rejections.most_common(1)[0][0]}"
        )
    skipped = Counter(workload.skipped) + runner.rejections + runner.count_unstarted_jobs()
    recorded_seconds = workload.recorded_cpu_seconds
    simulated_seconds = None if recorded_seconds is None else runner.metrics.compute_cpu_seconds()
    started_ids = runner.started_applications
    report = SimulationReport(
        **asdict(runner.metrics.summarize_schedule()),
        skipped=skipped.total(),
        skipped_reasons=dict(skipped.most_common()),
        truncated=runner.metrics.count_expired_jobs(),
        resized=sum(job.is_resized and job.spec.id in started_ids for job in workload.jobs),
        cpu_hours=_convert_to_hours(simulated_seconds),
        recorded_cpu_hours=_convert_to_hours(recorded_seconds),
        crashes=runner.crashes,
        events=runner.engine.durable_position,
    )
    return report, runner.memory_storage.log

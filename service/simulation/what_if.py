"""Replays the workload of a log with a different queue file or different nodes."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import asdict

from ...events import event_types
from ...events.clock_steps import ClockStep, correct_record
from ...events.log import LogReader
from ...events.log_reader import read_records
from ...events.memory_log import MemoryLog
from ...events.queue_config import ClusterConfig
from ...events.records import Record
from ...projections.state.workloads import Container
from ..engine.commands.config import ApplyConfig
from ..wire.errors import InvalidError
from ..wire.requests import NodeSpec
from .attempts import AttemptHistory
from .schedule_metrics import ScheduleMetrics, ScheduleSummary
from .workload_extractor import WorkloadExtractor
from .workload_runner import (
    AttemptOutcome,
    ScheduledCommand,
    WorkloadRunner,
    build_node_registration,
)


class ScheduleResult(ScheduleSummary):
    never_started: int


class ScheduleComparison(Struct):
    """Recorded and replayed metrics. A side is None if the queue had no jobs in it."""

    actual: ScheduleResult | None
    what_if: ScheduleResult | None


class WhatIfReport(Struct):
    total: ScheduleComparison
    queues: dict[str, ScheduleComparison]
    # The number of jobs that the replay rejected, by reason.
    refused: dict[str, int]


class _LogRunner(WorkloadRunner):
    def __init__(self, extractor: WorkloadExtractor, start: int) -> None:
        super().__init__("whatif", start, extractor.commands)
        self._requests = extractor.requests
        self._histories: dict[str, AttemptHistory] = {}

    def get_outcome(self, container: Container) -> AttemptOutcome | None:
        return self._histories[container.id].get_outcome(container.request.retried)

    def on_decision(self, records: list[Record]) -> None:
        for record in records:
            if isinstance(
                event := record.event, event_types.ContainerRequested | event_types.ContainerAdopted
            ):
                for id, history in zip(event.containers, self._find_histories(event), strict=True):
                    self._histories[id], history.replay_id = history, id
        super().on_decision(records)

    def _find_histories(
        self, event: event_types.ContainerRequested | event_types.ContainerAdopted
    ) -> list[AttemptHistory]:
        """Return the recorded history of each container that `event` creates in the replay."""
        if isinstance(event, event_types.ContainerRequested) and event.replaces:
            return [self._histories[event.replaces]]
        # Recorded requests before the matching one were rejected in the replay.
        while True:
            resources, histories = self._requests[event.application].popleft()
            if (resources, len(histories)) == (event.resources, len(event.containers)):
                return histories


async def run_what_if(
    log: LogReader,
    config: ApplyConfig | None,
    nodes: list[NodeSpec] | None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[WhatIfReport, MemoryLog]:
    """Replay `log` and return the comparison and the new log.

    If `config` or `nodes` is None, the recorded queue files or nodes are used.
    """
    actual, extractor = await _read_log(log, config and config.config, use_nodes=nodes is None)
    if extractor.start_time is None or not extractor.requests:
        raise InvalidError("the log has no work to replay")
    setup = [config or _find_first_config(extractor.commands)]
    runner = _LogRunner(extractor, extractor.start_time)
    await runner.run_workload([*setup, build_node_registration(nodes or [])], progress)

    def compare_schedules(queue: str | None) -> ScheduleComparison:
        return ScheduleComparison(
            _build_result(actual, queue), _build_result(runner.metrics, queue)
        )

    queues = sorted({*actual.list_queues(), *runner.metrics.list_queues()})
    rejections = dict(runner.rejections.most_common())
    by_queue = {queue: compare_schedules(queue) for queue in queues}
    return WhatIfReport(compare_schedules(None), by_queue, rejections), runner.memory_storage.log


async def _read_log(
    log: LogReader, config: ClusterConfig | None, *, use_nodes: bool
) -> tuple[ScheduleMetrics, WorkloadExtractor]:
    """Return the recorded schedule and workload, with timestamps corrected for clock steps."""
    end = (await log.read_head()).position + 1
    known_steps: list[ClockStep] = []
    # A step corrects earlier records, so a log that has any is read a second time.
    while True:
        metrics, extractor = (
            ScheduleMetrics(),
            WorkloadExtractor(config, use_recorded_nodes=use_nodes),
        )
        steps: list[ClockStep] = []
        async for record in read_records(log, until=end):
            if isinstance(record.event, event_types.ClockStepped):
                steps.append(ClockStep.from_event(record.position, record.event))
            corrected = correct_record(known_steps, record)
            metrics.add_records([corrected])
            extractor.add_record(corrected)
        if steps == known_steps:
            return metrics, extractor
        known_steps = steps


def _find_first_config(commands: list[ScheduledCommand]) -> ApplyConfig:
    return next(
        scheduled.command for scheduled in commands if isinstance(scheduled.command, ApplyConfig)
    )


def _build_result(metrics: ScheduleMetrics, queue: str | None) -> ScheduleResult | None:
    summary, unstarted_count = (
        metrics.summarize_schedule(queue),
        len(list(metrics.iter_unstarted_jobs(queue))),
    )
    return (
        ScheduleResult(**asdict(summary), never_started=unstarted_count)
        if summary.placed or unstarted_count
        else None
    )

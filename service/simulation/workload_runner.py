"""Posts a workload's commands at their times, and releases each container after its run time."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import Any, NamedTuple

from msgspec.structs import replace

from ...events import event_types
from ...events.queue_config import QueueConfig
from ...events.records import Record
from ...events.units import Instant
from ...projections.state.workloads import Container
from ..engine.clock import VirtualClock
from ..engine.commands.containers import ReleaseContainers
from ..engine.commands.nodes import RegisterNodes
from ..engine.commands.transaction import Caller, Command
from ..engine.engine import OPERATOR
from ..storage.memory_storage import MemoryStorage
from ..wire.requests import NodeSpec, ReleaseSpec
from .engine_driver import EngineDriver
from .schedule_metrics import ScheduleMetrics

# A commit for each timestamp would dominate the cost, and no client waits for a reply.
_EVENTS_PER_COMMIT = 4000


class ScheduledCommand(NamedTuple):
    at: Instant
    command: Command[Any]
    caller: Caller
    # The number of jobs that are skipped if the command is rejected.
    job_count: int = 0
    # Post it only after the scheduling pass for earlier commands with the same timestamp.
    after_pass: bool = False


class AttemptOutcome(NamedTuple):
    """How an attempt ends unless it is interrupted."""

    # Microseconds from allocation to end.
    runtime: int
    exit_code: int | None = None


def build_node_registration(nodes: list[NodeSpec]) -> RegisterNodes:
    """Register `nodes` without heartbeats or end confirmations, because a replay has no agents."""
    return RegisterNodes([replace(n, confirms=False, heartbeat_timeout=None) for n in nodes])


def list_leaf_paths(queue: QueueConfig, prefix: str = "") -> list[str]:
    path = prefix + queue.name
    if queue.leaf:
        return [path]
    return [leaf for child in queue.children for leaf in list_leaf_paths(child, f"{path}.")]


class WorkloadRunner(EngineDriver):
    """Runs `commands` on in-memory storage. A subclass supplies each attempt's outcome."""

    def __init__(self, incarnation: str, start: Instant, commands: list[ScheduledCommand]) -> None:
        self.memory_storage = MemoryStorage(incarnation)
        super().__init__(self.memory_storage, start)
        self.commands = commands
        self.sent_count = 0
        self.metrics = ScheduleMetrics()
        # The number of rejected jobs, by reason.
        self.rejections: Counter[str] = Counter()
        self._progress: Callable[[int, int], None] = lambda done, total: None
        self._replies: list[tuple[asyncio.Future[Any], int]] = []
        # A min-heap of (end time, container serial, container id, exit code).
        self._end_heap: list[tuple[Instant, int, str, int | None]] = []
        # The virtual time and `sent_count` at the last commit.
        self._checkpoint = (start, 0)

    def get_outcome(self, container: Container) -> AttemptOutcome | None:
        """Return how `container` ends, or None if it runs indefinitely."""
        raise NotImplementedError

    def should_snapshot(self) -> bool:
        return False

    async def run_workload(
        self, setup: list[Command[Any]], progress: Callable[[int, int], None]
    ) -> None:
        self._progress = progress
        await self.start_engine(setup)
        await self.run_until()
        await self.commit()

    def count_unstarted_jobs(self) -> Counter[str]:
        """Count the jobs that never started, by their current pending reason."""
        reasons: Counter[str] = Counter()
        for id in self.metrics.iter_unstarted_jobs():
            container = self.engine.cluster.containers.get(id)
            reason = container and self.engine.scheduler.explain_container(container)
            reasons[reason.code.value if reason else "ended before it started"] += 1
        return reasons

    def on_commit(self, records: list[Record]) -> None:
        self.metrics.add_records(records)

    def get_next_action_time(self) -> Instant | None:
        ends, live = self._end_heap, self.engine.cluster.containers
        while ends and ends[0][2] not in live:
            heappop(ends)
        if self.sent_count == len(self.commands):
            return ends[0][0] if ends else None
        command_time = self.commands[self.sent_count].at
        return min(command_time, ends[0][0]) if ends else command_time

    def run_due_actions(self) -> None:
        now, live = self.clock.now(), self.engine.cluster.containers
        ended: dict[int | None, list[str]] = {}
        while self._end_heap and self._end_heap[0][0] <= now:
            _, _, id, exit_code = heappop(self._end_heap)
            if id in live:
                ended.setdefault(exit_code, []).append(id)
        for exit_code, ids in ended.items():
            self._post_command(
                ScheduledCommand(now, ReleaseContainers(ReleaseSpec(ids, exit_code)), OPERATOR)
            )
        while self.sent_count < len(self.commands) and self.commands[self.sent_count].at <= now:
            if self.commands[self.sent_count].after_pass and self.engine.has_work:
                return
            self._post_command(self.commands[self.sent_count])
            self.sent_count += 1

    def _post_command(self, scheduled: ScheduledCommand) -> None:
        self._replies.append(
            (self.engine.enqueue_command(scheduled.command, scheduled.caller), scheduled.job_count)
        )

    async def step_engine(self) -> None:
        engine = self.engine
        records = engine.scheduler.emitter.records
        previous_count = len(records)
        await engine.process_batch()
        self.on_decision(records[previous_count:])
        if engine.cluster.position - engine.durable_position >= _EVENTS_PER_COMMIT:
            await self.commit()

    def on_decision(self, records: list[Record]) -> None:
        """Handle `records` as soon as they are emitted, before they are committed."""
        live = self.engine.cluster.containers
        for record in records:
            if isinstance(
                record.event, event_types.ContainerAllocated | event_types.ContainerAdopted
            ):
                self._schedule_ends([live[id] for id in record.event.containers if id in live])

    def _schedule_ends(self, containers: Iterable[Container]) -> None:
        for container in containers:
            if container.allocated_at is not None and (outcome := self.get_outcome(container)):
                end = container.allocated_at + outcome.runtime
                heappush(self._end_heap, (end, container.serial, container.id, outcome.exit_code))

    async def commit(self) -> None:
        await self.engine.commit()
        for reply, job_count in self._replies:
            if (error := reply.exception()) and job_count:
                self.rejections[str(error)] += job_count
        self._replies.clear()
        self._checkpoint = (self.clock.now(), self.sent_count)
        self.memory_storage.create_checkpoint(self.engine.cluster, self.should_snapshot())
        self._progress(self.sent_count, len(self.commands))

    async def crash_engine(self) -> None:
        """Discard all uncommitted state, and resume from the last commit."""
        now, self.sent_count = self._checkpoint
        self._replies.clear()
        self._end_heap.clear()
        self.clock = VirtualClock(now)
        await self.start_engine()
        self._schedule_ends(self.engine.cluster.containers.values())

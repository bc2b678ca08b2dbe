"""The single writer's loop: execute a batch of commands, schedule, commit, then respond."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import Any, TypeVar

from ...events import event_types
from ...events.log import FencedError, StoreError
from ...events.records import Commit, Head, Record, encode_commit
from ...events.units import SECOND, Instant
from ...projections.state.cluster import Cluster
from ..common.gc_tuning import allocate_long_lived, suspend_gc
from ..scheduling.scheduler import Scheduler
from ..storage.protocol import Finished, HistoryUnavailableError, Storage
from ..wire.admission_limits import Limits
from ..wire.errors import BusyError, ClewError, UnavailableError
from .clock import Clock
from .command_processor import CommandProcessor, build_idempotency_key
from .commands.slicing import Sliced, is_large_command, run_cooperatively, run_to_completion
from .commands.transaction import Caller, Command
from .outage_tracker import TICK_SECONDS, OutageTracker
from .state_reader import StateReader
from .write_queue import HISTORY_RETRY_INTERVAL, PendingWrite, WriteQueue

T = TypeVar("T")

logger = logging.getLogger("clew.engine")

VERSION = version("clew")
# The caller of the commands that the service issues itself, as for `serve --config`.
OPERATOR = Caller("clew", "admin")

# The scheduling budget that each record from a command uses up.
_RECORD_COST = 3
_MIN_BACKOFF_SECONDS = 0.2
# How long scheduling is suspended after an internal error.
_FAULT_COOLDOWN = 10 * SECOND


class Engine(StateReader):
    """The only writer of the log. Each iteration is one `process_batch` and one `commit`.

    Call `start`, then either `run`, or `run_iteration` step by step with a virtual clock.
    """

    is_writer = True

    def __init__(self, storage: Storage, clock: Clock, limits: Limits | None = None) -> None:
        super().__init__(clock, limits or Limits(), "the service is starting")
        self._storage = storage
        self.max_commands_per_iteration = 256
        # Approximately the number of events that the scheduler may emit in one iteration.
        self.scheduling_budget = 1500
        self._processor = CommandProcessor(self.cluster, clock.now(), self.limits)
        self._writes = WriteQueue()
        self._outages = OutageTracker(clock)
        # The commit whose append has started and is not known to have succeeded.
        self._in_doubt_commit: tuple[Commit, list[Record]] | None = None
        self._needs_scheduling = False
        self._scheduling_resumes_at: Instant = 0
        self._is_closing = False
        self._wakeup = asyncio.Event()

    @property
    def storage(self) -> Storage:
        return self._storage

    @property
    def scheduler(self) -> Scheduler:
        return self._processor.scheduler

    @property
    def has_work(self) -> bool:
        wake_time = self.get_next_wake_time()
        return bool(
            self._writes.queued
            or self._needs_scheduling
            or self._outages.stall_duration
            or (wake_time and wake_time <= self.clock.now())
            or self._writes.is_retry_due(self.clock)
            or self.clock.has_step()
        )

    def get_next_wake_time(self) -> Instant | None:
        """Return the time at which the next scheduler or heartbeat timer is due, if any."""
        wake_time = self._processor.get_next_wake_time()
        return wake_time and max(wake_time, self._scheduling_resumes_at)

    async def start(
        self,
        setup: Callable[[Cluster], Iterable[Command[Any]]] = lambda _: (),
        *,
        after_outage: bool = True,
    ) -> None:
        """Recover the state by replay, fence earlier writers, and commit `service.started`.

        The commands from `setup` are part of that first commit, so they precede any scheduling.
        `after_outage` is False only in a simulation, for a restart that takes no time.
        """
        started, storage = time.perf_counter(), self.storage
        # Recovery precedes the epoch change, so that a start that fails in it writes nothing.
        cluster, head = await storage.recover_state()
        fenced_head = await storage.log.acquire_epoch()
        if (fenced_head.position, fenced_head.hash) != (head.position, head.hash):
            cluster, head = await self._recover_state(fenced_head.epoch)
        incarnation, step = storage.select_incarnation(cluster), self.clock.start(cluster)
        self._install_state(cluster, Head(fenced_head.epoch, head.position, head.hash), started)
        processor = self._processor
        if step:
            processor.record_clock_step(step, processor.emitter.now)
        start_event = self.clock.create_start_event(incarnation, VERSION)
        processor.record_service_start(start_event, is_rewound=storage.is_rewound)
        processor.extend_deadlines_after_outage(sys.maxsize if after_outage else 0)
        for command in setup(processor.cluster):
            processor.execute(command, OPERATOR, None, {})
        await self.commit()
        self.unavailable_reason = None

    def enqueue_command(
        self, command: Command[T], caller: Caller, idempotency_key: str | None = None
    ) -> asyncio.Future[tuple[T, int]]:
        """Queue `command`. The future receives (response, position) once that is durable."""
        if self.unavailable_reason:
            raise UnavailableError(self.unavailable_reason)
        if self._writes.waiting_count >= self.limits.queued_writes:
            raise BusyError(f"the limit is {self.limits.queued_writes} queued writes")
        key = build_idempotency_key(caller, idempotency_key) if idempotency_key else None
        future = asyncio.get_running_loop().create_future()
        write = PendingWrite(command, caller, key, future, is_large_command(command))
        self._writes.queued.append(write)
        self._wakeup.set()
        return future

    def record_heartbeat(self, node_id: str) -> bool:
        """Record a heartbeat without a command. Return False if the node is lost or unknown."""
        node = self.cluster.nodes.get(node_id)
        if node is None or node.lost:
            return False
        self._processor.heartbeat_monitor.record_heartbeat(node, self.clock.now())
        return True

    def report_stall(self, duration: int) -> None:
        """Record that the service was unresponsive for the last `duration` microseconds."""
        self._outages.stall_duration += duration

    async def read_state(self, render: Callable[[Cluster], T]) -> tuple[T, int]:
        # If the monotonic clock is faked too, the event loop's timers may not fire after a step.
        if self.clock.has_step():
            self._wakeup.set()
        return await super().read_state(render)

    async def run(self) -> None:
        """Run iterations until `close`. Raise `FencedError` if another writer takes over."""
        self._outages.start_stall_detection()
        try:
            while self._writes.queued or not self._is_closing:
                self._outages.record_tick()
                if not self.has_work:
                    await self._wait_for_work()
                elif not await self.run_iteration():
                    await self._back_off()
                else:
                    # Yield to the event loop, so that responses are sent before the next iteration.
                    await asyncio.sleep(0)
        finally:
            self._is_stopped = True
            self._reject_writes(self.unavailable_reason or "the service has stopped")

    def close(self) -> None:
        """Reject new writes. `run` returns once the queued writes are committed."""
        self._is_closing = True
        self.unavailable_reason = "the service is shutting down"
        self._wakeup.set()

    async def _wait_for_work(self) -> None:
        self._wakeup.clear()
        delay = HISTORY_RETRY_INTERVAL / SECOND if self._writes.deferred else TICK_SECONDS
        if wake_time := self.get_next_wake_time():
            # Some event loops round a delay down to the millisecond, which would cause a busy loop.
            delay = min(delay, (wake_time - self.clock.now()) / SECOND + 0.001)
        timer = asyncio.get_running_loop().call_later(delay, self._wakeup.set)
        await self._wakeup.wait()
        timer.cancel()

    async def _back_off(self) -> None:
        """Delay the next write after a failure, as each state rebuild blocks reads."""
        self._wakeup.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(
                self._wakeup.wait(), max(_MIN_BACKOFF_SECONDS, self.recovery_seconds * 4)
            )
        self.resume_writes()

    def resume_writes(self) -> None:
        """Accept writes again after a failed iteration."""
        if not self._is_closing:
            self.unavailable_reason = None

    async def run_iteration(self) -> bool:
        """Process one batch and commit it. On failure, replay the log and return False."""
        try:
            await self.process_batch()
            await self.commit()
        except FencedError:
            self._is_state_valid = False
            self._reject_writes("another service has taken over the log")
            raise
        except StoreError as error:
            logger.error("a commit failed: %s", error)
            await self._rebuild_state(f"the log cannot be written: {error}")
        except Exception:
            logger.exception("an engine iteration failed")
            # The same state would cause the same error, so give an operator time to change it.
            self._scheduling_resumes_at = self.clock.now() + _FAULT_COOLDOWN
            await self._rebuild_state("an engine iteration failed with an internal error")
        else:
            return True
        return False

    async def process_batch(self) -> None:
        """Execute the queued commands, then run the scheduler within `scheduling_budget`.

        The events are applied to `cluster` as they are emitted, but no response, read or listener
        observes them until `commit`.
        """
        processor, writes = self._processor, self._writes
        if step := self.clock.consume_step(processor.cluster):
            # A step gets its own commit, so that no decision mixes times from before and after it.
            processor.record_clock_step(step, self.clock.now())
            processor.heartbeat_monitor.shift_deadlines(step.offset)
            self._scheduling_resumes_at, self._needs_scheduling = 0, True
            return
        processor.cluster.prune_finished(self.storage.projected_position)
        if writes.is_retry_due(self.clock):
            writes.requeue_deferred()
        batch = writes.take_batch(self.max_commands_per_iteration)
        try:
            history = await self._prefetch_history(batch)
        except HistoryUnavailableError as error:
            uptime, history = self.clock.read_uptime(), {}
            batch = writes.defer_writes(batch, self._get_history_keys, uptime, str(error))
        processor.emitter.now = self.clock.now()
        self._outages.extend_deadlines(processor)
        for write in batch:
            execution = self._execute_write(write, history)
            if write.is_large:
                with allocate_long_lived():
                    write.result = await run_cooperatively(execution)
            else:
                write.result = run_to_completion(execution)
        can_schedule = processor.emitter.now >= self._scheduling_resumes_at
        # Reads wait for the whole iteration, so the commands use up part of the budget.
        used_budget = _RECORD_COST * len(processor.emitter.records)
        budget = max(self.scheduling_budget - used_budget, (self.scheduling_budget + 3) // 4)
        self._needs_scheduling = can_schedule and processor.run_scheduler(budget)

    def _get_history_keys(self, write: PendingWrite) -> list[str]:
        """Return the ids and the idempotency key of `write` that are not in the live state."""
        cluster = self.cluster
        containers, applications = cluster.containers, cluster.applications
        return [
            key
            for key in (*write.command.get_referenced_ids(), write.idempotency_key)
            if key and not (key in containers or key in applications or key in cluster.finished)
        ]

    async def _prefetch_history(self, batch: list[PendingWrite]) -> dict[str, Finished]:
        """Look up in advance all that `batch` needs from history, since a command does no I/O."""
        keys = [key for write in batch for key in self._get_history_keys(write)]
        return await self.storage.find_finished(keys) if keys else {}

    def _execute_write(self, write: PendingWrite, history: dict[str, Finished]) -> Sliced[Any]:
        """Return the command's response or `ClewError`. Raise if it failed after emitting."""
        processor, position = self._processor, self.cluster.position
        try:
            return (
                yield from processor.execute_in_slices(
                    write.command, write.caller, write.idempotency_key, history
                )
            )
        except ClewError as error:
            return error
        except Exception:
            failure = ClewError("the request failed with an internal error, and changed nothing")
            if processor.cluster.position != position:
                # The rest of the batch gets 503 and is retried. A retry of this write would fail.
                write.send_error(failure)
                raise
            logger.exception("%s failed", write.command.kind)
            return failure

    async def commit(self) -> None:
        """Append all uncommitted events as one commit, and acknowledge the writes once it is
        synced to disk.

        This is the group commit: a whole iteration costs one `Log.append`, and so one fsync.
        """
        records, environments = self._processor.take_uncommitted()
        if records:
            # Encoding creates many temporary objects, none of which is in a cycle.
            with suspend_gc():
                commit = encode_commit(records, self.head.hash)
            ended_applications = [
                record.event.application
                for record in records
                if type(record.event) is event_types.ApplicationEnded
            ]
            self._in_doubt_commit = commit, records
            started = time.perf_counter()
            await self.storage.log.append(self.head, commit, environments, ended_applications)
            self._publish_commit(commit, records, time.perf_counter() - started)
        self._writes.send_results(self.durable_position)

    def _publish_commit(self, commit: Commit, records: list[Record], append_seconds: float) -> None:
        """Advance `head` to the durable `commit`, and notify storage, listeners and readers."""
        self._in_doubt_commit = None
        self.head = Head(self.head.epoch, commit.last, commit.hash)
        self._outages.record_commit()
        self.storage.on_commit(commit)
        for listener in self.commit_listeners:
            listener(records, append_seconds)
        self._notify_readers()

    def _reject_writes(self, reason: str) -> None:
        self.unavailable_reason = reason
        self._writes.reject_all(reason)
        self._notify_readers()

    async def _rebuild_state(self, reason: str) -> None:
        """Discard the state, which may include uncommitted events, and replay it from the log."""
        self._is_state_valid = False
        self._reject_writes(reason)
        self._outages.record_failure()
        in_doubt, self._in_doubt_commit = self._in_doubt_commit, None
        while not self._is_closing:
            started = time.perf_counter()
            try:
                cluster, head = await self._recover_state(self.head.epoch)
            except FencedError:
                raise
            except StoreError as error:
                logger.error("the log cannot be read: %s", error)
                await asyncio.sleep(1)
                continue
            self.clock.synchronize_with_state(cluster)
            self._install_state(cluster, head, started)
            # An append that raised may still have been stored, and listeners must not miss it.
            if in_doubt and in_doubt[0].hash == head.hash:
                self._publish_commit(*in_doubt, append_seconds=0.0)
            return

    async def _recover_state(self, epoch: int) -> tuple[Cluster, Head]:
        """Return the replayed state. Raise `FencedError` unless the log is still at `epoch`."""
        cluster, head = await self.storage.recover_state()
        if head.epoch != epoch:
            raise FencedError("another service has taken over the log")
        return cluster, head

    def _install_state(self, cluster: Cluster, head: Head, started: float) -> None:
        """Serve the recovered `cluster`. `started` is `time.perf_counter` before its recovery."""
        self.cluster = cluster
        self._processor = CommandProcessor(cluster, self.clock.now(), self.limits)
        self.head = head
        self._is_state_valid = self._needs_scheduling = True
        self.recovery_seconds = time.perf_counter() - started
        self._notify_readers()

"""The real engine on a virtual clock, over an in-memory log with fault injection."""

import asyncio
import logging
import sys
import traceback
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from ....events import event_types
from ....events.log import StoreError
from ....events.memory_log import MemoryLog
from ....events.records import Commit, Environment, Head, Record
from ....events.units import Instant
from ...engine.commands.nodes import RegisterNodes
from ...engine.commands.tokens import authenticate_token
from ...engine.engine import logger
from ...scheduling.timers import get_earliest
from ...simulation.engine_driver import VIRTUAL_START_TIME, EngineDriver
from ...storage.memory_storage import MemoryStorage
from ...wire.errors import UnavailableError
from ..agents.event_loop import VirtualEventLoop
from ..agents.fleet import AgentFleet
from ..checker.executions import ExecutionChecker
from ..checker.reference_model import ViolationError
from .backend import ADMIN, CommandCall, CommitFault, FaultInjectedError, StartOptions
from .livelock_guard import LivelockGuard, limit_cpu_time
from .schema import CommitPhase

# Returns whether to inject a crash, given the zero-based commit index and the phase. The backend
# recovers from such a crash by itself, unlike from a step's `CommitFault`.
CrashPredicate = Callable[[int, CommitPhase], bool]

# Reconnecting agents cause new commits after each crash, so the crashes per step need a bound.
_MAX_CRASHES_WITH_AGENTS = 6


class _SimulatedCrash(BaseException):
    """Not an `Exception`, so that the engine's error handlers do not run, as in a real crash."""


class _HookedLog(MemoryLog):
    """Calls `hook` before and after each append."""

    def __init__(self, hook: Callable[[Commit, CommitPhase], None]) -> None:
        super().__init__()
        self._hook = hook

    async def append(
        self,
        head: Head,
        commit: Commit,
        environments: Sequence[Environment] = (),
        ended_applications: Sequence[str] = (),
    ) -> None:
        self._hook(commit, "before-commit")
        await super().append(head, commit, environments, ended_applications)
        self._hook(commit, "after-commit")


class VirtualService(EngineDriver):
    """Starts, steps, crashes and stalls the engine, and checks each commit as it is made."""

    def __init__(
        self, *, small_commits: bool = False, crash_predicate: CrashPredicate | None = None
    ) -> None:
        self._memory_storage = MemoryStorage("lab")
        self._memory_storage.log = _HookedLog(self._handle_commit_phase)
        super().__init__(self._memory_storage, VIRTUAL_START_TIME)
        self.clock.simulate_reboot("boot-0")
        self._now = VIRTUAL_START_TIME
        self._loop = VirtualEventLoop(self.get_time)
        self._fleet = AgentFleet(self._loop)
        self._execution_checker = ExecutionChecker()
        # The last time at which a service is known to have run.
        self._last_running_at = VIRTUAL_START_TIME
        self._max_crashes = 0
        self.silent_nodes: set[str] = set()
        self.fault: CommitFault | None = None
        self.is_running = False
        self.crash_count = 0
        # Excludes the commits of recovery from a crash that `crash_predicate` injected.
        self.commit_count = 0
        self._small_commits = small_commits
        self._start_options = StartOptions()
        self._is_disk_full = False
        self._unread_commits: list[list[Record]] = []
        self._pending_reply: asyncio.Future[Any] | None = None
        # Raised when the current engine iteration ends.
        self._deferred_error: ViolationError | FaultInjectedError | None = None
        self._livelock_guard = LivelockGuard()
        self._is_dry_run = False
        # When each node's heartbeat timeout last restarted, and when a recovery restarted all of
        # them.
        self._last_heartbeat_at: dict[str, Instant] = {}
        self._recovered_at = VIRTUAL_START_TIME
        self._crash_predicate = crash_predicate
        self._triggered_crash_points: set[tuple[int, CommitPhase]] = set()
        self._is_recovering = False
        # The commits of the current write. If each retry commits again, as a rejection does, crash
        # injection must stop or the step would never end.
        self._write_commit_count = 0
        # A restart resets the timeout of a node without heartbeats, and of an overdue lease. No
        # crash is injected while either could expire, because it would change the outcome.
        self._has_overdue_timers = self._has_expiring_nodes = False

    @contextmanager
    def activate_runtime(self) -> Generator[None]:
        with self._loop.replace_running_loop():
            try:
                yield
            finally:
                self._fleet.detach_engine()

    def get_time(self) -> Instant:
        return self._now

    def _set_time(self, now: Instant) -> None:
        if now > self._now:
            self.clock.advance_by(now - self._now)
            self._now = now

    async def start_service(self, options: StartOptions) -> None:
        if options.drop_snapshots:
            self._memory_storage.drop_history()
        if options.reboot:
            self.clock.simulate_reboot(f"boot-{self.crash_count}")
        self._start_options = options
        await self._retry_across_crashes(self.run_until_idle)

    async def _recover_engine(self) -> None:
        setup = filter(None, [self._start_options.config])
        try:
            await self.start_engine(setup, after_outage=self._now > self._last_running_at)
        except StoreError as error:
            raise UnavailableError(f"the service cannot start: {error}") from None
        self.is_running, self._is_recovering, self._start_options = True, False, StartOptions()
        self._recovered_at = self.get_time()
        self._execution_checker.end_outage(self._now)
        if self._small_commits:
            self.engine.scheduling_budget = 1

    def attach_engine(self) -> None:
        # After a failed start, the agents are still attached to the previous engine.
        self._fleet.detach_engine()
        self._fleet.attach_engine(self.engine)

    async def kill_service(self, during_snapshot: bool = False) -> None:
        if during_snapshot:
            await self.take_snapshot()
            position, hash, data = self._memory_storage.snapshots[-1]
            self._memory_storage.snapshots[-1] = (position, hash, data[: len(data) // 2])
        if self.is_running:
            self._last_running_at = self._now
        self._execution_checker.begin_outage(self._now)
        self._fleet.detach_engine()
        self._fleet.poll_agents(self._now)
        self.is_running, self._pending_reply = False, None
        self.crash_count += 1

    async def send_command(self, call: CommandCall) -> Any:
        async def run_attempt() -> Any:
            caller = call.caller
            if call.secret:
                caller = authenticate_token(self.engine.cluster, call.secret, self.clock.now())
            elif self.engine.cluster.paused_at and caller != ADMIN and caller.role != "node":
                # The default admin represents the admin token with which a restored service is
                # started.
                raise UnavailableError("the service is paused", code="paused")
            self.engine.resume_writes()
            if isinstance(call.command, RegisterNodes):
                self._last_heartbeat_at |= {spec.id: self.get_time() for spec in call.command.specs}
            self._pending_reply = reply = self.engine.enqueue_command(
                call.command, caller, call.idempotency_key
            )
            # After a fault nothing else retrieves the exception, and asyncio would log it.
            reply.add_done_callback(asyncio.Future.exception)
            await self.run_until_idle()
            return msgspec.to_builtins(reply.result()[0])

        self._is_dry_run = call.is_dry_run
        try:
            return await self._retry_across_crashes(run_attempt)
        finally:
            self._is_dry_run = False

    async def advance_time(self, until: Instant, *, frozen: bool = False) -> None:
        async def run_attempt() -> None:
            if not frozen:
                await self.run_until(until)
            self._set_time(until)
            self.run_due_actions()
            await self.run_until_idle()

        if not self.is_running:
            self._advance_nodes(until)
            return
        if frozen and self._fleet.agents and until > self._now:
            await self.stall_service(until)
            return
        self._has_overdue_timers = frozen
        try:
            await self._retry_across_crashes(run_attempt)
        finally:
            self._has_overdue_timers = False

    async def stall_service(self, until: Instant) -> None:
        async def run_attempt() -> None:
            while self.engine.has_work and not self.engine.unavailable_reason:
                await self.step_engine()
            self.run_due_actions()
            await self.run_until_idle()

        duration = until - self._now
        self._execution_checker.begin_outage(self._now)
        self._advance_nodes(until)
        if not self.is_running:
            return
        self._execution_checker.end_outage(until)
        self.engine.report_stall(duration)
        self._recovered_at, self._has_overdue_timers = until, True
        try:
            await self._retry_across_crashes(run_attempt)
        finally:
            self._has_overdue_timers = False

    def _advance_nodes(self, until: Instant) -> None:
        """Advance time to `until` for the agents only, while the service is down or stalled."""
        self._fleet.poll_agents(self._now)
        while (deadline := self._fleet.get_next_deadline(self._now)) and deadline <= until:
            self._set_time(deadline)
            self._fleet.poll_agents(self._now)
        self._set_time(until)

    async def run_until(self, until: Instant = sys.maxsize) -> None:
        while (deadline := self._get_next_deadline()) is not None and deadline <= until:
            self._set_time(deadline)
            self.run_due_actions()
            await self.run_until_idle()

    def _get_next_deadline(self) -> Instant | None:
        wake_at = None if self.engine.unavailable_reason else self.engine.get_next_wake_time()
        return get_earliest(
            wake_at and wake_at - self.clock.now() + self._now,
            self._loop.get_next_deadline(),
            self._fleet.get_next_deadline(self._now),
        )

    async def run_until_idle(self) -> None:
        while True:
            self._fleet.exchange_messages(self._now)
            if self.engine.has_work and not self.engine.unavailable_reason:
                await self.step_engine()
            elif not self._fleet.connect_next_agent(self._now):
                return

    async def take_snapshot(self) -> None:
        self._memory_storage.create_checkpoint(self.engine.cluster)

    def run_due_actions(self) -> None:
        if self._fleet.agents:
            # A real engine accepts writes again shortly after a failed commit.
            self.engine.resume_writes()
        for node in (
            self.engine.cluster.nodes.keys() - self.silent_nodes - self._fleet.agents.keys()
        ):
            self.engine.record_heartbeat(node)
            self._last_heartbeat_at[node] = self.get_time()

    async def step_engine(self) -> None:
        self._livelock_guard.count_iteration(self.engine.cluster, self.get_time())
        if self._pending_reply and self._pending_reply.done():
            self._pending_reply = None
        if self._crash_predicate:
            self._prepare_snapshots_for_crash()
        logger.addFilter(self._capture_logged_error)
        try:
            with limit_cpu_time(self.engine.durable_position):
                if not await self.engine.run_iteration():
                    self._recovered_at = self.get_time()
        finally:
            logger.removeFilter(self._capture_logged_error)
        if error := self._deferred_error:
            self._deferred_error = None
            self.engine.resume_writes()
            raise error

    def _capture_logged_error(self, record: logging.LogRecord) -> bool:
        """Fail the scenario on an exception that the engine only logs, and suppress `record`."""
        if record.exc_info:
            formatted_traceback = "".join(traceback.format_exception(*record.exc_info))
            self._deferred_error = ViolationError(f"{record.getMessage()}\n{formatted_traceback}")
        return False

    def _prepare_snapshots_for_crash(self) -> None:
        """Vary whether recovery uses a current snapshot, an older snapshot or only the log."""
        nodes = self.engine.cluster.nodes
        silent_nodes = [
            *self.silent_nodes,
            *(id for id, agent in self._fleet.agents.items() if not agent.is_running),
        ]
        self._has_expiring_nodes = any(id in nodes and not nodes[id].lost for id in silent_nodes)
        if self._should_crash("before-commit") or self._should_crash("after-commit"):
            if (self.commit_count + self.crash_count) % 4 == 3:
                self._memory_storage.drop_snapshots()
            else:
                self._memory_storage.create_checkpoint(self.engine.cluster)

    def _should_crash(self, phase: CommitPhase) -> bool:
        return bool(
            self._crash_predicate
            and not (
                self.fault
                or self._has_overdue_timers
                or self._has_expiring_nodes
                or self._is_disk_full
            )
            and self._write_commit_count < 2
            and (self.crash_count < self._max_crashes or not self._fleet.agents)
            and (self.commit_count, phase) not in self._triggered_crash_points
            and self._crash_predicate(self.commit_count, phase)
        )

    async def _retry_across_crashes(self, run_attempt: Callable[[], Awaitable[Any]]) -> Any:
        """Call `run_attempt`, restarting the engine and retrying after each injected crash.

        Raise `FaultInjectedError` if the crash is the step's own `CommitFault`.
        """
        self._write_commit_count, self._max_crashes = 0, self.crash_count + _MAX_CRASHES_WITH_AGENTS
        self._livelock_guard.reset_budget()
        while True:
            self._fleet.reset_backoffs(self._now)
            try:
                if not self.is_running:
                    await self._recover_engine()
                return await run_attempt()
            except _SimulatedCrash:
                await self.kill_service()
                if isinstance(self._deferred_error, ViolationError):
                    raise self._deferred_error from None
                if not self._is_recovering:
                    raise FaultInjectedError from None

    def _handle_commit_phase(self, commit: Commit, phase: CommitPhase) -> None:
        """Check `commit`, and inject the storage error or crash that is due at `phase`."""
        if phase == "after-commit":
            self._record_commit(commit.decode_records())
        elif self._is_disk_full:
            raise StoreError("the disk is full")
        else:
            self._check_commit_is_invisible(commit)
        if self._is_recovering:
            return
        fault, self._is_recovering = self.fault, self._should_crash(phase)
        if self._is_recovering:
            self._triggered_crash_points.add((self.commit_count, phase))
        if phase == "after-commit":
            self.commit_count += 1
            self.fault = fault and fault._replace(commit_number=fault.commit_number - 1)
        if fault and (fault.commit_number, fault.phase) == (1, phase):
            self.fault = None
            if fault.is_crash:
                raise _SimulatedCrash
            self._deferred_error = self._deferred_error or FaultInjectedError()
            raise StoreError("the store reported an error")
        if self._is_recovering:
            raise _SimulatedCrash

    def _record_commit(self, records: list[Record]) -> None:
        self._unread_commits.append(records)
        causes = {record.cause for record in records if record.cause.kind != "rule"}
        if any(cause.name not in self._fleet.agents for cause in causes):
            self._write_commit_count += 1
            self._livelock_guard.reset_budget()
            if self._is_dry_run:
                self._deferred_error = ViolationError("a dry run writes to the log")
        try:
            self._execution_checker.record_commit(records, self._now)
            for record in records:
                self._observe_event(record.event)
        except ViolationError as violation:
            # The engine would treat an exception raised here as a failed commit.
            self._deferred_error = violation

    def _observe_event(self, event: event_types.Event) -> None:
        if isinstance(event, event_types.ServiceStarted | event_types.ServiceResumed):
            self._last_running_at = self._recovered_at = self._now
        elif isinstance(event, event_types.NodeLost):
            agent = self._fleet.agents.get(event.node)
            if agent and not agent.is_rejected:
                self._execution_checker.check_node_loss(
                    event.node, agent.last_sent_at, agent.heartbeat_timeout, self._now
                )
            elif not agent and event.node not in self.silent_nodes:
                raise ViolationError(f"{event.node} is lost, though it sends heartbeats")

    def _check_commit_is_invisible(self, commit: Commit) -> None:
        """Record a violation if a reply or a read exposes `commit` before it is durable."""
        if self._pending_reply and self._pending_reply.done():
            self._deferred_error = ViolationError("a write is answered before its commit")
        read = self.engine.read_state(lambda cluster: cluster.position)
        try:
            read.send(None)
        except StopIteration:
            self._deferred_error = ViolationError(
                f"a read exposes position {commit.last} before its commit"
            )
        read.close()

    def on_commit(self, records: list[Record]) -> None:
        logged = self._unread_commits[-1] if self._unread_commits else []
        if [(r.position, r.event) for r in records] != [(r.position, r.event) for r in logged]:
            message = f"the stream exposes position {records[0].position}, which the log lacks"
            self._deferred_error = ViolationError(message)

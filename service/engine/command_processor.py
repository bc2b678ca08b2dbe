"""The synchronous part of the engine: it runs commands and the scheduler, and does no I/O."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ...events import event_types
from ...events.records import Environment, IdempotencyRecord, Record
from ...events.units import SECOND, Instant
from ...projections.idempotency import IDEMPOTENCY_TTL
from ...projections.reducers.dispatch import store_idempotency_record
from ...projections.state.cluster import Cluster
from ..scheduling.event_emitter import create_rule_cause
from ..scheduling.scheduler import Scheduler
from ..scheduling.timers import get_earliest
from ..storage.protocol import Finished
from ..wire.admission_limits import Limits
from ..wire.errors import ClewError, ConflictError
from .commands.recovery import RECOVERY_CAUSE
from .commands.slicing import Sliced, SlicedCommand, run_to_completion
from .commands.submit import RejectedError
from .commands.transaction import Caller, Command, Transaction, compute_fingerprint
from .heartbeat_monitor import HeartbeatMonitor

# After an outage, a lease is restarted if the time left is below both this and half its duration.
_MAX_RENEWAL_TIME = 10 * SECOND
_CLOCK_CAUSE = create_rule_cause("clock")


def build_idempotency_key(caller: Caller, idempotency_key: str) -> str:
    """Return the key of the idempotency record, which is scoped to `caller.user`."""
    # The length prefix prevents collisions between users whose names contain "/".
    return f"{len(caller.user)}/{caller.user}/{idempotency_key}"


class CommandProcessor:
    """Emits events, which update `cluster` at once and are buffered until `take_uncommitted`."""

    def __init__(self, cluster: Cluster, now: Instant, limits: Limits) -> None:
        self.cluster = cluster
        self.scheduler = Scheduler(cluster, now)
        self.emitter = self.scheduler.emitter
        self.heartbeat_monitor = HeartbeatMonitor()
        self._limits = limits
        self._environments: list[Environment] = []
        self.heartbeat_monitor.reset_deadlines(cluster, now)

    def record_service_start(
        self, start: event_types.ServiceStarted, *, is_rewound: bool = False
    ) -> None:
        """Emit `start`. If it changes the incarnation, the log was restored: pause the service.

        `is_rewound` means that the log lost events and may have been appended to since.
        """
        previous = self.cluster.incarnation
        self.emitter.emit(start, RECOVERY_CAUSE)
        if previous not in ("", start.incarnation):
            self.emitter.emit(
                event_types.ServicePaused(previous if is_rewound else None), RECOVERY_CAUSE
            )

    def record_clock_step(self, step: event_types.ClockStepped, now: Instant) -> None:
        self.emitter.now = now
        self.emitter.emit(step, _CLOCK_CAUSE)

    def extend_deadlines_after_outage(self, duration: int) -> None:
        """Restart the leases and gang timeouts affected by `duration` microseconds of outage."""
        if self.cluster.paused_at is None:
            self.scheduler.deadlines.restart_overdue(
                RECOVERY_CAUSE, min(duration, _MAX_RENEWAL_TIME)
            )

    def execute(
        self,
        command: Command[Any],
        caller: Caller,
        key: str | None,
        history: Mapping[str, Finished],
    ) -> Any:
        """Run `command` and return its response, or the stored response if it is a retry.

        `key` is from `build_idempotency_key`, or None. `history` has the finished workloads and
        idempotency records that the command refers to.
        """
        return run_to_completion(self.execute_in_slices(command, caller, key, history))

    def execute_in_slices(
        self,
        command: Command[Any],
        caller: Caller,
        key: str | None,
        history: Mapping[str, Finished],
    ) -> Sliced[Any]:
        """Like `execute`, but yield wherever a `SlicedCommand` does."""
        tx = Transaction(self.scheduler, self.heartbeat_monitor, self._limits, caller, history)
        if key is None:
            return (yield from self._run_command(command, tx))
        command_fingerprint = compute_fingerprint(command.kind, command)
        entry = tx.find_finished(key)
        if isinstance(entry, tuple) and tx.now < entry[0] + IDEMPOTENCY_TTL:
            if entry[1].fingerprint != command_fingerprint:
                message = "Idempotency-Key: this key was already used for a different request"
                raise ConflictError(message, "idempotency_key_reused")
            return msgspec.convert(entry[1].response, command.response_type)
        position = self.cluster.position
        response = yield from self._run_command(command, tx)
        if self.cluster.position > position:
            last_record = self.emitter.records[-1]
            last_record.idempotency_record = IdempotencyRecord(
                key, command_fingerprint, msgspec.to_builtins(command.redact_response(response))
            )
            store_idempotency_record(self.cluster, last_record)
        return response

    def _run_command(self, command: Command[Any], tx: Transaction) -> Sliced[Any]:
        position = self.cluster.position
        try:
            if isinstance(command, SlicedCommand):
                response = yield from command.run_in_slices(tx)
            else:
                response = command.run(tx)
        except (ClewError, RejectedError) as error:
            if self.cluster.position != position:
                # The engine rebuilds its state after an internal error, so nothing is committed.
                raise RuntimeError("a command was rejected after it emitted an event") from error
            if isinstance(error, ClewError):
                raise
            tx.emit(error.event)
            raise error.error from None
        self._environments += tx.environments
        return response

    def run_scheduler(self, budget: int) -> bool:
        """Expire timed-out nodes, then schedule within `budget`. Return whether work remains."""
        if self.cluster.paused_at is None:
            self.heartbeat_monitor.expire_nodes(self.scheduler)
        return self.scheduler.run(budget)

    def get_next_wake_time(self) -> Instant | None:
        expiry = (
            self.heartbeat_monitor.get_next_wake_time() if self.cluster.paused_at is None else None
        )
        return get_earliest(self.scheduler.get_next_wake_time(), expiry)

    def take_uncommitted(self) -> tuple[list[Record], list[Environment]]:
        """Return and clear the records and environments that were buffered since the last call."""
        uncommitted = self.emitter.records, self._environments
        self.emitter.records, self._environments = [], []
        return uncommitted

"""The writes that the engine has accepted and not yet responded to."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ...events.units import SECOND
from ..wire.errors import ClewError, UnavailableError
from .clock import Clock
from .commands.transaction import Caller, Command

# A write that needs history while that is being rebuilt is retried until the timeout.
HISTORY_RETRY_INTERVAL = SECOND // 10
_HISTORY_TIMEOUT = 30 * SECOND


class PendingWrite(Struct):
    command: Command[Any]
    caller: Caller
    idempotency_key: str | None
    # Receives the response and the position that it reflects.
    future: asyncio.Future[tuple[Any, int]]
    # Whether the command is validated in slices, between which reads are served.
    is_large: bool = False
    # The response or the `ClewError` from the command, held back until its commit is durable.
    result: Any = None
    # The uptime at which it was first deferred.
    deferred_at: int | None = None

    def send_result(self, position: int) -> None:
        if isinstance(self.result, ClewError):
            self.send_error(self.result)
        elif not self.future.done():
            self.future.set_result((self.result, position))

    def send_error(self, error: ClewError) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class WriteQueue:
    """Moves each write from `queued` to `uncommitted`, or to `deferred` if it must be retried."""

    def __init__(self) -> None:
        # Not yet executed, in arrival order.
        self.queued: deque[PendingWrite] = deque()
        # The current batch, which awaits its commit.
        self.uncommitted: list[PendingWrite] = []
        # Waiting for history to become available.
        self.deferred: list[PendingWrite] = []
        # The uptime at which `deferred` is retried.
        self._retry_at = 0

    @property
    def waiting_count(self) -> int:
        return len(self.queued) + len(self.deferred)

    def is_retry_due(self, clock: Clock) -> bool:
        return bool(self.deferred) and self._retry_at <= clock.read_uptime()

    def requeue_deferred(self) -> None:
        self.queued.extendleft(reversed(self.deferred))
        self.deferred.clear()

    def take_batch(self, max_count: int) -> list[PendingWrite]:
        """Move up to `max_count` writes from `queued` to `uncommitted`, and return them.

        A large write is alone in its batch: reads during its validation would otherwise wait for
        the commit of the writes before it.
        """
        queued = self.queued
        batch: list[PendingWrite] = []
        if queued and queued[0].is_large:
            batch.append(queued.popleft())
        else:
            while queued and len(batch) < max_count and not queued[0].is_large:
                batch.append(queued.popleft())
        self.uncommitted += batch
        return batch

    def defer_writes(
        self,
        batch: list[PendingWrite],
        needs_history: Callable[[PendingWrite], object],
        uptime: int,
        reason: str,
    ) -> list[PendingWrite]:
        """Defer the writes of the latest `batch` that need history, and return the others.

        A write that has been deferred for `_HISTORY_TIMEOUT` fails with `reason`.
        """
        self._retry_at = uptime + HISTORY_RETRY_INTERVAL
        ready: list[PendingWrite] = []
        for write in batch:
            if not needs_history(write):
                ready.append(write)
                continue
            if write.deferred_at is None:
                write.deferred_at = uptime
            if uptime - write.deferred_at < _HISTORY_TIMEOUT:
                self.deferred.append(write)
            else:
                write.send_error(UnavailableError(reason))
        self.uncommitted[-len(batch) :] = ready
        return ready

    def send_results(self, durable_position: int) -> None:
        """Respond to the `uncommitted` writes. Call it only after their commit is durable."""
        committed, self.uncommitted = self.uncommitted, []
        for write in committed:
            write.send_result(durable_position)

    def reject_all(self, reason: str) -> None:
        """Fail every write with `UnavailableError`, which clients retry.

        An `uncommitted` write may still have been stored.
        """
        for write in (*self.uncommitted, *self.deferred, *self.queued):
            write.send_error(UnavailableError(reason))
        self.uncommitted.clear()
        self.deferred.clear()
        self.queued.clear()

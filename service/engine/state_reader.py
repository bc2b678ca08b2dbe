"""The read side of an engine, which the API depends on. It exposes only durable state."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from ...events.log import LogReader
from ...events.records import Head, Record
from ...projections.state.cluster import Cluster
from ..scheduling.scheduler import Scheduler
from ..storage.protocol import Finished
from ..wire.admission_limits import Limits
from ..wire.errors import ClewError, ForbiddenError, UnavailableError
from .clock import Clock
from .commands.transaction import Caller, Command

T = TypeVar("T")

READ_ONLY_MESSAGE = "this service is read only"


class ReadableLog(LogReader, Protocol):
    async def read_environments(self, keys: Sequence[str]) -> dict[str, dict[str, str]]: ...


class ReadableStorage(Protocol):
    @property
    def log(self) -> ReadableLog: ...

    async def find_finished(self, keys: Sequence[str], /) -> dict[str, Finished]: ...


class StateReader(ABC):
    """Serves reads from the live state. It rejects writes unless a subclass accepts them."""

    # True if it schedules and appends to the log, and False for a read replica.
    is_writer = False

    def __init__(self, clock: Clock, limits: Limits, unavailable_reason: str) -> None:
        self.clock = clock
        self.limits = limits
        self.head = Head()
        # The live state. It may include uncommitted events, so expose it only through `read_state`.
        self.cluster = Cluster()
        # Called after each commit is durable, with its records and the duration of its sync in
        # seconds. `cluster` is then exactly at that commit. A listener must not block or raise.
        self.commit_listeners: list[Callable[[list[Record], float], None]] = []
        # The reason why writes are currently rejected, or None if they are accepted.
        self.unavailable_reason: str | None = unavailable_reason
        self.recovery_seconds = 0.0
        # False until the state is loaded, and from a failed commit until it has been rebuilt.
        self._is_state_valid = False
        self._is_stopped = False
        self._progress = asyncio.Event()

    @property
    @abstractmethod
    def storage(self) -> ReadableStorage: ...

    @property
    @abstractmethod
    def scheduler(self) -> Scheduler: ...

    @property
    def durable_position(self) -> int:
        return self.head.position

    @property
    def is_serving(self) -> bool:
        return self._is_state_valid and not self._is_stopped

    @property
    def has_work(self) -> bool:
        """Whether an iteration of the engine is due."""
        return False

    def enqueue_command(
        self, command: Command[T], caller: Caller, idempotency_key: str | None = None
    ) -> asyncio.Future[tuple[T, int]]:
        raise ForbiddenError(READ_ONLY_MESSAGE)

    def record_heartbeat(self, node_id: str) -> bool:
        return False

    async def read_state(self, render: Callable[[Cluster], T]) -> tuple[T, int]:
        """Return `render(cluster)` and the position that it reflects, once that is durable.

        A `ClewError` from `render` is also held back until then. If the commit fails, `render` is
        called again on the recovered state.
        """
        while True:
            cluster, position = self.cluster, self.cluster.position
            if self.is_serving:
                cluster.resolve_quotas()
                try:
                    value = render(cluster)
                except ClewError:
                    if await self._wait_until_durable(cluster, position):
                        raise
                else:
                    if await self._wait_until_durable(cluster, position):
                        return value, position
            else:
                await self._wait_for_progress()

    async def _wait_until_durable(self, cluster: Cluster, position: int) -> bool:
        """Return False if `cluster` is discarded first, after a failed commit."""
        while self._is_state_valid and self.cluster is cluster:
            if self.durable_position >= position:
                return True
            await self._wait_for_progress()
        return False

    async def _wait_for_progress(self) -> None:
        if self._is_stopped:
            raise UnavailableError(self.unavailable_reason or "the service has stopped")
        await self._progress.wait()

    def _notify_readers(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()

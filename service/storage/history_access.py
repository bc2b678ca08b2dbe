"""The connections of a `QueryStore`, and read-your-writes consistency for its queries."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import select

from ...events.clock_steps import ClockStep
from ...events.database import Database
from ...events.log import StoreError
from ...events.log_reader import read_commit_hash
from ...events.records import Head
from ...events.sql_log import SqlLogReader
from ...migrations import schema
from ...projections.history.reader import HistoryReader
from ...projections.history.tables import progress
from ...projections.state.cluster import Cluster
from .clock_step_cache import ClockStepCache
from .history_manager import CORRUPTION_ERRORS, HistoryManager, InlineHistoryManager, get_file_id
from .location import Location
from .query_worker_pool import QueryWorkerPool

T = TypeVar("T")
P = ParamSpec("P")

logger = logging.getLogger("clew.history")

_PROGRESS = select(progress)


class HistoryAccess:
    """Delays a query until history includes every commit that preceded the query."""

    def __init__(
        self,
        location: Location,
        *,
        history_manager: HistoryManager | None = None,
        worker_pool: QueryWorkerPool | None = None,
        timeout: float | None = None,
    ) -> None:
        """`timeout` limits the wait for history, in seconds. None means no limit."""
        self.location = location
        self.log = SqlLogReader(location.log)
        self.history = HistoryReader(Database(location.history, "read"))
        self.history_manager: HistoryManager = history_manager or InlineHistoryManager(
            location, self.log
        )
        self.worker_pool = worker_pool
        # Serializes the jobs that start one process per core.
        self.parallel_job_lock = asyncio.Lock()
        self.timeout = timeout
        # If set, queries treat it as the head of the log.
        self.pinned_head: Head | None = None
        # The file id of the history that was last validated against this log.
        self._validated_file_id: int | None = None
        # The engine's state, which has the owners of applications that are not yet projected.
        self.live_cluster: Cluster | None = None
        # The most recently queried past state, and the position that it was loaded for.
        self.cached_state: tuple[Cluster, int] | None = None
        self._clock_steps = ClockStepCache(self.log, self.history, self.read_projected_position)

    async def close(self) -> None:
        if self.worker_pool:
            await self.worker_pool.close()
        await self.history.database.close()
        await self.log.close()

    async def read_head(self) -> Head:
        return self.pinned_head or await self.log.read_head()

    async def load_clock_steps(self) -> Sequence[ClockStep]:
        """Return the steps that correct stored timestamps. It never waits for history."""
        steps = self.live_cluster and self._clock_steps.get_steps_if_current(self.live_cluster)
        if steps is None:
            steps = await self._clock_steps.load_steps((await self.read_head()).position)
        return steps

    async def read_projected_position(self) -> int:
        """Return history's progress, or 0 if it is missing, corrupt or from another log."""
        database = self.history.database
        file_id = get_file_id(database.address)
        if file_id is not None and file_id == self._validated_file_id:
            with suppress(StoreError):
                for position, _ in await database.fetch_rows(_PROGRESS):
                    return position
        self._validated_file_id = None
        await database.close()
        with suppress(StoreError):
            if (
                file_id is not None
                and await database.run_sync(schema.read_revision) == schema.REVISIONS[-1]
            ):
                for position, hash in await database.fetch_rows(_PROGRESS):
                    if await read_commit_hash(self.log, position) == hash:
                        self._validated_file_id = file_id
                        return position
        return 0

    async def wait_for_history(self, position: int, timeout: float | None = None) -> None:
        """Wait until `position` is projected. Raises `StoreError` after `timeout` seconds."""
        projected_position = 0
        try:
            async with asyncio.timeout(timeout or self.timeout):
                while (
                    projected_position := await self.read_projected_position()
                ) < position or self._validated_file_id is None:
                    await self.history_manager.advance_history()
        except TimeoutError:
            raise StoreError(
                f"history is catching up, at position {projected_position} of {position}"
            ) from None

    async def query_history(
        self, query: Callable[[int], Awaitable[T]], until: int | None = None
    ) -> T:
        """Return `query(head_position)` once history reaches the head, or `until - 1` if lower.

        If history is corrupt, rebuild it and retry once.
        """
        position = (await self.read_head()).position
        required_position = position if until is None else min(position, until - 1)
        await self.wait_for_history(required_position)
        try:
            return await query(position)
        except CORRUPTION_ERRORS as error:
            logger.warning("rebuilding history from the log: %s", error)
            await self.history_manager.rebuild_history()
        await self.wait_for_history(required_position)
        return await query(position)

    async def query_in_worker(
        self, query: Callable[Concatenate[Self, P], Awaitable[T]], *args: P.args, **_: P.kwargs
    ) -> T:
        """Wait for history, then run `query(store, *args)` in the worker pool if there is one.

        `query` must be importable, and its arguments and result must be picklable.
        """
        run: Any = query
        head = await self.read_head()
        return await self.query_history(lambda _: self.run_in_worker(head, run, *args))

    async def run_in_worker(
        self, head: Head | None, query: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        """Like `query_in_worker`, but without waiting for history."""
        if self.worker_pool:
            return await self.worker_pool.run(head, query, *args)
        return await query(self, *args)

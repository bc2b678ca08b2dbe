"""Runs long queries in subprocesses, so that they never delay scheduling."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ...events.log import StoreError
from ...events.records import Head
from ..common.gc_tuning import GcProfile, configure_gc, schedule_idle_collection
from .location import Location
from .subprocess_channel import ChildChannel, ParentChannel, run_child

WORKER_COUNT = 3
_IDLE_TIMEOUT = 60


class QueryWorkerPool:
    """Starts workers on demand, and stops all but one after `_IDLE_TIMEOUT` seconds of idling."""

    def __init__(self, location: Location, max_workers: int = WORKER_COUNT) -> None:
        self._location = location
        self._semaphore = asyncio.Semaphore(max_workers)
        self._idle_workers: list[ChildChannel] = []
        self._all_workers: set[ChildChannel] = set()
        # Cache affinity: the worker that last ran a query still has the state that it loaded.
        self._last_worker_by_query: dict[str | None, ChildChannel] = {}
        self._shrink_task: asyncio.Task[None] | None = None

    async def run(self, head: Head | None, query: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Run `query(store, *args)` in a worker, on a store that is pinned at `head`.

        If `args[0]` is a string, it is the query name that selects the preferred worker.
        """
        query_name = args[0] if args and isinstance(args[0], str) else None
        async with self._semaphore:
            child = None
            try:
                child = self._last_worker_by_query[query_name] = await self._acquire_worker(
                    self._last_worker_by_query.get(query_name)
                )
                child.send_message((head, query, args))
                result, error = await child.receive_message()
                self._idle_workers.append(child)
                child = None
            except (EOFError, OSError):
                raise StoreError("the query worker process exited") from None
            finally:
                if child:
                    await self._stop_worker(child)
        if len(self._idle_workers) > 1:
            if self._shrink_task:
                self._shrink_task.cancel()
            self._shrink_task = asyncio.create_task(self._stop_idle_workers())
        if error:
            raise error
        return result

    async def _acquire_worker(self, preferred: ChildChannel | None) -> ChildChannel:
        """Return `preferred` if it is idle, else another idle worker, else a new one."""
        self._idle_workers.sort(key=lambda child: child is preferred)
        while self._idle_workers:
            child = self._idle_workers.pop()
            if child.is_alive:
                return child
            await self._stop_worker(child)
        child = await ChildChannel.start(__name__)
        self._all_workers.add(child)
        child.send_message(self._location)
        return child

    async def _stop_worker(self, child: ChildChannel) -> None:
        self._all_workers.discard(child)
        await child.stop()

    async def _stop_idle_workers(self) -> None:
        await asyncio.sleep(_IDLE_TIMEOUT)
        while len(self._idle_workers) > 1:
            await self._stop_worker(self._idle_workers.pop(0))

    async def close(self) -> None:
        if self._shrink_task:
            self._shrink_task.cancel()
        self._idle_workers.clear()
        while self._all_workers:
            await self._all_workers.pop().stop()


async def _main(parent: ParentChannel) -> None:
    from .query_store import QueryStore

    store = QueryStore(await parent.inbox.get())
    configure_gc(GcProfile.QUERY_WORKER)
    gc_timer = None
    while True:
        store.pinned_head, query, args = await parent.inbox.get()
        if gc_timer:
            gc_timer.cancel()
        try:
            parent.send_message((await query(store, *args), None))
        except Exception as error:
            parent.send_message((None, error))
        gc_timer = schedule_idle_collection()


if __name__ == "__main__":
    run_child(_main)

"""The engine's lookups of finished work, which never wait for history to be rebuilt."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from ...events.database import Database
from ...events.log import StoreError
from ...events.records import CorruptLogError
from ...projections.history.reader import HistoryReader
from .history_manager import CORRUPTION_ERRORS
from .protocol import Finished, HistoryUnavailableError
from .query_store import QueryStore

logger = logging.getLogger("clew.history")

_RETRY_INTERVAL = 1.0


class HistoryLookup:
    """Uses a dedicated connection, so that the engine never waits behind a query."""

    def __init__(self, store: QueryStore) -> None:
        self._store = store
        self._history = HistoryReader(Database(store.location.history, "read"))
        self._repair_task: asyncio.Task[None] | None = None

    @property
    def is_available(self) -> bool:
        return self._repair_task is None or self._repair_task.done()

    async def find_finished(
        self, keys: Sequence[str], required_position: int
    ) -> dict[str, Finished]:
        """Look up `keys` in history, which must have reached `required_position`.

        On failure, start a background repair and raise `HistoryUnavailableError`.
        """
        if self.is_available:
            try:
                return await self._find_with_reconnect(keys, required_position)
            except (*CORRUPTION_ERRORS, StoreError) as error:
                logger.warning("history is unavailable: %s", error)
                if self.is_available:
                    repair = self._repair_history(
                        required_position, rebuild=isinstance(error, CORRUPTION_ERRORS)
                    )
                    self._repair_task = asyncio.create_task(repair)
        raise HistoryUnavailableError("history is being rebuilt from the log")

    async def _find_with_reconnect(
        self, keys: Sequence[str], required_position: int
    ) -> dict[str, Finished]:
        with suppress(*CORRUPTION_ERRORS, StoreError):
            return await self._find_once(keys, required_position)
        # The connection may be to a file that a rebuild has since replaced.
        await self.close_connection()
        return await self._find_once(keys, required_position)

    async def _find_once(self, keys: Sequence[str], required_position: int) -> dict[str, Finished]:
        results, position = await self._history.find_finished(
            keys, await self._store.load_clock_steps()
        )
        if position < required_position:
            raise StoreError(f"history is at position {position}, below {required_position}")
        return results

    async def _repair_history(self, required_position: int, rebuild: bool) -> None:
        while True:
            try:
                if rebuild:
                    await self._store.history_manager.rebuild_history()
                    rebuild = False
                await self._store.wait_for_history(required_position)
                return await self.close_connection()
            except (*CORRUPTION_ERRORS, StoreError, CorruptLogError):
                # The projector process logs the cause.
                await asyncio.sleep(_RETRY_INTERVAL)

    async def close_connection(self) -> None:
        """Close the connection. The next lookup opens it again."""
        await self._history.database.close()

    async def close(self) -> None:
        if self._repair_task:
            self._repair_task.cancel()
            await asyncio.wait([self._repair_task])
        await self.close_connection()

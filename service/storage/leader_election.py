"""Elects one leader among the services on a PostgreSQL database. The head row fences others."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from ...events.database import Database
from ...events.log import FencedError, StoreError
from ...events.records import Head
from .location import Location
from .locks import ADVISORY_LOCK_IDS

logger = logging.getLogger("clew.election")

# In seconds. The lease expires well before PostgreSQL ends the session and releases its lock.
_RENEWAL_INTERVAL = 0.1
_LEASE_DURATION = 4
_SESSION_TIMEOUT = 6

_TRY_LOCK = (
    f"SELECT pg_try_advisory_lock({ADVISORY_LOCK_IDS['serve']}), epoch, position,"
    f" set_config('idle_session_timeout', '{_SESSION_TIMEOUT}s', false) FROM head"
)


class LogWriter(Protocol):
    """The part of the engine that the election controls."""

    @property
    def head(self) -> Head:
        """The last durable commit, and the writer's epoch."""
        ...

    async def run(self) -> None: ...

    def close(self) -> None:
        """Make `run` return."""
        ...


class LeaderElection:
    """The leader holds an advisory lock, which is released when its session ends or times out.

    A separate thread renews the lease, so that a long recovery or a large write on the event loop
    does not cause a failover.
    """

    def __init__(self, location: Location) -> None:
        # Whether the first attempt to acquire the lock has completed.
        self.is_decided = False
        self._location = location
        self._is_fenced = False
        self._lease_end = 0.0
        # The running engine, and a thread-safe callback that closes it.
        self._leader: tuple[LogWriter, Callable[[], object]] | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run_renewal_loop()), daemon=True
        )
        self._thread.start()

    def has_lease(self) -> bool:
        return time.monotonic() < self._lease_end

    async def run(self, engine: LogWriter) -> None:
        """Run `engine`. Raises `FencedError` after a takeover or a rewind, even if it is idle."""
        loop = asyncio.get_running_loop()
        self._leader = (engine, lambda: loop.call_soon_threadsafe(engine.close))
        await engine.run()
        if self._is_fenced:
            raise FencedError("another service has taken over the log")

    async def close(self) -> None:
        self._stop.set()
        await asyncio.to_thread(self._thread.join, _LEASE_DURATION)

    async def _run_renewal_loop(self) -> None:
        session = Database(self._location.log, "read")
        has_failed = False
        while not self._stop.is_set():
            try:
                if has_failed and not self._leader:
                    # A database restart releases the lock while the leader's lease is still valid.
                    await session.fetch_rows("SELECT 1")
                    await asyncio.to_thread(self._stop.wait, _LEASE_DURATION)
                await self._renew_lease(session)
                has_failed = False
            except StoreError as error:
                self._lease_end = 0
                if not has_failed:
                    logger.warning("the database cannot be reached: %s", error)
                has_failed = True
            await asyncio.sleep(_RENEWAL_INTERVAL)
        self._lease_end = 0
        with suppress(StoreError):
            await session.close()

    async def _renew_lease(self, session: Database) -> None:
        leader, requested_at = self._leader, time.monotonic()
        # Read before the query, so that the stored head can only be at or after it.
        durable_head = leader[0].head if leader else Head()
        ((is_locked, epoch, position, _),) = await session.fetch_rows(_TRY_LOCK)
        if leader and (epoch != durable_head.epoch or position < durable_head.position):
            self._is_fenced = True
            self._stop.set()
            leader[1]()
        self._lease_end = requested_at + _LEASE_DURATION if is_locked and not self._is_fenced else 0
        self.is_decided = True

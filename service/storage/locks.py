"""Inter-process locks on a store: for serving, for projecting history and for migrating."""

import fcntl
import os
from pathlib import Path

from ...events.database import Database
from ...events.log import StoreError
from .location import Location, create_private_file

# The ids of PostgreSQL advisory locks. They only have to be unique to Clew.
ADVISORY_LOCK_IDS = {"schema": 0x636C6577_01, "serve": 0x636C6577_02, "history": 0x636C6577_03}


class InUseError(StoreError):
    """A running service holds the log's lock."""


class StoreLock:
    """An inter-process lock, released on exit: a file lock or a PostgreSQL advisory lock."""

    def __init__(self, location: Location, name: str, *, shared: bool = False) -> None:
        """On PostgreSQL, several processes may hold the lock together if all pass `shared`."""
        self._function = "pg_try_advisory_lock_shared" if shared else "pg_try_advisory_lock"
        # A reader's history may be temporary, while the service's lock is beside the log.
        address = location.history if name == "history" else location.log
        self._target = address.with_name(f"{name}.lock") if isinstance(address, Path) else address
        self._name = name
        self._file: int | None = None
        self._session: Database | None = None

    def has_lock_file(self) -> bool:
        """Return whether `try_acquire` would create no file."""
        return not isinstance(self._target, Path) or self._target.exists()

    async def try_acquire(self) -> bool:
        """Acquire the lock without waiting. Return False if another process holds it."""
        if not isinstance(self._target, Path):
            self._session = self._session or Database(self._target, "read")
            query = f"SELECT {self._function}({ADVISORY_LOCK_IDS[self._name]})"
            return (await self._session.fetch_rows(query))[0][0]
        if self._file is None:
            create_private_file(self._target)
            self._file = os.open(self._target, os.O_RDONLY)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    async def release(self) -> None:
        if self._file is not None:
            os.close(self._file)
        if self._session:
            await self._session.close()
        self._file = self._session = None

"""The location of a log and its history: a data directory, or a PostgreSQL database."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from ...events.database import DatabaseAddress
from ...events.high_watermark import HighWatermark
from ...events.log import StoreError
from ...events.postgres_url import parse_postgres_url

LOG_FILE, HISTORY_FILE, HIGH_WATERMARK_FILE = "log.db", "history.db", "head.mark"


class Location(Struct, frozen=True):
    log: DatabaseAddress
    history: DatabaseAddress

    @classmethod
    def from_options(cls, data: Path | str | None, database: str | None = None) -> "Location":
        """Return the location for `--data` and `--database`. `database` takes precedence."""
        if not database:
            if data is None:
                raise StoreError("give a data directory or a database")
            return cls(Path(data).absolute() / LOG_FILE, Path(data).absolute() / HISTORY_FILE)
        url = parse_postgres_url(database)
        if not find_spec("asyncpg"):
            raise StoreError("PostgreSQL needs an extra: pip install 'clew[postgres]'")
        return cls(url, url)

    @property
    def directory(self) -> Path | None:
        return self.log.parent if isinstance(self.log, Path) else None

    def get_high_watermark(self) -> HighWatermark | None:
        """Return the file that records the last acknowledged commit, or None for PostgreSQL."""
        return self.directory and HighWatermark(self.directory / HIGH_WATERMARK_FILE)

    def __str__(self) -> str:
        return str(self.directory or self.log)


def create_private_file(path: Path) -> None:
    """Create `path`, readable only by its directory's owner. SQLite's WAL inherits the mode."""
    try:
        if not path.parent.is_dir():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _fsync_directory(path.parent.parent)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            if os.geteuid() == 0:
                owner = path.parent.stat()
                os.chown(path, owner.st_uid, owner.st_gid)
    except OSError as error:
        raise StoreError(f"{error.filename}: {error.strerror}") from None


def _fsync_directory(directory: Path) -> None:
    """Sync `directory`, so that a new subdirectory and its log survive a power loss."""
    with suppress(PermissionError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def list_sqlite_files(path: Path) -> list[Path]:
    """Return the paths of the WAL, the shared-memory file and the database `path` itself."""
    return [path.with_name(path.name + suffix) for suffix in ("-wal", "-shm", "")]

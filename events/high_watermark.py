"""A copy of the log's head position and hash in a file outside the database.

SQLite silently discards the tail of a corrupt WAL. A head below the watermark reveals that loss.
"""

import logging
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("clew.log")

_LINE_PATTERN = re.compile(rb"((\d{20}) ([0-9a-f]{64})) ([0-9a-f]{8})\n")


class HighWatermark:
    """Written after each commit's fsync, and not synced: it may lag the log, but is never ahead."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_failing = False

    def read(self) -> tuple[int, bytes] | None:
        """Return (position, hash), or None if the file is missing or its write was torn."""
        with suppress(FileNotFoundError):
            match = _LINE_PATTERN.match(self.path.read_bytes())
            if match and zlib.crc32(match[1]) == int(match[4], 16):
                return int(match[2]), bytes.fromhex(match[3].decode())
        return None

    def write(self, position: int, hash: bytes) -> None:
        """Overwrite the watermark. A failure is only logged, as the commit is already durable."""
        payload = f"{position:020} {hash.hex()}".encode()
        line = b"%b %08x\n" % (payload, zlib.crc32(payload))
        try:
            # Opened for each write, so that a deleted or replaced file is recreated.
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, line, 0)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not self._is_failing:
                logger.error("%s cannot be written: %s", self.path, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False

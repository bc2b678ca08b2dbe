"""An append-only file of framed messages, which its owner compacts by rewriting it."""

import os
from collections.abc import Iterable
from pathlib import Path

from .messages import encode_message

# Compaction is due when the file exceeds twice its last rewritten size by this many bytes.
_COMPACTION_SLACK = 2**20


class FrameFile:
    """Call `rewrite_records` before the first `append`, which never syncs to disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd = -1
        self._size = self._compaction_size = 0

    @property
    def needs_compaction(self) -> bool:
        return self._size > self._compaction_size

    def append(self, record: object) -> None:
        """Append all of `record`, or raise `OSError` and append none of it."""
        data, written = encode_message(record), 0
        try:
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self._size + written)
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += written

    def rewrite_records(self, records: Iterable[object], *, sync: bool = False) -> None:
        """Atomically replace the file's contents with `records`."""
        data = b"".join(map(encode_message, records))
        temporary_path = self._path.with_suffix(".new")
        try:
            temporary_path.touch(0o600)
            temporary_path.write_bytes(data)
            with temporary_path.open("r+b", buffering=0) as file:
                if sync:
                    os.fdatasync(file)
                temporary_path.replace(self._path)
                self.close()
                self._fd = os.dup(file.fileno())
        finally:
            temporary_path.unlink(missing_ok=True)
        self._size, self._compaction_size = len(data), 2 * len(data) + _COMPACTION_SLACK

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

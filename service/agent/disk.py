"""Checks that the data directory has space for another container's records and output."""

import os
import tempfile
from pathlib import Path

# The required free space is the smaller of these two.
_MIN_FREE_BYTES, _MIN_FREE_FRACTION = 16 * 2**20, 0.05
_PROBE = bytes(4096)


def find_disk_problem(directory: Path, *, probe_write: bool) -> str | None:
    """Return why `directory` is unusable, or None.

    An exceeded quota or a read-only mount is detected only with `probe_write`.
    """
    try:
        stats = os.statvfs(directory)
        free_blocks = stats.f_bavail if os.geteuid() else stats.f_bfree
        min_blocks = min(_MIN_FREE_BYTES / stats.f_frsize, _MIN_FREE_FRACTION * stats.f_blocks)
        if free_blocks < min_blocks:
            return f"the disk of {directory} is full"
        if probe_write:
            with tempfile.TemporaryFile(dir=directory) as file:
                file.write(_PROBE)
    except OSError as error:
        return describe_write_error(directory, error)
    return None


def describe_write_error(directory: Path, error: OSError) -> str:
    return f"cannot write to {directory}: {error.strerror}"

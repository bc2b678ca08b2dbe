"""The host's uptime and boot id, which a change of the wall clock does not affect."""

import time
from pathlib import Path

from ...events.units import SECOND, to_microseconds

# Unlike CLOCK_MONOTONIC, it advances while the host is suspended.
_UPTIME_CLOCK: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_UPTIME_PATH = Path("/proc/uptime")
_BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")


def read_boot_id() -> str | None:
    try:
        return _BOOT_ID_PATH.read_text().strip() or None
    except OSError:
        return None


class UptimeReader:
    """Reads `clock_gettime`, and checks each discontinuity against `/proc/uptime`.

    An interposed library such as libfaketime can step every clock of the C library at once. The
    file is not affected, but is too slow and too coarse (10 ms) to read each time.
    """

    def __init__(self) -> None:
        self._correction = 0
        self._last_uptime = -2 * SECOND

    def read_uptime(self) -> int:
        """Return the microseconds since boot. The value never decreases."""
        uptime = self._read_corrected_clock()
        if not 0 <= uptime - self._last_uptime <= SECOND:
            self._calibrate_clock()
            uptime = max(self._last_uptime, self._read_corrected_clock())
        self._last_uptime = uptime
        return uptime

    def _read_corrected_clock(self) -> int:
        return time.clock_gettime_ns(_UPTIME_CLOCK) // 1000 + self._correction

    def _calibrate_clock(self) -> None:
        before = self._read_corrected_clock()
        try:
            kernel_uptime = to_microseconds(float(_UPTIME_PATH.read_text().split()[0]))
        except (OSError, ValueError, IndexError):
            return
        after = self._read_corrected_clock()
        if not before - SECOND <= kernel_uptime <= after + SECOND:
            self._correction += kernel_uptime - after

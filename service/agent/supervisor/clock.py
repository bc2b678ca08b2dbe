"""The clock that the agent and its supervisor share."""

import time
from pathlib import Path


def get_uptime() -> float:
    """Return the seconds since boot, suspension included. Setting the date does not affect it."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read_boot_id() -> str:
    """Return the id of this boot. Uptimes are comparable only under one id."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

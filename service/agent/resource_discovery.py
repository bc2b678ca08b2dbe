"""Detects the machine's capacity, within the agent's cgroup limits and CPU affinity."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ...events.units import Resources

_CGROUP_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def find_agent_cgroups(
    membership: Path = _MEMBERSHIP_FILE, mount: Path = _CGROUP_MOUNT
) -> dict[str, Path]:
    """Return this process's cgroup directories: by controller for v1, and under "" for v2."""
    paths: dict[str, Path] = {}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= {name: mount / name / path.lstrip("/") for name in controllers.split(",")}
    return paths


def detect_capacity(cgroups: dict[str, Path], gpu_count: float) -> Resources:
    """Return the CPU and memory available under the limits of `cgroups`, plus `gpu_count`."""
    cpu: float = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total
    for limit, *_ in (
        *_read_limits(cgroups.get(""), "memory.max"),
        *_read_limits(cgroups.get("memory"), "memory.limit_in_bytes"),
    ):
        memory = min(memory, limit)
    for quota, period in (
        *_read_limits(cgroups.get(""), "cpu.max"),
        *_read_limits(cgroups.get("cpu"), "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ):
        cpu = min(cpu, math.floor(quota * 1000 / period) / 1000)
    return {"cpu": cpu, "memory": memory} | ({"gpu": gpu_count} if gpu_count else {})


def _read_limits(cgroup: Path | None, *files: str) -> Iterator[list[int]]:
    """Yield the integers in `files` for `cgroup` and each ancestor that sets a limit there."""
    if cgroup is None:
        return
    for directory in (cgroup, *cgroup.parents):
        with suppress(OSError):
            values = [value for file in files for value in (directory / file).read_text().split()]
            if values and all(value.isdigit() for value in values):
                yield [int(value) for value in values]

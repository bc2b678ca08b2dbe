"""One cgroup per container, in the cgroup v2 subtree that is delegated to the agent."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ....events.units import Resources
from . import processes

OomKill = Literal["container", "node"]

_CONTROLLERS = ("cpu", "memory")
# A cgroup with controllers enabled for its children cannot contain processes, so the agent and the
# supervisor move to this leaf.
_SUPERVISOR_LEAF = "supervisor"
_CPU_PERIOD_MICROSECONDS = 100_000
_MIN_CPU_QUOTA_MICROSECONDS = 1000


def prepare_parent_cgroup(agent_cgroup: Path) -> Path | None:
    """Create and return the containers' parent cgroup, or None if `agent_cgroup` is unusable."""
    if agent_cgroup.suffix == ".service":
        # systemd would restart the agent here, which fails once subtree controllers are enabled.
        return None
    base = agent_cgroup.parent if agent_cgroup.name == _SUPERVISOR_LEAF else agent_cgroup
    try:
        available_controllers = (base / "cgroup.controllers").read_text().split()
        if not (_is_delegated(base) and set(_CONTROLLERS) <= set(available_controllers)):
            return None
        member_pids = _read_pids(base)
        if not all(map(_is_agent_process, member_pids)):
            return None
        (base / _SUPERVISOR_LEAF).mkdir(exist_ok=True)
        for pid in member_pids:
            (base / _SUPERVISOR_LEAF / "cgroup.procs").write_text(str(pid))
        for cgroup in (base, base / "containers"):
            cgroup.mkdir(exist_ok=True)
            (cgroup / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in _CONTROLLERS))
    except OSError:
        return None
    return base / "containers"


def _is_delegated(cgroup: Path) -> bool:
    # Root can write to any cgroup, so for root only systemd's delegation xattr is evidence.
    if os.geteuid():
        return cgroup.stat().st_uid == os.geteuid()
    return not {"trusted.delegate", "user.delegate"}.isdisjoint(os.listxattr(cgroup))


def _is_agent_process(pid: int) -> bool:
    """Return whether `pid` is this process or a child of it, or has exited."""
    process = processes.read_process(pid)
    return process is None or os.getpid() in (pid, process.parent_pid)


def _read_pids(cgroup: Path) -> list[int]:
    return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split()]


def create_cgroup(cgroup: Path, resources: Resources) -> None:
    cgroup.mkdir()
    if cpu := resources.get("cpu"):
        quota = max(_MIN_CPU_QUOTA_MICROSECONDS, round(cpu * _CPU_PERIOD_MICROSECONDS))
        (cgroup / "cpu.max").write_text(f"{quota} {_CPU_PERIOD_MICROSECONDS}")
    if memory := resources.get("memory"):
        (cgroup / "memory.max").write_text(str(memory))
        (cgroup / "memory.oom.group").write_text("1")
        # A kernel that does not account for swap has no such file.
        with suppress(OSError):
            (cgroup / "memory.swap.max").write_text("0")


def join_cgroup(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def list_processes(cgroup: Path) -> set[processes.ProcessInfo]:
    try:
        candidates = map(processes.read_process, _read_pids(cgroup))
    except OSError:
        return set()
    return {process for process in candidates if process and not process.is_zombie}


def remove_cgroup(cgroup: Path) -> OomKill | None:
    """Remove `cgroup`. After an OOM kill in it, return whose memory was exhausted."""
    counts: dict[str, str] = {}
    with suppress(OSError):
        counts = dict(line.split() for line in (cgroup / "memory.events").read_text().splitlines())
    with suppress(OSError):
        cgroup.rmdir()
    if counts.get("oom_kill", "0") == "0":
        return None
    # `oom_kill` counts kills by any OOM killer, and `oom` only hits of this cgroup's own limit.
    return "node" if counts.get("oom", "0") == "0" else "container"

"""Measures a container's memory where no cgroup limits it."""

from collections.abc import Collection

from . import processes
from .processes import ProcessInfo


def exceeds_limit(members: Collection[ProcessInfo], limit: float) -> bool:
    """Return whether `members` together use more than `limit` bytes of unreclaimable memory."""
    # The resident set size is cheap to sum, and is an upper bound.
    if sum(process.resident_bytes for process in members) <= limit:
        return False
    by_pid = {process.pid: process for process in members}
    counted = [p for p in members if not _is_vfork_child(p, by_pid.get(p.parent_pid))]
    sizes = list(map(_read_proportional_size, counted))
    if sum(sizes) <= limit:
        return False
    # A scan is not atomic: when a process exits, its share of a page moves to processes that are
    # read later, and is counted twice. That process has a size of 0 in a second scan.
    return sum(map(min, sizes, map(_read_proportional_size, counted))) > limit


def _is_vfork_child(process: ProcessInfo, parent: ProcessInfo | None) -> bool:
    """Until it calls exec, such a child reports its suspended parent's memory as its own."""
    return (
        parent is not None and parent.state == "D" and parent.virtual_bytes == process.virtual_bytes
    )


def _read_proportional_size(process: ProcessInfo) -> int:
    """Return the PSS of anonymous and shared memory in bytes. Mapped files are not counted."""
    lines = processes.read_file(f"/proc/{process.pid}/smaps_rollup").splitlines()
    sizes = [int(line.split()[1]) for line in lines if line.startswith((b"Pss_Anon", b"Pss_Shmem"))]
    if sizes:
        return sum(sizes) * 1024
    # Either it has exited, and has nothing resident now, or its smaps_rollup is not readable.
    current = processes.read_process(process.pid)
    return current.resident_bytes if current and current.start_ticks == process.start_ticks else 0

"""Finds containers' processes in /proc. A process is identified by its pid and start time."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from msgspec import Struct

from .journal import JournalEntry

LAUNCH_TOKEN_VARIABLE = "CLEW_LAUNCH"
SET_DUMPABLE, SET_CHILD_SUBREAPER = 4, 36

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class ProcessInfo(Struct, frozen=True, gc=False):
    """The fields of /proc/PID/stat that the supervisor uses."""

    pid: int
    parent_pid: int
    process_group: int
    session_id: int
    # In clock ticks since boot.
    start_ticks: int
    resident_bytes: int
    is_zombie: bool
    # As in ps: R is runnable, D uninterruptible and T stopped.
    state: str
    virtual_bytes: int


def call_prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def read_file(path: str) -> bytes:
    """Return the contents of `path`, or b"" if the process has exited or access is denied."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def read_process(pid: int) -> ProcessInfo | None:
    # The command name precedes the other fields, and may contain spaces and parentheses.
    if not (fields := read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()):
        return None
    parent, group, session = map(int, fields[1:4])
    # A process whose main thread has exited shows as a zombie while its other threads run.
    is_zombie = fields[0] in b"ZX" and int(fields[17]) <= 1
    start_ticks, virtual, pages = map(int, fields[19:22])
    state = fields[0].decode()
    return ProcessInfo(
        pid, parent, group, session, start_ticks, pages * _PAGE_BYTES, is_zombie, state, virtual
    )


def send_signal(process: ProcessInfo, signal: int) -> None:
    """Send `signal` to `process`, unless it has exited or its pid has been reused."""
    if (current := read_process(process.pid)) and current.start_ticks == process.start_ticks:
        with suppress(OSError):
            os.kill(process.pid, signal)


def may_have_orphans(leader_pids: Collection[int]) -> bool:
    """Return whether the supervisor may have a child outside `leader_pids`.

    The supervisor is a subreaper, so every process that outlives its parent becomes its child.
    """
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as file:
            return any(int(pid) not in leader_pids for pid in file.readall().split())
    except OSError:
        return True


class ProcessSnapshot:
    """The live descendants of each container, from one scan of /proc."""

    def __init__(
        self, entries: Collection[JournalEntry], inherited: Collection[JournalEntry] = ()
    ) -> None:
        """`inherited` entries are an earlier supervisor's, so they are not our descendants."""
        candidates = (read_process(int(name)) for name in os.listdir("/proc") if name.isdigit())
        all_processes = [process for process in candidates if process]
        self._children: defaultdict[int, list[ProcessInfo]] = defaultdict(list)
        for process in all_processes:
            self._children[process.parent_pid].append(process)
        self.members: defaultdict[str, set[ProcessInfo]] = defaultdict(set)
        # Descendants that have left their session and cleared their environment.
        self.unattributed: set[ProcessInfo] = set()
        ids_by_session = {entry.pid: entry.work.id for entry in entries}
        ids_by_token = {entry.mark: entry.work.id for entry in entries}
        for process in self._children[os.getpid()]:
            id = ids_by_session.get(process.session_id)
            id = id or ids_by_token.get(_read_launch_token(process))
            (self.members[id] if id else self.unattributed).update(self._list_process_tree(process))
        if inherited:
            ids_by_leader = {(entry.pid, entry.birth): entry.work.id for entry in inherited}
            ids_by_token = {entry.mark: entry.work.id for entry in inherited}
            for process in all_processes:
                id = ids_by_leader.get((process.pid, process.start_ticks))
                id = id or ids_by_token.get(_read_launch_token(process))
                if id:
                    self.members[id].update(self._list_process_tree(process))

    def _list_process_tree(self, root: ProcessInfo) -> list[ProcessInfo]:
        tree = [root]
        for process in tree:
            tree += self._children.get(process.pid, ())
        return [process for process in tree if not process.is_zombie]


def _read_launch_token(process: ProcessInfo) -> str:
    variables = b"\0" + read_file(f"/proc/{process.pid}/environ")
    value = variables.partition(f"\0{LAUNCH_TOKEN_VARIABLE}=".encode())[2].partition(b"\0")[0]
    return value.decode(errors="replace") or "none"

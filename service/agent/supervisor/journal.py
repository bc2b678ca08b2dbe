"""The supervisor's record of container starts and ends, which makes starts at-most-once.

The journal is never synced. That is safe because its id is valid only as long as the page cache:
after a reboot or corruption it gets a new id, and the service then does not resend any
`StartCommand` that may have been delivered.
"""

import secrets
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...common.framing import take_frames
from ...wire.agent_protocol import (
    ContainerDescriptor,
    ContainerExit,
    ExitAcknowledgment,
    ProtocolMessage,
)
from .frame_file import FrameFile
from .messages import VERSION, Inventory


class JournalHeader(ProtocolMessage, tag="Opened"):
    """Identifies the journal and the boot. The last header in the file is the current one."""

    id: str
    boot: str
    # The protocol version of the supervisor that wrote it.
    version: int = 1
    # An uptime at which the entries with no `end` were still running.
    alive_time: float = 0


class JournalEntry(ProtocolMessage, tag="Entry"):
    """One container's state. The last entry for an id supersedes earlier ones."""

    work: ContainerDescriptor
    # The launch token: the value of CLEW_LAUNCH, which identifies the container's processes.
    mark: str = ""
    pid: int = 0
    # The leader's start time in clock ticks since boot, which detects reuse of `pid`.
    birth: int = 0
    cgroup: str | None = None
    end: ContainerExit | None = None
    # Uptimes, in the boot that the header names.
    start_time: float | None = None
    end_time: float | None = None
    output_size: int | None = None

    def measure_runtime(self, end_time: float) -> float | None:
        return None if self.start_time is None else max(0.0, end_time - self.start_time)


_decode = msgspec.msgpack.Decoder(JournalHeader | JournalEntry | ExitAcknowledgment).decode


def load_journal(path: Path, boot_id: str) -> tuple[JournalHeader, dict[str, JournalEntry]]:
    """Read the journal at `path`. The header gets a new id if any record may be missing."""
    header, entries, is_valid = None, dict[str, JournalEntry](), True
    data = bytearray()
    with suppress(FileNotFoundError):
        data += path.read_bytes()
    try:
        for frame in take_frames(data):
            match _decode(frame):
                case JournalHeader() as header:
                    pass
                case JournalEntry() as entry:
                    entries[entry.work.id] = entry
                case ExitAcknowledgment(ids):
                    for id in ids:
                        entries.pop(id, None)
    except msgspec.DecodeError:
        is_valid = False
    new_id = secrets.token_hex(8)
    if header and header.boot == boot_id:
        return header if is_valid and not data else replace(header, id=new_id), entries
    for id, entry in entries.items():
        runtime = entry.measure_runtime(header.alive_time) if header else None
        lost = ContainerExit(id, message="its node was restarted", lost=True, runtime=runtime)
        entry.end, entry.start_time, entry.end_time = entry.end or lost, None, None
    return JournalHeader(new_id, boot_id, VERSION), entries


def build_inventory(header: JournalHeader, entries: dict[str, JournalEntry]) -> Inventory:
    ended = {id: entry for id, entry in entries.items() if entry.end}
    return Inventory(
        header.id,
        running=[entry.work for entry in entries.values() if not entry.end],
        ended=[entry.work for entry in ended.values()],
        ends=[entry.end for entry in ended.values() if entry.end],
        end_times={id: e.end_time for id, e in ended.items() if e.end_time is not None},
        output_sizes={id: e.output_size for id, e in ended.items() if e.output_size is not None},
        version=header.version,
    )


class Journal:
    """The journal's entries in memory, with each change appended to the file."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self._file = FrameFile(path)
        self.header, self.entries = load_journal(path, boot_id)
        self.header.version = VERSION
        self._compact_file()

    @property
    def id(self) -> str:
        return self.header.id

    def add_entry(self, entry: JournalEntry) -> None:
        """Append `entry`. If this raises `OSError`, the container must not be started."""
        self.entries[entry.work.id] = entry
        self._file.append(entry)

    def update_entry(self, entry: JournalEntry) -> None:
        """Append `entry`. If the write fails, it is kept in memory and is still reported."""
        with suppress(OSError):
            self.add_entry(entry)

    def remove_ended(self, ids: list[str]) -> None:
        self.remove_entries([id for id in ids if id in self.entries and self.entries[id].end])

    def remove_entries(self, ids: list[str]) -> None:
        for id in ids:
            self.entries.pop(id, None)
        self._try_append(ExitAcknowledgment(ids))

    def record_alive_time(self, uptime: float) -> None:
        self.header.alive_time = uptime
        self._try_append(self.header)

    def _try_append(self, record: ProtocolMessage) -> None:
        with suppress(OSError):
            self._file.append(record)
            if self._file.needs_compaction:
                self._compact_file()

    def _compact_file(self) -> None:
        self._file.rewrite_records([self.header, *self.entries.values()])

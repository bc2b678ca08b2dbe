"""Container output on the node: serves reads for the service, and enforces retention limits."""

import asyncio
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..wire.agent_protocol import ReadOutputCommand
from ..wire.output import OutputExcerpt, OutputOffsets
from .protocol import ProtocolState
from .supervisor import output
from .supervisor.messages import READER_TIMEOUT, StatusUpdate

_MAX_REPLY_BYTES = 2**20
_RETENTION_SECONDS = 30 * 86400
_PRUNE_INTERVAL = 3600
# Used instead while reader leases may have kept output from being pruned.
_LEASED_PRUNE_INTERVAL = 300


class LogStore:
    """Reads and prunes the output files that the supervisor writes."""

    def __init__(self, directory: Path, max_total_bytes: int, state: ProtocolState) -> None:
        self._directory = directory / output.OUTPUT_DIRECTORY
        self._max_total_bytes = max_total_bytes
        self._state = state
        # By container id: the monotonic time until which a reader's lease prevents pruning.
        self._lease_deadlines: dict[str, float] = {}
        self._waiting_reads: dict[asyncio.Event, OutputOffsets] = {}
        self._bytes_since_prune = 0
        self._prune_needed = asyncio.Event()

    def record_update(self, update: StatusUpdate) -> None:
        """Wake the reads that `update` affects, and trigger pruning after enough new output."""
        ended = [end.id for end in update.ends]
        for changed, offsets in self._waiting_reads.items():
            if not offsets.keys().isdisjoint((*ended, *update.wrote)):
                changed.set()
        self._bytes_since_prune += sum(update.wrote.values())
        if ended and self._bytes_since_prune > self._max_total_bytes / 8:
            self._prune_needed.set()

    def measure_output(self, id: str) -> int | None:
        """Return the offset that the stored output of container `id` reaches, if it is readable."""
        with suppress(OSError):
            return output.read_excerpt(self._directory / id, 0, 0).written
        return None

    async def read_excerpts(self, command: ReadOutputCommand) -> list[OutputExcerpt]:
        """Return the output after `command.offsets`. Waits up to `command.wait` seconds for any."""
        if command.reader:
            deadline = time.monotonic() + command.wait + READER_TIMEOUT
            self._lease_deadlines |= dict.fromkeys(command.offsets, deadline)
        changed = asyncio.Event()
        self._waiting_reads[changed] = command.offsets
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(command.wait or None):
                    while not (excerpts := self._read_available(command.offsets)) and command.wait:
                        await changed.wait()
                        changed.clear()
                    return excerpts
            return []
        finally:
            del self._waiting_reads[changed]

    def _read_available(self, offsets: OutputOffsets) -> list[OutputExcerpt]:
        """Read without waiting. A negative offset counts from the end of the output."""
        excerpts: list[OutputExcerpt] = []
        remaining_bytes = _MAX_REPLY_BYTES
        for id, offset in offsets.items():
            try:
                if offset < 0:
                    offset = output.find_tail_offset(self._directory / id, -offset)
                excerpt = output.read_excerpt(self._directory / id, offset, remaining_bytes)
            except OSError as error:
                excerpt = OutputExcerpt(
                    id, offset, unavailable=f"its node cannot read it: {error.strerror}"
                )
            excerpt.complete &= id not in self._state.running
            if excerpt.complete:
                self._check_completeness(excerpt)
            if excerpt.next != offset or excerpt.complete or excerpt.unavailable:
                excerpts.append(excerpt)
            remaining_bytes -= excerpt.next - offset - excerpt.dropped
            if remaining_bytes <= 0:
                break
        return excerpts

    def _check_completeness(self, excerpt: OutputExcerpt) -> None:
        """Compare the last `excerpt` of an ended container with its known output size."""
        outcome = self._state.find_outcome(excerpt.container)
        size = outcome.output_size if outcome else None
        excerpt.removed = size != 0 and not excerpt.written
        if size and size > excerpt.next:
            excerpt.written = size
            if excerpt.pieces:
                # A gap can be reported only at the start of an excerpt, so another read is needed.
                excerpt.complete = False
            else:
                excerpt.dropped += size - excerpt.next
                excerpt.next = size

    def _is_in_use(self, id: str) -> bool:
        return id in self._state.running or id in self._state.ended or id in self._lease_deadlines

    async def prune_periodically(self) -> None:
        while True:
            self._prune_needed.clear()
            self._bytes_since_prune = 0
            now, leases = time.monotonic(), self._lease_deadlines.items()
            self._lease_deadlines = {id: deadline for id, deadline in leases if deadline > now}
            await asyncio.to_thread(
                prune_output, self._directory, self._max_total_bytes, self._is_in_use
            )
            interval = _LEASED_PRUNE_INTERVAL if self._lease_deadlines else _PRUNE_INTERVAL
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._prune_needed.wait()


def prune_output(directory: Path, max_total_bytes: int, is_in_use: Callable[[str], bool]) -> None:
    """Delete unused output that has expired, then the oldest until `max_total_bytes` is met."""
    candidates: list[tuple[float, int, Path]] = []
    for container_directory in directory.glob("*"):
        with suppress(OSError):
            files = [path.stat() for path in (container_directory, *container_directory.iterdir())]
            if not is_in_use(container_directory.name):
                size = sum(file.st_blocks * 512 for file in files)
                candidates.append((max(file.st_mtime for file in files), size, container_directory))
    total_bytes = 0
    for modified_time, size, container_directory in sorted(candidates, reverse=True):
        total_bytes += size
        if total_bytes > max_total_bytes or modified_time < time.time() - _RETENTION_SECONDS:
            shutil.rmtree(container_directory, ignore_errors=True)

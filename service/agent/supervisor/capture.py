"""Copies a container's pipes to its output files, no faster than attached readers consume them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Protocol

from .backpressure import ReaderLeases
from .clock import get_uptime
from .output import OutputWriter

# Linux's default maximum pipe capacity.
_PIPE_BYTES = 2**20


class FdWatcher(Protocol):
    """The event loop's interface for read readiness callbacks on file descriptors."""

    def add_reader(self, fd: int, on_readable: Callable[[], object]) -> None: ...

    def remove_reader(self, fd: int) -> None: ...

    def close_fd(self, fd: int) -> None: ...


class OutputCapture:
    """Copies one container's stdout and stderr pipes to an `OutputWriter`."""

    def __init__(
        self,
        writer: OutputWriter,
        watcher: FdWatcher,
        blocked: "set[OutputCapture]",
        on_output: Callable[[int], None],
    ) -> None:
        """The capture adds itself to `blocked` while backpressure suspends its reads."""
        self.writer = writer
        self.leases = ReaderLeases(get_uptime())
        # A container that is about to be killed may exceed its limit rather than block.
        self.is_terminating = False
        self._watcher, self._blocked, self._on_output = watcher, blocked, on_output
        # By pipe descriptor: the stream number, 1 for stdout or 2 for stderr.
        self._streams: dict[int, int] = {}

    def open_pipe(self, stream: int) -> int:
        """Return the write end of a new pipe for `stream`. The caller must close it."""
        read_end, write_end = os.pipe()
        self._streams[read_end] = stream
        os.set_blocking(read_end, False)
        self._watcher.add_reader(read_end, partial(self._copy_unless_blocked, read_end))
        return write_end

    def try_unblock(self) -> None:
        if not self._is_blocked():
            self._blocked.remove(self)
            for pipe in self._streams:
                self._watcher.add_reader(pipe, partial(self._copy_unless_blocked, pipe))

    def close(self) -> None:
        """Drain and close the pipes."""
        self._blocked.discard(self)
        for pipe in list(self._streams):
            remaining_bytes = _PIPE_BYTES
            while remaining_bytes > 0 and (byte_count := self._copy_chunk(pipe)):
                remaining_bytes -= byte_count
        for pipe in self._streams:
            self._watcher.close_fd(pipe)
        self.writer.close()

    def _is_blocked(self) -> bool:
        unread_offset = self.leases.get_unread_offset(get_uptime())
        return self.writer.is_blocked(unread_offset, 2 if self.is_terminating else 1)

    def _copy_unless_blocked(self, pipe: int) -> None:
        if not self._is_blocked():
            self._copy_chunk(pipe)
            return
        self._blocked.add(self)
        for blocked_pipe in self._streams:
            self._watcher.remove_reader(blocked_pipe)

    def _copy_chunk(self, pipe: int) -> int:
        try:
            data = os.read(pipe, self.writer.max_chunk_bytes)
        except BlockingIOError:
            return 0
        if data:
            unread_offset = self.leases.get_unread_offset(get_uptime())
            self.writer.write(self._streams[pipe], data, unread_offset)
            self._on_output(len(data))
        else:
            del self._streams[pipe]
            self._watcher.close_fd(pipe)
        return len(data)

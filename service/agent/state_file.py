"""Persists the agent's log head and retained outcomes.

Each change is written before the agent acts on it, and so survives a crash of the agent. It is
synced within a second, in the background, so that no container waits for the disk.
"""

import asyncio
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ..common.framing import take_frames
from ..wire.agent_protocol import LogHead
from .protocol import ProtocolState, RetainedOutcome
from .supervisor.clock import read_boot_id
from .supervisor.frame_file import FrameFile

logger = logging.getLogger("clew.agent")

STATE_FILE = "outcomes"

_SYNC_INTERVAL = 1.0
_EXPIRY_INTERVAL = 3600.0


class _StateRecord(Struct, gc=False):
    # The boot that the outcomes' `end_time` belongs to.
    boot: str
    log_head: LogHead | None
    outcomes: list[RetainedOutcome]


_decode = msgspec.msgpack.Decoder(_StateRecord).decode


class StateFile:
    """Loads a `ProtocolState` from the data directory and appends its changes."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / STATE_FILE
        self._file = FrameFile(self._path)
        self._boot = read_boot_id()
        self.state = self._load_state()
        self._saved_head = self.state.log_head
        # The file may end in a torn record, or lack a change that could not be written.
        self._needs_rewrite = True
        self._needs_sync = False

    def _load_state(self) -> ProtocolState:
        log_head, outcomes = None, list[RetainedOutcome]()
        try:
            for frame in take_frames(bytearray(self._path.read_bytes())):
                record = _decode(frame)
                log_head = record.log_head
                outcomes += record.outcomes
                if record.boot != self._boot:
                    for retained in record.outcomes:
                        retained.outcome.end_time = None
        except FileNotFoundError:
            pass
        except msgspec.DecodeError as error:
            logger.warning("%s is corrupt after %d outcomes: %s", self._path, len(outcomes), error)
        return ProtocolState(log_head, outcomes)

    def save_changes(self, outcomes: list[RetainedOutcome]) -> None:
        """Write the log head and the newly retained `outcomes`, or raise `OSError`."""
        log_head = self.state.log_head
        try:
            if self._needs_rewrite or self._file.needs_compaction:
                record = _StateRecord(self._boot, log_head, list(self.state.retained.values()))
                self._file.rewrite_records([record], sync=True)
            elif outcomes or log_head != self._saved_head:
                self._file.append(_StateRecord(self._boot, log_head, outcomes))
            else:
                return
        except OSError:
            self._needs_rewrite = True
            raise
        self._saved_head, self._needs_rewrite, self._needs_sync = log_head, False, True

    async def sync_periodically(self) -> None:
        next_expiry = 0.0
        while True:
            await asyncio.sleep(_SYNC_INTERVAL)
            if time.monotonic() >= next_expiry:
                next_expiry = time.monotonic() + _EXPIRY_INTERVAL
                self.state.expire_outcomes(time.time())
            if self._needs_sync:
                self._needs_sync = False
                await asyncio.to_thread(self._sync_file)

    def _sync_file(self) -> None:
        for path in (self._path, self._path.parent):
            with suppress(OSError):
                fd = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)

    def close(self) -> None:
        if self._needs_sync:
            self._sync_file()
        self._file.close()

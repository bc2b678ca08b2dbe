"""Runs the history projector in a subprocess, so that it never blocks the event loop."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from ...events.log import StoreError
from ...events.records import CorruptLogError
from ...events.sql_log import SqlLogReader
from .history_manager import POLL_INTERVAL, HistoryWriter
from .location import Location
from .subprocess_channel import ChildChannel, ParentChannel, run_child

logger = logging.getLogger("clew.history")

# Seconds for which commits are batched before projection, unless a query waits for them.
_BATCH_DELAY = 0.25
_RETRY_INTERVAL = 1.0
_SHUTDOWN_TIMEOUT = 2.0

# The subprocess responds with each projected position, with "reset", or with an exception.
ProjectorCommand = Literal["advance", "rebuild", "stop"]


class ProjectorProcess:
    """A `HistoryManager` whose subprocess starts on first use, and restarts if it exits."""

    def __init__(self, location: Location, on_progress: Callable[[int], None]) -> None:
        self.child: ChildChannel | None = None
        self._location = location
        self._on_progress = on_progress
        self._supervisor: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._response_event = asyncio.Event()
        self._error: Exception | None = None
        self._is_reset_pending = False
        self._is_closed = False

    def notify_commit(self) -> None:
        """Schedule the projection of new commits after `_BATCH_DELAY`."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_DELAY, self._on_batch_timer)

    def _on_batch_timer(self) -> None:
        self._timer = None
        self._send_command("advance")

    async def advance_history(self) -> None:
        await self._send_and_wait("advance")

    async def rebuild_history(self) -> None:
        command: ProjectorCommand = "advance" if self._is_reset_pending else "rebuild"
        self._is_reset_pending = True
        while self._is_reset_pending:
            await self._send_and_wait(command)
            command = "advance"

    async def _send_and_wait(self, command: ProjectorCommand) -> None:
        if not self._is_closed:
            self._send_command(command)
            await self._response_event.wait()
        if self._error:
            raise self._error.with_traceback(None)

    def _send_command(self, command: ProjectorCommand) -> None:
        if self.child:
            self.child.send_message(command)
        elif not (self._supervisor or self._is_closed):
            self._supervisor = asyncio.create_task(self._supervise_child())

    async def _supervise_child(self) -> None:
        while not self._is_closed:
            try:
                await self._read_responses(await ChildChannel.start(__name__))
            except (EOFError, OSError) as error:
                if not self._is_closed:
                    cause = f": {error}" if isinstance(error, OSError) else ""
                    logger.warning("the history projector exited; restarting it%s", cause)
                    await asyncio.sleep(_RETRY_INTERVAL)

    async def _read_responses(self, child: ChildChannel) -> None:
        self.child = child
        try:
            child.send_message(self._location)
            child.send_message(
                "stop" if self._is_closed else "rebuild" if self._is_reset_pending else "advance"
            )
            while True:
                response = await child.receive_message()
                if isinstance(response, int):
                    self._on_progress(response)
                elif response == "reset":
                    self._is_reset_pending = False
                elif str(response) != str(self._error):
                    logger.error("history cannot be written: %s", response)
                self._notify_waiters(response if isinstance(response, Exception) else None)
        finally:
            self.child = None
            await child.stop()

    def _notify_waiters(self, error: Exception | None) -> None:
        self._error = error
        self._response_event.set()
        self._response_event = asyncio.Event()

    async def close(self) -> None:
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        if self._supervisor:
            self._send_command("stop")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._supervisor, _SHUTDOWN_TIMEOUT)
            self._supervisor = None
        self._notify_waiters(StoreError("the service has stopped"))


async def _main(parent: ParentChannel) -> None:
    location = await parent.inbox.get()
    log = SqlLogReader(location.log)
    writer = HistoryWriter(location, log, is_service=True)
    is_locked = False
    commands: set[ProjectorCommand] = set()
    while True:
        while not (commands and parent.inbox.empty()):
            commands.add(await parent.inbox.get())
        if "stop" in commands:
            await log.close()
            return await writer.close()
        try:
            is_locked = is_locked or await writer.lock.try_acquire()
            if not is_locked:
                await asyncio.sleep(POLL_INTERVAL)
                continue
            if "rebuild" in commands:
                await writer.reset_history()
                commands.remove("rebuild")
                commands.add("advance")
                parent.send_message("reset")
            await writer.catch_up(parent.send_message)
            commands.clear()
        except Exception as error:
            is_expected = isinstance(error, StoreError | CorruptLogError)
            parent.send_message(
                error if is_expected else StoreError(f"the history projector failed: {error!r}")
            )
            await writer.close()
            is_locked = False
            await asyncio.sleep(_RETRY_INTERVAL)


if __name__ == "__main__":
    run_child(_main)

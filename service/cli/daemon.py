"""Runs a long-lived command until SIGTERM or SIGINT."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop


def run_until_stopped(run_daemon: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `run_daemon()` on uvloop, and cancel it on the first SIGTERM or SIGINT."""

    async def run_with_signal_handlers() -> None:
        task = asyncio.create_task(run_daemon())
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            # A second signal must not interrupt the shutdown that the first one started.
            asyncio.get_running_loop().add_signal_handler(
                signal_number, lambda: task.cancelling() or task.cancel()
            )
        with suppress(asyncio.CancelledError):
            await task

    uvloop.run(run_with_signal_handlers())

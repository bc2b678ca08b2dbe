"""A group of tasks that fails when any of them fails."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class FailFastTaskGroup:
    """Exposes the first error of its tasks as `failure`. `close` cancels the rest.

    `asyncio.TaskGroup` would swallow a cancellation, and so a SIGTERM, that coincides with a
    failure.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

"""An asyncio event loop in virtual time, which runs only during `run_until_idle`."""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import Context
from heapq import heappop, heappush
from itertools import count
from typing import Any

from ....events.units import SECOND, Instant


class VirtualEventLoop(asyncio.AbstractEventLoop):
    """Supports tasks and timers, but no I/O. `get_time` returns virtual time in microseconds."""

    def __init__(self, get_time: Callable[[], Instant]) -> None:
        self._get_time = get_time
        # Seconds since the epoch would lose microseconds as a float.
        self._origin = get_time()
        self._ready: deque[asyncio.Handle] = deque()
        self._timers: list[tuple[Instant, int, asyncio.TimerHandle]] = []
        self._sequence = count()
        self._tasks: dict[asyncio.Task[Any], None] = {}

    @contextmanager
    def replace_running_loop(self) -> Generator[None]:
        """Replace the running loop. The calling task must not suspend inside this block."""
        outer_loop, outer_task = asyncio.get_running_loop(), asyncio.current_task()
        assert outer_task
        asyncio._leave_task(outer_loop, outer_task)
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(outer_loop)
            asyncio._enter_task(outer_loop, outer_task)

    def get_next_deadline(self) -> Instant | None:
        while self._timers and self._timers[0][2].cancelled():
            heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def run_until_idle(self) -> None:
        """Run due timers and ready callbacks until none remains. Their exceptions propagate."""
        due_timers: list[asyncio.Handle] = []
        while self._timers and self._timers[0][0] <= self._get_time():
            due_timers.append(heappop(self._timers)[2])
        # After a stall, a real loop also runs timers before the tasks that became ready through
        # I/O.
        self._ready.extendleft(reversed(due_timers))
        self._run_callbacks()

    def cancel_all(self) -> None:
        """Discard all tasks and timers, to simulate the termination of their process."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            self._run_callbacks()
        self._run_callbacks()
        self._timers.clear()

    def _run_callbacks(self) -> None:
        while self._ready:
            handle = self._ready.popleft()
            if not handle.cancelled():
                handle._run()

    def time(self) -> float:
        return (self._get_time() - self._origin) / SECOND

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._timers, (self._origin + round(when * SECOND), next(self._sequence), handle))
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # Other reports come from the garbage collector, about the futures of a crashed service.
        if "handle" in context:
            raise context["exception"]

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        """Do nothing: a cancelled timer is removed when it reaches the top of the heap."""

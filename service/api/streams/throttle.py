"""Limits subscribers to a small share of the event loop while the engine is busy."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager

_MAX_LOOP_SHARE = 0.15
# Added to the measured cost of each operation, mostly for its socket write.
_OVERHEAD_SECONDS = 0.0001
# The maximum cost charged for one operation. A longer one awaited a database, while other tasks
# ran.
_MAX_COST_SECONDS = 0.005
# How far operations may run ahead of their share, so that a few subscribers never wait.
_BURST_SECONDS = 0.01


class Throttle:
    """A rate limiter on event loop time, with at most `concurrency` operations at once."""

    def __init__(self, is_busy: Callable[[], bool], concurrency: int = 1) -> None:
        self._is_busy = is_busy
        self._semaphore = asyncio.Semaphore(concurrency)
        self._next_allowed_at = 0.0

    @asynccontextmanager
    async def acquire_permit(self) -> AsyncGenerator[None]:
        async with self._semaphore:
            delay = self._next_allowed_at - time.monotonic()
            if not self._is_busy():
                self._next_allowed_at = delay = 0
            # Even with no delay, yield to the event loop between two operations.
            await asyncio.sleep(delay if delay > _BURST_SECONDS else 0)
            started_at = time.monotonic()
            yield
            cost = min(time.monotonic() - started_at, _MAX_COST_SECONDS) + _OVERHEAD_SECONDS
            self._next_allowed_at = max(self._next_allowed_at, started_at) + cost / _MAX_LOOP_SHARE

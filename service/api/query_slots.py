"""Shares the query worker processes fairly among users."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager


class QuerySlots:
    """A semaphore that keeps its last free slot for a user who holds none.

    Among waiting users, the one who holds fewest slots goes first, then the least recently served.
    """

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._slots_by_user = Counter[str]()
        # Each user's queries in arrival order. A user moves to the end when one is granted a slot.
        self._waiters: dict[str, list[asyncio.Event]] = {}

    @asynccontextmanager
    async def acquire_slot(self, user: str) -> AsyncGenerator[None]:
        granted = asyncio.Event()
        self._waiters.setdefault(user, []).append(granted)
        self._grant_free_slots()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._slots_by_user -= Counter([user])
            else:
                self._remove_waiter(user, granted)
            self._grant_free_slots()

    def _grant_free_slots(self) -> None:
        while self._waiters:
            user = min(self._waiters, key=self._slots_by_user.__getitem__)
            reserved_count = 1 if self._slots_by_user[user] else 0
            if self._slots_by_user.total() + reserved_count >= self._slot_count:
                return
            granted = self._waiters[user][0]
            self._remove_waiter(user, granted)
            self._slots_by_user[user] += 1
            granted.set()

    def _remove_waiter(self, user: str, granted: asyncio.Event) -> None:
        waiters = self._waiters.pop(user)
        waiters.remove(granted)
        if waiters:
            self._waiters[user] = waiters

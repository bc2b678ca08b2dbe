"""Exponential backoff for pods that Clew or the API server has rejected."""

import asyncio
from collections.abc import Iterable

from msgspec import Struct

from ..common.backoff import Backoff
from .work_queue import WorkQueue


class BackoffEntry(Struct):
    """A pod's last rejection. `timer` is None once the backoff has expired."""

    # The hash of the rejected request. The backoff does not apply to a different request.
    spec_hash: str
    reason: str
    message: str
    backoff: Backoff
    timer: asyncio.TimerHandle | None


class PodBackoff:
    """Enqueues each rejected pod again when its backoff expires."""

    def __init__(self, work_queue: WorkQueue) -> None:
        self._work_queue = work_queue
        self._entries: dict[str, BackoffEntry] = {}

    def record_failure(self, uid: str, spec_hash: str, reason: str, message: str) -> None:
        previous = self._entries.get(uid)
        self.forget_pod(uid)
        backoff = previous.backoff if previous else Backoff(1, 300)
        timer = asyncio.get_running_loop().call_later(backoff.next_delay(), self._expire_entry, uid)
        self._entries[uid] = BackoffEntry(spec_hash, reason, message, backoff, timer)
        self._work_queue.add_pod(uid)

    def requeue_pods(self, uids: Iterable[str]) -> None:
        """Enqueue `uids` without backoff, for a failure that these pods did not cause."""
        self._work_queue.add_pods(uids)

    def get_active_entry(self, uid: str, spec_hash: str) -> BackoffEntry | None:
        """Return the unexpired entry for `uid`, if it was recorded for `spec_hash`."""
        entry = self._entries.get(uid)
        return entry if entry and entry.timer and entry.spec_hash == spec_hash else None

    def forget_pod(self, uid: str) -> None:
        if (entry := self._entries.pop(uid, None)) and entry.timer:
            entry.timer.cancel()

    def expire_all(self) -> None:
        for uid in self._entries:
            self._expire_entry(uid)

    def _expire_entry(self, uid: str) -> None:
        entry = self._entries[uid]
        if entry.timer:
            entry.timer.cancel()
            entry.timer = None
            self._work_queue.add_pod(uid)

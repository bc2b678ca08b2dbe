"""Wait queues for placements that no resource bound describes, such as a heterogeneous gang's."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

from ..wait_queue import WaitQueue
from .wake_event import WakeEvent


class _KeyedWaitQueue(WaitQueue):
    __slots__ = ("__weakref__",)


class KeyedWaitQueues:
    """A wait queue for each cache key. The entries of one key all fit the nodes, or none does.

    One failure therefore closes the wait queue, and a wake-up costs one check for each key.
    """

    def __init__(self) -> None:
        # A wait queue is referenced while it is closed or has entries.
        self._by_key: WeakValueDictionary[Hashable, WaitQueue] = WeakValueDictionary()
        self._closed_until_gain: dict[WaitQueue, None] = {}
        self._closed_until_change: dict[WaitQueue, None] = {}

    def close_wait_queue(self, key: Hashable, wake_event: WakeEvent) -> WaitQueue:
        """Record that the placement of `key` fails until `wake_event`. Return its wait queue."""
        wait_queue = self._by_key.get(key)
        if wait_queue is None:
            wait_queue = self._by_key[key] = _KeyedWaitQueue()
        wait_queue.get_bound = _get_zero_bound
        if wake_event is WakeEvent.NODE_GAIN:
            self._closed_until_gain[wait_queue] = None
        else:
            self._closed_until_change[wait_queue] = None
        return wait_queue

    def wake_on_gain(self) -> None:
        while self._closed_until_gain:
            wake_without_bound(self._closed_until_gain.popitem()[0])
        self.wake_on_change()

    def wake_on_change(self) -> None:
        while self._closed_until_change:
            wake_without_bound(self._closed_until_change.popitem()[0])


def wake_without_bound(wait_queue: WaitQueue) -> None:
    """Remove the bound of `wait_queue` and wake it, so that every entry is checked again."""
    wait_queue.get_bound = _get_no_bound
    wait_queue.wake_all()


def _get_zero_bound() -> int:
    return 0


def _get_no_bound() -> None:
    return None

"""Detects livelocks and infinite loops, so that a run fails instead of hanging."""

import signal
from collections.abc import Generator
from contextlib import contextmanager

from ....events.units import SECOND, Instant
from ....projections.state.cluster import Cluster
from ..checker.reference_model import ViolationError

# Work is counted per window, because a timer that advances by microseconds is also a livelock.
_WINDOW_DURATION = SECOND // 100
_CPU_SECONDS_PER_ITERATION = 5
# An iteration whose commit fails replays the log, so the CPU limit grows with the log.
_EVENTS_PER_CPU_SECOND = 5_000


def compute_work_limit(object_count: int) -> int:
    """Return a generous bound on the iterations and events that `object_count` objects need."""
    return 200 + 40 * object_count


class LivelockGuard:
    """Bounds the engine's iterations and events per window, between external commands.

    It counts work rather than real time, so a run always fails at the same point.
    """

    def __init__(self) -> None:
        self._window: int | None = None
        # The highest allowed log position. Each iteration decrements it.
        self._max_position = 0

    def reset_budget(self) -> None:
        self._window = None

    def count_iteration(self, cluster: Cluster, now: Instant) -> None:
        """Raise if the window's budget is exhausted. Call it before each engine iteration."""
        if now // _WINDOW_DURATION != self._window:
            queue_count = sum(len(partition.queues) for partition in cluster.partitions.values())
            object_count = len(cluster.containers) + len(cluster.applications) + len(cluster.nodes)
            self._window, self._max_position = (
                now // _WINDOW_DURATION,
                cluster.position + compute_work_limit(object_count + queue_count),
            )
        self._max_position -= 1
        if cluster.position > self._max_position:
            raise ViolationError("livelock: the scheduler never becomes idle")


@contextmanager
def limit_cpu_time(position: int) -> Generator[None]:
    """Interrupt an infinite loop within one iteration, which `LivelockGuard` cannot detect."""
    seconds = _CPU_SECONDS_PER_ITERATION + position // _EVENTS_PER_CPU_SECOND

    def raise_timeout(*_: object) -> None:
        raise TimeoutError(f"one engine iteration has used {seconds} s of CPU time")

    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)

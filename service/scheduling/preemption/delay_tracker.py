"""Tracks when each waiting request has waited its `preemption.delay`."""

from collections.abc import Callable
from heapq import heappop, heappush

from ....events.units import Instant
from ....projections.state.queues import Queue
from ....projections.state.workloads import Request


class DelayTracker:
    """Finds the requests that become eligible to preempt, and the leaves that have any.

    A request is examined only on the next query, by when most have been allocated.
    """

    def __init__(self, get_delay: Callable[[Request], int | None]) -> None:
        """`get_delay` returns a request's delay, or None if it may never preempt."""
        self._get_delay = get_delay
        self._new_requests: list[tuple[Instant, Request]] = []
        self._heap: list[tuple[Instant, int, Request]] = []
        self._due_requests: list[tuple[Instant, Request]] = []
        # Each leaf that has an eligible request, and maybe others. The owner removes idle ones.
        self.eligible_leaves: set[Queue] = set()

    def add_request(self, request: Request, now: Instant) -> None:
        self._new_requests.append((now, request))

    def get_next_deadline(self) -> Instant | None:
        """Return when the next waiting request becomes eligible, as of the last `advance`."""
        while self._heap and not self._heap[0][2].equivalence_class:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def advance(self, now: Instant) -> None:
        """Bring `eligible_leaves` up to `now`."""
        for added_at, request in self._new_requests:
            delay = self._get_delay(request) if request.equivalence_class else None
            if delay is None:
                continue
            eligible_at = request.ordering_time + delay
            if eligible_at < added_at:
                self.eligible_leaves.add(request.application.queue)
            else:
                heappush(self._heap, (eligible_at, request.serial, request))
        self._new_requests.clear()
        while self._heap and self._heap[0][0] <= now:
            eligible_at, _, request = heappop(self._heap)
            if request.equivalence_class:
                self.eligible_leaves.add(request.application.queue)
                self._due_requests.append((eligible_at, request))

    def pop_due(self, now: Instant) -> list[tuple[Instant, Request]]:
        """Return each request whose delay has ended since the last call, with the time it did."""
        self.advance(now)
        due_requests, self._due_requests = self._due_requests, []
        return due_requests

"""Backlogs: pending requests that have not been grouped into scheduling units yet."""

from bisect import bisect_left, insort
from typing import Any

from ....projections.state.queues import Queue
from ....projections.state.workloads import Request
from .ordering_policy import EntityName, get_request_key
from .scheduling_unit import RequestGroup

# A leaf, a share entity in it, a priority, and whether that is exempt from `priority.max`.
BacklogKey = tuple[Queue, EntityName, int, bool]


class Backlog:
    """One share entity's unchecked requests of one priority, in scheduling order.

    The scheduling queue sees only `head_unit`, which stands for the first request and is reused for
    each next one. Its priority is that of them all, so the order is the same as with a unit each.
    """

    __slots__ = ("head_unit", "key", "requests")

    def __init__(self, key: BacklogKey) -> None:
        self.key = key
        # (sort key, request) pairs in ascending order.
        self.requests: list[tuple[Any, Request]] = []
        self.head_unit: RequestGroup | None = None

    def add(self, request: Request) -> bool:
        """Add `request`, and return whether it is now the head."""
        requests = self.requests
        insort(requests, (get_request_key(request), request))
        return requests[0][1] is request

    def remove(self, request: Request) -> bool:
        """Remove `request`, and return whether it was the head."""
        requests = self.requests
        is_head = requests[0][1] is request
        del requests[0 if is_head else bisect_left(requests, (get_request_key(request),))]
        return is_head

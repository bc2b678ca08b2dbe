"""The index of one partition's pending requests.

Where resources suffice, a request is allocated at its first check. So it starts in a `Backlog`, and
joins a `RequestGroup` only if it is blocked, is equivalent to another, or its unit is queried.
"""

import sys
from collections.abc import Collection, Iterable

from ....events.specs import DEFAULT_OPTIONS, Constraints
from ....events.units import Instant
from ....projections.state.workloads import Application, Request
from .backlog import Backlog, BacklogKey
from .failed_node_avoidance import NodeAvoidance
from .ordering_policy import get_entity_name, get_ordering_policy
from .queue_entry import SchedulingAction
from .quota_index import QuotaIndex
from .scheduling_queue import SchedulingQueue
from .scheduling_unit import Gang, PendingUnit, RequestGroup, SchedulingUnit
from .unit_registry import UnitRegistry

# A longer backlog is grouped, which bounds the work of one step when its head is blocked.
_MAX_BACKLOG_LENGTH = 1000


class PendingIndex:
    """Groups pending requests into units, and keeps those in the scheduling queue."""

    def __init__(
        self,
        registry: UnitRegistry,
        scheduling_queue: SchedulingQueue,
        quotas: QuotaIndex,
        avoidance: NodeAvoidance,
    ) -> None:
        self._registry = registry
        self._scheduling_queue = scheduling_queue
        self._quotas = quotas
        self._avoidance = avoidance
        self._units: dict[object, PendingUnit] = {}
        # No group is equivalent to the head of a backlog. A pass checks every head, so it leaves no
        # backlog.
        self._backlogs: dict[BacklogKey, Backlog] = {}
        self._collection_by_request: dict[Request, PendingUnit | Backlog] = {}
        # The requests whose unit depends on their application not having started.
        self.unstarted_requests: dict[Application, dict[Request, None]] = {}
        # By user, the number of pending requests with each set of constraints.
        self.constraint_counts: dict[str, dict[Constraints, int]] = {}
        # Gangs that have changed. Each is recomputed once, however many of its requests changed.
        self.changed_gangs: dict[PendingUnit, None] = {}

    @property
    def requests(self) -> Collection[Request]:
        """The requests that have pending containers."""
        return self._collection_by_request.keys()

    def get_unit(self, request: Request) -> PendingUnit:
        """Return the unit of `request`, which must have pending containers."""
        # The backlog may also hold an earlier equivalent of a request that is in a group.
        if self._backlogs and (backlog := self._backlogs.get(_get_backlog_key(request))):
            self._group_backlog(backlog)
        unit = self._collection_by_request[request]
        assert isinstance(unit, PendingUnit)
        return unit

    def find_unit(self, request: Request) -> PendingUnit | None:
        """Return the unit of `request`, or None if it has no pending containers."""
        return self.get_unit(request) if request in self._collection_by_request else None

    def group_backlogs(self, units: Iterable[SchedulingUnit]) -> None:
        """Group all requests of the backlogs whose head units are among `units`."""
        if self._backlogs:
            for backlog in [*filter(None, map(self._find_backlog, units))]:
                self._group_backlog(backlog)

    def handle_blocked_unit(self, unit: SchedulingUnit) -> None:
        """If `unit` is the head unit of a backlog, make it a group, and enqueue the next head."""
        if backlog := self._find_backlog(unit):
            self._group_head(backlog)
            self._refresh_backlog(backlog)

    def _find_backlog(self, unit: SchedulingUnit) -> Backlog | None:
        backlog = self._collection_by_request.get(unit.request)
        return backlog if type(backlog) is Backlog and backlog.head_unit is unit else None

    def update_avoided_nodes(self, now: Instant) -> bool:
        """Apply avoidance timeouts and node changes. Return whether there were any."""
        avoidance = self._avoidance
        for request in avoidance.timers.pop_due(now, limit=sys.maxsize):
            avoidance.is_stale = True
            if request in self._collection_by_request:
                self.dequeue_request(request)
                self._enqueue_request(request)
        if not avoidance.is_stale:
            return False
        avoidance.is_stale = False
        for unit in avoidance.units:
            if avoidance.update_unit(unit):
                unit.remove_entries()
                unit.add_entry(SchedulingAction.ALLOCATE)
        return True

    def sync_request(self, request: Request) -> None:
        """Update the indexes after a request's pending count may have changed."""
        leaf = request.application.queue
        if leaf.policy.user_share_min is not None:
            self._quotas.handle_share_change(leaf)
        if request.failed_nodes:
            self._avoidance.update_timer(request)
        collection = self._collection_by_request.get(request)
        if collection is None:
            if request.pending_count:
                self._enqueue_request(request)
        elif not request.pending_count:
            self.dequeue_request(request)
        elif isinstance(collection, PendingUnit) and (
            collection.is_gang
            or (collection.request is request and collection.entries[SchedulingAction.RESERVE_NODE])
        ):
            self._refresh_unit(collection)

    def _enqueue_request(self, request: Request) -> None:
        """Add `request` to its gang, to the group of its equivalents, or else to a backlog."""
        application, options = request.application, request.options
        if options is not DEFAULT_OPTIONS:
            self._count_constraints(request, 1)
        # If the sort policy or a quota depends on whether the application has started, its first
        # allocation moves the request to another unit.
        if application.started_at is None and (
            get_ordering_policy(application.queue).separates_started_applications
            or self._quotas.has_application_limit(request)
        ):
            self.unstarted_requests.setdefault(application, {})[request] = None
        if options.gang:
            self._add_to_unit(request, (application, options.gang))
            return
        key = _get_backlog_key(request)
        # Only a group can be pinned or avoid nodes.
        needs_group = (options.privileged and options.is_privileged_pin) or (
            request.failed_nodes and self._avoidance.get_failed_nodes(request)
        )
        if needs_group or self._units:
            identity = self._get_identity(request, key)
            if needs_group or identity in self._units:
                self._add_to_unit(request, identity)
                return
        backlog = self._backlogs.get(key)
        if backlog is None:
            backlog = self._backlogs[key] = Backlog(key)
        elif (
            backlog.requests[0][1].equivalence_class is request.equivalence_class
            or len(backlog.requests) == _MAX_BACKLOG_LENGTH
        ):
            self._group_backlog(backlog)
            self._add_to_unit(request, self._get_identity(request, key))
            return
        self._collection_by_request[request] = backlog
        if backlog.add(request):
            self._refresh_backlog(backlog)
        elif (unit := backlog.head_unit) and request.ordering_time < unit.entity.earliest_since:
            # Aging must know that a request after the head may be starved.
            unit.entity.earliest_since = request.ordering_time
            unit.add_entry(SchedulingAction.ALLOCATE)

    def _get_identity(self, request: Request, key: BacklogKey) -> object:
        """Return a value that is equal for the requests of one group."""
        return (
            request.equivalence_class,
            key[1],
            request in self.unstarted_requests.get(request.application, ()),
            request.failed_nodes and self._avoidance.get_failed_nodes(request),
        )

    def _add_to_unit(self, request: Request, identity: object) -> None:
        unit = self._units.get(identity)
        if unit is None:
            unit_type = Gang if request.options.gang else RequestGroup
            unit = self._units[identity] = unit_type(identity)
        self._collection_by_request[request] = unit
        if unit.add(request) or unit.is_gang:
            self._refresh_unit(unit)

    def _refresh_backlog(self, backlog: Backlog) -> None:
        """Enqueue the head of `backlog` after it has changed, or drop `backlog` if it is empty."""
        requests, unit = backlog.requests, backlog.head_unit
        while requests and self._units:
            identity = self._get_identity(requests[0][1], backlog.key)
            if identity not in self._units:
                break
            self._add_to_unit(requests.pop(0)[1], identity)
        if not requests:
            del self._backlogs[backlog.key]
            if unit:
                unit.remove_entry(SchedulingAction.ALLOCATE)
                self._scheduling_queue.remove_unit(unit, unit.request)
            return
        sort_key, request = requests[0]
        if unit is None:
            unit = backlog.head_unit = RequestGroup()
            self._scheduling_queue.add_unit(unit, request)
        unit.key = sort_key
        self._registry.resolve_unit(unit, [(request, 1)])
        unit.add_entry(SchedulingAction.ALLOCATE)

    def _group_head(self, backlog: Backlog) -> None:
        """Turn the head unit of `backlog` into the group of its request. It keeps its entry."""
        unit, backlog.head_unit = backlog.head_unit, None
        assert unit
        unit.head = backlog.requests.pop(0)
        unit.requests.append(unit.head)
        unit.identity = self._get_identity(unit.request, backlog.key)
        self._units[unit.identity] = self._collection_by_request[unit.request] = unit
        self._registry.add_unit(unit)

    def _group_backlog(self, backlog: Backlog) -> None:
        self._group_head(backlog)
        del self._backlogs[backlog.key]
        for _, request in backlog.requests:
            self._add_to_unit(request, self._get_identity(request, backlog.key))

    def _count_constraints(self, request: Request, change: int) -> None:
        user, constraints = request.application.spec.user, request.options.constraints
        if not constraints.has_filters:
            return
        counts = self.constraint_counts.get(user) or self.constraint_counts.setdefault(user, {})
        if count := counts.pop(constraints, 0) + change:
            counts[constraints] = count
        elif not counts:
            del self.constraint_counts[user]

    def handle_application_start(self, application: Application) -> None:
        """Move the requests whose unit depended on `application` not having started."""
        for request in self.unstarted_requests.pop(application, ()):
            self.dequeue_request(request)
            self._enqueue_request(request)

    def dequeue_request(self, request: Request) -> None:
        collection = self._collection_by_request.pop(request)
        if request.options is not DEFAULT_OPTIONS:
            self._count_constraints(request, -1)
        if self.unstarted_requests and (
            unstarted := self.unstarted_requests.get(request.application)
        ):
            unstarted.pop(request, None)
            if not unstarted:
                del self.unstarted_requests[request.application]
        was_head = collection.remove(request)
        if isinstance(collection, Backlog):
            if was_head:
                self._refresh_backlog(collection)
        elif was_head or collection.is_gang:
            self._refresh_unit(collection)

    def _refresh_unit(self, unit: PendingUnit) -> None:
        """Enqueue `unit` again after its first request or its gang changed, or drop it if it is
        empty.
        """
        is_new = not unit.parts
        if not is_new:
            unit.remove_entries()
        if not is_new and (unit.is_gang or not unit.head):
            self._registry.remove_unit(unit)
            self._scheduling_queue.remove_unit(unit, unit.request)
        if not unit.head:
            del self._units[unit.identity]
            self.changed_gangs.pop(unit, None)
            return
        unit.key, request = unit.head
        if unit.is_gang:
            self.changed_gangs[unit] = None
        elif is_new:
            self._activate_unit(unit, [(request, 1)])
        else:
            unit.request = request
            unit.parts = [(request, unit.parts[0][1], 1)]
            unit.add_entry(SchedulingAction.ALLOCATE)

    def activate_changed_gangs(self) -> None:
        """Recompute and enqueue the changed gangs. Call it before any unit is checked."""
        for unit in self.changed_gangs:
            self._activate_unit(
                unit, [(request, request.pending_count) for _, request in unit.requests]
            )
        self.changed_gangs.clear()

    def _activate_unit(self, unit: PendingUnit, counts: list[tuple[Request, int]]) -> None:
        self._registry.resolve_unit(unit, counts)
        self._registry.add_unit(unit)
        self._scheduling_queue.add_unit(unit, unit.request)
        unit.add_entry(SchedulingAction.ALLOCATE)


def _get_backlog_key(request: Request) -> BacklogKey:
    application, options = request.application, request.options
    return application.queue, get_entity_name(application), options.priority, options.privileged

"""The nodes that match a set of constraints, sorted by score."""

from collections import Counter, deque
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from weakref import WeakSet

from ....events.specs import Constraints
from ....events.units import Instant
from ....projections.resource_vector import ResourceRequirement, ResourceVector, get_elementwise_max
from ....projections.state.workloads import Request
from ..first_fit_list import FirstFitList
from ..wait_queue import WaitQueue
from .gpu_binpacking import GpuBinPacker
from .keyed_wait_queues import wake_without_bound
from .node_filter import get_filter_key, select_filters
from .scheduler_node import SchedulerNode
from .scoring import NodeScorer, get_last_equivalent_key
from .total_wait_queue import NodeGroup, TotalWaitQueue
from .trial_allocation import TrialAllocation
from .wake_event import WakeEvent

_MAX_RECENT_GAINS = 32
_SMALL_NODE_COUNT = 64
_MAX_FIT_CACHES = 1000
# The number of distinct node states, fullest first, among which the GPU bin packer chooses.
_MAX_PACKING_CHOICES = 48

# A node, and the indexes of the GPUs that a container gets there.
Placement = tuple[SchedulerNode, tuple[int, ...]]


class FitCache:
    """The cached results of searches in one candidate set, for equivalent containers."""

    # Most fit caches serve one request, so the initial values are class attributes.
    # Whether a filter of the request may accept a node that has had no gain.
    wakes_on_change = False
    # The set's gain count when a search last found no node.
    gain_count_at_miss: int | None = None
    # The last node found, with the time and the set's version for which that result is valid.
    last_hit: tuple[SchedulerNode, Instant, int] | None = None
    # Whether any node's capacity is large enough, as of `membership_version`.
    fits_some_node = False
    membership_version = -1

    def __init__(
        self, matcher: "NodeMatcher", request: Request, avoided_nodes: frozenset[str]
    ) -> None:
        self.matcher = matcher
        self.candidate_set = matcher.candidate_set
        # The ids of the set's nodes that a retry does not accept.
        self.avoided_nodes = avoided_nodes
        self.filters = select_filters(request)
        if self.filters:
            self.wakes_on_change = any(
                item.wake_event is WakeEvent.NODE_CHANGE for item in self.filters
            )

    def accepts_node(self, scheduler_node: SchedulerNode) -> bool:
        return (
            scheduler_node in self.candidate_set.nodes
            and scheduler_node.node.id not in self.avoided_nodes
        )


class NodeMatcher:
    """One user's `constraints`, with the candidate set of the nodes that match them."""

    def __init__(
        self, constraints: Constraints, user: str | None, candidate_set: "CandidateSet"
    ) -> None:
        self.constraints = constraints
        self.user = user
        self.candidate_set = candidate_set
        candidate_set.matchers[self] = None
        # The number of scheduling units that use it.
        self.unit_count = 0
        self._fit_caches: dict[tuple[object, ...], FitCache] = {}
        # Fit caches that have been evicted, but that a unit still uses.
        self._evicted_caches: WeakSet[FitCache] | None = None

    def get_fit_cache(
        self, request: Request, avoided_nodes: frozenset[str] = frozenset()
    ) -> FitCache:
        options = request.options
        key = (
            request.requirement.vector,
            options.max_runtime,
            get_filter_key(options),
            avoided_nodes,
        )
        fit_cache = self._fit_caches.get(key)
        if fit_cache is None:
            if len(self._fit_caches) > _MAX_FIT_CACHES:
                if self._evicted_caches is None:
                    self._evicted_caches = WeakSet()
                self._evicted_caches.update(self._fit_caches.values())
                self._fit_caches.clear()
            fit_cache = self._fit_caches[key] = FitCache(self, request, avoided_nodes)
        return fit_cache

    def move_to_set(self, candidate_set: "CandidateSet") -> None:
        del self.candidate_set.matchers[self]
        self.candidate_set = candidate_set
        candidate_set.matchers[self] = None
        for fit_cache in (*self._fit_caches.values(), *(self._evicted_caches or ())):
            fit_cache.candidate_set = candidate_set
            fit_cache.gain_count_at_miss = fit_cache.last_hit = None
            fit_cache.membership_version = -1


class CandidateSet:
    """The nodes that each of `matchers` matches. With a `packer` it packs, and else spreads.

    Constraints that match the same nodes share one set, so a change to a node costs nothing for
    each of them. A node has a "gain" when it may accept a request that it rejected before.
    """

    def __init__(
        self, scorer: NodeScorer, packer: GpuBinPacker | None, open_trials: list[TrialAllocation]
    ) -> None:
        self.matchers: dict[NodeMatcher, None] = {}
        self.is_binpacking = packer is not None
        self._packer = packer
        self._scorer = scorer
        self._open_trials = open_trials
        # Each node, with the capacity under which it is counted.
        self.nodes: dict[SchedulerNode, ResourceVector] = {}
        self.capacity_counts: Counter[ResourceVector] = Counter()
        self.capacity: ResourceVector = 0
        self.membership_version = 0
        # The nodes that have changed since they were last sorted.
        self.stale_nodes: dict[SchedulerNode, None] = {}
        self._sorted_nodes: FirstFitList[SchedulerNode] = FirstFitList(get_elementwise_max)
        self._keys: dict[SchedulerNode, int] = {}
        self._total_schedulable: ResourceVector = 0
        self._version = 0
        self._gain_count = 0
        self._recent_gains: deque[SchedulerNode] = deque(maxlen=_MAX_RECENT_GAINS)
        # The nodes that have had a gain in this pass, and an upper bound on their `schedulable`.
        self._freed_nodes: dict[SchedulerNode, None] = {}
        self._freed_bound: ResourceVector = 0
        # The freed nodes that the bound does not cover yet.
        self._newly_freed_nodes: dict[SchedulerNode, None] = {}
        self._miss_count = 0
        self.capacity_wait_queue = WaitQueue(self._get_freed_bound)
        self.membership_wait_queue = WaitQueue()
        # Unreserved nodes by their `allocatable`, and an upper bound on it. None if not computed.
        self._unreserved_by_capacity: dict[ResourceVector, list[SchedulerNode]] | None = None
        self.reservable_bound: ResourceVector | None = None
        # By the value of `reservation.share`.
        self.reservation_wait_queues: dict[float, WaitQueue] = {}
        # By all the candidate sets of a gang, of which this is one.
        self.total_wait_queues: dict[frozenset[NodeGroup], TotalWaitQueue] = {}

    def replace_wait_queues(self) -> None:
        """Make every waiting entry choose its wait queue again, after a matcher has left."""
        for wait_queue in (
            self.capacity_wait_queue,
            self.membership_wait_queue,
            *self.reservation_wait_queues.values(),
        ):
            wake_without_bound(wait_queue)
        self.capacity_wait_queue = WaitQueue(self._get_freed_bound)
        self.membership_wait_queue = WaitQueue()
        self.reservation_wait_queues = {}
        for wait_queue in list(self.total_wait_queues.values()):
            wake_without_bound(wait_queue)
            wait_queue.detach()

    def add(self, scheduler_node: SchedulerNode) -> None:
        capacity = self.nodes[scheduler_node] = scheduler_node.node.capacity
        self.capacity_counts[capacity] += 1
        self.capacity += capacity
        self.stale_nodes[scheduler_node] = None
        self._handle_membership_change()

    def remove(self, scheduler_node: SchedulerNode) -> None:
        capacity = self.nodes.pop(scheduler_node)
        self.capacity_counts[capacity] -= 1
        if not self.capacity_counts[capacity]:
            del self.capacity_counts[capacity]
        self.capacity -= capacity
        self.stale_nodes[scheduler_node] = None
        self._handle_membership_change()

    def _handle_membership_change(self) -> None:
        self.membership_version += 1
        self.membership_wait_queue.wake_all()

    def record_gain(self, scheduler_node: SchedulerNode) -> bool:
        """Record a gain, and wake the waiting units. Return whether it is the pass's first."""
        self._gain_count += 1
        self._recent_gains.append(scheduler_node)
        if self.total_wait_queues:
            for wait_queue in list(self.total_wait_queues.values()):
                wait_queue.wake_all()
                if not wait_queue.buckets:
                    wait_queue.detach()
        if not self.capacity_wait_queue.buckets:
            return False
        is_first = not self._freed_nodes
        self._freed_nodes[scheduler_node] = self._newly_freed_nodes[scheduler_node] = None
        self.capacity_wait_queue.wake_all()
        return is_first

    def end_pass(self) -> None:
        self._freed_nodes.clear()
        self._newly_freed_nodes.clear()
        self._freed_bound = 0

    def _get_freed_bound(self) -> ResourceVector:
        """Return an upper bound on what any node that was freed in this pass can give one
        container.
        """
        # Between gains `schedulable` only shrinks, so an old bound stays valid. It is recomputed
        # after enough misses to justify the cost.
        scheduler_nodes = self._newly_freed_nodes
        if self._miss_count * 8 >= len(self._freed_nodes):
            scheduler_nodes, self._freed_bound, self._miss_count = self._freed_nodes, 0, 0
        if scheduler_nodes:
            self._freed_bound = reduce(
                get_elementwise_max,
                {scheduler_node.schedulable for scheduler_node in scheduler_nodes},
                self._freed_bound,
            )
            self._newly_freed_nodes.clear()
        return self._freed_bound

    def fits_some_node(self, fit_cache: FitCache, request: Request) -> bool:
        """Return whether `request` fits the capacity of some node, ignoring what is in use."""
        if fit_cache.membership_version != self.membership_version:
            fit_cache.membership_version = self.membership_version
            fit_cache.fits_some_node = any(map(request.requirement.fits_in, self.capacity_counts))
        return fit_cache.fits_some_node

    @property
    def total_schedulable(self) -> ResourceVector:
        """The sum of the nodes' `schedulable`."""
        self._sort_stale_nodes()
        return self._total_schedulable

    def _sort_stale_nodes(self) -> None:
        if not self.stale_nodes:
            return
        self._version += 1
        sorted_nodes, keys = self._sorted_nodes, self._keys
        for scheduler_node in self.stale_nodes:
            key = keys.pop(scheduler_node, None)
            if key is not None:
                self._total_schedulable -= sorted_nodes.remove(key)
            if scheduler_node in self.nodes and scheduler_node.is_schedulable:
                key = keys[scheduler_node] = self._scorer.compute_key(scheduler_node)
                sorted_nodes.add(key, scheduler_node, scheduler_node.schedulable)
                self._total_schedulable += scheduler_node.schedulable
        self.stale_nodes.clear()

    def find_node(
        self, fit_cache: FitCache, request: Request, now: Instant
    ) -> SchedulerNode | None:
        """Return the best-scoring node that accepts a container of `request`, or None.

        In a trial some scheduler nodes hold tentative containers, so a miss is not cached.
        """
        last_hit = fit_cache.last_hit
        if (
            last_hit
            and last_hit[2] == self._version
            and last_hit[1] == now
            and not self.stale_nodes
        ):
            return last_hit[0]
        new_gain_count = (
            _MAX_RECENT_GAINS + 1
            if fit_cache.gain_count_at_miss is None
            else self._gain_count - fit_cache.gain_count_at_miss
        )
        result = None
        if new_gain_count > _MAX_RECENT_GAINS:
            result = self._find_first_feasible(fit_cache, request, now, None)
        elif new_gain_count:
            fits = request.requirement.fits_in
            scheduler_nodes = [
                scheduler_node
                for scheduler_node in set(islice(reversed(self._recent_gains), new_gain_count))
                if fits(scheduler_node.schedulable)
                and fit_cache.accepts_node(scheduler_node)
                and scheduler_node.admits_request(request, fit_cache.filters, now)
            ]
            if scheduler_nodes:
                result = (
                    scheduler_nodes[0]
                    if len(scheduler_nodes) == 1
                    else min(scheduler_nodes, key=self._scorer.compute_key)
                )
        if result is None:
            self._miss_count += 1
            if not (self._open_trials or fit_cache.wakes_on_change):
                fit_cache.gain_count_at_miss = self._gain_count
        elif not self.stale_nodes:
            fit_cache.last_hit = (result, now, self._version)
        return result

    def place_containers(
        self, fit_cache: FitCache, request: Request, count: int, now: Instant
    ) -> list[Placement]:
        """Add up to `count` containers of `request` to the best nodes, and return the placements.

        Outside a `TrialAllocation`, the caller must emit the allocation.
        """
        placements: list[Placement] = []
        first = self.find_node(fit_cache, request, now)
        if first and count > 1:
            self._sort_stale_nodes()
        while first and count:
            scheduler_node = first
            if self._packer and first.device_usage:
                fullest = islice(
                    self._iterate_distinct_nodes(first, fit_cache, request, now),
                    _MAX_PACKING_CHOICES,
                )
                scheduler_node = self._packer.choose_node(fullest, request.requirement) or first
            if self._open_trials:
                self._open_trials[-1].save_node(scheduler_node)
            devices = scheduler_node.allocate_container(request, fit_cache.filters, now)
            placements.append((scheduler_node, devices))
            count -= 1
            if not count:
                break
            start_key = self._keys[first]
            self._sort_stale_nodes()
            # Only that node's score has changed, so no other feasible node precedes `start_key`.
            is_first = self._keys[scheduler_node] < start_key and request.requirement.fits_in(
                scheduler_node.schedulable
            )
            if is_first and scheduler_node.admits_request(request, fit_cache.filters, now):
                first = scheduler_node
            else:
                first = self._find_first_feasible(fit_cache, request, now, start_key)
        return placements

    def iterate_feasible_nodes(
        self, fit_cache: FitCache, request: Request, now: Instant
    ) -> Iterator[SchedulerNode]:
        """Yield the nodes that accept a container of `request`, best score first."""
        start_key = None
        while scheduler_node := self._find_first_feasible(fit_cache, request, now, start_key):
            yield scheduler_node
            start_key = self._keys[scheduler_node] + 1

    def _iterate_distinct_nodes(
        self,
        scheduler_node: SchedulerNode | None,
        fit_cache: FitCache,
        request: Request,
        now: Instant,
    ) -> Iterator[SchedulerNode]:
        """From `scheduler_node` on, yield the first feasible node of each size and score."""
        while scheduler_node:
            yield scheduler_node
            scheduler_node = self._find_first_feasible(
                fit_cache,
                request,
                now,
                get_last_equivalent_key(self._scorer.compute_key(scheduler_node)) + 1,
            )

    def _find_first_feasible(
        self, fit_cache: FitCache, request: Request, now: Instant, start_key: int | None
    ) -> SchedulerNode | None:
        if self.stale_nodes:
            self._sort_stale_nodes()
        requirement = request.requirement
        while scheduler_node := self._sorted_nodes.find_first(
            requirement.bias, requirement.mask, start_key
        ):
            if (
                scheduler_node.admits_request(request, fit_cache.filters, now)
                and scheduler_node.node.id not in fit_cache.avoided_nodes
            ):
                return scheduler_node
            start_key = self._keys[scheduler_node] + 1
        return None

    def find_reservable_nodes(
        self, requirement: ResourceRequirement, count: int
    ) -> list[SchedulerNode]:
        """Return up to `count` of the least used unreserved nodes that could hold `requirement`."""
        self._sort_stale_nodes()
        if self._unreserved_by_capacity is not None:
            groups = [
                scheduler_nodes
                for usable, scheduler_nodes in self._unreserved_by_capacity.items()
                if requirement.fits_in(usable)
            ]
            if sum(map(len, groups)) <= _SMALL_NODE_COUNT:
                free = (
                    s
                    for scheduler_nodes in groups
                    for s in scheduler_nodes
                    if s in self._keys and not s.reserved_requests
                )
                return sorted(free, key=self._keys.__getitem__, reverse=self.is_binpacking)[:count]
        emptiest = reversed(self._sorted_nodes) if self.is_binpacking else self._sorted_nodes
        result = list(
            islice(
                (
                    s
                    for s in emptiest
                    if not s.reserved_requests and requirement.fits_in(s.allocatable)
                ),
                count,
            )
        )
        # This search scanned every node, so its result is kept for the next one.
        if len(result) < count and len(self.nodes) > _SMALL_NODE_COUNT:
            self._unreserved_by_capacity = {}
            for scheduler_node in self._sorted_nodes:
                if not scheduler_node.reserved_requests:
                    self._unreserved_by_capacity.setdefault(scheduler_node.allocatable, []).append(
                        scheduler_node
                    )
            self.reservable_bound = reduce(get_elementwise_max, self._unreserved_by_capacity, 0)
        return result

    def wake_reservation_waiters(self) -> None:
        """Wake the units that found no node to reserve. Call it when one may have become
        reservable.
        """
        self._unreserved_by_capacity = self.reservable_bound = None
        for wait_queue in self.reservation_wait_queues.values():
            wait_queue.wake_all()

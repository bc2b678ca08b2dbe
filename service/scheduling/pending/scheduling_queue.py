"""The scheduling queue: finds the first feasible entry in scheduling order.

It is the queue tree with one more level: in a leaf, each user (under `fair`, each application) is a
`ShareEntity`. A search descends by the lowest key at each level. It stops as soon as only suspended
buckets are left, so the entities that wait for a full cluster keep their positions in the heaps.
"""

from typing import Any

from ....events.units import Instant
from ....projections.state.queues import Partition, Queue
from ....projections.state.workloads import Application, Request
from ..wait_queue import WakeIndex
from .aging import AgingIndex
from .ordering_policy import (
    SortKey,
    get_effective_priority,
    get_entity_name,
    get_ordering_policy,
    get_promoted_key,
    get_request_key,
)
from .queue_node import Checker, Entity, Entry, QueueNode
from .scheduling_unit import SchedulingUnit
from .share_entity import ShareEntity

# Up to this many awake buckets, a search visits them all rather than test their wait queues.
_MAX_DRAINED_BUCKETS = 16
# Up to this many buckets in open wait queues, their entities are checked without the heaps.
_MAX_UNORDERED_BUCKETS = 8


class SchedulingQueue:
    """The queue nodes and share entities of one partition."""

    def __init__(self, partition: Partition) -> None:
        self.aging = AgingIndex()
        self.root = QueueNode(partition.root, None, self.aging)
        self.queue_nodes = {partition.root: self.root}
        self._wake_index = WakeIndex(partition.resource_registry)
        # A superset of the entities that have unchecked entries.
        self._unchecked_entities: dict[Entity, None] = {}
        # Whether several entities have been feasible at once in this pass.
        self._is_contended = False
        # Reservations precede all other units, in the order in which they were made.
        self.reservation_entity: Entity = ShareEntity(None, "", self._wake_index, {})

    def find_feasible_entry(self, checker: Checker) -> Entry | None:
        """Return the entry to act on next, or None if every entry is blocked."""
        wake_index, queue_node = self._wake_index, None
        while True:
            # A feasibility check may wake a wait queue too, and the search then starts again.
            if queue_node is None or wake_index.woken_wait_queues:
                if wake_index.woken_wait_queues:
                    wake_index.apply_wakes()
                if entry := self.reservation_entity.find_feasible_entry(checker):
                    return entry
                queue_node = self.root
            if wake_index.awake_bucket_count > _MAX_DRAINED_BUCKETS:
                entries = self._find_uncontended_entries(checker)
                if entries is not None:
                    return entries[0] if entries else None
            child = queue_node.peek_child(checker)
            while isinstance(child, QueueNode):
                queue_node = child
                child = queue_node.peek_child(checker)
            if child is None:
                if queue_node.parent is None:
                    self._is_contended = False
                    return None
                queue_node.parent.discard_child(queue_node)
                queue_node = queue_node.parent
            elif (entry := child.find_feasible_entry(checker)) is None:
                queue_node.discard_child(child)
            elif queue_node.confirm_entry(child, entry, checker):
                return entry

    def _find_uncontended_entries(self, checker: Checker) -> list[Entry] | None:
        """Return the first feasible entry of each entity, if at most one entity has any.

        It visits no entity that has only suspended buckets. None means that the order must decide.
        """
        if self._is_contended and self._find_unchecked_entity():
            return None
        buckets = self._wake_index.list_open_buckets(_MAX_UNORDERED_BUCKETS)
        if buckets is None or (buckets and self._is_contended):
            return None
        self._is_contended = False
        woken_entities: list[Any] = [bucket.owner for bucket in buckets]
        entries: dict[Entity, Entry] = {}
        try:
            while len(entries) < 2:
                entity = woken_entities.pop() if woken_entities else self._find_unchecked_entity()
                if entity is None:
                    return [*entries.values()]
                if entry := entity.find_feasible_entry(checker):
                    entries[entity] = entry
                    self._unchecked_entities.pop(entity, None)
        finally:
            self._unchecked_entities.update(dict.fromkeys(entries))
        self._is_contended = True
        return None

    def _find_unchecked_entity(self) -> Entity | None:
        """Return an entity that has an unchecked entry, or None if there is none."""
        unchecked_entities = self._unchecked_entities
        while unchecked_entities:
            entity = unchecked_entities.popitem()[0]
            if entity.unchecked.heap:
                unchecked_entities[entity] = None
                return entity
        return None

    def get_queue_node(self, queue: Queue) -> QueueNode:
        queue_node = self.queue_nodes.get(queue)
        if queue_node is None:
            assert queue.parent
            queue_node = self.queue_nodes[queue] = QueueNode(
                queue, self.get_queue_node(queue.parent), self.aging
            )
        return queue_node

    def drop_removed_queues(self) -> None:
        for queue in [queue for queue in self.queue_nodes if not queue.exists]:
            queue_node = self.queue_nodes.pop(queue)
            assert queue_node.parent
            queue_node.parent.remove_child(queue_node)

    def add_unit(self, unit: SchedulingUnit, request: Request) -> None:
        application = request.application
        queue_node = self.get_queue_node(application.queue)
        name = get_entity_name(application)
        entity = queue_node.entities.get(name)
        if entity is None:
            entity = queue_node.entities[name] = ShareEntity(
                queue_node, name, self._wake_index, self._unchecked_entities
            )
            for ancestor in queue_node.path_to_root:
                ancestor.competitor_count += 1
        unit.entity = entity
        entity.units[unit] = None
        self._count_priority(entity, queue_node, request, 1)

    def remove_unit(self, unit: SchedulingUnit, request: Request) -> None:
        entity = unit.entity
        queue_node = entity.queue_node
        assert isinstance(queue_node, QueueNode)
        del entity.units[unit]
        self._count_priority(entity, queue_node, request, -1)
        if not entity.units:
            del queue_node.entities[entity.name]
            self._unchecked_entities.pop(entity, None)
            for ancestor in queue_node.path_to_root:
                ancestor.competitor_count -= 1
            queue_node.remove_child(entity)

    def _count_priority(
        self, entity: Entity, queue_node: QueueNode, request: Request, change: int
    ) -> None:
        priority = get_effective_priority(request)
        queue_node.count_priority(priority, change)
        if priority != request.options.priority:
            entity.count_capped_units(request.options.priority, change)

    def handle_usage_change(self, application: Application) -> None:
        """Invalidate every sort key that depends on what `application` holds."""
        queue_node = self.queue_nodes.get(application.queue)
        if queue_node and (entity := queue_node.entities.get(get_entity_name(application))):
            queue_node.invalidate_child(entity)
            return
        for queue in application.queue.path_to_root:
            queue_node = self.queue_nodes.get(queue)
            if queue_node and queue_node.parent and queue_node.competitor_count:
                queue_node.parent.invalidate_child(queue_node)
                return

    def is_ahead(self, unit: SchedulingUnit, other: SchedulingUnit, now: Instant) -> bool:
        """Return whether `unit` would precede `other` if both were feasible."""
        application, other_application = (item.request.application for item in (unit, other))
        if application.queue is other_application.queue:
            return self.is_ahead_in_leaf(unit.request, other.request, now)
        paths = zip(
            reversed(application.queue.path_to_root),
            reversed(other_application.queue.path_to_root),
            strict=False,
        )
        queue, other_queue = next((a, b) for a, b in paths if a is not b)
        return (
            self.get_queue_node(queue).compute_key()
            < self.get_queue_node(other_queue).compute_key()
        )

    def is_ahead_in_leaf(self, request: Request, other: Request, now: Instant) -> bool:
        if get_entity_name(request.application) == get_entity_name(other.application):
            return get_request_key(request) < get_request_key(other)
        return self._get_request_key(request, now) < self._get_request_key(other, now)

    def _get_request_key(self, request: Request, now: Instant) -> SortKey:
        if self.aging.is_starved(request, now):
            return get_promoted_key(get_request_key(request))
        application = request.application
        policy = get_ordering_policy(application.queue)
        return policy.get_entity_key(application, get_request_key(request), now, now)

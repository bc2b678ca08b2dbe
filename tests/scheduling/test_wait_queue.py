"""Wait queues and share entities, with stub units and a scripted feasibility checker."""

from types import SimpleNamespace

import pytest

from clew.projections.resource_vector import ResourceRegistry
from clew.service.scheduling.pending.queue_entry import QueueEntry, SchedulingAction
from clew.service.scheduling.pending.share_entity import HEAP_SLACK, ShareEntity
from clew.service.scheduling.wait_queue import WaitQueue, WakeIndex

REGISTRY = ResourceRegistry()


def create_vector(**resources):
    return REGISTRY.get_requirement(resources).vector


class Condition:
    """A `FeasibilityChecker` that blocks every entry on one wait queue until it is lifted."""

    now = 0

    def __init__(self):
        self.bound = 0
        self.is_blocking = True
        self.step_number = 0
        self.checked_keys = []
        self.wait_queue = WaitQueue(lambda: self.bound)
        self.wake_index = WakeIndex(REGISTRY)

    def find_blocking_queue(self, entry):
        self.checked_keys.append(entry.unit.key)
        return self.wait_queue if self.is_blocking else None

    def handle_blocked_entry(self, entry, wait_queue):
        pass

    def wake_all(self):
        self.wait_queue.wake_all()
        self.wake_index.apply_wakes()

    def create_entity(self):
        return ShareEntity(None, "user", self.wake_index, {})

    def search_entity(self, entity):
        self.step_number += 1
        self.checked_keys.clear()
        return entity.find_feasible_entry(self)

    def create_blocked_entity(self, *requirements):
        entity = self.create_entity()
        entries = [add_entry(entity, key, vector) for key, vector in enumerate(requirements)]
        assert self.search_entity(entity) is None
        return entity, entries


def add_entry(entity, key, requirement=1):
    request = SimpleNamespace(ordering_time=0)
    unit = SimpleNamespace(key=key, min_requirement=requirement, request=request)
    entry = QueueEntry(unit, SchedulingAction.ALLOCATE)
    entity.add_entry(entry)
    return entry


@pytest.fixture
def condition():
    return Condition()


def test_a_blocked_entry_is_checked_again_only_after_a_wake(condition):
    entity, [entry] = condition.create_blocked_entity(create_vector(cpu=1))
    condition.bound, condition.is_blocking = None, False

    assert condition.search_entity(entity) is None
    condition.wake_all()
    assert condition.search_entity(entity) is entry


def test_entries_that_exceed_the_bound_are_not_checked(condition):
    entity, _ = condition.create_blocked_entity(*(create_vector(cpu=n) for n in (4, 2, 3, 1)))
    condition.bound = create_vector(cpu=2)
    condition.wake_all()

    assert condition.search_entity(entity) is None
    assert condition.checked_keys == [1, 3]


def test_a_wait_queue_closes_unless_one_requirement_fits_in_every_resource(condition):
    condition.create_blocked_entity(create_vector(cpu=4, memory=1))
    entity, _ = condition.create_blocked_entity(create_vector(cpu=1, memory=4))
    condition.bound = None
    condition.wake_all()
    condition.bound = create_vector(cpu=2, memory=2)
    assert condition.wake_index.list_open_buckets(8) == []

    condition.bound = create_vector(cpu=2, memory=4)
    assert condition.wake_index.list_open_buckets(8) == []
    condition.wake_all()
    assert entity in [bucket.owner for bucket in condition.wake_index.list_open_buckets(8)]
    assert condition.wake_index.list_open_buckets(1) is None


def test_a_removed_entry_does_not_keep_its_wait_queue_open(condition):
    _, [small, _] = condition.create_blocked_entity(create_vector(cpu=1), create_vector(cpu=4))
    condition.bound = create_vector(cpu=1)
    condition.wake_all()

    small.bucket.remove(small)

    assert condition.wake_index.list_open_buckets(8) == []


def test_reopening_a_wait_queue_wakes_no_suspended_bucket_again(condition, monkeypatch):
    entity, [entry] = condition.create_blocked_entity(create_vector(cpu=1))
    condition.bound = None
    condition.wake_all()
    condition.bound = 0
    assert entity.peek_entry() is entry
    assert condition.wake_index.list_open_buckets(8) == []
    monkeypatch.setattr(ShareEntity, "wake_bucket", lambda *_: pytest.fail("woken again"))

    condition.bound, condition.is_blocking = None, False
    condition.wake_all()

    assert condition.search_entity(entity) is entry


def test_an_emptied_bucket_leaves_the_wake_index(condition):
    entity, [entry] = condition.create_blocked_entity(create_vector(cpu=1))
    condition.bound = None
    condition.wake_all()
    assert condition.wake_index.awake_bucket_count == 1

    entry.bucket.remove(entry)

    assert condition.wake_index.awake_bucket_count == 0
    assert condition.wake_index.open_wait_queues == condition.wait_queue.buckets == {}
    assert entity.peek_entry() is None


def test_woken_and_unchecked_entries_are_merged_in_key_order(condition):
    entity, _ = condition.create_blocked_entity(1, 1, 1)
    for key in (1.5, -1):
        add_entry(entity, key)
    condition.bound, condition.is_blocking = None, False
    condition.wake_all()

    keys = []
    while entry := condition.search_entity(entity):
        keys.append(entry.unit.key)
        entry.bucket.remove(entry)

    assert keys == [-1, 0, 1, 1.5, 2]


def test_removed_unchecked_entries_do_not_accumulate(condition):
    entity = condition.create_entity()
    first = add_entry(entity, 0)

    for key in range(1, 100):
        entry = add_entry(entity, key)
        entry.bucket.remove(entry)

    assert entity.peek_entry() is first
    assert len(entity.unchecked.heap) <= 2 + HEAP_SLACK


def test_a_bucket_stays_asleep_until_a_wake_whose_bound_admits_it(condition):
    entity, [entry] = condition.create_blocked_entity(create_vector(cpu=4))
    condition.bound = create_vector(cpu=3)
    condition.wake_all()
    assert entity.peek_entry() is None

    condition.bound = create_vector(cpu=4)
    condition.wake_all()
    assert entity.peek_entry() is entry


def test_a_smaller_entry_lowers_the_bound_at_which_its_bucket_wakes(condition):
    entity, _ = condition.create_blocked_entity(
        create_vector(cpu=4, memory=1), create_vector(cpu=1, memory=4)
    )
    condition.bound = create_vector(cpu=1, memory=4)
    condition.wake_all()

    condition.search_entity(entity)

    assert condition.checked_keys == [1]

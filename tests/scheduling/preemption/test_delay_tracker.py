"""When requests become eligible to preempt, and which leaves are then examined."""

import pytest

from clew.service.scheduling.preemption.delay_tracker import DelayTracker
from tests.scheduling.rule_support import create_harness, submit_containers

DELAY = 100


@pytest.fixture
def harness():
    return create_harness()


def track_request(harness, *, cpu=8, delay=DELAY, age=0):
    """Return a tracker and its only request, which is pending unless `cpu` fits."""
    request = submit_containers(harness, cpu=cpu)[0].request
    tracker = DelayTracker(lambda _: delay)
    tracker.add_request(request, harness.now + age)
    return tracker, request


def test_request_is_not_eligible_before_its_delay_ends(harness):
    tracker, _ = track_request(harness)
    assert tracker.pop_due(harness.now + DELAY - 1) == []
    assert (tracker.eligible_leaves, tracker.get_next_deadline()) == (set(), harness.now + DELAY)


def test_request_is_due_once_even_after_advance(harness):
    tracker, request = track_request(harness)
    deadline = harness.now + DELAY
    tracker.advance(deadline)
    assert tracker.eligible_leaves == {request.application.queue}
    assert (tracker.pop_due(deadline), tracker.pop_due(deadline)) == ([(deadline, request)], [])


def test_request_added_after_its_delay_is_eligible_but_not_due(harness):
    tracker, request = track_request(harness, age=DELAY + 1)
    assert tracker.pop_due(harness.now + DELAY + 1) == []
    assert tracker.eligible_leaves == {request.application.queue}


@pytest.mark.parametrize("options", [{"cpu": 1}, {"delay": None}], ids=["allocated", "no-delay"])
def test_request_that_cannot_preempt_is_dropped(harness, options):
    tracker, _ = track_request(harness, **options)
    assert tracker.pop_due(harness.now + DELAY) == []
    assert not tracker.eligible_leaves

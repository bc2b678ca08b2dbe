"""Timer sets and their registry."""

from clew.service.scheduling.timers import TimerRegistry, Timers


def test_due_timers_are_popped_by_deadline_and_then_tie_breaker():
    timers = Timers()
    for item, deadline, tie_breaker in [("c", 20, 2), ("d", 21, 0), ("b", 20, 1), ("a", 10, 3)]:
        timers.set_timer(item, deadline, tie_breaker)

    assert timers.pop_due(20, limit=2) == ["a", "b"]
    assert timers.pop_due(20) == ["c"]
    assert timers.next_deadline == 21


def test_setting_a_timer_again_replaces_its_deadline():
    timers = Timers()
    timers.set_timer("a", 10, 0)
    timers.set_timer("a", 30, 0)

    assert timers.pop_due(29) == []
    assert timers.pop_due(30) == ["a"]


def test_registry_reports_the_earliest_deadline_of_all_sets():
    registry = TimerRegistry()
    first, second = registry.create_timers(), registry.create_timers()
    assert registry.get_next_deadline() is None

    first.set_timer("a", 30, 0)
    second.set_timer("b", 20, 0)

    assert [registry.is_due(now) for now in (19, 20)] == [False, True]
    assert registry.get_next_deadline() == 20


def test_cancelled_timer_is_not_due_and_stops_bounding_the_registry():
    registry = TimerRegistry()
    timers = registry.create_timers()
    timers.set_timer("a", 10, 0)
    timers.set_timer("b", 30, 1)

    timers.cancel("a")

    assert not registry.is_due(10)
    assert registry.lower_bound == 30

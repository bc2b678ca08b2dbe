"""The victims that the search selects under each policy, on a projected state."""

from clew.events import event_types
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.scheduling.preemption.candidate_index import RunningApplications
from clew.service.scheduling.preemption.cycle_state import PreemptionState
from clew.service.scheduling.preemption.deadlock import MasterDeadlockPolicy
from clew.service.scheduling.preemption.eligibility import find_scopes
from clew.service.scheduling.preemption.preemptor import Preemptor
from clew.service.scheduling.preemption.quota_preemption import QuotaPolicy
from clew.service.scheduling.preemption.unit_policies import GuaranteePolicy, PinnedPolicy
from clew.service.scheduling.preemption.victim_selection import VictimSearch, VictimSelection
from clew.service.wire.requests import ReleaseSpec
from tests.scheduling.rule_support import (
    create_config,
    create_harness,
    get_index,
    list_records,
    submit_containers,
)
from tests.scheduling.scheduler_harness import create_config_command


def create_queue(name, **resources):
    return {"name": name, "resources": {kind: {"cpu": cpu} for kind, cpu in resources.items()}}


def create_state(harness):
    index = get_index(harness)
    return PreemptionState(
        index, (), RunningApplications(harness.cluster, index.partition), harness.now
    )


def search_victims(harness, container, policy_type, *arguments):
    """Return the set of containers that `container` would preempt, or None if it has no plan."""
    state = create_state(harness)
    unit = state.index.get_unit(container)
    if policy_type is GuaranteePolicy:
        arguments = (
            find_scopes(container.request.application.queue, unit.requirement, 0, state.usage),
        )
    policy = policy_type(state, unit, [container], *arguments)
    plan = VictimSearch(state, policy, unit, [container]).select_victims()
    return plan and {item for choice in plan.choices for item in choice.victim.containers}


def test_guarantee_policy_spares_a_queue_within_its_guarantee():
    harness = create_harness(create_queue("a", guaranteed=2), create_queue("b", guaranteed=2))
    borrowers = submit_containers(harness, cpu=2)
    submit_containers(harness, "b", cpu=2)
    [container] = submit_containers(harness, "a", cpu=2)
    assert search_victims(harness, container, GuaranteePolicy) == set(borrowers)


def test_pinned_policy_ignores_guarantees_and_selects_the_newest():
    harness = create_harness(create_queue("b", guaranteed=4))
    submit_containers(harness, "b", cpu=2)
    newest = submit_containers(harness, "b", cpu=2)
    [container] = submit_containers(harness, cpu=2)
    assert search_victims(harness, container, PinnedPolicy) == set(newest)


def test_pinned_policy_spares_a_higher_priority():
    harness = create_harness()
    submit_containers(harness, cpu=4, priority=1)
    [container] = submit_containers(harness)
    assert search_victims(harness, container, PinnedPolicy) is None


def test_search_reprieves_a_victim_that_a_later_one_makes_unnecessary():
    harness = create_harness()
    large = submit_containers(harness, cpu=3)
    submit_containers(harness)
    [container] = submit_containers(harness, cpu=3)
    assert search_victims(harness, container, PinnedPolicy) == set(large)


def test_deadlock_policy_selects_only_candidate_applications():
    harness = create_harness(node_cpus=(4, 4))
    submit_containers(harness, cpu=4)
    [container] = submit_containers(harness, cpu=8)
    [master] = submit_containers(harness, cpu=4, master=True)
    state = create_state(harness)
    unit, candidates = state.index.get_unit(container), state.candidate_index.all_candidates

    def list_victims(applications):
        policy = MasterDeadlockPolicy(state, unit, [container], applications)
        pairs = policy.iterate_victims(
            candidates,
            lambda leaf: candidates[leaf].iterate_from(0),
            unit.requirement.mask,
            policy.tiers[-1],
        )
        return [victim.containers for victim, _ in pairs]

    assert list_victims({master.request.application}) == [[master]]
    assert list_victims(set()) == []


def test_quota_policy_selects_only_the_excess_of_its_own_queue():
    harness = create_harness(create_queue("a", max=4), node_cpus=(8,))
    [large] = submit_containers(harness, "a", cpu=3)
    submit_containers(harness, "a")
    submit_containers(harness, cpu=4)
    harness.run(create_config_command(create_config(create_queue("a", max=2))))
    state, queue = create_state(harness), large.request.application.queue

    victims = VictimSelection(state, QuotaPolicy(state.usage, queue), queue).reduce_deficits()

    assert [victim.containers for victim in victims] == [[large]]


def test_no_leaf_is_searched_before_a_request_has_waited_its_delay(monkeypatch):
    searched_paths = []

    def record_search(_preemptor, _state, leaf):
        searched_paths.append(leaf.path)
        return iter(())

    monkeypatch.setattr(Preemptor, "_iterate_leaf_plans", record_search)
    harness = create_harness(create_queue("a", guaranteed=2), create_queue("b", guaranteed=2))
    running = submit_containers(harness, count=4)
    submit_containers(harness, "a", count=2)
    harness.advance_time(20)
    submit_containers(harness, "b", count=2)
    assert list_records(harness, event_types.ContainerReserved)
    harness.run(ReleaseContainers(ReleaseSpec([running[0].id])))
    assert searched_paths == []

    harness.advance_time(10)
    assert set(searched_paths) == {"root.a"}

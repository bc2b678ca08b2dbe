from clew.service.testing.fuzz.campaign import run_campaign
from clew.service.testing.fuzz.generator import generate_scenario
from clew.service.testing.scenarios.loader import format_scenario, parse_scenarios
from clew.service.testing.scenarios.schema import ACTIONS, expand_shorthand, list_actions


def test_first_40_seeds_have_no_violation():
    campaign = run_campaign(range(40))

    assert campaign.failure is None, f"run: clew scenario --random --seed {campaign.run_count - 1}"
    assert campaign.run_count == 40
    assert campaign.crash_count >= 5 * campaign.run_count


def test_generated_scenario_is_deterministic_and_round_trips_through_yaml():
    for seed in range(10):
        [source] = parse_scenarios(format_scenario(generate_scenario(seed)))
        assert source.scenario == generate_scenario(seed)


def test_generated_scenarios_cover_every_scheduling_action():
    steps = [
        expand_shorthand(step) for seed in range(100) for step in generate_scenario(seed).steps
    ]

    used = {list_actions(step)[0] for step in steps}
    assert set(ACTIONS) - used == {"agent", "repeat", "expect"}

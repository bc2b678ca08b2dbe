from pathlib import Path

from clew.events.log_reader import read_records
from clew.events.public_events import build_public_events
from clew.service.testing.scenarios.loader import parse_scenarios
from clew.service.testing.scenarios.runner import run_simulated_scenario

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
CASES = ROOT / "tests" / "cases"


async def get_failure_report(source, **options):
    """Run `source`, and return the failure report that `clew scenario` would print, or None."""
    failure = (await run_simulated_scenario(source.scenario, **options)).failure
    return failure and failure.format_report(source.document)


async def run_scenario_text(text, **options):
    [source] = parse_scenarios(text, "scenario.yaml")
    return await get_failure_report(source, **options)


async def list_allocations(log):
    """Return the application, time, node and devices of each allocation in `log`."""
    return [
        (event["application"], event["at"], event["node"], event.get("devices"))
        async for record in read_records(log)
        for event in build_public_events(record)
        if event["type"] == "container.allocated"
    ]

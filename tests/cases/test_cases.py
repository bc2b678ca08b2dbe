"""Runs every case and example unchanged, and with a crash before and after every commit."""

import pytest

from clew.service.testing.scenarios.loader import load_scenario_files
from tests.testing.support import CASES, EXAMPLES, get_failure_report

SOURCES = load_scenario_files([CASES, EXAMPLES / "scenarios"])


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.title)
async def test_scenario_passes_with_a_crash_at_every_commit(source):
    if failure := await get_failure_report(source, crash_everywhere=True):
        pytest.fail(failure, pytrace=False)

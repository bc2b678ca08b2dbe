"""Reduces a failing scenario to the steps and fields that reproduce its failure."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ...wire.errors import InvalidError
from ..scenarios.loader import format_scenario, parse_scenarios
from ..scenarios.runner import ScenarioFailure, run_simulated_scenario
from ..scenarios.schema import Scenario

_MAX_ATTEMPTS = 1500
# These fields are tried first, because removing them makes every later attempt cheaper.
_REMOVAL_PRIORITY = {"crash_rate": 0, "steps": 1}
# The ids, numbers and mappings in a failure message, which may change during shrinking.
_VARIABLE_TEXT = re.compile(r"\{.*\}|\S*\d\S*")


async def shrink_scenario(
    scenario: Scenario, failure: ScenarioFailure, *, crash_everywhere: bool = False
) -> Scenario:
    """Remove parts of `scenario` for as long as it fails with the signature of `failure`."""
    signature, attempt_count = _get_failure_signature(failure), 0
    fields = msgspec.json.decode(msgspec.json.encode(scenario))
    has_shrunk = True
    while has_shrunk:
        has_shrunk = False
        for parent, key in _iter_removal_candidates(fields):
            removed = parent[key]
            original = parent.copy()
            del parent[key]
            attempt_count += 1
            should_attempt = removed != [] and attempt_count <= _MAX_ATTEMPTS
            if should_attempt and await _reproduces_failure(fields, signature, crash_everywhere):
                has_shrunk = True
            else:
                parent.clear()
                if isinstance(parent, dict):
                    parent.update(original)
                else:
                    parent.extend(original)
    return msgspec.convert(fields, Scenario)


def _get_failure_signature(failure: ScenarioFailure) -> str:
    return _VARIABLE_TEXT.sub("", failure.message.partition("\n")[0])


def _iter_removal_candidates(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each removable part as its parent and a key or slice, larger and later parts first."""
    if isinstance(value, list):
        size = len(value) // 2
        while size > 1:
            for start in reversed(range(0, len(value), size)):
                yield value, slice(start, start + size)
            size //= 2
        yield from ((value, slice(index, index + 1)) for index in reversed(range(len(value))))
        for item in value:
            yield from _iter_removal_candidates(item)
    elif isinstance(value, dict):
        for name in sorted(
            value.keys() - {"name"}, key=lambda name: (_REMOVAL_PRIORITY.get(name, 2), name)
        ):
            yield value, name
            yield from _iter_removal_candidates(value.get(name))


async def _reproduces_failure(
    fields: dict[str, Any], signature: str, crash_everywhere: bool
) -> bool:
    try:
        scenario = msgspec.convert(fields, Scenario)
        failure = (
            await run_simulated_scenario(scenario, crash_everywhere=crash_everywhere)
        ).failure
        # The saved scenario must also pass the loader's validation.
        return bool(
            failure
            and _get_failure_signature(failure) == signature
            and parse_scenarios(format_scenario(scenario))
        )
    except (msgspec.ValidationError, InvalidError):
        return False

"""Compares the service's state and its log with an `expect` step."""

from collections import Counter
from typing import Any

import msgspec

from ....events.public_events import PublicEvent
from ...common.yaml.loader import DocumentPathStep as PathStep
from ...wire.quantities import check_resource_spelling, parse_duration, parse_resources
from .backend import Backend, ObjectKind
from .event_trace import TIME_FIELDS, EventTrace, format_value
from .schema import Expectation

DocumentPath = tuple[PathStep, ...]

AMOUNT_FIELDS = (
    "resources",
    "guaranteed",
    "max",
    "capacity",
    "allocated",
    "pending",
    "occupied",
    "available",
)


class ExpectationError(Exception):
    """The value at `path` in the scenario differs from the actual value."""

    def __init__(
        self, path: DocumentPath, expected: object, actual: object, *related_ids: str
    ) -> None:
        super().__init__(f"expected {format_value(expected)}, found {format_value(actual)}")
        self.path = path
        self.related_ids = related_ids


def matches_pattern(expected: Any, actual: Any) -> bool:
    """Return whether `actual` has every field of `expected`.

    An empty mapping matches only a mapping whose values are all zero or empty.
    """
    if isinstance(expected, dict):
        if not isinstance(actual, dict):
            return False
        if not expected:
            return not any(actual.values())
        return all(
            matches_pattern(value, actual.get(key, 0 if value == 0 else None))
            for key, value in expected.items()
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list | tuple)
            and len(actual) == len(expected)
            and all(map(matches_pattern, expected, actual))
        )
    return expected == actual


def normalize_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with quantities parsed to amounts and durations parsed to seconds."""
    normalized = dict(fields)
    for name, value in fields.items():
        if name in AMOUNT_FIELDS and isinstance(value, dict):
            normalized[name] = parse_resources(value, name, keep_zeros=True)
            for resource in normalized[name]:
                check_resource_spelling(resource)
        elif name in TIME_FIELDS:
            normalized[name] = parse_duration(value, name)
        elif name == "cause" and isinstance(value, str):
            normalized[name] = {"name": value}
    return normalized


async def check_expectation(expectation: Expectation, backend: Backend, trace: EventTrace) -> None:
    expected_by_kind = msgspec.to_builtins(expectation)
    for kind in ("containers", "applications", "queues", "nodes"):
        for name, expected in expected_by_kind.get(kind, {}).items():
            await _check_object(kind, name, expected, backend, trace)
    if "cluster" in expected_by_kind:
        await _check_object("cluster", "", expected_by_kind["cluster"], backend, trace)
    _check_events(expectation.events, trace.get_events(), backend.has_exact_timing)


async def _check_object(
    kind: ObjectKind, name: str, expected: Any, backend: Backend, trace: EventTrace
) -> None:
    path: DocumentPath = (kind, name) if name else (kind,)
    related_ids = path[1:] and (name,)
    actual = await backend.get_object(
        kind, trace.resolve_id(name) if kind == "containers" else name
    )
    if actual is None or isinstance(expected, str):
        state = actual["state"] if actual else "absent"
        if state != expected:
            raise ExpectationError(
                path, expected, _append_pending_reason(state, actual), *related_ids
            )
        return
    if waiting := actual.get("waiting"):
        actual["reason"] = waiting["code"]
    if actual.get("by"):
        actual["by"] = trace.get_name(actual["by"])
    if "containers" in expected and kind != "cluster":
        actual["containers"] = await _count_container_states(kind, name, backend, trace)
    for field, value in normalize_fields(expected).items():
        if not matches_pattern(value, actual[field]):
            displayed = _append_pending_reason(
                actual[field], actual if field in ("state", "reason") else None
            )
            raise ExpectationError((*path, field), value, displayed, *related_ids)


def _append_pending_reason(value: object, view: dict[str, Any] | None) -> object:
    return f"{value} ({view['waiting']['summary']})" if view and view.get("waiting") else value


async def _count_container_states(
    kind: ObjectKind, name: str, backend: Backend, trace: EventTrace
) -> dict[str, int]:
    applications = [name] if kind == "applications" else list(trace.container_ids)
    ids = [id for application in applications for id in trace.container_ids[application]]
    views = [view for id in ids if (view := await backend.get_object("containers", id))]
    if kind == "nodes":
        views = [view for view in views if view["node"] == name and not view["ended_at"]]
    return dict(Counter(view["state"] for view in views))


def _check_events(
    patterns: list[dict[str, Any]], events: list[PublicEvent], has_exact_timing: bool
) -> None:
    """Match `patterns` in order. A pattern with `count` is counted over the whole log instead."""
    previous_position = 0
    for index, raw_pattern in enumerate(patterns):
        pattern = normalize_fields(raw_pattern)
        count = pattern.pop("count", None)
        if not has_exact_timing:
            if count is not None and pattern.keys() & TIME_FIELDS:
                continue
            pattern = {name: value for name, value in pattern.items() if name not in TIME_FIELDS}
        matches = [event["position"] for event in events if matches_pattern(pattern, event)]
        later_positions = [position for position in matches if position > previous_position]
        related_ids = [
            pattern[name] for name in ("container", "application", "node") if name in pattern
        ]
        if count not in (None, len(matches)):
            raise ExpectationError(
                ("events", index), raw_pattern, f"{len(matches)} such events", *related_ids
            )
        if count is None and not later_positions:
            actual = "such an event only before the one above it" if matches else "no such event"
            raise ExpectationError(("events", index), raw_pattern, actual, *related_ids)
        previous_position = later_positions[0] if count is None else previous_position

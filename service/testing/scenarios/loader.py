"""Parses, validates and formats scenario files. Errors have line numbers and precede any run."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import yaml

from ....events import event_types
from ....events.public_events import EVENT_TYPES
from ....events.specs import SchedulingOptions
from ...common.yaml.loader import Document, format_suggestion, load_yaml
from ...config.queue_file import read_queue_file
from ...wire.errors import InvalidError
from ...wire.quantities import Duration, check_resource_spelling, parse_duration, parse_resources
from .expectations import normalize_fields
from .schema import (
    ACTIONS,
    CLIENT_ACTIONS,
    AgentSpec,
    Expectation,
    Restore,
    Scenario,
    ScenarioStep,
    StepShorthand,
    list_actions,
)

_SUFFIXES = (".yaml", ".yml")
_MAX_STEPS = 1_000_000
_EVENT_FIELDS = {
    *("count", "position", "at", "type", "cause", "container", "pinned_node", "node_selector"),
    *(
        name
        for kind in (*get_args(event_types.Event), SchedulingOptions)
        for name in kind.__struct_fields__
    ),
} - {"containers", "nodes", "terms", "constraints"}


class ScenarioSource(NamedTuple):
    """A scenario with its YAML document, which provides the file name and line numbers."""

    scenario: Scenario
    document: Document

    @property
    def title(self) -> str:
        return self.scenario.name or f"line {self.document.line}"


def load_scenario_files(paths: Iterable[Path]) -> list[ScenarioSource]:
    """Load the scenarios in `paths`. A directory is searched recursively for YAML files."""
    sources: list[ScenarioSource] = []
    for path in paths:
        files = sorted(p for p in path.rglob("*") if p.suffix in _SUFFIXES)
        if path.is_dir() and not files:
            raise InvalidError(f"{path}: the directory has no YAML files")
        for file in files or [path]:
            try:
                sources += parse_scenarios(file.read_bytes(), str(file))
            except OSError as error:
                raise InvalidError(f"{file}: {error.strerror}") from None
    return sources


def parse_scenarios(text: str | bytes, source: str = "") -> list[ScenarioSource]:
    """Parse one scenario or a list of them. `source` is the file name for error messages."""
    document = load_yaml(text, source)
    if not (value := document.value):
        raise document.make_error("a scenario needs a list of steps")
    parts = document.convert_to(list[Document]) if isinstance(value, list) else [document]
    return [_parse_scenario(part.with_label("")) for part in parts]


def _parse_scenario(document: Document) -> ScenarioSource:
    scenario = document.convert_to(Scenario)
    if scenario.config is not None:
        read_queue_file(document.get_child("config"))
    for index, spec in enumerate(scenario.agents):
        _check_agent(spec, document.get_child("agents", index))
    if _check_steps(scenario.steps, document.get_child("steps")) > _MAX_STEPS:
        raise document.get_child("steps").make_error(
            f"the limit is {_MAX_STEPS:,} steps, with repeats"
        )
    return ScenarioSource(scenario, document)


def _check_steps(steps: list[ScenarioStep | StepShorthand], document: Document) -> int:
    """Validate `steps`, and return their count with repeats expanded."""
    step_count = len(steps)
    for index, step in enumerate(steps):
        if isinstance(step, ScenarioStep):
            location = document.get_child(index)
            for message in _iter_step_errors(step):
                raise location.make_error(message)
            _check_values(step, location)
            if step.repeat:
                repeat_location = location.get_child("repeat", "steps")
                step_count += step.repeat.times * _check_steps(step.repeat.steps, repeat_location)
    return step_count


def _iter_step_errors(step: ScenarioStep) -> Iterator[str]:
    """Yield a message for each invalid combination of action and modifiers in `step`."""
    actions = [action.rstrip("_") for action in list_actions(step)]
    if len(actions) > 1:
        yield f"{actions[0]} and {actions[1]} are two steps: begin each with a dash"
    if not actions:
        yield f"a step needs one of {', '.join(action.rstrip('_') for action in ACTIONS)}, crash"
    action, has_crash = actions[0], step.crash in ("before-commit", "after-commit")
    is_client_action = action in (*CLIENT_ACTIONS, "return")
    can_commit = is_client_action or action in ("advance", "jump", "disk", "restart")
    if has_crash and step.fail:
        yield "a step takes crash or fail, not both"
    if (has_crash or step.fail or step.retry or step.refused is not None) and not can_commit:
        yield f"{action} commits nothing, so it takes no crash, fail, retry or refused"
    if step.fail and action == "restart":
        yield "a restart can crash, but not fail"
    if step.commit > 1 and not (has_crash or step.fail):
        yield "commit selects the commit for crash or fail, and this step has neither"
    if (has_crash or step.fail) and not step.retry and (step.refused, step.reply) != (None, None):
        yield "a step with crash or fail takes refused or reply only with retry"
    if (step.as_ or step.key or step.reply is not None) and not is_client_action:
        yield f"no client sends {action}, so it takes no as, key or reply"
    argument = getattr(step, action) if action in ("stall", "kill", "clock") else None
    if argument and len(msgspec.to_builtins(argument)) != 1:
        yield f"{action} takes exactly one of {', '.join(argument.__struct_fields__)}"
    if step.dry_run and action not in ("submit", "config"):
        yield "only submit and config have a dry_run"


def _check_values(step: ScenarioStep, location: Document) -> None:
    durations: dict[tuple[str, ...], Duration | None]
    durations = {("advance",): step.advance, ("jump",): step.jump}
    if step.restart:
        durations["restart", "after"] = step.restart.after
        durations["restart", "clock_behind"] = step.restart.clock_behind
    if step.stall:
        durations["stall", "service"] = step.stall.service
    if step.clock:
        durations["clock", "forward"] = step.clock.forward
        durations["clock", "back"] = step.clock.back
    for action, argument in (("restore", step.restore), ("rewind", step.rewind)):
        if isinstance(argument, Restore):
            durations[action, "after"] = argument.after
    if step.agent:
        _check_agent(step.agent, location.get_child("agent"))
    for path, duration in durations.items():
        with location.get_child(*path).locate_errors():
            parse_duration(duration or 0, "")
    if step.refused is None:
        if step.config is not None:
            read_queue_file(location.get_child("config"))
        if step.restart and step.restart.config is not None:
            read_queue_file(location.get_child("restart", "config"))
    if step.expect:
        _check_expectation(step.expect, location.get_child("expect"))


def _check_agent(spec: AgentSpec, location: Document) -> None:
    with location.get_child("capacity").locate_errors():
        for name in parse_resources(spec.capacity, "capacity"):
            check_resource_spelling(name)
    with location.get_child("heartbeat_timeout").locate_errors():
        if parse_duration(spec.heartbeat_timeout, "") < 1:
            raise InvalidError("an agent's heartbeat_timeout must be at least 1s")


def _check_expectation(expectation: Expectation, location: Document) -> None:
    expected_by_kind = msgspec.to_builtins(expectation)
    if not expected_by_kind:
        raise location.make_error("expect must have at least one field")
    for kind, objects in expected_by_kind.items():
        parts = enumerate(objects) if kind == "events" else objects.items()
        for name, fields in [(None, objects)] if kind == "cluster" else parts:
            with (
                location.get_child(kind) if name is None else location.get_child(kind, name)
            ).locate_errors():
                normalize_fields(fields if isinstance(fields, dict) else {})
    for index, pattern in enumerate(expectation.events):
        _check_pattern(pattern, location.get_child("events", index))


def _check_pattern(pattern: dict[str, Any], location: Document) -> None:
    """Reject unknown fields and event types, which would match nothing and pass `count: 0`."""
    for name in pattern.keys() - _EVENT_FIELDS:
        raise location.get_child(name).make_error(
            "no event has this field" + format_suggestion(name, _EVENT_FIELDS)
        )
    kind = str(pattern.get("type", EVENT_TYPES[0]))
    if kind not in EVENT_TYPES:
        raise location.get_child("type").make_error(
            f"there is no event {kind}" + format_suggestion(kind, EVENT_TYPES)
        )
    if "count" in pattern:
        location.get_child("count").convert_to(int)


def format_scenario(scenario: Scenario) -> str:
    """Return `scenario` as YAML, with one line for each node and each step."""
    fields = msgspec.json.decode(msgspec.json.encode(scenario))
    lists = {name: fields.pop(name) for name in ("nodes", "agents", "steps") if name in fields}
    lines = [yaml.safe_dump(fields, sort_keys=False)] if fields else []
    for name, items in lists.items():
        lines.append(f"{name}:\n" if items else f"{name}: []\n")
        for item in items:
            flow = yaml.safe_dump([item], default_flow_style=True, sort_keys=False, width=2**20)
            lines.append(f"  - {flow.strip()[1:-1]}\n")
    return "".join(lines)


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of scenario files, for completion in editors."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Clew scenario"}
    return dialect | msgspec.json.schema(Scenario | list[Scenario])

"""Parses a queue's `properties` into overrides of the policy that it inherits."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeVar, get_args

from msgspec.structs import replace

from ...events.queue_config import Policy, SortPolicy
from ..common.yaml.loader import Document, format_suggestion
from ..wire.errors import InvalidError
from ..wire.quantities import parse_duration
from .parse_context import ParseContext

T = TypeVar("T")
Parser = Callable[[str], Any]
# Values by `Policy` field name.
PolicyChanges = dict[str, Any]

_NUMBER = re.compile(r"([0-9]{1,15}(?:\.[0-9]{0,30})?|\.[0-9]{1,30}) *(%?)")


def parse_choice(text: str, choices: Mapping[str, T]) -> T:
    """Return the value in `choices` for the case-insensitive key `text`."""
    if text.lower() not in choices:
        raise InvalidError(f"{text[:40]!r} is not one of {', '.join(choices)}")
    return choices[text.lower()]


def parse_percent(text: str) -> Decimal:
    """Parse a percentage from 0 to 100. The `%` sign is optional."""
    match = _NUMBER.fullmatch(text.strip())
    if not match or Decimal(match[1]) > 100:
        raise InvalidError(f"{text[:40]!r} is not a percentage from 0% to 100%")
    return Decimal(match[1])


def _parse_ratio(text: str) -> float:
    if not (match := _NUMBER.fullmatch(text)):
        raise InvalidError(
            f"{text[:40]!r} is not a number such as 0.25 or a percentage such as 25%"
        )
    return float(Decimal(match[1]) / (100 if match[2] else 1))


def _parse_share(text: str) -> float:
    if (share := _parse_ratio(text)) > 1:
        raise InvalidError(f"{text} is more than 100%: write a share as 0.25 or 25%")
    return share


def _parse_priority(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,10}", text) or not -(2**31) <= int(text) < 2**31:
        raise InvalidError(f"{text[:40]!r} is not a whole number from {-(2**31)} to {2**31 - 1}")
    return int(text)


def _parse_seconds(text: str) -> float:
    return parse_duration(text, "")


def _build_choice_parser(**choices: object) -> Parser:
    return lambda text: parse_choice(text, choices)


def _require_positive(parse: Parser) -> Parser:
    def parse_positive(text: str) -> Any:
        if not (value := parse(text)):
            raise InvalidError("must be more than zero")
        return value

    return parse_positive


def _allow_none(parse: Parser) -> Parser:
    """Wrap `parse` to accept `none`, which clears an inherited setting."""
    return lambda text: None if text.lower() == "none" else parse(text)


_SORT_POLICIES = {name: name for name in get_args(SortPolicy)} | {"stateaware": "fifo"}

PROPERTIES: dict[str, tuple[str, Parser]] = {
    "application.sort.policy": ("sort", _build_choice_parser(**_SORT_POLICIES)),
    "application.sort.priority": (
        "sort_by_priority",
        _build_choice_parser(enabled=True, disabled=False),
    ),
    "usage.halflife": ("usage_halflife", _require_positive(_parse_seconds)),
    "starvation.timeout": ("starvation_timeout", _allow_none(_require_positive(_parse_seconds))),
    "priority.policy": ("priority_fence", _build_choice_parser(default=False, fence=True)),
    "priority.offset": ("priority_offset", _parse_priority),
    "priority.max": ("priority_max", _parse_priority),
    "runtime.default": ("runtime_default", _allow_none(_require_positive(_parse_seconds))),
    "runtime.max": ("runtime_max", _allow_none(_require_positive(_parse_seconds))),
    "reservation.delay": ("reservation_delay", _parse_seconds),
    "reservation.share": ("reservation_share", _parse_share),
    "backfill.delay": ("backfill_delay", _parse_seconds),
    "backfill.runtime": ("backfill_runtime", _parse_seconds),
    "retry.avoid.timeout": ("retry_avoid_timeout", _parse_seconds),
    "preemption.policy": (
        "preemption",
        _build_choice_parser(default="default", fence="fence", disabled="disabled"),
    ),
    "preemption.delay": ("preemption_delay", _parse_seconds),
    "preemption.grace": ("preemption_grace", _parse_seconds),
    "preemption.deadzone": ("preemption_deadzone", _parse_ratio),
    "preemption.damping": ("preemption_damping", _require_positive(_parse_share)),
    "preemption.round.limit": ("preemption_round_limit", _require_positive(_parse_share)),
    "preemption.interval": ("preemption_interval", _require_positive(_parse_seconds)),
    "preemption.observe": (
        "preemption_observe",
        _build_choice_parser(true=True, false=False, yes=True, no=False, on=True, off=False),
    ),
    # Zero disables quota preemption, as in YuniKorn.
    "quota.preemption.delay": (
        "quota_preemption_delay",
        _allow_none(lambda text: _parse_seconds(text) or None),
    ),
    "master.share.max": ("master_share_max", _allow_none(_parse_share)),
    "user.share.min": (
        "user_share_min",
        _allow_none(lambda text: float(parse_percent(text) / 100)),
    ),
    "user.share.factor": ("user_share_factor", _allow_none(_require_positive(_parse_ratio))),
}
_IGNORED_PROPERTIES = ("application.unschedasks.backoff", "application.unschedasks.backoff.delay")


def read_properties(
    values: dict[str, str], document: Document, context: ParseContext
) -> PolicyChanges:
    changes: PolicyChanges = {}
    for key, text in values.items():
        if key in PROPERTIES:
            field, parse = PROPERTIES[key]
            with document.get_child(key).locate_errors():
                changes[field] = parse(text.strip())
        elif key in _IGNORED_PROPERTIES:
            context.add_warning(
                document.get_child(key),
                "has no effect: a request is retried when resources become available",
            )
        else:
            # Suggestions are expensive to compute, so only the first warnings get one.
            hint = format_suggestion(key, PROPERTIES) if len(context.warnings) < 100 else ""
            context.add_warning(document.get_child(key), f"unknown property, ignored{hint}")
    return changes


def build_child_policy(parent: Policy, changes: PolicyChanges, document: Document) -> Policy:
    """Return the inheritable part of `parent` with `changes` applied.

    An inherited `runtime.default` is clamped to `runtime.max`. An explicit one must not exceed it.
    """
    policy = replace(parent.get_child_policy(), **changes)
    default_runtime, max_runtime = policy.runtime_default, policy.runtime_max
    if default_runtime is None or max_runtime is None or default_runtime <= max_runtime:
        return policy
    if "runtime_default" in changes:
        raise document.get_child("runtime.default").make_error(
            f"is longer than runtime.max, {max_runtime:g}s"
        )
    return replace(policy, runtime_default=max_runtime)

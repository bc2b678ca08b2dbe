"""Converts YARN capacities (percentages, weights and amounts) to guarantees, maxima and weights."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...wire.admission_limits import Limits
from ...wire.errors import InvalidError
from ...wire.quantities import canonicalize_resource_name, parse_amount
from ..quotas import ALL_RESOURCES
from .settings import YarnSettings

QuotaYaml = str | dict[str, object]

_RESOURCE_NAMES = {"vcores": "cpu", "memory-mb": "memory", "yarn.io/gpu": "gpu"}
_MEBIBYTE = 2**20
_UNITS = ("percent", "weight", "amount")
# YARN accepts sibling percentages whose sum differs from 100 by this much.
_TOLERANCE = 0.05
# Clew rejects a weight of zero. A queue with this weight is still scheduled last.
_MIN_WEIGHT = 0.001


class YarnCapacity(NamedTuple):
    unit: Literal["percent", "weight", "amount"]
    value: float


# By resource name. `ALL_RESOURCES` is the default for unlisted resources.
Capacities = dict[str, YarnCapacity]
_ZERO_CAPACITY = YarnCapacity("percent", 0)


@dataclass
class QueueShare:
    """One queue's share of its parent's resources."""

    percent: dict[str, float] = field(default_factory=dict)
    amounts: dict[str, float] = field(default_factory=dict)
    # Absolute amounts, for the resources whose share does not depend on the cluster's capacity.
    resolved_amounts: dict[str, float] = field(default_factory=dict)
    weight: float = 1.0

    def to_yaml(self) -> QuotaYaml:
        if not self.amounts and self.percent.keys() == {ALL_RESOURCES}:
            return _format_percent(self.percent[ALL_RESOURCES])
        amounts = {name: _format_amount(name, value) for name, value in self.amounts.items()}
        return amounts | {name: _format_percent(value) for name, value in self.percent.items()}


def simplify_number(number: float) -> float:
    """Return an integral `number` as an int, so that it is formatted without `.0`."""
    return int(number) if number == int(number) else number


def read_capacities(settings: YarnSettings, key: str) -> Capacities:
    """Parse `12.5`, `2w` or `[memory=10240,vcores=50%]`. Return {} if `key` is unset."""
    text = settings.get_text(key)
    if not text or text in ("-1", "-1.0"):
        return {}
    if not (text.startswith("[") and text.endswith("]")):
        return {ALL_RESOURCES: _parse_relative_capacity(settings, key, text)}
    capacities: Capacities = {}
    for entry in filter(str.strip, text[1:-1].split(",")):
        yarn_name, _, value = (part.strip() for part in entry.partition("="))
        try:
            name = canonicalize_resource_name(_RESOURCE_NAMES.get(yarn_name, yarn_name))
            if not value.endswith(("%", "w")):
                unit = "Mi" if name == "memory" and re.fullmatch(r"[0-9.]+", value) else ""
                capacities[name] = YarnCapacity("amount", parse_amount(name, value + unit))
                continue
        except InvalidError as error:
            raise settings.build_error(key, error.detail) from None
        capacities[name] = _parse_relative_capacity(settings, key, value)
    return capacities


def _parse_relative_capacity(settings: YarnSettings, key: str, text: str) -> YarnCapacity:
    value = settings.parse_number(key, text.removesuffix("w").removesuffix("%"))
    if value < 0 or (value > 100 and not text.endswith("w")):
        raise settings.build_error(
            key, f"{text} is neither a percentage from 0 to 100 nor a weight"
        )
    return YarnCapacity("weight" if text.endswith("w") else "percent", value)


def read_quota_yaml(settings: YarnSettings, key: str) -> QuotaYaml | None:
    """Convert a capacity that is independent of its siblings, such as a maximum, to a quota."""
    share = QueueShare()
    for name, (unit, value) in read_capacities(settings, key).items():
        if unit == "weight":
            raise settings.build_error(key, "must be a percentage or an amount, not a weight")
        (share.amounts if unit == "amount" else share.percent)[name] = value
    return share.to_yaml() if share.amounts or share.percent else None


def compute_sibling_shares(
    settings: YarnSettings, keys: list[str], parent: QueueShare
) -> list[QueueShare]:
    """Return the share of `parent` for each of the sibling capacity `keys`.

    Absolute amounts are subtracted first, then percentages of the remainder. Weights divide what is
    left.
    """
    siblings = [read_capacities(settings, key) for key in keys]
    shares = [QueueShare() for _ in keys]
    names = {name for capacities in siblings for name in capacities} or {ALL_RESOURCES}
    if len(names) > Limits().resource_names:
        raise settings.build_error(keys[0], "these queues name too many resources")
    for name in sorted(names):
        requested = [
            sibling.get(name, sibling.get(ALL_RESOURCES, _ZERO_CAPACITY)) for sibling in siblings
        ]
        totals = {unit: sum(c.value for c in requested if c.unit == unit) for unit in _UNITS}
        if totals["percent"] > 100 + _TOLERANCE:
            total = f"{totals['percent']:g}"
            raise settings.build_error(keys[0], f"this queue and its siblings add up to {total}%")
        parent_amount = parent.resolved_amounts.get(name)
        remaining_fraction = max(0, 1 - totals["amount"] / parent_amount) if parent_amount else 1
        for key, share, (unit, value) in zip(keys, shares, requested, strict=True):
            if unit == "amount":
                share.amounts[name] = share.resolved_amounts[name] = value
                continue
            if unit == "weight":
                value = value and value / totals["weight"] * max(0, 100 - totals["percent"])
            share.percent[name] = value * remaining_fraction * 100 / max(100, totals["percent"])
            if value and totals["amount"] and not parent_amount:
                settings.add_note(key, "now a share of the whole parent, absolute amounts included")
    for share in shares:
        for name, parent_amount in parent.resolved_amounts.items():
            percent = share.percent.get(name, share.percent.get(ALL_RESOURCES, 0))
            share.resolved_amounts.setdefault(name, parent_amount * percent / 100)
    _assign_weights(siblings, shares)
    return shares


def _assign_weights(siblings: list[Capacities], shares: list[QueueShare]) -> None:
    """Set queue weights, because YARN shares idle capacity in proportion to the guarantees."""
    primary_capacities = [
        sibling.get("memory", sibling.get(ALL_RESOURCES, _ZERO_CAPACITY)) for sibling in siblings
    ]
    units = {unit for unit, value in primary_capacities if value}
    if len(units) > 1 and "amount" in units:
        return
    weights = [value for _, value in primary_capacities]
    if units == {"amount"}:
        total = sum(weights)
        weights = [100 * weight / total for weight in weights]
    elif len(units) > 1:
        weights = [
            share.percent.get("memory", share.percent.get(ALL_RESOURCES, 0)) for share in shares
        ]
    if units == {"weight"} or len(set(weights)) > 1:
        for share, weight in zip(shares, weights, strict=True):
            share.weight = to_queue_weight(weight)


def to_queue_weight(value: float) -> float:
    return simplify_number(max(round(value, 3), _MIN_WEIGHT))


def _format_percent(value: float) -> str:
    # Round down, so that the sum over siblings never exceeds 100%.
    return f"{math.floor(value * 10**6 + 1e-5) / 10**6:.6f}".rstrip("0").rstrip(".") + "%"


def _format_amount(name: str, value: float) -> object:
    if name == "memory" and value and not value % _MEBIBYTE:
        mebibytes = int(value) // _MEBIBYTE
        return f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
    return simplify_number(value)

"""Checks that the guarantees and maxima of a queue tree are consistent.

The cluster's capacity is unknown at parse time, so a value is either an absolute amount or a
fraction of the cluster. Only values of the same kind are compared.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ...events.queue_config import Quota
from ...events.units import from_milli, to_milli
from ..common.yaml.loader import Document
from ..wire.quantities import format_distinct_amounts
from .quotas import ALL_RESOURCES


class QuotaValue(NamedTuple):
    is_fraction: bool
    # A fraction of the cluster if `is_fraction`, and otherwise an amount in milli-units.
    value: float

    def is_greater_than(self, bound: "QuotaValue") -> bool:
        if bound.is_fraction != self.is_fraction:
            return False
        # Absolute amounts are exact, but values derived from percentages have rounding error.
        exact = isinstance(self.value, int) and isinstance(bound.value, int)
        return self.value > (bound.value if exact else bound.value * (1 + 1e-9))


# By resource name. `ALL_RESOURCES` is the default for unlisted resources.
QuotaValues = dict[str, QuotaValue]
# A subtree's total guarantee of each resource: at most one value of each kind.
SubtreeGuarantees = dict[str, list[QuotaValue]]


class ResolvedQuotas(NamedTuple):
    guaranteed: QuotaValues
    # The smallest maximum on the path from root.
    max: QuotaValues


CLUSTER_QUOTAS = ResolvedQuotas({}, {ALL_RESOURCES: QuotaValue(True, 1.0)})


def resolve_child_quotas(
    parent: ResolvedQuotas, guaranteed: Quota | None, maximum: Quota | None, document: Document
) -> ResolvedQuotas:
    """Resolve a queue's quotas against `parent`.

    Raise if `maximum` exceeds an ancestor's maximum, or `guaranteed` exceeds the effective maximum.
    """
    declared_max = _resolve_quota(maximum, parent.max)
    for name, value in declared_max.items():
        if (bound := _get_value(parent.max, name)) and value.is_greater_than(bound):
            raise document.get_child("max").make_error(
                _format_excess(name, value, "is over an ancestor's max", bound)
            )
    declared_guarantee = _resolve_quota(guaranteed, _merge_values(parent.max, parent.guaranteed))
    quotas = ResolvedQuotas(declared_guarantee, _merge_values(parent.max, declared_max))
    if not declared_guarantee:
        return quotas
    for name in sorted(declared_guarantee.keys() | quotas.max.keys()):
        value = _get_value(declared_guarantee, name)
        if value and (bound := _get_value(quotas.max, name)) and value.is_greater_than(bound):
            raise document.get_child("guaranteed").make_error(
                _format_excess(name, value, "is over the max", bound)
            )
    return quotas


def sum_subtree_guarantees(
    quotas: ResolvedQuotas, children: list[SubtreeGuarantees], document: Document
) -> SubtreeGuarantees:
    """Return the guarantees that a queue contributes to its parent's total.

    Raise if the sum over `children` exceeds the queue's guarantee or maximum.
    """
    declared = {name: [value] for name, value in quotas.guaranteed.items()}
    if not any(children):
        return declared
    child_totals: SubtreeGuarantees = {}
    for name in sorted(set(quotas.guaranteed).union(quotas.max, *children)):
        totals = _sum_by_kind(
            value for child in children for value in child.get(name, child.get(ALL_RESOURCES, ()))
        )
        for kind, bounds in (("guarantee", quotas.guaranteed), ("max", quotas.max)):
            for total in totals:
                if (bound := _get_value(bounds, name)) and total.is_greater_than(bound):
                    excess = _format_excess(name, total, f"which is over its {kind}", bound, ", ")
                    raise document.make_error(f"its children's guarantees add up to {excess}")
        child_totals[name] = totals
    return declared if ALL_RESOURCES in declared else child_totals | declared


def _sum_by_kind(values: Iterable[QuotaValue]) -> list[QuotaValue]:
    totals: dict[bool, float] = defaultdict(int)
    for value in values:
        totals[value.is_fraction] += value.value
    return [QuotaValue(*total) for total in totals.items()]


def _resolve_quota(quota: Quota | None, percent_base: QuotaValues) -> QuotaValues:
    if quota is None:
        return {}
    percents = quota.percent
    if ALL_RESOURCES in percents:
        percents = dict.fromkeys(percent_base, percents[ALL_RESOURCES]) | percents
    values: QuotaValues = {}
    for name, percent in percents.items():
        base = percent_base.get(name, percent_base[ALL_RESOURCES])
        values[name] = QuotaValue(base.is_fraction, base.value * percent / 100)
    return values | {
        name: QuotaValue(False, to_milli(amount)) for name, amount in quota.amounts.items()
    }


def _merge_values(base: QuotaValues, overrides: QuotaValues) -> QuotaValues:
    return overrides if ALL_RESOURCES in overrides else base | overrides


def _get_value(values: QuotaValues, name: str) -> QuotaValue | None:
    return values.get(name, values.get(ALL_RESOURCES))


def _format_excess(
    name: str, value: QuotaValue, relation: str, bound: QuotaValue, separator: str = " "
) -> str:
    if value.is_fraction:
        value_text, bound_text = (f"{s.value * 100:.10g}% of the cluster" for s in (value, bound))
    else:
        amounts = from_milli(round(value.value)), from_milli(round(bound.value))
        value_text, bound_text = format_distinct_amounts(name, *amounts)
    prefix = "" if name == ALL_RESOURCES else f"{name} "
    return f"{prefix}{value_text}{separator}{relation}, {bound_text}"

"""Kubernetes-style label requirements, for node selectors and for pod selectors."""

import re
from bisect import bisect_left
from collections.abc import Mapping

from ...events.specs import Requirement

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


def matches_labels(requirement: Requirement, labels: Mapping[str, str]) -> bool:
    """Return whether `labels` meet `requirement`, whose `values` must be sorted."""
    value, values = labels.get(requirement.key), requirement.values
    match requirement.operator:
        case "In":
            return _contains_value(values, value)
        case "NotIn":
            return not _contains_value(values, value)
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt":
            if not (value and _INTEGER.fullmatch(value) and _INTEGER.fullmatch(values[0])):
                return False
            bound = int(values[0])
            return int(value) > bound if requirement.operator == "Gt" else int(value) < bound


def _contains_value(sorted_values: tuple[str, ...], value: str | None) -> bool:
    index = len(sorted_values) if value is None else bisect_left(sorted_values, value)
    return index < len(sorted_values) and sorted_values[index] == value

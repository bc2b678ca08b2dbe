"""Formats values for table cells, and escapes terminal control characters."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ...events.units import Amount
from ..wire.quantities import format_amount, is_byte_resource

# Control characters, line and paragraph separators, bidirectional controls and lone surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    if text.isprintable():
        return text
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_cell(value: Any) -> str:
    """Format `value` compactly. None, False and empty collections become an empty string."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return " ".join([format_pair(name, item) for name, item in value.items()])
    if isinstance(value, (list, tuple)):
        return ", ".join(map(format_cell, value))
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    return str(round(value, 6)).removesuffix(".0") if isinstance(value, float) else str(value)


def format_pair(name: str, value: Any) -> str:
    """Format `name` and `value` as in `memory=4Gi`."""
    if isinstance(value, str):
        return f"{name}={value}"
    if isinstance(value, (dict, list, tuple)):
        return f"{name}=({format_cell(value)})"
    return _format_scalar_pair(name, value)


# Cached, because a long list repeats a few distinct amounts.
@lru_cache(maxsize=4096, typed=True)
def _format_scalar_pair(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    if isinstance(value, int | float) and is_byte_resource(name):
        return f"{name}={format_amount(name, value)}"
    return f"{name}={format_cell(value)}"


def format_utilization(used: Mapping[str, Amount], total: Mapping[str, Amount]) -> str:
    """Format `used` out of `total` as in `cpu=3/8 memory=1Gi/4Gi`."""
    names = {**total, **used}
    return " ".join(
        [_format_fraction(name, used.get(name, 0), total.get(name, 0)) for name in names]
    )


@lru_cache(maxsize=4096, typed=True)
def _format_fraction(name: str, used: Amount, total: Amount) -> str:
    return f"{name}={format_amount(name, used)}/{format_amount(name, total)}"

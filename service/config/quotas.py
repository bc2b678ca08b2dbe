"""Parses guarantees and maxima: absolute amounts, or percentages of the parent's quota."""

from ...events.queue_config import Quota
from ...events.units import Resources
from ..common.yaml.loader import Document
from ..wire.quantities import parse_amount
from .lint import lint_amount
from .parse_context import ParseContext
from .properties import parse_percent

ALL_RESOURCES = "*"


def read_amounts(values: dict[str, str], document: Document, context: ParseContext) -> Resources:
    """Parse absolute amounts. Zeros are kept, because a limit of zero forbids the resource."""
    return _parse_amounts(context.read_resource_names(document, values), values, document, context)


def _parse_amounts(
    keys: dict[str, str], values: dict[str, str], document: Document, context: ParseContext
) -> Resources:
    amounts: Resources = {}
    for name, key in keys.items():
        with document.get_child(key).locate_errors():
            amounts[name] = parse_amount(name, values[key])
        lint_amount(name, values[key], document.get_child(key), context)
    return amounts


def read_quota(
    values: dict[str, str] | str | None, document: Document, context: ParseContext
) -> Quota | None:
    if not values:
        return None
    if isinstance(values, str):
        return Quota(percent={ALL_RESOURCES: _read_percent(values, document)})
    keys = context.read_resource_names(document, (key for key in values if key != ALL_RESOURCES))
    if ALL_RESOURCES in values:
        keys[ALL_RESOURCES] = ALL_RESOURCES
    percent = {
        name: _read_percent(values[key], document.get_child(key))
        for name, key in keys.items()
        if name == ALL_RESOURCES or "%" in values[key]
    }
    amount_keys = {name: key for name, key in keys.items() if name not in percent}
    return Quota(_parse_amounts(amount_keys, values, document, context), percent)


def _read_percent(text: str, document: Document) -> float:
    if "%" not in text:
        raise document.make_error(
            f"{text[:40]!r} names no resource: write {{cpu: 4}}, or a share as 30%"
        )
    with document.locate_errors():
        return float(parse_percent(text))

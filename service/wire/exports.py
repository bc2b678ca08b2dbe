"""Formats lists as JSON Lines, and as CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from .audit_responses import UsageRow, WaitPercentiles
from .responses import ApplicationInfo, ContainerInfo

GIB = 2**30
# Resources that are measured in bytes, which reports show in GiB.
BYTE_RESOURCES = ("memory", "ephemeral-storage")

_RESOURCE_COLUMNS = ("cpu", "memory", "gpu")
_LIVE_ONLY_FIELDS = {
    *("allocated", "live_containers", "lease_deadline", "stopping"),
    *("deadline", "waiting", "unhealthy_devices", "overdue"),
}
_EVENT_COLUMNS = (
    "position",
    "at",
    "type",
    "cause_kind",
    "cause_name",
    "application",
    "container",
    "node",
)
EXPORT_COLUMNS = {
    "events": (*_EVENT_COLUMNS, "details"),
    "applications": tuple(
        n for n in ApplicationInfo.__struct_fields__ if n not in _LIVE_ONLY_FIELDS
    ),
    "containers": (
        *(n for n in ContainerInfo.__struct_fields__ if n not in _LIVE_ONLY_FIELDS),
        *_RESOURCE_COLUMNS,
    ),
}


def format_export_header(kind: str, format: str) -> str:
    return format_csv([EXPORT_COLUMNS[kind]]) if format == "csv" else ""


def format_export_items(kind: str, format: str, items: Iterable[Any]) -> str:
    if format != "csv":
        return msgspec.json.Encoder().encode_lines(items).decode()
    return format_csv(_build_row(kind, msgspec.to_builtins(item)) for item in items)


def _build_row(kind: str, item: dict[str, Any]) -> list[object]:
    if kind == "events":
        item |= {f"cause_{name}": value for name, value in item.pop("cause").items()}
        item["details"] = {
            name: value for name, value in item.items() if name not in _EVENT_COLUMNS
        }
    elif kind == "containers":
        item |= {name: item["resources"].get(name, 0) for name in _RESOURCE_COLUMNS}
    return [item.get(name) for name in EXPORT_COLUMNS[kind]]


def format_usage_csv(by: Sequence[str], periodic: bool, rows: Sequence[UsageRow]) -> str:
    """Return usage as CSV, in resource-hours, or GiB-hours for `BYTE_RESOURCES`."""
    resources = list_used_resources(rows)
    hour_columns = [
        f"{name}_gib_hours" if name in BYTE_RESOURCES else f"{name}_hours" for name in resources
    ]
    percentiles = WaitPercentiles.__struct_fields__
    header = [
        *(["period"] if periodic else []),
        *by,
        *hour_columns,
        *(f"preempted_{name}" for name in hour_columns),
        "attempts",
        *(f"wait_{name}_seconds" for name in percentiles),
    ]
    data_rows = (
        [
            *([row.period] if periodic else []),
            *(row.key[name] for name in by),
            *(
                round(to_hours(name, seconds.get(name, 0)), 9)
                for seconds in (row.resource_seconds, row.preempted_resource_seconds)
                for name in resources
            ),
            row.attempts,
            *(getattr(row.waits, name, None) for name in percentiles),
        ]
        for row in rows
    )
    return format_csv([header, *data_rows])


def list_used_resources(rows: Iterable[UsageRow]) -> list[str]:
    used = {name for row in rows for name in row.resource_seconds}
    return [name for name in _RESOURCE_COLUMNS if name in used] + sorted(
        used.difference(_RESOURCE_COLUMNS)
    )


def to_hours(resource: str, seconds: float) -> float:
    return seconds / 3600 / (GIB if resource in BYTE_RESOURCES else 1)


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    # Quoting keeps text in one cell even in a spreadsheet whose separator is the semicolon.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_escape_cell, row) for row in rows)
    return text.getvalue()


def _escape_cell(value: object) -> object:
    if isinstance(value, str):
        # Prevent CSV injection: a spreadsheet would evaluate these as formulas.
        is_formula = value[:1] in ("\t", "\r", "\n") or value.lstrip()[:1] in tuple("=+-@")
        return f"'{value}" if is_formula else value
    if isinstance(value, dict | list | tuple):
        return msgspec.json.encode(value).decode() if value else ""
    return str(value).lower() if isinstance(value, bool) else value

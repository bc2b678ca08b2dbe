"""Converts records to public events: one flat JSON object for each position, without secrets."""

from functools import lru_cache
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import astuple

from . import event_types
from .clock_steps import DEADLINE_FIELDS
from .records import Record
from .specs import SchedulingOptions
from .units import SECOND, format_rfc3339

PublicEvent = dict[str, Any]

TYPE_NAMES: dict[type, str] = {
    kind: kind.__struct_config__.tag for kind in get_args(event_types.Event)
}
EVENT_TYPES = tuple(TYPE_NAMES.values())

# Secrets, internal fields, and the parsed form of the queue file, whose text is public.
_INTERNAL_FIELDS = frozenset(
    {"hash", "fingerprint", "first_generated", "config"}
    | {"boot_id", "uptime", "outage_start", "is_expiry_absolute"}
)
# Not copied as they are: `build_public_events` omits these or converts them separately.
_EXCLUDED_FIELDS = _INTERNAL_FIELDS | {
    "containers",
    "nodes",
    "launch",
    "terms",
    "runtimes",
    "delays",
}
_INSTANT_FIELDS = frozenset(DEADLINE_FIELDS)

# Most events of a commit have the same timestamp.
_format_time = lru_cache(maxsize=256)(format_rfc3339)


def is_private(record: Record) -> bool:
    """Return whether `record` has a command, or a message that may quote one or its output."""
    event = record.event
    if isinstance(event, event_types.ContainerReleased | event_types.ContainerCorrected):
        return bool(event.message) and record.cause.kind != "rule"
    return isinstance(event, event_types.ContainerRequested) and event.launch is not None


def build_public_events(record: Record, include_private: bool = False) -> list[PublicEvent]:
    """Return one public event for each position of `record`.

    `include_private` adds the fields that `is_private` detects, which only the owner and admins may
    see.
    """
    event, cause = record.event, record.cause
    shared_fields: PublicEvent = {
        "position": record.position,
        "at": _format_time(record.at),
        "type": TYPE_NAMES[type(event)],
        "cause": {"kind": cause.kind, "name": cause.name},
    }
    for name, value in get_encoded_fields(event).items():
        if value is not None and name not in _EXCLUDED_FIELDS:
            shared_fields[name] = (
                _format_time(value) if name in _INSTANT_FIELDS else _to_json_value(value)
            )
    if isinstance(event, event_types.ClockStepped):
        shared_fields.update(offset=event.offset / SECOND, since=max(event.since, 1))
    if not isinstance(event, event_types.BatchEvent):
        return [shared_fields]
    if isinstance(event, event_types.ContainerRequested | event_types.ContainerAdopted):
        shared_fields.update(_to_public_options(event.terms))  # pyright: ignore[reportArgumentType]
    if include_private and isinstance(event, event_types.ContainerRequested) and event.launch:
        shared_fields["launch"] = {"command": list(event.launch.command), "cwd": event.launch.cwd}
    elif not include_private and "message" in shared_fields and is_private(record):
        del shared_fields["message"]
    devices = shared_fields.pop("devices", ())
    events = [
        {**shared_fields, "position": position, "container": container}
        for position, container in enumerate(event.containers, record.position)
    ]
    for public_event, node in zip(events, getattr(event, "nodes", ()), strict=False):
        public_event["node"] = node
    for public_event, indexes in zip(events, devices, strict=False):
        if indexes:
            public_event["devices"] = indexes
    if isinstance(event, event_types.ContainerEnded):
        for public_event, runtime, delay in zip(events, event.runtimes, event.delays, strict=False):
            public_event.update(runtime=runtime / SECOND, delay=delay / SECOND)
    return events


def get_encoded_fields(value: Struct) -> dict[str, Any]:
    """Return the fields of `value` by encoded name, which an attribute rename does not change."""
    return dict(zip(value.__struct_encode_fields__, astuple(value), strict=True))


@lru_cache(maxsize=256)
def _to_public_options(options: SchedulingOptions) -> PublicEvent:
    """Return `options` by the field names of a request.

    The exception is `pinned_node`: in an event, `node` is the node that the container is on.
    """
    constraints = options.constraints
    fields = get_encoded_fields(options) | {
        "constraints": None,
        "pinned_node": constraints.node,
        "node_selector": constraints.selector,
        "node_affinity": constraints.affinity,
        "tolerations": constraints.tolerations,
    }
    return {
        name: _to_json_value(value) for name, value in fields.items() if value not in (None, ())
    }


def _to_json_value(value: Any) -> Any:
    if isinstance(value, Struct):
        return {
            name: _to_json_value(item)
            for name, item in get_encoded_fields(value).items()
            if item is not None
        }
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    return value

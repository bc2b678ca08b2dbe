"""Lists the versions of the queue file, each with its author and changed settings."""

from collections.abc import Iterator
from difflib import unified_diff
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ....events import event_types
from ....events.public_events import get_encoded_fields
from ....events.queue_config import (
    DEFAULT_PARTITION,
    Acl,
    ClusterConfig,
    Policy,
    QueueConfig,
    Quota,
)
from ....events.records import Record
from ....events.units import format_rfc3339
from ....projections.history.filters import HistoryFilter
from ....projections.history.inverted_index import build_key_groups
from ...storage.query_store import QueryStore
from ...wire.audit_queries import HistoryPageQuery
from ...wire.audit_responses import ConfigChange
from ...wire.quantities import format_resources
from ...wire.queries import parse_cursor
from ...wire.responses import Page
from ..query_context import QueryContext, resolve_position_range

_CONFIG_EVENTS = ("config.changed",)
# All versions on a page are in memory at the same time.
_MAX_PAGE_SIZE = 50
# Queue-file property names that are not the field name with dots for underscores.
_PROPERTY_NAMES = {
    "sort": "application.sort.policy",
    "sort_by_priority": "application.sort.priority",
    "priority_fence": "priority.policy fence",
    "preemption": "preemption.policy",
}

_SettingValues = dict[str, Any]


async def list_config_changes(
    store: QueryStore, context: QueryContext, query: HistoryPageQuery
) -> tuple[Page[ConfigChange], int]:
    after, until = await resolve_position_range(store, query.since, query.until, context)
    after = max(after, parse_cursor(query.cursor))
    event_filter = HistoryFilter(types=_CONFIG_EVENTS, until=until)
    page = await store.query_records(event_filter, after, min(query.limit, _MAX_PAGE_SIZE))
    earlier = await store.history.find_positions(
        build_key_groups(event_filter, None), range(min(after, page.position), 0, -1), 1
    )
    previous: Any = event_types.ConfigChanged("", ClusterConfig())
    for entry in await store.history.read_entries(earlier):
        previous = entry.record.event
    changes: list[ConfigChange] = []
    for record in page.items:
        changes.append(build_config_change(previous, record))
        previous = record.event
    return Page(changes, None if page.next is None else str(page.next)), page.position


def build_config_change(previous: event_types.ConfigChanged, record: Record) -> ConfigChange:
    """Describe the `config.changed` event in `record` relative to `previous`."""
    event = record.event
    assert isinstance(event, event_types.ConfigChanged)
    old, new = previous.text.splitlines(), event.text.splitlines()
    lines = unified_diff(old, new, "before", f"position {record.position}", lineterm="")
    return ConfigChange(
        record.position,
        format_rfc3339(record.at),
        record.cause.name,
        event.from_file,
        [*_describe_changes(_flatten_settings(previous.config), _flatten_settings(event.config))],
        "".join(f"{line}\n" for line in lines),
    )


def _describe_changes(
    before: dict[str, _SettingValues], after: dict[str, _SettingValues]
) -> Iterator[str]:
    """Yield a line for each changed setting, except changes inherited from the parent queue."""
    for name in before | after:
        if name not in before or name not in after:
            yield f"{'added' if name in after else 'removed'} {name}"
            continue
        parent = name.rpartition(".")[0]
        for setting, new in after[name].items():
            old = before[name][setting]
            parent_values = tuple(side.get(parent, {}).get(setting) for side in (before, after))
            is_inherited = ("." in setting or setting == "template") and parent_values == (old, new)
            if old != new and not is_inherited:
                yield f"{name}: {setting} from {_format_value(old)} to {_format_value(new)}"


def _flatten_settings(config: ClusterConfig) -> dict[str, _SettingValues]:
    """Return the settings of each partition and queue in `config`, by display name."""
    settings: dict[str, _SettingValues] = {}

    def visit_queue(name: str, queue: QueueConfig) -> None:
        fields = get_encoded_fields(queue)
        properties = get_encoded_fields(fields.pop("policy")).items()
        del fields["children"]
        settings[name] = fields | {
            _PROPERTY_NAMES.get(k, k.replace("_", ".")): v for k, v in properties
        }
        if (template := queue.template) and template.policy == queue.policy.get_child_policy():
            # A change that the template only inherits is reported once, on the queue.
            template = replace(template, policy=Policy())
        settings[name]["template"] = template
        for child in queue.children:
            visit_queue(f"{name}.{child.name}", child)

    for partition in config.partitions:
        settings[f"partition {partition.name}"] = get_encoded_fields(partition) | {"root": None}
        prefix = "" if partition.name == DEFAULT_PARTITION else f"{partition.name}:"
        visit_queue(f"queue {prefix}root", partition.root)
    return settings


def _format_value(value: object) -> str:
    if isinstance(value, Quota):
        shares = [f"{name} {part:g}%".removeprefix("* ") for name, part in value.percent.items()]
        amounts = [format_resources(value.amounts)] if value.amounts else []
        return ", ".join(amounts + shares)
    if isinstance(value, Acl):
        names = [*value.users, *(f"group {group}" for group in value.groups)]
        return "everyone" if value.everyone else ", ".join(names) or "nobody"
    if value is None or value in ((), {}):
        return "none"
    if isinstance(value, Struct | tuple | dict | bool):
        return msgspec.json.encode(value).decode()
    return f"{value:g}" if isinstance(value, float) else str(value)

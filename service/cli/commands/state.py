"""`clew state`."""

from typing import Annotated, Any

from ...client import Client
from ...client.methods.audit import StateFilters
from ...wire.audit_responses import ObjectChange, StateDiff, StateReport
from ...wire.errors import InvalidError
from ..columns import APPLICATION_COLUMNS, CONTAINER_COLUMNS, NODE_COLUMNS, QUEUE_COLUMNS
from ..field_errors import rename_fields
from ..formatting import format_cell, format_utilization
from ..options import (
    ApplicationFilter,
    AtOption,
    LimitOption,
    NodeFilter,
    QueueFilter,
    StateFilter,
    UserFilter,
    split_commas,
)
from ..output import (
    Columns,
    Output,
    format_count,
    print_document,
    print_lines,
    print_table,
    truncate_to_second,
)
from ..parameters import Option

# The number of rows in each table without --limit.
_DEFAULT_ROW_LIMIT = 100
_COLUMNS_BY_PART: dict[str, Columns[Any]] = {
    "nodes": NODE_COLUMNS,
    "queues": QUEUE_COLUMNS,
    "applications": APPLICATION_COLUMNS,
    "containers": CONTAINER_COLUMNS,
}
# The states of live nodes, queues, applications and containers.
_STATES = (
    "active",
    "draining",
    "lost",
    "stopped",
    "pending",
    "reserved",
    "allocated",
    "running",
    "preempting",
    "stopping",
)
# The fields that a diff shows for an added or removed object.
_SUMMARY_FIELDS = ("state", "application", "queue", "user", "node", "resources", "capacity")


def show_state(
    source: Client,
    out: Output,
    at: AtOption = None,
    diff: Annotated[
        str | None,
        Option(metavar="WHEN", help="Show only the differences from this point in time."),
    ] = None,
    parts: Annotated[
        list[str] | None,
        Option(
            "--parts",
            metavar="PARTS",
            help="Any of nodes, queues, applications, containers and config.",
        ),
    ] = None,
    queue: QueueFilter = None,
    user: UserFilter = None,
    node: NodeFilter = None,
    application: ApplicationFilter = None,
    state: StateFilter = None,
    limit: LimitOption = None,
) -> None:
    """Show nodes, queues, applications and containers at any point in time."""
    requested_parts = split_commas(parts)
    filters = StateFilters(
        parts=requested_parts,
        queue=queue,
        user=user,
        node=node,
        application=application,
        state=state,
        limit=limit or (None if out.as_json else _DEFAULT_ROW_LIMIT),
    )
    if state is not None and state not in _STATES:
        raise InvalidError(f"--state: {state!r} is not one of {', '.join(_STATES)}")
    if diff is not None or out.as_json:
        # A filter applies to only part of a diff, and JSON is streamed, so neither detects an empty
        # result.
        out.check_names()
    if diff is not None:
        with rename_fields({"base": "--diff"}):
            changes = source.state_diff(diff, at, **filters)
        if out.as_json:
            out.print_json(changes)
        else:
            _print_diff(changes)
    elif out.as_json:
        out.print_json_chunks(source.export_state(at, **filters))
    elif requested_parts == ["config"]:
        print_document(source.state(at, parts=requested_parts).config or "")
    else:
        default_parts = _select_default_parts(
            bool(node), bool(user or application or state), bool(queue)
        )
        filters["parts"] = ["cluster", *(requested_parts or default_parts)]
        _print_state(out, source.state(at, **filters))


def _select_default_parts(
    has_node_filter: bool, has_workload_filter: bool, has_queue_filter: bool
) -> list[str]:
    """Return the parts of the state that the given filters apply to."""
    if has_node_filter:
        return ["nodes", "containers"]
    if has_queue_filter:
        return ["queues", "applications", "containers"]
    if has_workload_filter:
        return ["applications", "containers"]
    return ["digest", *_COLUMNS_BY_PART]


def _print_state(out: Output, state: StateReport) -> None:
    if not all((state.totals or {}).values()):
        out.check_names()
    print_lines(f"At position {state.position:,}, {truncate_to_second(state.at)}")
    if state.cluster and state.cluster.capacity:
        print_lines(
            f"Allocated: {format_utilization(state.cluster.allocated, state.cluster.capacity)}"
        )
    if state.digest:
        print_lines(f"Digest: {state.digest}")
    for part, total in (state.totals or {}).items():
        items = getattr(state, part)
        print_lines("")
        out.print_table(items, _COLUMNS_BY_PART[part], f"No {part}.")
        _print_omitted_count(total - len(items))
    if state.config:
        print_lines("")
        print_document(state.config)


def _print_omitted_count(count: int) -> None:
    if count:
        print_lines(f"... and {count:,} more: raise --limit, or narrow it with a filter.")


def _print_diff(diff: StateDiff) -> None:
    print_lines(
        f"From position {diff.base:,} to {diff.position:,}: {format_count(diff.total, 'change')}."
    )
    if diff.items:
        rows = [[item.change, item.kind, item.id, _describe_change(item)] for item in diff.items]
        print_table(["change", "kind", "id", "details"], rows)
        _print_omitted_count(diff.total - len(rows))


def _describe_change(change: ObjectChange) -> str:
    if change.change != "changed":
        ended = change.after if change.change == "removed" else {}
        fields = change.before or change.after
        return format_cell(
            {name: fields[name] for name in _SUMMARY_FIELDS if fields.get(name)} | ended
        )
    return "; ".join(
        f"{name}: {_format_field(name, old)} -> {_format_field(name, change.after[name])}"
        for name, old in change.before.items()
        if not name.endswith("_at")
    )


def _format_field(name: str, value: Any) -> str:
    if name == "waiting" and value:
        return value["code"]
    if name == "devices" and value and isinstance(value[0], dict):
        return " ".join(format_cell(gpu["used"]) + ("" if gpu["healthy"] else "!") for gpu in value)
    return format_cell(value) or "none"

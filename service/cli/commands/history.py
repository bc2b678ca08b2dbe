"""`clew history`: finished workloads, queue file changes and GPU allocations."""

from collections.abc import Iterable
from itertools import islice
from typing import Annotated, TypeVar

from ...client import Client
from ...client.methods.audit import FinishedFilters
from ...wire.responses import ContainerInfo
from ..options import (
    ApplicationFilter,
    AtOption,
    CsvOption,
    LimitOption,
    NodeFilter,
    QueueFilter,
    SinceOption,
    StateFilter,
    UntilOption,
    UserFilter,
    check_mutually_exclusive,
    check_period_order,
    check_time_options,
    parse_pairs,
)
from ..output import Columns, Output, print_stderr, truncate_to_second
from ..parameters import Argument, Option

T = TypeVar("T")

SearchArgument = Annotated[str | None, Argument(help="Filter by a substring of the id or name.")]
JsonLinesOption = Annotated[bool, Option("--jsonl", help="Print one JSON object per line.")]
# The number of table rows without --limit. JSON and CSV output has no default limit.
_DEFAULT_ROW_LIMIT = 100


class _ListPrinter:
    """Prints a history list as a table, JSON, JSON Lines or CSV."""

    def __init__(self, out: Output, csv: bool, jsonl: bool, limit: int | None) -> None:
        check_mutually_exclusive(csv=csv, json=out.as_json, jsonl=jsonl)
        self._out, self._csv, self._jsonl = out, csv, jsonl
        self._row_limit = None if limit or csv or jsonl or out.as_json else _DEFAULT_ROW_LIMIT
        # One extra item is fetched to detect truncation.
        self.fetch_limit = self._row_limit + 1 if self._row_limit else limit

    def print_items(self, kind: str, items: Iterable[T], columns: Columns[T]) -> None:
        if self._csv:
            self._out.print_csv(kind, items)
        elif self._jsonl:
            self._out.print_json_lines(items)
        else:
            items = iter(items)
            self._out.print_table(islice(items, self._row_limit), columns, f"No finished {kind}.")
            if next(items, None):
                print_stderr("There are more: raise --limit, or use --csv or --jsonl for all.")


def _check_period(since: str | None, until: str | None) -> None:
    check_time_options(since=since, until=until)
    check_period_order(since, until)


def list_finished_applications(
    source: Client,
    out: Output,
    search: SearchArgument = None,
    queue: QueueFilter = None,
    user: UserFilter = None,
    state: StateFilter = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Filter by exact application name.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Filter by tag. Repeatable.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: LimitOption = None,
    csv: CsvOption = False,
    jsonl: JsonLinesOption = False,
) -> None:
    """List finished applications, most recently ended first."""
    _check_period(since, until)
    printer = _ListPrinter(out, csv, jsonl, limit)
    filters = FinishedFilters(queue=queue, user=user, state=state, since=since, until=until)
    filters.update(search=search, limit=printer.fetch_limit)
    items = source.finished_applications(name=name, tags=parse_pairs(tag, "--tag"), **filters)
    columns = {
        "application": lambda app: app.id,
        "name": lambda app: app.name,
        "state": lambda app: app.state,
        "queue": lambda app: app.queue,
        "user": lambda app: app.user,
        "submitted": lambda app: truncate_to_second(app.submitted_at),
        "ended": lambda app: truncate_to_second(app.ended_at),
    }
    printer.print_items("applications", items, columns)


def list_finished_containers(
    source: Client,
    out: Output,
    search: SearchArgument = None,
    application: ApplicationFilter = None,
    queue: QueueFilter = None,
    node: NodeFilter = None,
    user: UserFilter = None,
    state: StateFilter = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: LimitOption = None,
    csv: CsvOption = False,
    jsonl: JsonLinesOption = False,
) -> None:
    """List every finished attempt, most recently ended first."""
    _check_period(since, until)
    printer = _ListPrinter(out, csv, jsonl, limit)
    filters = FinishedFilters(queue=queue, user=user, state=state, since=since, until=until)
    filters.update(application=application, search=search, limit=printer.fetch_limit)
    items = source.finished_containers(node=node, **filters)
    columns = {
        "container": lambda container: container.id,
        "application": lambda container: container.application,
        "attempt": lambda container: container.attempt,
        "outcome": _format_outcome,
        "node": lambda container: container.node,
        "resources": lambda container: container.resources,
        "allocated": lambda container: truncate_to_second(container.allocated_at),
        "ended": lambda container: truncate_to_second(container.ended_at),
    }
    printer.print_items("containers", items, columns)


def _format_outcome(container: ContainerInfo) -> str:
    if container.by:
        return f"preempted by {container.by}"
    code = f" ({container.exit_code})" if container.exit_code else ""
    return (container.reason or container.state) + code


def list_config_changes(
    source: Client,
    out: Output,
    since: SinceOption = None,
    until: UntilOption = None,
    diff: Annotated[bool, Option("--diff", help="Show the lines that changed.")] = False,
) -> None:
    """List queue file changes and their authors, oldest first."""
    _check_period(since, until)
    changes = [*source.config_history(since=since, until=until)]
    lines: list[str] = []
    for change in changes:
        author = "serve --config" if change.from_file else change.by
        lines.append(f"{truncate_to_second(change.at)}, position {change.position}, by {author}")
        details = change.diff.expandtabs().splitlines()[2:] if diff else change.changes
        lines += (f"  {line}" for line in details or ["no setting changed"])
    out.print_result({"items": changes}, *lines or ["No changes."])


def list_gpu_allocations(
    source: Client,
    out: Output,
    node: Annotated[str, Argument(help="The node's id.")],
    index: Annotated[int, Argument(min=0, help="Index of the GPU on the node, from 0.")],
    at: AtOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
) -> None:
    """List a GPU's allocations at a point in time, over a period, or in the whole log."""
    check_time_options(at=at)
    _check_period(since, until)
    out.print_table(
        source.gpu_holders(node, index, at, since=since, until=until),
        {
            "holder": lambda holder: holder.id,
            "application": lambda holder: holder.application or "(foreign)",
            "user": lambda holder: holder.user,
            "share": lambda holder: holder.share,
            "since": lambda holder: truncate_to_second(holder.since),
            "until": lambda holder: truncate_to_second(holder.until) or "now",
        },
        f"Nobody held GPU {index} of {node}.",
    )

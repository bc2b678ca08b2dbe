"""`clew usage`."""

from typing import Annotated

from ...audit.formatting import format_duration
from ...client import Client
from ...client.methods.audit import UsageOptions
from ...wire.audit_responses import UsageReport, UsageRow
from ...wire.exports import BYTE_RESOURCES, list_used_resources, to_hours
from ..options import (
    ApplicationFilter,
    CsvOption,
    QueueFilter,
    SinceOption,
    UntilOption,
    UserFilter,
    check_mutually_exclusive,
    check_time_options,
    split_commas,
)
from ..output import (
    Output,
    print_document,
    print_lines,
    print_stderr,
    print_table,
    truncate_to_second,
)
from ..parameters import Option


def show_usage(
    source: Client,
    out: Output,
    by: Annotated[
        list[str] | None,
        Option(
            "--by",
            metavar="NAMES",
            help="Group by any of user, group, queue, application, partition, node, tag:KEY"
            " and label:KEY, comma-separated. [default: user]",
        ),
    ] = None,
    period: Annotated[
        str | None, Option(metavar="UNIT", help="Split the report by day or month.")
    ] = None,
    timezone: Annotated[
        str | None,
        Option(metavar="ZONE", help="Time zone of the periods and dates, such as Asia/Tokyo."),
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    queue: QueueFilter = None,
    user: UserFilter = None,
    application: ApplicationFilter = None,
    csv: CsvOption = False,
) -> None:
    """Report resource-hours and wait times."""
    check_mutually_exclusive(csv=csv, json=out.as_json)
    check_time_options(since=since, until=until)
    out.check_names()
    names = split_commas(by) or ["user"]
    options = UsageOptions(
        period=period,
        timezone=timezone,
        since=since,
        until=until,
        queue=queue,
        user=user,
        application=application,
    )
    if csv:
        print_document(source.usage_csv(names, **options))
    elif out.as_json:
        out.print_json(source.usage(names, **options))
    else:
        _print_report(source.usage(names, **options))


def _print_report(report: UsageReport) -> None:
    period = f"from {truncate_to_second(report.since)} to {truncate_to_second(report.until)}"
    if not report.items and report.since == report.until:
        return print_lines(
            "Nothing was allocated: the period is empty, or outside the log's time range."
        )
    if not report.items:
        return print_lines(f"Nothing was allocated {period}.")
    resources = list_used_resources([report.total])
    units = [f"{name} {'GiB-h' if name in BYTE_RESOURCES else 'h'}" for name in resources]
    names = [*report.items[0].key]
    for name in names:
        if ":" in name and not any(row.key[name] for row in report.items):
            print_stderr(f"clew: --by {name}: no usage in this period has that key")
    rows = [
        [
            row.period,
            *(value or "-" for value in row.key.values()),
            *_format_metrics(row, resources),
        ]
        for row in report.items
    ]
    if len(rows) > 1:
        rows.append(
            [None, "total", *[None] * (len(names) - 1), *_format_metrics(report.total, resources)]
        )
    print_lines(f"Usage {period}")
    preempted = [f"preempted {unit}" for unit in units]
    waits = ["wait p50", "p90", "p99"]
    return print_table(["period", *names, *units, *preempted, "attempts", *waits], rows)


def _format_metrics(row: UsageRow, resources: list[str]) -> list[object]:
    waits = (row.waits.p50, row.waits.p90, row.waits.p99) if row.waits else (None,) * 3
    return [
        *(
            _format_hours(to_hours(name, seconds[name])) if name in seconds else None
            for seconds in (row.resource_seconds, row.preempted_resource_seconds)
            for name in resources
        ),
        f"{row.attempts:,}",
        *(None if wait is None else format_duration(wait * 1e6) for wait in waits),
    ]


def _format_hours(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else f"{amount:.6f}"

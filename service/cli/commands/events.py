"""`clew events`."""

import math
import sys
from itertools import islice
from typing import Annotated

import click

from ...client import Client
from ...client.methods.workloads import EventFilters
from ...wire.responses import PublicEvent
from ..formatting import format_pair
from ..options import (
    ApplicationFilter,
    CsvOption,
    LimitOption,
    NodeFilter,
    QueueFilter,
    SinceOption,
    UntilOption,
    UserFilter,
    check_mutually_exclusive,
    check_period_order,
    split_commas,
)
from ..output import Output, print_stderr
from ..parameters import Option

# These fields are printed first, in this order.
_SUBJECT_FIELDS = ("container", "application", "node")
# A field is omitted if it has its default value. So is any other field that is false or empty.
_DEFAULT_VALUES = {
    "attempt": 1,
    "retried": 0,
    "retries": 0,
    "priority": 0,
    "partition": "default",
    "on_member_failure": "continue",
    **dict.fromkeys(("preemptible", "preempts", "requeue", "ends_with_master"), True),
}
_HEADER_FIELDS = {"position", "at", "type", "cause", *_SUBJECT_FIELDS}


def list_events(
    source: Client,
    out: Output,
    type: Annotated[
        list[str] | None,
        Option(
            "--type", metavar="TYPE", help="Filter by event type, such as 'node.*'. Repeatable."
        ),
    ] = None,
    application: ApplicationFilter = None,
    container: Annotated[str | None, Option(metavar="ID", help="Filter by container.")] = None,
    node: NodeFilter = None,
    queue: QueueFilter = None,
    user: UserFilter = None,
    after: Annotated[
        int | None, Option(metavar="POSITION", min=0, help="Start after this position.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: LimitOption = None,
    follow: Annotated[
        bool,
        Option("--follow", "-f", help="Keep printing new list_events, across service restarts."),
    ] = False,
    csv: CsvOption = False,
) -> None:
    """Print events from the log, oldest first.

    With --json, the output is one object per line.
    """
    check_period_order(since, until)
    for option, text in (("--since", since), ("--until", until)):
        if text:
            _warn_if_date_like(text, option)
    filters = EventFilters(
        type=split_commas(type),
        application=application,
        container=container,
        node=node,
        queue=queue,
        user=user,
        after=after,
        since=since,
        until=until,
    )
    check_mutually_exclusive(csv=csv, json=out.as_json)
    if follow and (csv or not out.remote):
        raise click.BadParameter("it needs a running service, and no --csv", param_hint="--follow")
    if follow:
        # Fail if the service is unreachable at the start, but retry through any later outage.
        source.whoami()
        out.check_names()
        source.session.retry_for = math.inf
        for event in islice(source.follow(**filters), limit and min(limit, sys.maxsize)):
            out.print_items([event], _format_event)
            sys.stdout.flush()
    elif csv:
        out.print_csv("events", source.events(limit=limit, **filters))
    else:
        out.print_items(source.events(limit=limit, **filters), _format_event)
    if after and after > source.position:
        print_stderr(f"clew: --after {after}: the log ends at position {source.position}")


def _warn_if_date_like(text: str, option: str) -> None:
    """Warn if `text` resembles a date. It is not rejected, because scripts pass positions."""
    from ...wire.time_parsing import find_unambiguous_date

    if date_spelling := find_unambiguous_date(text):
        print_stderr(
            f"clew: {option} {text} is read as a position; for the date write {date_spelling}"
        )


def _format_event(event: PublicEvent) -> str:
    if "text" in event:
        event["text"] = f"({len(event['text'].splitlines())} lines)"
    fields = [f"{name}={event[name]}" for name in _SUBJECT_FIELDS if name in event]
    fields += [
        format_pair(name, value)
        for name, value in event.items()
        if name not in _HEADER_FIELDS
        and (
            value != _DEFAULT_VALUES[name]
            if name in _DEFAULT_VALUES
            else value or _is_significant_when_falsy(name, value)
        )
    ]
    header = f"{event['position']:>7}  {event['at'][:23]}Z  {event['type']:21}"
    return f"{header}  {' '.join(fields)}  [{event['cause']['kind']} {event['cause']['name']}]"


def _is_significant_when_falsy(name: str, value: object) -> bool:
    """Return whether to print a falsy `value`: any zero, and `healthy=false`."""
    return name == "healthy" or type(value) in (int, float)

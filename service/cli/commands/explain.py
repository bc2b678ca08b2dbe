"""`clew explain`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import click

from ...client import Client
from ...wire.audit_responses import Explanation
from ...wire.errors import NotFoundError
from ...wire.requests import ApplicationSpec
from ..formatting import escape_controls
from ..names import build_unknown_id_error
from ..options import (
    AtOption,
    QueueFilter,
    SinceOption,
    UntilOption,
    UserFilter,
    check_time_options,
    prefix_errors_with_file,
)
from ..output import Output, get_terminal_width
from ..parameters import Argument, Option


def explain_scheduling(
    source: Client,
    out: Output,
    id: Annotated[str | None, Argument(help="Id of a container or an application.")] = None,
    at: AtOption = None,
    brief: Annotated[
        bool, Option("--brief", help="Omit the details that require replaying the log.")
    ] = False,
    submit: Annotated[
        Path | None,
        Option(
            "--submit",
            "--dry-run",
            metavar="FILE",
            help="Explain how this submission would be scheduled.",
        ),
    ] = None,
    queue: QueueFilter = None,
    user: UserFilter = None,
    partition: Annotated[
        str | None, Option(metavar="NAME", help="Partition of --queue or --user.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
) -> None:
    """Explain why work is pending, runs where it does, or was preempted.

    With --queue or --user: how long their work waited over a period (by default the last day),
    why, and who held the resources during it.
    """
    if [bool(id), bool(submit), bool(queue or user)].count(True) != 1:
        raise click.BadParameter("give one of: an id, --submit FILE, or --queue or --user")
    if at and (queue or user):
        raise click.BadParameter(
            "with --queue or --user, use --since and --until", param_hint="--at"
        )
    for option, value in (("--since", since), ("--until", until), ("--partition", partition)):
        if value and not (queue or user):
            raise click.BadParameter("it requires --queue or --user", param_hint=option)
    check_time_options(at=at, since=since, until=until)
    if id:
        try:
            explanation = source.explain(id, at, detail=not brief)
        except NotFoundError as error:
            if error.code == "not_yet_created":
                raise
            raise build_unknown_id_error(source, id) from None
        out.print_result(
            explanation, *_wrap_text(explanation.summary), "", *_format_timeline(explanation)
        )
    elif submit:
        _explain_file(source, out, submit, at)
    else:
        out.check_names()
        report = source.starvation(
            queue=queue, user=user, partition=partition, since=since, until=until
        )
        out.print_result(report, *_wrap_text(report.summary), "", *report.lines)


def _explain_file(source: Client, out: Output, file: Path, at: str | None) -> None:
    from .submit import read_specs

    specs, is_single = read_specs(file, ApplicationSpec)
    with prefix_errors_with_file(file):
        dry_runs = [source.explain_submission(spec, at) for spec in specs]
    lines: list[str] = []
    for dry_run in dry_runs:
        lines += _wrap_text(dry_run.summary)
        # For a single request that is entirely pending, the summary already has every detail.
        if len(dry_run.lines) > 1 or not dry_run.reason:
            lines += (part for line in dry_run.lines for part in _wrap_text(line, "  "))
    out.print_result(dry_runs[0] if is_single else {"items": dry_runs}, *lines)


def _format_timeline(explanation: Explanation) -> Iterator[str]:
    day = None
    for step in explanation.story:
        if step.at[:10] != day:
            day = step.at[:10]
            yield f"{day} (UTC)"
        yield from _wrap_text(step.text, f"  {step.at[11:19]}  ")


def _wrap_text(text: str, prefix: str = "") -> list[str]:
    if not (width := get_terminal_width()):
        return [prefix + text]
    return textwrap.wrap(
        escape_controls(text),
        max(40, min(width, 120)),
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )

"""`clew resume`."""

import sys
from typing import Annotated

import click

from ...client import Client
from ...wire.errors import ClewError
from ...wire.recovery import HeldApplication, ResumeReview
from ..columns import TOKEN_COLUMNS
from ..output import Columns, Output, format_count, print_lines, truncate_to_second
from ..parameters import Option

_HELD_APPLICATION_COLUMNS: Columns[HeldApplication] = {
    "application": lambda application: application.id,
    "name": lambda application: application.name,
    "user": lambda application: application.user,
    "queue": lambda application: application.queue,
    "containers": lambda application: application.containers,
    "submitted": lambda application: truncate_to_second(application.submitted_at),
}


def resume_service(
    client: Client,
    out: Output,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Review a restored service's waiting work and tokens, and end its pause."""
    review = client.resume_review()
    if review.paused_at is None:
        return out.print_result(review, "The service is not paused.")
    if not out.as_json:
        _print_review(out, review)
    if not yes:
        if out.as_json:
            out.print_json(review)
        if out.as_json or not sys.stdin.isatty():
            raise ClewError("the service is still paused: to resume it, use --yes")
        sys.stdout.flush()
        if not click.confirm("Resume?", err=True):
            raise ClewError("the service is still paused")
    resumed = client.resume()
    return out.print_result(
        resumed,
        f"Resumed. {format_count(len(resumed.applications), 'waiting application')} may now start.",
    )


def _print_review(out: Output, review: ResumeReview) -> None:
    print_lines(f"The service has been paused since {truncate_to_second(review.paused_at)}.", "")
    if review.applications:
        print_lines(
            "This work will start. It may have run, or been cancelled, since the log was copied.",
            "To keep an application from starting: clew cancel APPLICATION",
        )
    out.print_table(review.applications, _HELD_APPLICATION_COLUMNS, "No work is waiting.")
    print_lines("")
    if review.tokens:
        print_lines(
            "These tokens will work again, even if they were revoked since the log was copied.",
            "To revoke one: clew token revoke ID",
        )
    out.print_table(review.tokens, TOKEN_COLUMNS, "No tokens are suspended.")
    print_lines("")
    if review.unreported_nodes:
        print_lines(
            f"These nodes have not reported yet: {', '.join(review.unreported_nodes)}.",
            "Waiting work that they have already run would run again. Start their agents first.",
            "",
        )

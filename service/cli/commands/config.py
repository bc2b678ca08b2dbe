"""`clew config`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from ....events.queue_config import QueueConfig
from ...client import Client
from ...wire.admission_limits import Limits
from ...wire.requests import ConfigEffect
from ..formatting import format_cell
from ..options import (
    LimitOverridesOption,
    describe_file,
    parse_limit_options,
    prefix_errors_with_file,
    read_file,
)
from ..output import Output, format_count, print_document, print_stderr
from ..parameters import Argument, Option

FileArgument = Annotated[Path, Argument(help="The queue file, or - for standard input.")]


def check_config(out: Output, file: FileArgument, limit: LimitOverridesOption = None) -> None:
    """Validate a queue file without a service."""
    from ...config.queue_file import parse_queue_file

    limits = parse_limit_options(limit)
    data = read_file(file, limits.config_bytes)
    with prefix_errors_with_file(file):
        config, warnings = parse_queue_file(data, limits)
    partition_count = len(config.partitions)
    queue_count = sum(_count_queues(partition.root) for partition in config.partitions)
    size = f"{format_count(queue_count, 'queue')} in {format_count(partition_count, 'partition')}"
    out.print_result(
        {"valid": True, "partitions": partition_count, "queues": queue_count, "warnings": warnings},
        *(f"Warning: {warning}" for warning in warnings),
        f"{describe_file(file)} is valid: {size}.",
    )


def _count_queues(queue: QueueConfig) -> int:
    return 1 + sum(map(_count_queues, queue.children))


def apply_config(
    client: Client,
    out: Output,
    file: FileArgument,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the changes without applying them.")
    ] = False,
) -> None:
    """Replace the service's queue file atomically."""
    data = read_file(file, Limits().body_bytes)
    with prefix_errors_with_file(file):
        effect = client.apply_config(data, dry_run=dry_run)
    unapplied_message = (
        "This was a dry run: nothing has changed." if dry_run else "It is already in force."
    )
    out.print_result(
        effect, *_describe_changes(effect), "Applied." if effect.applied else unapplied_message
    )


def _describe_changes(effect: ConfigEffect) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in effect.warnings)
    for change in ("added", "changed", "removed", "draining"):
        yield from (f"{change:10}  {queue}" for queue in getattr(effect, change))
    for excess in effect.over_limit:
        amounts = [
            format_cell(excess.over),
            excess.applications and format_count(excess.applications, "application"),
        ]
        limit_suffix = "" if excess.limit == "queue" else f" ({excess.limit})"
        yield f"over limit  {excess.queue}{limit_suffix} by {' and '.join(filter(None, amounts))}"


def show_config(client: Client, out: Output) -> None:
    """Print the active queue file."""
    text = client.config()
    if out.as_json:
        out.print_json({"text": text})
    else:
        print_document(text)


def import_yarn(
    out: Output,
    file: Annotated[Path, Argument(help="YARN's capacity-scheduler.xml, or its JSON.")],
) -> None:
    """Convert a YARN configuration to a queue file.

    Each key that has no equivalent is listed on standard error.
    """
    from ...config.yarn.importer import import_capacity_scheduler

    data = read_file(file, Limits().config_bytes)
    with prefix_errors_with_file(file):
        imported = import_capacity_scheduler(data)
    if out.as_json:
        out.print_json(imported._asdict())
    else:
        print_document(imported.text)
    print_stderr(*imported.unmapped)

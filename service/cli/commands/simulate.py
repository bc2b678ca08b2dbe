"""`clew simulate` and `clew what-if`."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import click

from ...client import Client
from ...wire.admission_limits import Limits
from ...wire.errors import ConflictError
from ..field_errors import rename_fields
from ..options import (
    DatabaseOption,
    DataOption,
    convert_store_errors,
    prefix_errors_with_file,
    read_file,
)
from ..output import Output, format_count, print_lines, print_stderr, print_table
from ..parameters import Argument, Option
from .maintenance import run_on_store_or_service

if TYPE_CHECKING:
    from ....events.log import LogReader
    from ...engine.commands.config import ApplyConfig
    from ...simulation.what_if import ScheduleComparison, ScheduleResult, WhatIfReport

NodesOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="The cluster: a YAML list of nodes, or Alibaba's node list."),
]
_NODE_FIELDS = {"partition": "--nodes", "capacity.": "--nodes"}
_MAX_LISTED_REASONS = 8
_PROGRESS_LINE_INTERVAL = 30


def simulate_trace(
    out: Output,
    trace: Annotated[
        Path, Argument(help="Standard Workload Format or Alibaba's pod list, plain or gzip.")
    ],
    nodes: NodesOption = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A queue file. [default: the built-in one]")
    ] = None,
    queue: Annotated[
        str | None, Option(metavar="NAME", help="Submit every job to this queue.")
    ] = None,
    node_cpus: Annotated[
        int | None,
        Option(
            metavar="K",
            min=1,
            help="Split an SWF machine into nodes of K CPUs, and jobs into gangs.",
        ),
    ] = None,
    no_departures: Annotated[
        bool, Option("--no-departures", help="Never end a job, to measure packing density.")
    ] = False,
    crashes: Annotated[
        int,
        Option(metavar="N", min=0, max=100_000, help="Number of crashes and recoveries to inject."),
    ] = 0,
    seed: Annotated[int, Option(metavar="N", help="Random seed for the crash points.")] = 0,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Write the event log to this new directory.")
    ] = None,
) -> None:
    """Replay a workload trace through the real engine, on a virtual clock."""
    import asyncio

    from ...simulation import simulate
    from ...simulation.engine_driver import tune_process
    from ...simulation.traces.reader import read_trace

    if data and data.exists() and (not data.is_dir() or any(data.iterdir())):
        raise ConflictError(f"--data: {data} is not empty, and a simulation needs a log of its own")
    if seed and not crashes:
        raise click.BadParameter("it has no effect without --crashes", param_hint="--seed")
    tune_process()
    queue_file = _read_queue_file(config) or simulate.build_default_config()
    workload = read_trace(trace, nodes, node_cpus=node_cpus, departures=not no_departures)
    with rename_fields(_NODE_FIELDS), show_progress("Simulating") as progress:
        report, log = asyncio.run(
            simulate.simulate_workload(
                workload, queue_file, queue=queue, crashes=crashes, seed=seed, progress=progress
            )
        )
    if data:
        from ...maintenance.backup import copy_log

        with convert_store_errors():
            asyncio.run(copy_log(log, data))
    fields = {
        "placed": f"{report.placed:,}",
        "skipped": f"{report.skipped:,}",
        **{
            f"  {reason}": f"{count:,}"
            for reason, count in _truncate_reasons(report.skipped_reasons).items()
        },
        "truncated": report.truncated > 0 and f"{report.truncated:,} stopped at their time limit",
        "resized": report.resized > 0
        and f"{report.resized:,} ran at their requested size, not the recorded one",
        "cpu_hours": report.cpu_hours is not None
        and f"{report.cpu_hours:,.1f} simulated, {report.recorded_cpu_hours:,.1f} recorded",
        "utilisation": _format_percentages(report.utilisation),
        "mean_wait": _format_duration(report.mean_wait),
        "max_wait": _format_duration(report.max_wait),
        "bounded_slowdown": f"{report.bounded_slowdown:,.2f}",
        "preemptions": report.preemptions or None,
        "crashes": report.crashes or None,
        "log": data and f"{format_count(report.events, 'event')} in {data}",
    }
    out.print_fields(report, fields)


def run_what_if(
    client: Client,
    out: Output,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The queue file to replay_log under.")
    ] = None,
    nodes: NodesOption = None,
    data: DataOption = None,
    database: DatabaseOption = None,
) -> None:
    """Replay a log's workload under another queue file or cluster, and compare the results."""
    import asyncio

    from ...client.remote_log import RemoteLog
    from ...simulation import what_if
    from ...simulation.engine_driver import tune_process
    from ...simulation.traces.reader import read_nodes

    if not (config or nodes):
        raise click.BadParameter("give either, or both", param_hint="--config and --nodes")
    queue_file, cluster = _read_queue_file(config), read_nodes(nodes) if nodes else None

    async def replay_log(log: "LogReader") -> "WhatIfReport":
        with rename_fields(_NODE_FIELDS), show_progress("Replaying") as progress:
            return (await what_if.run_what_if(log, queue_file, cluster, progress))[0]

    tune_process()
    result = run_on_store_or_service(
        client,
        data,
        database,
        lambda store: replay_log(store.log),
        lambda client: asyncio.run(replay_log(RemoteLog(client.session))),
    )
    if out.as_json:
        out.print_json(result)
        return
    comparisons = result.queues | ({"all": result.total} if len(result.queues) > 1 else {})
    rows = [
        row
        for name, comparison in comparisons.items()
        for row in _build_comparison_rows(name, comparison)
    ]
    print_table(_HEADINGS, rows)
    print_lines(
        *(
            f"Refused {count:,}: {reason}"
            for reason, count in _truncate_reasons(result.refused).items()
        )
    )


_HEADINGS = [
    *("queue", "run", "placed", "never started"),
    *("mean wait", "max wait", "slowdown", "preemptions", "utilisation"),
]


def _build_comparison_rows(queue: str, comparison: "ScheduleComparison") -> list[list[object]]:
    sides = {"actual": comparison.actual, "what-if": comparison.what_if}
    return [[queue, side, *_format_metrics(outcome)] for side, outcome in sides.items()]


def _format_metrics(outcome: "ScheduleResult | None") -> list[object]:
    if outcome is None:
        return [0, 0, *[None] * 5]
    return [
        f"{outcome.placed:,}",
        f"{outcome.never_started:,}",
        _format_duration(outcome.mean_wait),
        _format_duration(outcome.max_wait),
        f"{outcome.bounded_slowdown:,.2f}",
        f"{outcome.preemptions:,}",
        _format_percentages(outcome.utilisation),
    ]


def _read_queue_file(path: Path | None) -> "ApplyConfig | None":
    from ...config.queue_file import parse_queue_file
    from ...engine.commands.config import ApplyConfig

    if path is None:
        return None
    data = read_file(path, Limits().config_bytes)
    with prefix_errors_with_file(path):
        config, warnings = parse_queue_file(data)
    print_stderr(*(f"Warning: --config: {warning}" for warning in warnings))
    return ApplyConfig(data.decode("utf-8-sig"), config, from_file=True)


def _truncate_reasons(reasons: dict[str, int]) -> dict[str, int]:
    """Keep the first `_MAX_LISTED_REASONS` of `reasons`, and sum the others into one entry."""
    ranked = list(reasons.items())
    other_count = sum(count for _, count in ranked[_MAX_LISTED_REASONS:])
    return dict(ranked[:_MAX_LISTED_REASONS]) | (
        {"other reasons (see --json)": other_count} if other_count else {}
    )


def _format_percentages(shares: dict[str, float]) -> str:
    return " ".join(f"{name}={share:.1%}" for name, share in shares.items())


def _format_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{round(seconds, 1):g} s"


@contextmanager
def show_progress(label: str) -> Generator[Callable[[int, int], None]]:
    """Yield a `(completed, total)` callback that draws a bar on a terminal, or prints lines."""
    if not sys.stderr.isatty():
        yield _create_progress_printer(label)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def _create_progress_printer(label: str) -> Callable[[int, int], None]:
    last_print_time = time.monotonic()

    def print_progress(completed: int, total: int) -> None:
        nonlocal last_print_time
        if time.monotonic() > last_print_time + _PROGRESS_LINE_INTERVAL:
            last_print_time = time.monotonic()
            print(f"{label}: {completed:,} of {total:,}", file=sys.stderr, flush=True)

    return print_progress

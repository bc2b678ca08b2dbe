"""`clew scenario`."""

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import click

from ..output import Output, format_count, format_json, print_lines
from ..parameters import Argument, Option
from .simulate import show_progress

if TYPE_CHECKING:
    from ...testing.scenarios.junit import ScenarioReport
    from ...testing.scenarios.loader import ScenarioSource
    from ...testing.scenarios.runner import ScenarioFailure

_OUTCOME_LABELS = {"passed": "ok  ", "failed": "FAIL", "skipped": "skip"}


def run_scenarios(
    out: Output,
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE...", help="Scenario files, or directories.")
    ] = None,
    crash_everywhere: Annotated[
        bool,
        Option("--crash-everywhere", help="Rerun with a crash on both sides of every commit."),
    ] = False,
    live: Annotated[
        bool, Option("--live", help="Use a real `clew serve`, real time and kill -9.")
    ] = False,
    random: Annotated[
        bool, Option("--random", help="Run seeded random scenarios instead of files.")
    ] = False,
    seed: Annotated[int, Option(metavar="N", min=0, help="The first random run's seed.")] = 0,
    runs: Annotated[
        int, Option(metavar="N", min=1, max=10**9, help="Number of random runs.")
    ] = 100,
    jobs: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1024, help="Parallel random runs. [default: one per core]"),
    ] = None,
    save: Annotated[
        Path, Option(metavar="DIR", help="Directory for a failed random run, after shrinking.")
    ] = Path(),
    junit: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the results as JUnit XML.")
    ] = None,
    schema: Annotated[
        bool, Option("--schema", help="Print the JSON Schema of run_scenarios files, and exit.")
    ] = False,
) -> None:
    """Run restart-recovery scenarios."""
    from ...simulation.engine_driver import tune_process
    from ...testing.scenarios.junit import format_junit_xml
    from ...testing.scenarios.loader import build_json_schema, load_scenario_files

    if schema:
        return print(format_json(build_json_schema(), indent=2))
    if bool(files) == random:
        raise click.BadParameter("give one or the other", param_hint="FILE and --random")
    if live and (random or crash_everywhere):
        raise click.BadParameter("it takes no --random or --crash-everywhere", param_hint="--live")
    tune_process()
    if files:
        results = [
            _report_result(out, _run_scenario(s, live, crash_everywhere))
            for s in load_scenario_files(files)
        ]
    else:
        seeds = range(seed, seed + runs)
        results = [
            _report_result(out, _run_random(seeds, jobs or _count_cores(), save, crash_everywhere))
        ]
    if junit:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(format_junit_xml(results))
    outcome_counts = {
        outcome: sum(r.outcome == outcome for r in results) for outcome in _OUTCOME_LABELS
    }
    totals = {name: sum(getattr(r, name) for r in results) for name in ("runs", "crashes")}
    summary = ", ".join(
        f"{count:,} {outcome}" for outcome, count in outcome_counts.items() if count
    )
    if random:
        totals["cycles_per_second"] = rate = round(results[0].crashes / results[0].seconds)
        summary += f": {_format_counts(results[0])}, {rate:,} crash-and-recover cycles a second"
    out.print_result({**outcome_counts, **totals, "items": results}, summary)
    # If every scenario was skipped, the command fails.
    raise SystemExit(int(bool(outcome_counts["failed"] or not outcome_counts["passed"])))


def _run_scenario(source: "ScenarioSource", live: bool, crash_everywhere: bool) -> "ScenarioReport":
    import asyncio

    from ...testing.scenarios.junit import ScenarioReport

    started = time.perf_counter()
    if live:
        from ...testing.scenarios.process_backend import run_live_scenario

        run_result = asyncio.run(run_live_scenario(source.scenario))
    else:
        from ...testing.scenarios.runner import run_simulated_scenario

        run_result = asyncio.run(
            run_simulated_scenario(source.scenario, crash_everywhere=crash_everywhere)
        )
    return ScenarioReport(
        source.document.source,
        source.title,
        "failed" if run_result.failure else "skipped" if run_result.skip_reason else "passed",
        time.perf_counter() - started,
        run_result.run_count,
        run_result.crash_count,
        run_result.failure.format_report(source.document)
        if run_result.failure
        else run_result.skip_reason,
    )


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _run_random(
    seeds: range, jobs: int, output_directory: Path, crash_everywhere: bool
) -> "ScenarioReport":
    from ...testing.fuzz.campaign import run_campaign
    from ...testing.scenarios.junit import ScenarioReport

    started = time.perf_counter()
    with show_progress("Random runs") as progress:
        campaign = run_campaign(
            seeds, crash_everywhere=crash_everywhere, jobs=jobs, progress=progress
        )
    last_seed, seconds = seeds[campaign.run_count - 1], time.perf_counter() - started
    name = f"seeds {seeds[0]} to {last_seed}"
    result = ScenarioReport(
        "random", name, "passed", seconds, campaign.run_count, campaign.crash_count
    )
    if campaign.failure:
        result.outcome = "failed"
        result.detail = _save_shrunk_scenario(
            last_seed, campaign.failure, output_directory, crash_everywhere
        )
    return result


def _save_shrunk_scenario(
    seed: int, failure: "ScenarioFailure", output_directory: Path, crash_everywhere: bool
) -> str:
    """Shrink the failing scenario of `seed`, save it, and return a description of the failure."""
    import asyncio

    from ...testing.fuzz.generator import generate_scenario
    from ...testing.fuzz.shrinking import shrink_scenario
    from ...testing.scenarios.loader import format_scenario, parse_scenarios

    print(f"Seed {seed} fails, and is being shrunk", file=sys.stderr, flush=True)
    text = format_scenario(
        asyncio.run(
            shrink_scenario(generate_scenario(seed), failure, crash_everywhere=crash_everywhere)
        )
    )
    path = output_directory / f"seed-{seed}.yaml"
    output_directory.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    [source] = parse_scenarios(text, str(path))
    detail = _run_scenario(source, False, crash_everywhere).detail or failure.message
    return f"seed {seed} fails, and is saved as {path}\n{detail}"


def _format_counts(result: "ScenarioReport") -> str:
    crashes = f"{result.crashes:,} crash{'' if result.crashes == 1 else 'es'}"
    return f"{format_count(result.runs, 'run')}, {crashes}"


def _report_result(out: Output, result: "ScenarioReport") -> "ScenarioReport":
    if not out.as_json:
        seconds = result.seconds
        duration = f"{seconds * 1000:,.0f} ms" if seconds < 10 else f"{seconds:,.0f} s"
        print_lines(
            f"{_OUTCOME_LABELS[result.outcome]}  {result.file}: {result.name}"
            f" ({_format_counts(result)}, {duration})"
        )
        print_lines(*(f"      {line}" for line in (result.detail or "").splitlines()))
    return result

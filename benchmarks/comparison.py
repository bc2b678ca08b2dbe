"""Runs benchmarks alternately against another commit and this checkout, and prints the ratios."""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from .harness import format_value
from .installation import REPOSITORY, install_commit


class MetricKey(NamedTuple):
    label: str
    unit: str
    # Distinguishes the rows of a benchmark that prints one label several times.
    occurrence: int


RunResult = dict[MetricKey, float]


class ComparisonError(Exception):
    """The baseline cannot be installed, or a run failed."""


@contextmanager
def provide_interpreter(baseline: str) -> Iterator[Path]:
    """Yield the Python interpreter of an environment in which `baseline` is installed.

    `baseline` is the directory of such an environment, or a commit to install in a temporary one.
    """
    if (interpreter := Path(baseline, "bin", "python")).exists():
        yield interpreter.absolute()
        return
    with tempfile.TemporaryDirectory(prefix="clew-bench-") as directory:
        print(f"installing {baseline}", flush=True)
        try:
            install_commit(baseline, Path(directory))
        except subprocess.CalledProcessError as error:
            raise ComparisonError(f"cannot install {baseline}: {error.stderr.strip()}") from error
        yield Path(directory, "bin", "python")


def compare_benchmark(
    name: str, flags: Sequence[str], baseline: str, interpreter: Path, run_count: int
) -> None:
    """Run the benchmark `name` `run_count` times for each side, and print the table of medians."""
    baseline_runs: list[RunResult] = []
    checkout_runs: list[RunResult] = []
    sides = [(baseline, interpreter, baseline_runs), ("checkout", sys.executable, checkout_runs)]
    for run_number in range(1, run_count + 1):
        for side_name, side_interpreter, runs in sides:
            started = time.perf_counter()
            # The last value of an option applies. The repetitions are this loop's.
            runs.append(_run_benchmark(name, [*flags, "--runs=1", f"--python={side_interpreter}"]))
            seconds = time.perf_counter() - started
            print(f"{name}, run {run_number}, {side_name}: {seconds:.0f} s", flush=True)
        # Neither side always runs first, so a drift in the machine's speed favors neither.
        sides.reverse()
    print("", *format_comparison(baseline, baseline_runs, checkout_runs), "", sep="\n", flush=True)


def _run_benchmark(name: str, flags: Sequence[str]) -> RunResult:
    with tempfile.NamedTemporaryFile("r", prefix="clew-bench-") as results_file:
        arguments = [name, *flags, f"--results={results_file.name}"]
        completed = subprocess.run(
            [sys.executable, "-m", "benchmarks", *arguments],
            cwd=REPOSITORY,
            stdout=subprocess.PIPE,
            text=True,
        )
        if completed.returncode:
            raise ComparisonError(f"{completed.stdout}{' '.join(arguments)} failed")
        if not (result := parse_results(results_file.read())):
            raise ComparisonError(f"{completed.stdout}{' '.join(arguments)} measured nothing")
        return result


def parse_results(text: str) -> RunResult:
    """Parse the JSON lines that `print_metric` wrote during one run."""
    result: RunResult = {}
    label_counts: Counter[str] = Counter()
    for metric in map(json.loads, text.splitlines()):
        label = metric["label"]
        result[MetricKey(label, metric["unit"], label_counts[label])] = metric["value"]
        label_counts[label] += 1
    return result


def format_comparison(
    baseline: str, baseline_runs: Sequence[RunResult], checkout_runs: Sequence[RunResult]
) -> list[str]:
    """Return a header, and a line for each metric with both medians and checkout ÷ baseline."""
    baseline_medians, checkout_medians = map(_compute_medians, (baseline_runs, checkout_runs))
    lines = [f"{'':<60}{baseline[-12:]:>12}{'checkout':>12}{'':<7}{'ratio':>7}"]
    for key in checkout_medians | baseline_medians:
        before, after = baseline_medians.get(key), checkout_medians.get(key)
        cells = "".join(f"{'-' if v is None else format_value(v):>12}" for v in (before, after))
        ratio = f"{after / before:.3f}" if before and after is not None else "-"
        lines.append(f"{key.label:<60}{cells} {key.unit:<6}{ratio:>7}")
    return lines


def _compute_medians(runs: Sequence[RunResult]) -> RunResult:
    samples: defaultdict[MetricKey, list[float]] = defaultdict(list)
    for run in runs:
        for key, value in run.items():
            samples[key].append(value)
    return {key: median(values) for key, values in samples.items()}

"""The comparison of a benchmark's results with those of another installation."""

import json
import shlex
import subprocess
import sys

import pytest

from benchmarks.comparison import format_comparison, parse_results
from benchmarks.installation import REPOSITORY

QUICK_BENCHMARK = ("latency", "--only=64 clients", "--scale=0.005")


def build_run(*metrics):
    lines = (json.dumps({"label": label, "value": value, "unit": "ms"}) for label, value in metrics)
    return parse_results("\n".join(lines))


def get_rows(baseline_runs, checkout_runs):
    return [line.split() for line in format_comparison("old", baseline_runs, checkout_runs)[1:]]


def run_benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=300)


def create_environment(directory, script):
    """Create an environment whose interpreter is the shell `script`."""
    interpreter = directory / "bin" / "python"
    interpreter.parent.mkdir()
    interpreter.write_text(f"#!/bin/sh\n{script}\n")
    interpreter.chmod(0o755)


def test_ratio_is_checkout_median_over_baseline_median():
    baseline_runs = [build_run(("read", value)) for value in (90, 10, 20)]
    checkout_runs = [build_run(("read", value)) for value in (5, 4, 60)]

    assert get_rows(baseline_runs, checkout_runs) == [["read", "20", "5", "ms", "0.250"]]


def test_repeated_labels_are_matched_in_order():
    baseline, checkout = build_run(("read", 1), ("read", 8)), build_run(("read", 2), ("read", 4))

    assert get_rows([baseline], [checkout]) == [
        ["read", "1", "2", "ms", "2.000"],
        ["read", "8", "4", "ms", "0.500"],
    ]


def test_zero_or_missing_metric_has_no_ratio():
    baseline, checkout = build_run(("idle", 0), ("old", 1)), build_run(("idle", 3), ("new", 2))

    assert get_rows([baseline], [checkout]) == [
        ["idle", "0", "3", "ms", "-"],
        ["new", "-", "2", "ms", "-"],
        ["old", "1", "-", "ms", "-"],
    ]


def test_sides_alternate_and_only_the_baseline_uses_its_interpreter(tmp_path):
    log_file = tmp_path / "commands"
    log_path, python = shlex.quote(str(log_file)), shlex.quote(sys.executable)
    create_environment(tmp_path, f'echo "$4" >> {log_path}; exec {python} "$@"')

    result = run_benchmarks(*QUICK_BENCHMARK, f"--against={tmp_path}", "--runs=2")

    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert [line.rpartition(":")[0] for line in lines if line.startswith("latency, ")] == [
        f"latency, run 1, {tmp_path}",
        "latency, run 1, checkout",
        "latency, run 2, checkout",
        f"latency, run 2, {tmp_path}",
    ]
    assert log_file.read_text().split() == ["serve", "serve"]
    [row] = [line for line in lines if line.startswith("single submissions from 64 clients")]
    baseline_rate, checkout_rate, _, ratio = row.replace(",", "").split()[-4:]
    assert float(ratio) == pytest.approx(float(checkout_rate) / float(baseline_rate), rel=0.05)


def test_failing_baseline_fails_the_comparison(tmp_path):
    create_environment(tmp_path, "echo broken installation >&2")

    result = run_benchmarks(*QUICK_BENCHMARK, f"--against={tmp_path}")

    assert result.returncode == 1
    assert "the service cannot start: broken installation" in result.stderr
    assert "these benchmarks failed: latency" in result.stderr


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--against=no-such-commit", "cannot install no-such-commit"),
        ("--runs=0", "--runs must be a positive integer, not '0'"),
    ],
)
def test_invalid_option_is_reported(option, message):
    result = run_benchmarks("mixed", option)

    assert result.returncode == 1
    assert message in result.stderr

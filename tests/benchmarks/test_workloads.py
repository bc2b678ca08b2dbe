"""The benchmarks complete at a small scale, which includes their own checks of the work done."""

import json
import subprocess
import sys

import pytest

from benchmarks.installation import REPOSITORY


@pytest.mark.parametrize(
    ("name", "selection", "expected_labels"),
    [
        ("mixed", "mixed", ["mixed, 1,500", "  service CPU per container"]),
        (
            "growth",
            "waiting users",
            [
                "CPU per release, 5 waiting users",
                "CPU per release, 50 waiting users",
                "  growth at ten times",
            ],
        ),
    ],
)
def test_selected_case_reports_its_metrics(tmp_path, name, selection, expected_labels):
    results_file = tmp_path / "results"
    options = [f"--only={selection}", "--scale=0.01", "--runs=1", f"--results={results_file}"]

    subprocess.run(
        [sys.executable, "-m", "benchmarks", name, *options, "--seed=1"],
        cwd=REPOSITORY,
        check=True,
        timeout=300,
    )

    metrics = [json.loads(line) for line in results_file.read_text().splitlines()]
    assert [metric["label"] for metric in metrics] == expected_labels
    assert all(metric["value"] > 0 for metric in metrics)

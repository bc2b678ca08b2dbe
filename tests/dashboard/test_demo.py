import subprocess
import sys
from pathlib import Path

from tests.support.service import make_isolated_environment

DEMO = Path(__file__).parents[2] / "examples" / "demo" / "demo.py"


def test_demo_prints_expected_output_and_removes_temporary_files(tmp_path_factory):
    temporary = tmp_path_factory.mktemp("d")
    environment = make_isolated_environment(tmp_path_factory.mktemp("home"), TMPDIR=str(temporary))

    demo = subprocess.run(
        [sys.executable, DEMO], env=environment, input="", capture_output=True, text=True
    )

    assert demo.returncode == 0, demo.stderr
    rows = [line.split()[:3] for line in demo.stdout.splitlines()]
    assert ["master", "training", "running"] in rows
    for expected_text in (
        "It reserved node-",
        "All 8 allocations are restored",
        "was preempted on node-",
    ):
        assert expected_text in demo.stdout
    assert [*temporary.iterdir()] == []

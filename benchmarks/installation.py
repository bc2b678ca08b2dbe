"""Installs a commit of this repository into a virtual environment."""

import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent
_COMMAND_TIMEOUT_SECONDS = 600


def install_commit(commit: str, environment: Path) -> None:
    """Create `environment`, and install `commit` in it with that commit's pinned dependencies.

    Raise `subprocess.CalledProcessError`, whose `stderr` is set, if a step fails.
    """
    with tempfile.TemporaryDirectory() as source:
        _run_checked("git", "archive", "-o", f"{source}/source.tar", commit, cwd=REPOSITORY)
        _run_checked("tar", "xf", "source.tar", cwd=source)
        _run_checked(sys.executable, "-m", "venv", "--clear", environment, cwd=source)
        pip = environment / "bin" / "pip"
        _run_checked(pip, "install", "--constraint", "constraints.txt", ".[postgres]", cwd=source)


def _run_checked(*command: str | Path, cwd: str | Path) -> None:
    subprocess.run(
        command,
        cwd=cwd,
        check=True,
        capture_output=True,
        text=True,
        timeout=_COMMAND_TIMEOUT_SECONDS,
    )

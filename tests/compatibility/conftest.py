"""Installs release 1.0.0 from git into an environment of its own, which later runs reuse."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.installation import install_commit

RELEASE_COMMIT = "f37af34"


@pytest.fixture(scope="session")
def release_command():
    """The command line of release 1.0.0's `clew`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clew-tests"
    cache.mkdir(parents=True, exist_ok=True)
    environment = cache / f"{RELEASE_COMMIT}-{sys.implementation.cache_tag}"
    marker = environment / "installed"
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (marker.exists() and (environment / "bin" / "python").exists()):
            try:
                install_commit(RELEASE_COMMIT, environment)
            except (subprocess.SubprocessError, FileNotFoundError) as error:
                reason = f"cannot install {RELEASE_COMMIT}: {getattr(error, 'stderr', '') or error}"
                (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
            marker.touch()
    return (str(environment / "bin" / "clew"),)

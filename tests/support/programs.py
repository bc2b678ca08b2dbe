"""External programs that some tests need."""

import os
import shutil

import pytest


def require_program(name):
    """Return the path of the program `name`. If it is missing, skip the test, or in CI fail it."""
    if path := shutil.which(name):
        return path
    stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return stop(f"{name} is not installed")

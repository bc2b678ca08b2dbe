"""Fixtures that run `clew serve`. Each start costs about a second, so share one where you can."""

from contextlib import ExitStack
from itertools import count

import pytest

from tests.support.service import ServiceProcess


@pytest.fixture
def start_service(tmp_path):
    """A factory, as in `start_service("--config", path)`. It kills its services after the test."""
    numbers = count(1)
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            ServiceProcess(tmp_path / f"service-{next(numbers)}", *arguments, **options)
        )


@pytest.fixture
def service(start_service):
    """A service for one test, with the built-in queue file and no nodes."""
    return start_service()


@pytest.fixture(scope="module")
def shared_service(tmp_path_factory):
    """Like `service`, but shared by all tests of a module."""
    with ServiceProcess(tmp_path_factory.mktemp("service")) as service:
        yield service

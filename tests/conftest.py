import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.fixtures import service, shared_service, start_service  # noqa: F401
from tests.support.postgres import postgres  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background jobs ignore SIGINT, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test trusts a public certificate, and aiohttp reads them all twice in each process.
os.environ["SSL_CERT_FILE"] = os.devnull

SLOWEST_FIRST = (
    *("storage", "dashboard", "agent", "kubernetes", "docs", "robustness", "cli", "cases"),
    *("api", "testing", "simulation", "scheduling", "projections", "audit"),
)


def pytest_collection_modifyitems(items):
    """Run the slowest directories first, so that the xdist workers finish together."""
    ranks = {directory: rank for rank, directory in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_collection_finish():
    """Exempt the imported modules and collected tests from garbage collection."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def samples():
    """The directory of public traces and configurations, which are not part of the project."""
    if not os.environ.get("CLEW_SAMPLES"):
        pytest.skip("CLEW_SAMPLES does not name a directory of public sample files")
    return Path(os.environ["CLEW_SAMPLES"])

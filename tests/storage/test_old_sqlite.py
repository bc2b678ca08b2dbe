"""A real service on a SQLite library older than 3.35, as RHEL 9 ships."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.programs import require_program
from tests.support.service import make_isolated_environment

QUERY_VIEWS = """
import sqlite3, sys
log = sqlite3.connect(f"file:{sys.argv[1]}?mode=ro", uri=True)
print(sqlite3.sqlite_version_info < (3, 35))
print(*log.execute("SELECT node, final_state FROM attempts").fetchone())
"""


@pytest.fixture
def preload():
    """A value of LD_PRELOAD for the library that is installed with `sqlite3-3.34`."""
    old_library = Path(require_program("sqlite3-3.34")).resolve().parents[1] / "lib/libsqlite3.so.0"
    # Python's module links to a few functions that 3.34 lacks and that Clew never calls. The
    # library that it was built for comes second, and supplies only those.
    mapped = (region.path for region in psutil.Process().memory_maps())
    return " ".join((str(old_library), *(path for path in mapped if "libsqlite3" in path)))


def test_a_service_runs_on_sqlite_3_34(preload, start_service, tmp_path):
    service = start_service(LD_PRELOAD=preload)
    client = service.create_client()
    client.register_node({"id": "n1", "capacity": {"cpu": 1}})
    (container,) = client.submit({"id": "a", "requests": [{"resources": {"cpu": 1}}]}).containers
    client.release([container])
    service.kill_and_restart()

    def query_views():
        return subprocess.run(
            [sys.executable, "-c", QUERY_VIEWS, service.data / "log.db"],
            env=make_isolated_environment(tmp_path, LD_PRELOAD=preload),
            capture_output=True,
            text=True,
        )

    assert [event["node"] for event in client.events(type="container.allocated")] == ["n1"]
    assert query_views().stdout.split() == ["True", "n1", "released"]
    assert client.archive().events > 0
    assert "archived commits cannot be read in SQL" in query_views().stderr
    assert client.verify(rebuild=True).ok
    assert service.run_cli("backup", tmp_path / "backup", LD_PRELOAD=preload).returncode == 0
    assert "ERROR" not in service.stderr

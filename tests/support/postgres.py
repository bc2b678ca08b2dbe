"""Real PostgreSQL servers and PgBouncer on loopback, run as an ordinary user."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from tests.support.programs import require_program
from tests.support.service import wait_until

# Neither program runs as root.
_USER = "nobody" if os.geteuid() == 0 else None


def _find_program_directory():
    # Debian keeps the server's programs off the PATH.
    installed = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default="initdb")
    return Path(shutil.which("initdb") or require_program(str(installed))).resolve().parent


def _create_directory():
    # Not under pytest's own directory, which only the user who runs the tests may enter.
    directory = Path(tempfile.mkdtemp(prefix="clew-postgres-"))
    if _USER:
        shutil.chown(directory, _USER)
    return directory


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, primary=None):
        """Start a new server, or a streaming replica of `primary`."""
        self._program_directory = _find_program_directory()
        self._directory = _create_directory()
        self.port = find_free_port()
        self._numbers = count(1)
        self._is_running = False
        if primary:
            options = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--pgdata=data")
            self._run_program("pg_basebackup", *options, "--dbname", primary.get_url("postgres"))
        else:
            options = ("--username=clew", "--auth=trust", "--no-sync", "--encoding=UTF8")
            self._run_program("initdb", *options, "data")
        self.start()

    def _run_program(self, program, *arguments):
        command = [self._program_directory / program, *arguments]
        result = subprocess.run(
            command, cwd=self._directory, user=_USER, capture_output=True, text=True, timeout=120
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
        self._run_program(
            "pg_ctl", "start", "--wait", "-D", "data", "-l", "server.log", "-o", options
        )
        self._is_running = True

    def stop(self):
        """Stop immediately, as in a crash."""
        self._run_program("pg_ctl", "stop", "--wait", "-D", "data", "--mode=immediate")
        self._is_running = False

    def promote_replica(self):
        self._run_program("pg_ctl", "promote", "--wait", "-D", "data")

    def get_url(self, database_name):
        return f"postgresql://clew@127.0.0.1:{self.port}/{database_name}"

    def run_sql(self, *statements, database_name="postgres"):
        """Run each statement in its own transaction, and return the unaligned output."""
        commands = [f"--command={statement}" for statement in statements]
        options = ("--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "-vON_ERROR_STOP=1")
        return self._run_program("psql", *options, *commands, self.get_url(database_name)).strip()

    def create_database(self):
        name = f"test{next(self._numbers)}"
        self.run_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def close(self):
        if self._is_running:
            self.stop()
        shutil.rmtree(self._directory)


@contextmanager
def run_pgbouncer(server):
    """Yield the port of a PgBouncer for `server`, in session mode with its default settings."""
    search_path = os.pathsep.join((os.environ["PATH"], "/usr/sbin"))
    program = shutil.which("pgbouncer", path=search_path) or require_program("pgbouncer")
    directory, port = _create_directory(), find_free_port()
    (directory / "users.txt").write_text('"clew" ""\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = trust\nauth_file = users.txt\npool_mode = session\n"
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "--quiet", "pgbouncer.ini"], cwd=directory, user=_USER) as pool:
        try:
            wait_until(is_listening)
            yield port
        finally:
            pool.kill()
            shutil.rmtree(directory)


@pytest.fixture(scope="session")
def postgres():
    server = PostgresServer()
    yield server
    server.close()

"""A real `clew serve` on loopback, which a test may kill and restart at the same address."""

import http.client
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from clew.service.client import AsyncClient, Client
from tests.support.fork_server import run_process, start_process

CLEW = (sys.executable, "-m", "clew.service.cli")
ADMIN_TOKEN = "clew_test-admin"
TIMEOUT = 60
# `make test ARGS=…` would pass its arguments on to any other make.
_NOT_INHERITED = ("CLEW_", "XDG_", "MAKE", "ARGS")


def wait_until(predicate, timeout=TIMEOUT):
    """Poll `predicate` until its result is truthy, and return it. Fail after `timeout` seconds."""
    deadline, delay = time.monotonic() + timeout, 0.005
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(delay)
        delay = min(delay * 1.5, 0.2)
    return result


def make_isolated_environment(home, **variables):
    """Return the environment plus `variables`, without the developer's credentials or data."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    merged = inherited | {"HOME": str(home), **variables}
    return {name: value for name, value in merged.items() if value is not None}


def run_clew(*arguments, home, input=None, **variables):
    environment = make_isolated_environment(home, **variables)
    return run_process([*CLEW, *map(str, arguments)], environment, input or "", TIMEOUT)


@dataclass
class HttpResponse:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class ServiceProcess:
    """`arguments` go to `clew serve`, and `variables` into its environment (None unsets one)."""

    def __init__(self, directory, *arguments, data="data", **variables):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        # None selects the default data directory, which is under `directory`.
        self.data = data and self.directory / data
        self.arguments = list(arguments)
        # The `clew` that `start` runs. Upgrade tests replace it with that of an earlier release.
        self.command = CLEW
        self.variables = {"CLEW_ADMIN_TOKEN": ADMIN_TOKEN, **variables}
        # A bound socket that never listens reserves the port while the service is down.
        self._placeholder = socket.socket()
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind(("127.0.0.1", 0))
        self.port = self._placeholder.getsockname()[1]
        self.url = f"{'https' if '--tls-cert' in arguments else 'http'}://127.0.0.1:{self.port}"
        self.token = ADMIN_TOKEN
        self.startup_output = ""
        self._process = None
        self._clients = []

    @property
    def pid(self):
        return self._process.pid

    @property
    def stderr(self):
        """The standard error of the service, across all restarts."""
        return (self.directory / "serve.stderr").read_text()

    def start(self):
        """Start the service, and return once it prints its startup message."""
        options = ["--listen", f"127.0.0.1:{self.port}"]
        if self.data:
            options += ["--data", self.data]
        with (self.directory / "serve.stderr").open("ab") as stderr:
            self._process = start_process(
                [*self.command, "serve", *map(str, options + self.arguments)],
                make_isolated_environment(self.directory, **self.variables),
                stderr,
            )
        output = self._process.stdout
        ready, _, _ = select.select([output], [], [], TIMEOUT)
        self.startup_output = os.read(output.fileno(), 2**16).decode() if ready else ""
        assert self.startup_output, f"clew serve did not start:\n{self.stderr}"
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, and return the exit status."""
        self._process.send_signal(signal_number)
        status = self._process.wait(TIMEOUT)
        self._process.stdout.close()
        return status

    def kill(self):
        self.stop(signal.SIGKILL)

    def kill_and_restart(self):
        """Send SIGKILL, then start with the same data directory and address."""
        self.kill()
        return self.start()

    def create_backup(self):
        """Return a new data directory with a copy of the log. A service starts paused on it."""
        directory = Path(tempfile.mkdtemp(prefix="backup-", dir=self.directory))
        result = self.run_cli("backup", directory)
        assert result.returncode == 0, result.stderr
        return directory

    def restart_on(self, data):
        self.kill()
        self.data = data
        return self.start()

    def create_client(self, token=None, **options):
        """Return a blocking client, by default the admin's. It is closed with the service."""
        self._clients.append(Client(self.url, token or self.token, **options))
        return self._clients[-1]

    def create_async_client(self, token=None, **options):
        return AsyncClient(self.url, token or self.token, **options)

    def create_token(self, user=None, **fields):
        with Client(self.url, self.token) as admin:
            return admin.create_token(user, **fields).token

    def run_cli(self, *arguments, input=None, **variables):
        """Run a `clew` command against the service, as the admin unless CLEW_TOKEN is given."""
        variables = {"CLEW_URL": self.url, "CLEW_TOKEN": self.token, **variables}
        return run_clew(*arguments, home=self.directory, input=input, **variables)

    def send_request(self, method, target, body=None, *, token=None, headers=None):
        """Send one request, without retries. An empty `token` sends none; bytes are not encoded."""
        token = self.token if token is None else token
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        if not (body is None or isinstance(body, bytes)):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        try:
            connection.request(method, target, body, headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())
        finally:
            connection.close()

    def close(self):
        for client in self._clients:
            client.close()
        if self._process:
            self.kill()
        self._placeholder.close()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

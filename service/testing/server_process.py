"""Real `clew serve` and `clew agent` processes, which can be stalled, killed and restarted."""

import fcntl
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..agent.supervisor.messages import LOCK_FILE
from ..wire.errors import UnavailableError

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS, _POLL_INTERVAL_SECONDS = 30, 0.02
_CLEW_COMMAND = (sys.executable, "-P", "-m", "clew.service.cli")


def run_clew(arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """Run a `clew` command to completion. Raise `UnavailableError` if it fails."""
    environment = _build_environment(variables)
    result = subprocess.run(
        [*_CLEW_COMMAND, *arguments], env=environment, capture_output=True, text=True
    )
    if result.returncode:
        raise UnavailableError(f"clew {arguments[0]} failed: {result.stderr.strip()}")


def _build_environment(variables: Mapping[str, str]) -> dict[str, str]:
    # Inherited CLEW_* variables could point the process at the user's real service or database.
    return {k: v for k, v in os.environ.items() if not k.startswith("CLEW_")} | dict(variables)


class _Daemon:
    """A process that prints a line when it is ready. `name` identifies it in error messages."""

    def __init__(self, name: str, error_file: Path) -> None:
        self._name, self._error_file = name, error_file
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        """The process id, or None if it is not running."""
        return self._process and self._process.pid

    def _spawn_process(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        with self._error_file.open("ab") as errors:
            self._process = subprocess.Popen(
                command,
                env=_build_environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )

    def wait_until_ready(self) -> None:
        output = self._process and self._process.stdout
        assert output
        poller = select.poll()
        poller.register(output, select.POLLIN)
        if not (poller.poll(_START_TIMEOUT_SECONDS * 1000) and output.readline()):
            self.kill()
            last_line = self._error_file.read_text(errors="replace").strip().rpartition("\n")[2]
            raise UnavailableError(f"{self._name} cannot start: {last_line}")

    def freeze(self, frozen: bool = True) -> None:
        """Send SIGSTOP, or SIGCONT if `frozen` is False."""
        if self._process:
            self._process.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def kill(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()


class AgentProcess(_Daemon):
    """A `clew agent` process with the command-line `options`. Its files are in `directory`."""

    def __init__(
        self, directory: Path, url: str, token: str, id: str, options: Sequence[str]
    ) -> None:
        super().__init__(f"the agent of {id}", directory / "agent.log")
        directory.mkdir(parents=True, exist_ok=True)
        self.id, self.data = id, directory / "data"
        self._command = [*_CLEW_COMMAND, "agent", "--id", id, "--data", str(self.data)]
        self._command += ["--single-account", *options]
        self._variables = {"CLEW_URL": url, "CLEW_TOKEN": token}

    def start(self, *, wait: bool = True) -> None:
        """Start the agent unless it is running. With `wait`, block until its node is admitted."""
        if self._process is None:
            self._spawn_process(self._command, self._variables)
            if wait:
                self.wait_until_ready()

    def signal_supervisor(self, signal_number: int) -> None:
        if pid := self._find_supervisor_pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def _find_supervisor_pid(self) -> int | None:
        """Return the pid in the supervisor's lock file, or None if no process holds the lock."""
        with suppress(FileNotFoundError), (self.data / LOCK_FILE).open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read() or 0)
        return None

    def close(self) -> None:
        """Terminate the agent, its supervisor and all their jobs."""
        self.kill()
        self.signal_supervisor(signal.SIGTERM)
        self.signal_supervisor(signal.SIGCONT)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while self._find_supervisor_pid() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)


def format_resource_options(capacity: Mapping[str, object]) -> list[str]:
    return [f"--resources={name}={amount}" for name, amount in capacity.items()]


class ServeProcess(_Daemon):
    """A `clew serve` process. Its data, queue file and standard error are in `directory`.

    `clew_command` selects another installation of Clew than this interpreter's.
    """

    def __init__(
        self,
        directory: Path,
        arguments: Sequence[str] = (),
        *,
        clew_command: Sequence[str] = _CLEW_COMMAND,
    ) -> None:
        super().__init__("the service", directory / "serve.log")
        self._arguments, self._clew_command = arguments, clew_command
        directory.mkdir(parents=True, exist_ok=True)
        self.data = directory / "data"
        self.token = f"clew_{secrets.token_urlsafe(32)}"
        self._config_file = directory / "queues.yaml"
        # This socket is bound but never listens. It reserves the port while the service is down.
        self._port_reservation = socket.socket()
        self._port_reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_reservation.bind(("127.0.0.1", 0))
        self.port: int = self._port_reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self, config: str | None = None, wrapper_command: Sequence[str] = ()) -> None:
        """Start the service and wait until it is ready.

        `config` is the text of a queue file. `wrapper_command`, such as strace, is prepended to the
        command line.
        """
        command = [*wrapper_command, *self._clew_command, "serve", *self._arguments]
        command += ["--data", str(self.data), "--listen", f"127.0.0.1:{self.port}"]
        if config is not None:
            self._config_file.write_text(config, encoding="utf-8")
            command += ["--config", str(self._config_file)]
        self._spawn_process(command, {"CLEW_ADMIN_TOKEN": self.token})
        self.wait_until_ready()

    def close(self) -> None:
        self.kill()
        self._port_reservation.close()

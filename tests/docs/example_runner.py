"""Executes a page's examples: saves its files, runs its commands and compares their output."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from tests.docs.manual import ROOT, File
from tests.support.agent import stop_supervisor
from tests.support.service import TIMEOUT, make_isolated_environment, wait_until

# Commands that keep running in the background, and the output that shows each to be ready.
READY_MESSAGES = {
    r"make run|clew serve": "Clew is ",
    r"clew agent": "Node ",
    r"clew kubernetes": "Scheduling ",
    r"clew events .*--follow": "\n",
    r"prometheus ": "Server is ready",
}
# Read-only commands that are repeated until their output matches.
POLLED_COMMANDS = r"clew containers|kubectl get"
# Hashes, and the part of a generated id that differs between logs.
RANDOM_VALUE = re.compile(r"\b[0-9a-f]{64}\b|\b(?:c-|app-|id: )[0-9a-z]{6}\b")


def matches_output(expected, actual):
    """Return whether `actual` matches `expected`, ignoring spacing. … matches any text."""
    expected, actual = (
        " ".join(RANDOM_VALUE.sub("?", text).split()) for text in (expected, actual)
    )
    return not expected or re.fullmatch(
        ".*".join(map(re.escape, re.split(" ?… ?", expected))), actual
    )


class ExampleRunner(ExitStack):
    """Runs steps in the directory `home`, with links to the checkout's examples and Makefile."""

    def __init__(self, home):
        super().__init__()
        self.home = home
        for name in ("examples", "Makefile"):
            (home / name).symlink_to(ROOT / name)
        # Replacements in commands, files and expected output: the only deviations from a page.
        self.substitutions = {
            "0.0.0.0": "127.0.0.1",
            "scheduler.example.org": "localhost",
            **{port: self._reserve_port() for port in (":7420", ":7421", ":9090")},
            # The environment of the tests is installed already.
            ".venv": sys.prefix,
            "make run": f"make run VENV={sys.prefix} --old-file={sys.prefix}/.service",
        }
        address = self._apply_substitutions("127.0.0.1:7420")
        self.environment = make_isolated_environment(
            home,
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            CLEW_LISTEN=address,
            CLEW_URL=f"http://{address}",
            KUBECONFIG=None,
            BROWSER="true",
        )
        self.callback(self._stop_supervisors)

    def run_step(self, step):
        if isinstance(step, File):
            (self.home / step.name).write_text(self._apply_substitutions(step.text))
            return
        expected = self._apply_substitutions(step.expected_output)
        timeout = TIMEOUT if re.match(POLLED_COMMANDS, step.text) else 0
        deadline = time.monotonic() + timeout
        while not matches_output(expected, actual := self.run_command(step.text)):
            assert time.monotonic() < deadline, f"$ {step.text}\n{actual}\nExpected:\n{expected}"
            time.sleep(0.5)

    def run_command(self, command):
        """Run `command` in Bash, keep the variables that it exports, and return its output."""
        script = f"set -eo pipefail\n{self._apply_substitutions(command)}\nenv -0 > ~/.environment"
        output_path = self.home / ".output"
        output_path.unlink(missing_ok=True)
        with output_path.open("wb") as output:
            process = subprocess.Popen(
                ["bash", "-c", script],
                cwd=self.home,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(self._kill_process, process)
        ready_messages = [
            text for pattern, text in READY_MESSAGES.items() if re.match(pattern, command)
        ]
        if ready_messages:
            wait_until(
                lambda: ready_messages[0] in output_path.read_text() or process.poll() is not None
            )
            assert process.poll() is None, f"$ {command}\n{output_path.read_text()}"
        else:
            assert process.wait(TIMEOUT) == 0, f"$ {command}\n{output_path.read_text()}"
            variables = (self.home / ".environment").read_text().split("\0")[:-1]
            self.environment = dict(variable.split("=", 1) for variable in variables)
        return output_path.read_text()

    def _apply_substitutions(self, text):
        pattern = "|".join(map(re.escape, self.substitutions))
        return re.sub(pattern, lambda match: self.substitutions[match[0]], text)

    def _reserve_port(self):
        # A bound socket that never listens keeps other tests from being assigned the port.
        port_socket = self.enter_context(socket.socket())
        port_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port_socket.bind(("127.0.0.1", 0))
        return f":{port_socket.getsockname()[1]}"

    def _kill_process(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _stop_supervisors(self):
        for lock in self.home.rglob("keeper.lock"):
            stop_supervisor(lock.parent)

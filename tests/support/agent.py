"""A real `clew agent` process, which a test may kill and restart, and helpers to run jobs on it."""

import fcntl
import os
import select
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from clew.service.wire.agent_protocol import ContainerDescriptor
from tests.support.fork_server import start_process
from tests.support.service import CLEW, TIMEOUT, make_isolated_environment, wait_until


class AgentProcess:
    def __init__(self, service, id, *arguments, token=None, directory=None):
        self.id = id
        self.directory = directory or service.directory / id
        self.directory.mkdir(exist_ok=True)
        self.data = self.directory / "data"
        self.arguments = ["--id", id, "--data", self.data, *arguments]
        self.variables = {"CLEW_URL": service.url, "CLEW_TOKEN": token or service.token}
        self.command = CLEW
        self.startup_output = ""
        self._process = None

    @property
    def stderr(self):
        return (self.directory / "agent.stderr").read_text()

    @property
    def pid(self):
        return self._process.pid

    def start(self, wait=True):
        """Start the agent. With `wait`, return once its node is registered."""
        with (self.directory / "agent.stderr").open("ab") as stderr:
            self._process = start_process(
                [*self.command, "agent", *map(str, self.arguments)],
                make_isolated_environment(self.directory, **self.variables),
                stderr,
            )
        if wait:
            output = self._process.stdout
            ready, _, _ = select.select([output], [], [], TIMEOUT)
            self.startup_output = os.read(output.fileno(), 2**16).decode() if ready else ""
            assert self.startup_output, f"clew agent did not start:\n{self.stderr}"
        return self

    def kill(self):
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            process.stdout.close()

    def close(self):
        self.kill()
        stop_supervisor(self.data)


def get_supervisor_pid(data):
    """Return the pid of the supervisor that has locked the data directory `data`, or None."""
    with suppress(FileNotFoundError), open(Path(data) / "keeper.lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read() or 0)
    return None


def stop_supervisor(data, signal_number=signal.SIGTERM):
    """Signal the supervisor and wait for its exit. On SIGTERM it also stops its containers."""
    if pid := get_supervisor_pid(data):
        with suppress(ProcessLookupError):
            os.kill(pid, signal_number)
        wait_until(lambda: get_supervisor_pid(data) != pid)


@contextmanager
def suspend_process(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def make_work(id="c", user="alice", **fields):
    return ContainerDescriptor(
        id, "app", user, "root.default", **{"resources": {"cpu": 1}, **fields}
    )


def make_shell_request(script, **fields):
    """Return a request for one CPU that runs the shell script `script`."""
    return {"resources": {"cpu": 1}, "command": ["sh", "-c", script], **fields}


def make_wait_script(path):
    """Return shell code that waits up to `TIMEOUT` seconds for `path` to exist."""
    return f"for _ in $(seq {TIMEOUT * 20}); do [ -e {path} ] && break; sleep 0.05; done"


def submit_requests(client, *requests, **fields):
    return client.submit({"requests": list(requests), **fields})


def wait_for_state(client, id, state):
    return wait_until(lambda: (container := client.container(id)).state == state and container)


def read_output(client, id):
    return b"".join(p.data for e in client.output(id) for p in e.pieces).decode()


def run_to_completion(client, *requests, **fields):
    """Submit an application, wait for its end, and return its first container."""
    submission = submit_requests(client, *requests, **fields)
    assert client.wait(submission.id, TIMEOUT).ended_at
    return client.container(submission.containers[0])


def is_alive(pid):
    try:
        return Path(f"/proc/{int(pid)}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False

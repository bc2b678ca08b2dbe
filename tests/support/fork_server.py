"""Starts `clew` processes by forking a preloaded interpreter, which saves their import time.

Each process is a real child of its caller, so signals, exit statuses and /proc work as usual: the
server forks twice, and the caller is a child subreaper while the intermediate process exits. A
forked `clew serve` starts its subprocesses through a fork server of its own.

Set CLEW_TEST_NO_FORK=1 to start every process with exec instead.
"""

import asyncio
import atexit
import ctypes
import gc
import importlib
import io
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_MAX_REQUEST_BYTES = 100_000
# The dynamic loader and the interpreter read these only at exec.
_STARTUP_VARIABLE_PREFIXES = ("LD_", "PYTHON", "LC_", "LANG", "SSL_", "TZ", "FAKETIME")
_NOT_PRELOADED = ("__main__", "lab", "simulation", "testing", "kubernetes")
_LAZILY_IMPORTED = ("alembic.command", "alembic.config", "aiosqlite", "sqlalchemy.dialects.sqlite")


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, pid, stdout=None):
        self.pid, self.stdout = pid, stdout
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            with open(os.pidfd_open(self.pid), "rb", buffering=0) as pidfd:
                poller = select.poll()
                poller.register(pidfd, select.POLLIN)
                if not poller.poll(timeout and timeout * 1000):
                    raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class _AsyncForkedProcess(ForkedProcess):
    """The part of `asyncio.subprocess.Process` that the service uses for its subprocesses."""

    async def connect_streams(self, input_socket, output_socket, limit):
        _, self.stdin = await asyncio.open_connection(sock=input_socket)
        self.stdout, self._output = await asyncio.open_connection(sock=output_socket, limit=limit)
        self._exited = asyncio.Event()
        pidfd = os.pidfd_open(self.pid)
        asyncio.get_running_loop().add_reader(pidfd, self._reap_process, pidfd)

    def _reap_process(self, pidfd):
        asyncio.get_running_loop().remove_reader(pidfd)
        os.close(pidfd)
        self.poll()
        self._exited.set()

    async def communicate(self):
        output = await self.stdout.read()
        await self._exited.wait()
        self._output.close()
        return output, None


class _ForkClient:
    def __init__(self, connection):
        self._connection = connection
        self._lock = threading.Lock()

    def spawn_process(self, command, environment, descriptors, *, new_process_group=False):
        """Start `python -m MODULE ARGUMENTS` with `descriptors` as stdio, and return its pid."""
        request = json.dumps([command, environment, os.getcwd(), _read_umask(), new_process_group])
        prctl = ctypes.CDLL(None).prctl
        with self._lock:
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._connection, [request.encode()], descriptors)
                return int(self._connection.recv(32))
            finally:
                prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def start_process(command, environment, stderr):
    """Start `command` with no input and its output in a pipe, by fork if possible."""
    if not _can_fork(command, environment):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        return subprocess.Popen(command, env=environment, **streams)
    read_end, write_end = os.pipe()
    with open(os.devnull, "rb") as stdin, open(write_end, "wb"):
        descriptors = [stdin.fileno(), write_end, stderr.fileno()]
        pid = _spawn_process(command, environment, descriptors)
    return ForkedProcess(pid, open(read_end, "rb"))


def run_process(command, environment, input, timeout):
    """Like `subprocess.run` with captured text output, by fork if possible."""
    if not _can_fork(command, environment):
        options = {"input": input, "capture_output": True, "text": True, "timeout": timeout}
        return subprocess.run(command, env=environment, **options)
    with (
        tempfile.TemporaryFile("w+") as stdin,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        stdin.write(input)
        stdin.seek(0)
        descriptors = [file.fileno() for file in (stdin, stdout, stderr)]
        process = ForkedProcess(_spawn_process(command, environment, descriptors))
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
            process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def _select_startup_variables(environment):
    items = environment.items()
    return frozenset(item for item in items if item[0].startswith(_STARTUP_VARIABLE_PREFIXES))


def _can_fork(command, environment):
    return (
        sys.platform == "linux"
        and not os.environ.get("CLEW_TEST_NO_FORK")
        and _is_clew_module(command)
        and len(json.dumps([command, environment])) < _MAX_REQUEST_BYTES // 2
        and _select_startup_variables(environment) == _select_startup_variables(os.environ)
    )


def _is_clew_module(command):
    options = [argument for argument in command[1:4] if argument != "-P"]
    return command[0] == sys.executable and options[0] == "-m" and options[1].startswith("clew.")


def _read_umask():
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def _spawn_process(command, environment, descriptors):
    server = _start_server(_select_startup_variables(environment))
    return server.spawn_process(command, environment, descriptors)


@cache
def _start_server(startup_variables):
    client_end, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_end:
        # The padding reserves memory for each child's command line. The server exits at EOF.
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, " " * 4096],
            stdin=server_end,
            stdout=subprocess.DEVNULL,
            env=dict(startup_variables) | {"OPENBLAS_NUM_THREADS": "1"},
        )
    atexit.register(server.wait)
    atexit.register(client_end.shutdown, socket.SHUT_RDWR)
    return _ForkClient(client_end)


def _preload_package(package_name):
    package = importlib.import_module(package_name)
    for module in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if module.name not in _NOT_PRELOADED:
            _preload_package(f"{package_name}.{module.name}")


def _serve_requests(connection):
    """Fork for each request. Only a forked process returns, with its command and descriptors."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        if not request:
            os._exit(0)
        read_end, write_end = os.pipe()
        if not (intermediate_pid := os.fork()):
            if pid := os.fork():
                os.write(write_end, b"%d" % pid)
                os._exit(0)
            os.close(read_end)
            os.close(write_end)
            connection.close()
            return json.loads(request), descriptors
        os.waitpid(intermediate_pid, 0)
        reply = os.read(read_end, 32)
        for descriptor in (read_end, write_end, *descriptors):
            os.close(descriptor)
        connection.send(reply)


def _run_request(request, descriptors):
    command, environment, directory, umask, new_process_group = request
    module, *arguments = command[command.index("-m") + 1 :]
    if arguments[:1] == ["serve"]:
        client_end, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            client_end.close()
            for descriptor in descriptors:
                os.close(descriptor)
            return _run_request(*_serve_requests(server_end))
        server_end.close()
        _redirect_subprocesses(_ForkClient(client_end))
    if new_process_group:
        os.setpgid(0, 0)
    os.chdir(directory)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    _set_command_line(command)
    _set_standard_streams(descriptors)
    sys.argv[1:] = arguments
    sys.modules.pop(module, None)
    return runpy.run_module(module, run_name="__main__", alter_sys=True)


def _set_command_line(command):
    """Overwrite the memory that /proc/PID/cmdline shows, which tests use to find a process."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, size = int(fields[45]), int(fields[46]) - int(fields[45])
    text = b"\0".join(map(os.fsencode, command))[: size - 1]
    ctypes.memmove(start, text.ljust(size, b"\0"), size)


def _set_standard_streams(descriptors):
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(descriptors[number], number)
        os.close(descriptors[number])
        inherited = getattr(sys, name)
        # `write_through` is set by PYTHONUNBUFFERED, which also removes the binary buffer.
        buffering = 0 if number and inherited.write_through else -1
        buffer = open(number, f"{inherited.mode}b", buffering, closefd=False)  # noqa: SIM115
        settings = ("encoding", "errors", "line_buffering", "write_through")
        options = {setting: getattr(inherited, setting) for setting in settings}
        stream = io.TextIOWrapper(buffer, **options)
        stream.mode = inherited.mode
        setattr(sys, name, stream)


def _redirect_subprocesses(client):
    create_with_exec = asyncio.create_subprocess_exec

    async def create_process(*command, **options):
        if not _is_clew_module(command):
            return await create_with_exec(*command, **options)
        input_socket, child_input = socket.socketpair()
        output_socket, child_output = socket.socketpair()
        with child_input, child_output:
            descriptors = [child_input.fileno(), child_output.fileno(), 2]
            pid = client.spawn_process(command, options["env"], descriptors, new_process_group=True)
        process = _AsyncForkedProcess(pid)
        await process.connect_streams(input_socket, output_socket, options["limit"])
        return process

    asyncio.create_subprocess_exec = create_process


if __name__ == "__main__":
    gc.disable()
    for module_name in _LAZILY_IMPORTED:
        importlib.import_module(module_name)
    _preload_package("clew.service")
    gc.freeze()
    gc.enable()
    # Only the duplicate is closed in a forked process, so that no new descriptor gets number 0.
    server_connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _run_request(*_serve_requests(server_connection))

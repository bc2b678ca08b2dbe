"""The agent's connection to its supervisor, which it starts if there is none."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ..common.backoff import Backoff
from ..common.framing import read_frame
from ..wire.agent_protocol import StopCommand
from .supervisor import processes
from .supervisor.messages import (
    LOCK_FILE,
    SOCKET_FILE,
    VERSION,
    Inventory,
    StatusUpdate,
    SupervisorCommand,
    encode_message,
)

logger = logging.getLogger("clew.agent")

LOG_FILE = "keeper.log"

# The timeout is counted in probes rather than seconds, so a stall of the agent itself counts as
# only one miss.
_PROBE_INTERVAL = 0.5
_MAX_MISSED_PROBES = 4
# The threshold for a supervisor that is starting, or is runnable but starved of CPU time.
_MAX_MISSED_PROBES_IF_BUSY = 40
_START_ATTEMPTS = 5
_MIN_START_DELAY, _MAX_START_DELAY = 0.02, 2.0

_OLD_SUPERVISOR_WARNING = (
    "the supervisor is of release 1.0.0 until this node is next idle: it measures no runtime, "
    "and applies no time limit, umask, resource limit or backpressure"
)

_decode = msgspec.msgpack.Decoder(Inventory | StatusUpdate).decode


class SupervisorClient:
    """Sends commands to the supervisor, receives its updates, and probes it for liveness."""

    def __init__(self, directory: Path, was_stalled: bool = False) -> None:
        self._directory = directory
        self._writer: asyncio.StreamWriter | None = None
        self._socket: socket.socket | None = None
        self._reader = asyncio.StreamReader()
        # Every protocol version replies to a `StopCommand` for an unknown container.
        self._probe = StopCommand(f"probe-{secrets.token_hex(16)}", 0)
        self._missed_probes = _MAX_MISSED_PROBES - 1 if was_stalled else 0
        self._is_waiting = True
        self._failed_starts = 0

    async def open(self) -> Inventory:
        """Connect, retrying indefinitely. An idle supervisor of an older version is replaced."""
        backoff = Backoff(_MIN_START_DELAY, _MAX_START_DELAY)
        while True:
            try:
                self._socket = _connect_socket(self._directory)
                connection = self._socket.dup()
                self._reader, self._writer = await asyncio.open_unix_connection(sock=connection)
                inventory = await self._receive_message()
                assert isinstance(inventory, Inventory)
                if inventory.version >= VERSION:
                    return inventory
                if inventory.running:
                    logger.warning(_OLD_SUPERVISOR_WARNING)
                    return inventory
                await self._terminate_supervisor()
            except OSError:
                pass
            self.close()
            self._is_waiting = True
            # An exiting supervisor holds its lock briefly after it closes its socket.
            await asyncio.sleep(backoff.next_delay())
            with suppress(OSError):
                await asyncio.to_thread(_start_supervisor, self._directory)
            self._failed_starts += 1

    async def _terminate_supervisor(self) -> None:
        if supervisor := self._find_process():
            logger.info("replacing the idle supervisor of an earlier release")
            processes.send_signal(supervisor, signal.SIGTERM)
            while True:
                await self._receive_message()

    async def wait_until_stalled(self) -> str:
        """Wait until the supervisor stops responding, and return a description of the problem."""
        while True:
            await asyncio.sleep(_PROBE_INTERVAL)
            self._missed_probes += self._is_waiting
            if self._missed_probes >= _MAX_MISSED_PROBES:
                supervisor = self._find_process()
                is_busy = supervisor is None or supervisor.state == "R"
                if not is_busy or self._missed_probes >= _MAX_MISSED_PROBES_IF_BUSY:
                    pid = f" (pid {supervisor.pid})" if supervisor else ""
                    return f"its supervisor{pid} is not responding"
                if supervisor is None and self._failed_starts > _START_ATTEMPTS:
                    return f"its supervisor does not start: see {self._directory / LOG_FILE}"
            self.send([self._probe])

    def _find_process(self) -> processes.ProcessInfo | None:
        with suppress(OSError, ValueError):
            process = processes.read_process(pid := int((self._directory / LOCK_FILE).read_text()))
            # The lock file outlives the supervisor, and another process may have the pid by now.
            if os.fsencode(self._directory) in processes.read_file(f"/proc/{pid}/cmdline"):
                return process
        return None

    def send(self, commands: Iterable[SupervisorCommand]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(b"".join(map(encode_message, commands)))

    async def receive_update(self) -> StatusUpdate:
        update = await self._receive_message()
        assert isinstance(update, StatusUpdate)
        update.ends = [end for end in update.ends if end.id != self._probe.id]
        return update

    async def _receive_message(self) -> Inventory | StatusUpdate:
        self._is_waiting = True
        try:
            message = _decode(await read_frame(self._reader))
        except asyncio.IncompleteReadError:
            raise ConnectionError("the supervisor has exited") from None
        self._is_waiting, self._missed_probes = False, 0
        return message

    def close(self) -> None:
        """Disconnect. The supervisor then starts no container that is not yet in its journal."""
        if self._socket:
            # Closing the transport takes effect only in a later iteration of the event loop.
            with self._socket, suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        if self._writer:
            self._writer.transport.abort()
        self._socket = self._writer = None


def _connect_socket(directory: Path) -> socket.socket:
    # A Unix socket path is limited to 108 bytes, which the data directory's path may exceed.
    directory_fd = os.open(directory, os.O_PATH)
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.setblocking(False)
            connection.connect(f"/proc/self/fd/{directory_fd}/{SOCKET_FILE}")
        finally:
            os.close(directory_fd)
        return connection.dup()


def _start_supervisor(directory: Path) -> None:
    # A job can read its parent's environment, so pass only the variables that Python needs to
    # start.
    inherited_names = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME")
    (directory / LOG_FILE).touch(0o600)
    with (directory / LOG_FILE).open("ab") as log:
        subprocess.run(
            (sys.executable, "-P", "-X", "utf8", "-m", f"{__package__}.supervisor", directory),
            env={name: os.environ[name] for name in inherited_names if name in os.environ},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            check=False,
        )

"""The supervisor's single-threaded event loop: agent commands, pipes, signals and timers."""

import os
import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from ...common.framing import take_frames
from ...wire.agent_protocol import ExitAcknowledgment, StopCommand
from .clock import get_uptime
from .jobs import JobManager
from .journal import Journal, build_inventory
from .messages import (
    SOCKET_FILE,
    Acknowledge,
    Refuse,
    Spawn,
    StatusUpdate,
    SupervisorCommand,
    encode_message,
)

# Starts are reported this many seconds late, so that a short job's start and end share one commit.
_UPDATE_DELAY = 0.01
# Ends are reported between batches of commands, so that the service can refill the node meanwhile.
_COMMANDS_PER_ITERATION = 8
# Seconds with no agent and no jobs after which the supervisor exits.
_IDLE_TIMEOUT = 2.0
# An iteration that takes this many seconds longer than its timeout was stalled.
_STALL_THRESHOLD = 1.0

_decode = msgspec.msgpack.Decoder(SupervisorCommand).decode


class Supervisor:
    """Serves one agent connection at a time, and drives the `JobManager` from epoll."""

    def __init__(self, directory: Path, listener: socket.socket, journal: Journal) -> None:
        self._socket_path = directory / SOCKET_FILE
        self._socket_inode = self._socket_path.stat().st_ino
        self._listener = listener
        self._journal = journal
        self._poller = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._jobs = JobManager(journal, directory, self, self._is_agent_connected)
        self._agent: socket.socket | None = None
        self._receive_buffer, self._send_buffer = bytearray(), bytearray()
        self._commands: deque[SupervisorCommand] = deque()
        self._update_deadline: float | None = None
        self._last_active_time = self._last_socket_check = time.monotonic()
        self._is_shutting_down = False
        self._signal_pipe, wakeup = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for signal_number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: None)
        self.add_reader(self._signal_pipe, self._handle_signals)
        self.add_reader(listener.fileno(), self._accept_agent)

    def add_reader(self, fd: int, on_readable: Callable[[], object]) -> None:
        self._poller.register(fd, select.EPOLLIN)
        self._handlers[fd] = on_readable

    def remove_reader(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)

    def close_fd(self, fd: int) -> None:
        self.remove_reader(fd)
        os.close(fd)

    def run(self) -> None:
        last_check = get_uptime()
        while self._should_keep_running():
            timeout = self._get_poll_timeout()
            events = self._poller.poll(timeout)
            now = get_uptime()
            if (stall := now - last_check - timeout) > _STALL_THRESHOLD:
                self._jobs.extend_grace_periods(stall)
            last_check = now
            for fd, _ in events:
                if handler := self._handlers.get(fd):
                    handler()
            if not self._is_shutting_down:
                for _ in range(min(len(self._commands), _COMMANDS_PER_ITERATION)):
                    self._execute_command(self._commands.popleft())
            self._jobs.reap_children()
            self._jobs.check_jobs(now)
            self._send_update()

    def _is_agent_connected(self) -> bool:
        """Poll the socket, because the agent may have closed it with commands still unread."""
        if self._agent is None:
            return False
        poller = select.poll()
        poller.register(self._agent, select.POLLRDHUP)
        return not poller.poll(0)

    def _should_keep_running(self) -> bool:
        now = time.monotonic()
        if now > self._last_socket_check + 1:
            self._last_socket_check = now
            if not self._socket_exists():
                # Without the socket, no agent could ever report or stop these jobs.
                self._shut_down("its node's data directory was removed", grace=0)
        if self._jobs.running or (self._agent and not self._is_shutting_down):
            self._last_active_time = now
            return True
        return not self._is_shutting_down and now < self._last_active_time + _IDLE_TIMEOUT

    def _socket_exists(self) -> bool:
        try:
            return self._socket_path.stat().st_ino == self._socket_inode
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def _shut_down(self, reason: str, **grace: float) -> None:
        self._is_shutting_down = True
        self._jobs.abort_all(reason, **grace)

    def _get_poll_timeout(self) -> float:
        if self._commands and not self._is_shutting_down:
            return 0
        if self._send_buffer:
            return _UPDATE_DELAY
        if self._update_deadline is not None:
            return max(0, self._update_deadline - time.monotonic())
        return self._jobs.get_poll_timeout()

    def _handle_signals(self) -> None:
        if signal.SIGTERM in os.read(self._signal_pipe, 4096):
            self._shut_down("its node was shut down")

    def _accept_agent(self) -> None:
        try:
            agent, _ = self._listener.accept()
        except OSError:
            return
        self._disconnect_agent()
        self._agent = agent
        agent.setblocking(False)
        self.add_reader(agent.fileno(), self._receive_commands)
        self._jobs.renew_leases(is_connected=True)
        self._jobs.pending_update, self._update_deadline = StatusUpdate(), None
        self._send_buffer += encode_message(
            build_inventory(self._journal.header, self._journal.entries)
        )

    def _disconnect_agent(self) -> None:
        if self._agent:
            self.close_fd(self._agent.detach())
            self._jobs.renew_leases(is_connected=False)
        self._agent = None
        for buffer in (self._receive_buffer, self._send_buffer, self._commands):
            buffer.clear()

    def _receive_commands(self) -> None:
        assert self._agent
        with suppress(BlockingIOError):
            try:
                data = self._agent.recv(2**16)
                self._receive_buffer += data
                self._commands.extend(map(_decode, take_frames(self._receive_buffer)))
            except (ConnectionError, msgspec.DecodeError):
                data = b""
            if not data:
                self._disconnect_agent()

    def _execute_command(self, command: SupervisorCommand) -> None:
        match command:
            case Spawn():
                self._jobs.start_job(command)
            case Refuse():
                self._jobs.refuse_job(command)
            case StopCommand():
                self._jobs.handle_stop(command)
            case ExitAcknowledgment():
                self._journal.remove_ended(command.ids)
            case Acknowledge():
                self._jobs.acknowledge_output(command)

    def _send_update(self) -> None:
        """Queue the pending update if it is due, and flush as much as the socket accepts."""
        update, now = self._jobs.pending_update, time.monotonic()
        if self._update_deadline is None and (update.started or update.wrote):
            self._update_deadline = now + _UPDATE_DELAY
        if update.ends or (self._update_deadline is not None and self._update_deadline <= now):
            self._jobs.pending_update, self._update_deadline = StatusUpdate(), None
            if self._agent:
                self._send_buffer += encode_message(update)
        if self._agent and self._send_buffer:
            try:
                del self._send_buffer[: self._agent.send(self._send_buffer)]
            except BlockingIOError:
                pass
            except OSError:
                self._disconnect_agent()

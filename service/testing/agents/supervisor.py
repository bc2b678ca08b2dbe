"""A simulated container supervisor, which models a process as a duration and an exit code."""

from collections.abc import Callable

from msgspec import Struct

from ....events.units import SECOND, Instant, to_microseconds
from ...agent.protocol import Outcome
from ...wire.agent_protocol import (
    ContainerDescriptor,
    ContainerExit,
    StartCommand,
    StopCommand,
    StopReason,
)
from ..checker.executions import Execution
from .commands import SimulatedCommand, parse_command

_SIGTERM_EXIT_CODE, _SIGKILL_EXIT_CODE = 143, 137
# The grace period that a new supervisor gives the processes of a killed one.
_ORPHAN_GRACE_PERIOD = 10 * SECOND


class _Process(Struct):
    execution: Execution
    command: SimulatedCommand
    started_at: Instant
    # When `max_runtime` expires, and the grace period that then applies, in microseconds.
    expires_at: Instant | None
    expiry_grace: int
    kill_at: Instant | None = None
    signalled_at: Instant | None = None
    stop_reason: StopReason | None = None
    # Why the node reports the container as lost, if it does.
    loss_message: str | None = None

    def get_exit(self) -> tuple[Instant, int]:
        """Return the exit time and exit code, given the signals received so far."""
        exits = [(self.started_at + self.command.duration, self.command.exit_code)]
        if self.signalled_at is not None and not self.command.ignores_sigterm:
            exits.append((self.signalled_at, _SIGTERM_EXIT_CODE))
        if self.kill_at is not None:
            exits.append((self.kill_at, _SIGKILL_EXIT_CODE))
        return min(exits, key=lambda exit: exit[0])

    def send_sigterm(self, now: Instant, grace: int, reason: StopReason | None) -> None:
        """Send SIGTERM unless it was already sent, and schedule SIGKILL within `grace`."""
        if self.signalled_at is None:
            self.signalled_at, self.stop_reason, self.expires_at = now, reason, None
        self.kill_at = min(self.kill_at or now + grace, now + grace)


class SimulatedSupervisor:
    """Runs the processes of one node. `on_start` is called for each execution that starts."""

    def __init__(self, on_start: Callable[[Execution, Instant], None]) -> None:
        self._on_start = on_start
        self.is_stalled = False
        # The journal: every container until the service acknowledges its outcome, and the outcomes
        # of those that have ended.
        self.containers: dict[str, ContainerDescriptor] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.processes: dict[str, _Process] = {}

    def get_next_deadline(self) -> Instant | None:
        if self.is_stalled or not self.processes:
            return None
        return min(
            min(process.get_exit()[0], process.expires_at or 2**63)
            for process in self.processes.values()
        )

    def start_process(
        self, start_command: StartCommand, execution: Execution, now: Instant
    ) -> None:
        expires_at = (
            now + to_microseconds(start_command.max_runtime) if start_command.max_runtime else None
        )
        command = parse_command(start_command.command)
        self.containers[start_command.work.id] = start_command.work
        self.processes[start_command.work.id] = _Process(
            execution, command, now, expires_at, to_microseconds(start_command.grace)
        )
        self._on_start(execution, now)

    def stop_process(self, stop_command: StopCommand, now: Instant) -> None:
        process = self.processes.get(stop_command.id)
        # The node's own `max_runtime` timer takes precedence over the service's stop command.
        is_enforced_locally = process and stop_command.reason == "expired" and process.expires_at
        if process and process.get_exit()[0] > now and not is_enforced_locally:
            process.send_sigterm(now, to_microseconds(stop_command.grace), stop_command.reason)

    def discard_outcomes(self, ids: list[str]) -> None:
        for id in ids:
            if self.outcomes.pop(id, None):
                del self.containers[id]

    def restart_after_kill(self, now: Instant) -> None:
        """Simulate a restart after kill -9.

        Only a parent process can read an exit status, so every running container is lost.
        """
        self.is_stalled = False
        for process in self.processes.values():
            process.loss_message = "the supervisor of its node was killed"
            process.send_sigterm(now, _ORPHAN_GRACE_PERIOD, None)

    def reap_processes(self, now: Instant) -> list[Outcome]:
        """Enforce each `max_runtime`, and return the outcomes of the processes that have exited."""
        outcomes: list[Outcome] = []
        if self.is_stalled:
            return outcomes
        for id, process in list(self.processes.items()):
            if (process.expires_at or now + 1) <= now < process.get_exit()[0]:
                process.send_sigterm(now, process.expiry_grace, "expired")
            if process.get_exit()[0] <= now:
                del self.processes[id]
                self.outcomes[id] = _finish_process(process)
                outcomes.append(self.outcomes[id])
        return outcomes


def _finish_process(process: _Process) -> Outcome:
    execution, (ended_at, exit_code) = process.execution, process.get_exit()
    end = ContainerExit(execution.id, runtime=(ended_at - process.started_at) / SECOND)
    execution.ended_at = ended_at
    execution.is_preempted |= process.stop_reason == "preempted"
    if process.loss_message:
        end.message, end.lost = process.loss_message, True
    else:
        end.exit_code, end.stop_reason = exit_code, process.stop_reason
        end.signalled = process.signalled_at is not None
        execution.exit_code = None if end.signalled else exit_code
    return Outcome(end, ended_at / SECOND)

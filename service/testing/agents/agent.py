"""A simulated agent: a state machine around the `ProtocolState` that the real agent uses."""

from ....events.specs import AgentInfo
from ....events.units import SECOND, Instant, to_microseconds
from ...agent.protocol import Outcome, ProtocolState, build_never_started_outcome
from ...scheduling.timers import get_earliest
from ...wire import agent_protocol
from ...wire.agent_protocol import AgentCommand, AgentMessage, ContainerExit, StatusReport
from ...wire.quantities import parse_duration
from ...wire.requests import NodeSpec
from ..checker.executions import Execution, ExecutionChecker
from .connection import SimulatedConnection
from .supervisor import SimulatedSupervisor

# An agent backs off after this many connections at one instant.
_MAX_IMMEDIATE_CONNECTIONS = 4
_BACKOFF = 4 * SECOND
_SUPERVISOR_TIMEOUT = 2 * SECOND
_UNRESPONSIVE = "its supervisor does not respond"


class SimulatedAgent:
    """The agent of one node. `spec.heartbeat_timeout` must be set.

    Every `now` parameter is true time, which clock steps of the service do not affect.
    """

    def __init__(self, spec: NodeSpec, checker: ExecutionChecker, now: Instant) -> None:
        self.spec = spec
        self.supervisor = SimulatedSupervisor(checker.record_start)
        self.heartbeat_timeout = to_microseconds(parse_duration(spec.heartbeat_timeout or 0, ""))
        self.last_sent_at = now
        self.connection: SimulatedConnection | None = None
        self.is_admitted = False
        # The service rejected it with a status below 500, for example for a removed partition.
        self.is_rejected = False
        # False while the agent process is stalled or killed.
        self.is_running = True
        self._checker = checker
        self._agent_info = AgentInfo(host=spec.id, seat=spec.id, journal=f"journal-{spec.id}")
        self._protocol = ProtocolState()
        self._heartbeat_interval = to_microseconds(
            agent_protocol.compute_heartbeat_interval(self.heartbeat_timeout / SECOND)
        )
        self._next_heartbeat_at = now
        self._connect_at, self._connection_count = now, 0
        # When the agent detects a stalled supervisor, and the problem that this connection's
        # `Hello` reported.
        self._problem_at: Instant | None = None
        self._problem: str | None = None
        # The execution of each start command that is sent but not yet handled, by `id(command)`.
        self._dispatched_executions: dict[int, Execution] = {}
        self._unreported_outcomes: list[Outcome] = []

    @property
    def is_settled(self) -> bool:
        """Whether the node is healthy and the service has acknowledged all its outcomes."""
        supervisor = self.supervisor
        is_healthy = self.is_running and self.is_admitted and not supervisor.is_stalled
        return is_healthy and not supervisor.outcomes

    def get_next_deadline(self, now: Instant) -> Instant | None:
        deadline = self.supervisor.get_next_deadline()
        if not self.is_running:
            return deadline
        if self.connection is None:
            return get_earliest(deadline, self._connect_at if self._connect_at > now else None)
        problem_at = None if self._problem else self._problem_at
        return get_earliest(
            deadline, problem_at, self._next_heartbeat_at if self.is_admitted else None
        )

    def kill_agent(self) -> None:
        self.is_running = False
        self._close_connection()

    def stall_supervisor(self, now: Instant) -> None:
        self.supervisor.is_stalled = True
        self._problem_at = self._problem_at or now + _SUPERVISOR_TIMEOUT

    def kill_supervisor(self, now: Instant) -> None:
        self.supervisor.restart_after_kill(now)
        self._problem_at = None
        self._close_connection()

    def recover_processes(self) -> None:
        """Resume the stalled processes, and restart the agent if it was killed."""
        if self.supervisor.is_stalled:
            self._close_connection()
        self.is_running, self.supervisor.is_stalled, self._problem_at = True, False, None

    def reset_backoff(self, now: Instant) -> None:
        self._connect_at, self._connection_count = now, 0

    def open_connection(self, now: Instant) -> SimulatedConnection | None:
        """Open a connection and send `Hello`. Return None if connected, down or backing off."""
        if self.connection or not self.is_running or now < self._connect_at:
            return None
        self._connection_count = self._connection_count + 1 if now == self._connect_at else 1
        self._connect_at = now
        if self._connection_count == _MAX_IMMEDIATE_CONNECTIONS:
            self._connect_at, self._connection_count = now + _BACKOFF, 0
        self._problem = _UNRESPONSIVE if (self._problem_at or now + 1) <= now else None
        self._protocol.begin_connection(
            self.supervisor.containers.values(), self.supervisor.outcomes.values()
        )
        self.connection = SimulatedConnection(self._observe_command)
        self._send_hello(now)
        return self.connection

    def process_events(self, now: Instant) -> bool:
        """Process the exits, commands and timers due at `now`. Return whether there were any."""
        outcomes, connection = self.supervisor.reap_processes(now), self.connection
        if connection is None:
            return False
        self._protocol.record_outcomes(outcomes)
        if not self.is_running:
            # The supervisor's notifications stay buffered in its socket until the agent resumes.
            self._unreported_outcomes += outcomes
            return False
        outcomes, self._unreported_outcomes = [*self._unreported_outcomes, *outcomes], []
        has_work = bool(outcomes or connection.unread_commands or connection.is_closed)
        if self.is_admitted:
            self._report_outcomes(outcomes, now)
        while self.connection and connection.unread_commands:
            self._handle_command(connection.unread_commands.popleft(), now)
        if connection.is_closed:
            self._close_connection()
        elif not self._problem and (self._problem_at or now + 1) <= now:
            self._send_message(StatusReport(problem=_UNRESPONSIVE), now)
            self._close_connection()
            return True
        elif self.is_admitted and self._next_heartbeat_at <= now:
            self._next_heartbeat_at = now + self._heartbeat_interval
            self._send_message(agent_protocol.HeartbeatMessage(), now)
            return True
        return has_work

    def _observe_command(self, command: AgentCommand) -> None:
        """Pass `command` to the execution checker when it is sent, even if it is never read."""
        node, checker = self.spec.id, self._checker
        if isinstance(command, agent_protocol.StartCommand):
            execution = checker.record_start_command(node, command.work.id, command.max_runtime)
            self._dispatched_executions[id(command)] = execution
        elif isinstance(command, agent_protocol.StopCommand):
            checker.check_stop_command(node, command.id)
        elif isinstance(command, agent_protocol.Welcome) and command.recall is None:
            checker.record_admission(node)

    def _handle_command(self, command: AgentCommand, now: Instant) -> None:
        protocol, supervisor = self._protocol, self.supervisor
        match command:
            case agent_protocol.Welcome() if protocol.accept_welcome(command):
                self.is_admitted, self.is_rejected = True, False
                self._next_heartbeat_at = now + self._heartbeat_interval
                self._send_message(
                    protocol.build_first_report(supervisor.processes, now / SECOND), now
                )
            case agent_protocol.Welcome():
                self._send_hello(now, command)
            case agent_protocol.ErrorMessage():
                self.is_rejected = command.status < 500
                self._close_connection()
            case agent_protocol.StartCommand() if protocol.accept_command(command):
                self._start_container(command, self._dispatched_executions.pop(id(command)), now)
            case agent_protocol.StopCommand() if (
                protocol.accept_command(command) and not supervisor.is_stalled
            ):
                supervisor.stop_process(command, now)
                if command.id not in supervisor.containers:
                    end = ContainerExit(
                        command.id, signalled=True, runtime=0, stop_reason=command.reason
                    )
                    self._report_outcomes([Outcome(end, now / SECOND)], now)
            case agent_protocol.ExitAcknowledgment() if protocol.accept_command(command):
                protocol.retain_outcomes(command, now / SECOND)
                if not supervisor.is_stalled:
                    supervisor.discard_outcomes(command.ids)
            case _:
                pass

    def _start_container(
        self, command: agent_protocol.StartCommand, execution: Execution, now: Instant
    ) -> None:
        if command.work.id in self.supervisor.containers:
            return
        if self._problem:
            outcome = build_never_started_outcome(command.work.id, self._problem, now / SECOND)
            self._protocol.record_outcomes([outcome])
            self._report_outcomes([outcome], now)
        elif not self.supervisor.is_stalled:
            self.supervisor.start_process(command, execution, now)
            self._send_message(StatusReport([command.work.id]), now)

    def _report_outcomes(self, outcomes: list[Outcome], now: Instant) -> None:
        if outcomes:
            self._send_message(
                StatusReport(ends=[outcome.build_end(now / SECOND) for outcome in outcomes]), now
            )

    def _send_hello(self, now: Instant, recall: agent_protocol.Welcome | None = None) -> None:
        hello = self._protocol.build_hello(
            self.spec, self._agent_info, now / SECOND, problem=self._problem, recall=recall
        )
        self._send_message(hello, now)

    def _send_message(self, message: AgentMessage, now: Instant) -> None:
        if self.connection and not self.connection.is_closed:
            self.last_sent_at = now
            self.connection.send_to_service(message)

    def _close_connection(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self.is_admitted = None, False
        self._unreported_outcomes, self._dispatched_executions = [], {}

"""Synchronizes each connected agent with the log. A command is sent only after its commit."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from ....events import event_types
from ....events.log import StoreError
from ....events.log_reader import read_commit_hash
from ....events.records import Record
from ....events.units import SECOND
from ...engine.commands.agents import RecordNodeReport
from ...engine.commands.reconciliation import ReconcileNode
from ...engine.commands.recovery import ReportMissingCommit
from ...engine.commands.transaction import Caller
from ...engine.state_reader import StateReader
from ...wire import agent_protocol
from ...wire.agent_protocol import Hello, LogHead, StartCommand, StatusReport
from ...wire.errors import ClewError, ConflictError, InvalidError, UnavailableError
from .disconnect_monitor import DisconnectMonitor
from .session import AgentConnection, AgentSession
from .start_command import GangRankCache

# Authenticates the connection's token again. It raises once the token is no longer valid.
Authenticator = Callable[[], Caller]

_COMMAND_TRIGGER_EVENTS = (
    event_types.ContainerAllocated,
    event_types.ContainerPreempting,
    event_types.ContainerStopping,
)
# Seconds: the timeout for `Hello` and for a send, and the minimum idle timeout.
_CONNECTION_TIMEOUT = 60.0
_COMMANDS_PER_MESSAGE = 16
_MAX_CACHED_ENVIRONMENTS = 256


class AgentSessionManager:
    """Owns the session of each connected agent, by node id."""

    def __init__(self, engine: StateReader) -> None:
        self._engine = engine
        self._sessions: dict[str, tuple[AgentSession, Authenticator]] = {}
        # Nodes that may need commands once the state is durable.
        self._dirty_nodes: set[str] = set()
        # Recently loaded environments, by application and key. As in the store, they are deleted
        # when the application ends.
        self._environment_cache: dict[str, dict[str, dict[str, str]]] = {}
        self._disconnect_monitor = DisconnectMonitor(engine, self._sessions.__contains__)
        self._has_started = False
        engine.commit_listeners.append(self._on_commit)

    def get_session(self, node_id: str) -> AgentSession | None:
        """Return the node's session, or None unless it is reconciled and open."""
        session, _ = self._sessions.get(node_id, (None, None))
        return session if session and session.orphans and not session.close_error else None

    def close(self) -> None:
        self._disconnect_monitor.close()
        for session, _ in self._sessions.values():
            session.close(UnavailableError("the service is shutting down"))

    async def serve_connection(
        self, node_id: str, connection: AgentConnection, authenticate: Authenticator
    ) -> None:
        """Serve one connection until it closes: handshake, reconciliation, then commands."""
        with suppress(OSError):
            try:
                hello = await _receive_hello(node_id, connection)
                caller = replace(authenticate(), node=node_id)
                self._check_instance_id(hello)
                hello, recalled_ids = await self._recall_outcomes(hello, connection, caller)
                await self._run_session(hello, recalled_ids, connection, authenticate)
            except ClewError as error:
                async with asyncio.timeout(1):
                    await connection.send_message(
                        [agent_protocol.ErrorMessage(error.status, error.detail)]
                    )

    def _check_instance_id(self, hello: Hello) -> None:
        """Reject `hello` if a different agent instance is connected as the same node."""
        node_id = hello.node.id
        if (
            node_id in self._sessions
            and self._sessions[node_id][0].instance_id != hello.runner.seat
        ):
            raise ConflictError(f"node {node_id} has another agent: give this one an --id")

    def _get_log_head(self) -> LogHead:
        """Return the durable head. Call it only while the state's incarnation is durable too."""
        cluster, head = self._engine.cluster, self._engine.head
        return LogHead(cluster.log_id, cluster.incarnation, head.position, head.hash)

    async def _recall_outcomes(
        self, hello: Hello, connection: AgentConnection, caller: Caller
    ) -> tuple[Hello, list[str]]:
        """If the node has acted on a commit that the log lacks, fetch the outcomes it lacks too.

        Return the `Hello` to reconcile with, and the ids of the outcomes that were recalled.
        """
        engine, head, node_id = self._engine, hello.log_head, hello.node.id
        if head is None or head.log_id != engine.cluster.log_id:
            return hello, []
        try:
            if await read_commit_hash(engine.storage.log, head.position) == head.hash:
                return hello, []
        except StoreError as error:
            raise UnavailableError(str(error)) from None
        recall, _ = await engine.enqueue_command(
            ReportMissingCommit(node_id, head.incarnation), caller
        )
        await connection.send_message([agent_protocol.Welcome(self._get_log_head(), recall=recall)])
        unacknowledged = {descriptor.id for descriptor in (*hello.running, *hello.ended)}
        hello = await _receive_hello(node_id, connection)
        return hello, [
            descriptor.id for descriptor in hello.ended if descriptor.id not in unacknowledged
        ]

    async def _run_session(
        self,
        hello: Hello,
        recalled_ids: list[str],
        connection: AgentConnection,
        authenticate: Authenticator,
    ) -> None:
        """Replace the node's earlier session, reconcile, and exchange messages until closed."""
        engine, session = self._engine, AgentSession(hello)
        caller = replace(authenticate(), node=session.node_id)
        self._check_instance_id(hello)
        if previous := self._sessions.get(session.node_id):
            previous[0].close(UnavailableError("a new connection from the agent replaced this one"))
        self._sessions[session.node_id] = session, authenticate
        try:
            orphans, _ = await engine.enqueue_command(
                ReconcileNode(hello, engine.clock.now()), caller
            )
            session.is_paused, _ = await engine.read_state(
                lambda cluster: cluster.paused_at is not None
            )
            session.orphans = orphans
            self._disconnect_monitor.stop_tracking(session.node_id)
            session.enqueue_command(agent_protocol.Welcome(self._get_log_head(), session.is_paused))
            self._acknowledge_exits(session, recalled_ids)
            self._sync_node(session.node_id)
            receive_task = asyncio.create_task(
                self._receive_messages(session, connection, caller, authenticate)
            )
            try:
                await self._send_outbox(session, connection)
            finally:
                receive_task.cancel()
        finally:
            session.close(ConnectionError())
            if self._sessions.get(session.node_id, (None,))[0] is session:
                del self._sessions[session.node_id]
                self._disconnect_monitor.record_disconnect(
                    session.node_id, self._engine.clock.now()
                )

    async def _receive_messages(
        self,
        session: AgentSession,
        connection: AgentConnection,
        caller: Caller,
        authenticate: Authenticator,
    ) -> None:
        engine, loop = self._engine, asyncio.get_running_loop()
        node = engine.cluster.nodes.get(session.node_id)
        timeout = (node and node.spec.heartbeat_timeout) or agent_protocol.DEFAULT_HEARTBEAT_TIMEOUT
        idle_timeout = max(
            _CONNECTION_TIMEOUT,
            agent_protocol.HEARTBEAT_MISS_THRESHOLD
            * agent_protocol.compute_heartbeat_interval(timeout),
        )

        def check_idle_timeout() -> None:
            nonlocal watchdog
            if (remaining := last_message_at + idle_timeout - loop.time()) > 0:
                watchdog = loop.call_later(remaining + 1, check_idle_timeout)
            else:
                session.close(ConnectionError(f"no message from the agent for {idle_timeout:g} s"))

        last_message_at, watchdog = loop.time(), loop.call_later(idle_timeout, check_idle_timeout)
        try:
            while not session.close_error:
                message = await connection.receive_message()
                last_message_at = loop.time()
                authenticate()
                if engine.is_serving and not engine.record_heartbeat(session.node_id):
                    raise UnavailableError(f"node {session.node_id} was lost or removed")
                match message:
                    case StatusReport():
                        self._submit_report(session, message, caller)
                    case agent_protocol.OutputResponse():
                        session.complete_read(message.call, message.excerpts)
                    case agent_protocol.HeartbeatMessage():
                        session.enqueue_command(message)
                        # Stop commands are resent on each heartbeat until the exit is reported.
                        session.stop_deadlines.clear()
                        self._sync_node(session.node_id)
        except Exception as error:
            session.close(error)
        finally:
            watchdog.cancel()

    def _submit_report(self, session: AgentSession, report: StatusReport, caller: Caller) -> None:
        assert session.orphans
        orphans = session.orphans.ids
        command = RecordNodeReport(
            session.node_id,
            [id for id in report.started if id not in orphans],
            [container_exit for container_exit in report.ends if container_exit.id not in orphans],
            [container_exit for container_exit in report.ends if container_exit.id in orphans],
            self._find_drain_reason(session, report),
            report.problem,
            self._engine.clock.now(),
            [session.orphans.running[e.id] for e in report.ends if e.id in session.orphans.running],
        )
        if report.started or report.ends or report.problem is not None:
            # Not awaited, so that later reports can share its commit.
            future = self._engine.enqueue_command(command, caller)
            ended_ids = [container_exit.id for container_exit in report.ends]
            future.add_done_callback(partial(self._on_report_committed, session, ended_ids))

    def _find_drain_reason(self, session: AgentSession, report: StatusReport) -> str | None:
        """Count the launch failures in `report`. Return why the node must be drained, or None."""
        failed = {
            container_exit.id: container_exit
            for container_exit in report.ends
            if container_exit.blame
        }
        if any(id not in failed for id in report.started):
            session.launch_failures.reset_counts()
        drain_reason = None
        for id, container_exit in failed.items():
            if container := self._engine.cluster.containers.get(id):
                user = container.request.application.spec.user
                if reason := session.launch_failures.record_failure(container_exit, user):
                    drain_reason = reason
        return drain_reason

    def _on_report_committed(
        self, session: AgentSession, ended_ids: list[str], future: asyncio.Future[Any]
    ) -> None:
        if error := future.exception():
            # The agent sends the same report again on its next connection.
            session.close(UnavailableError(str(error)))
        else:
            self._acknowledge_exits(session, ended_ids)

    def _acknowledge_exits(self, session: AgentSession, ids: list[str]) -> None:
        # A paused log may be a copy that is discarded, so the node must report these exits again.
        if ids and session.orphans and self._can_send_commands(session):
            freed_an_id = not session.orphans.ids.isdisjoint(ids)
            session.forget_containers(ids)
            session.enqueue_command(agent_protocol.ExitAcknowledgment(ids, self._get_log_head()))
            if freed_an_id:
                self._sync_node(session.node_id)

    def _can_send_commands(self, session: AgentSession) -> bool:
        return not session.is_paused and self._engine.cluster.paused_at is None

    async def _send_outbox(self, session: AgentSession, connection: AgentConnection) -> None:
        while True:
            await session.wakeup.wait()
            if session.close_error:
                raise session.close_error
            session.wakeup.clear()
            commands, session.outbox = session.outbox, []
            pending_environments, session.pending_environments = session.pending_environments, []
            for command, key in pending_environments:
                command.environment = await self._load_environment(command, key)
            async with asyncio.timeout(_CONNECTION_TIMEOUT):
                for start in range(0, len(commands), _COMMANDS_PER_MESSAGE):
                    await connection.send_message(commands[start : start + _COMMANDS_PER_MESSAGE])

    async def _load_environment(self, command: StartCommand, key: str) -> dict[str, str] | None:
        application, cache = command.work.application, self._environment_cache
        if key in cache.get(application, ()):
            return cache[application][key]
        try:
            values = (await self._engine.storage.log.read_environments([key])).get(key)
        except StoreError as error:
            raise UnavailableError(str(error)) from None
        if values and command.count > 1 and application in self._engine.cluster.applications:
            if sum(map(len, cache.values())) >= _MAX_CACHED_ENVIRONMENTS:
                del cache[next(iter(cache))]
            cache.setdefault(application, {})[key] = values
        return values

    def _on_commit(self, records: list[Record], commit_seconds: float) -> None:
        # Each of these is first in its commit, except that a clock step at startup precedes
        # `ServiceStarted`.
        for record in records[:2]:
            if isinstance(record.event, event_types.ClockStepped):
                self._disconnect_monitor.shift_times(record.event.offset)
            elif self._engine.is_writer and isinstance(record.event, event_types.ServiceStarted):
                if not self._has_started:
                    for node_id in self._engine.cluster.nodes.keys() - self._sessions.keys():
                        self._disconnect_monitor.record_disconnect(node_id, record.at)
                self._has_started = True
        if not (self._sessions or self._environment_cache):
            return
        for record in records:
            event = record.event
            if isinstance(event, _COMMAND_TRIGGER_EVENTS):
                self._dirty_nodes.update(event.nodes)
            elif isinstance(event, event_types.ApplicationEnded):
                self._environment_cache.pop(event.application, None)
            elif isinstance(event, event_types.NodeLost | event_types.NodeRemoved):
                if session := self.get_session(event.node):
                    session.close(UnavailableError(f"node {event.node} was lost or removed"))
            elif isinstance(event, event_types.ServicePaused | event_types.ServiceResumed):
                self._reconnect_agents()
            elif isinstance(event, event_types.TokenRevoked):
                for session, authenticate in self._sessions.values():
                    _close_if_unauthenticated(session, authenticate)
        self._sync_dirty_nodes()

    def _reconnect_agents(self) -> None:
        """Close each reconciled session, so that its agent reconnects and gets the pause state."""
        state = "resumed" if self._engine.cluster.paused_at is None else "paused"
        for session, _ in self._sessions.values():
            if session.orphans:
                session.close(UnavailableError(f"the service has {state}"))

    def _sync_node(self, node_id: str) -> None:
        """Enqueue the node's due commands now, or after the commit that is in progress."""
        self._dirty_nodes.add(node_id)
        engine = self._engine
        # Otherwise a commit is in progress, and `_on_commit` synchronizes the node.
        if engine.is_serving and engine.durable_position == engine.cluster.position:
            self._sync_dirty_nodes()

    def _sync_dirty_nodes(self) -> None:
        dirty_nodes, self._dirty_nodes = self._dirty_nodes, set()
        nodes, now = self._engine.cluster.nodes, self._engine.clock.now()
        gang_cache: GangRankCache = {}
        for id in dirty_nodes:
            if (
                (session := self.get_session(id))
                and (node := nodes.get(id))
                and self._can_send_commands(session)
            ):
                # A session whose token has expired must get no more commands or environments.
                if node.containers:
                    _close_if_unauthenticated(*self._sessions[id])
                if next_due_at := session.enqueue_due_commands(
                    node, now, gang_cache, self._get_log_head()
                ):
                    asyncio.get_running_loop().call_later(
                        (next_due_at - now) / SECOND, self._sync_node, id
                    )


async def _receive_hello(node_id: str, connection: AgentConnection) -> Hello:
    async with asyncio.timeout(_CONNECTION_TIMEOUT):
        hello = await connection.receive_message()
    if not (isinstance(hello, Hello) and hello.node.id == node_id):
        raise InvalidError(f"the first message must be a Hello from node {node_id}")
    return hello


def _close_if_unauthenticated(session: AgentSession, authenticate: Authenticator) -> None:
    try:
        authenticate()
    except ClewError as error:
        session.close(error)

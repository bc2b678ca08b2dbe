"""One connection to the service, paired with one to the supervisor.

A session starts by sending the supervisor's inventory, so the same reconciliation follows a restart
of the service, the agent or the supervisor. If the supervisor does not respond, the inventory is
read from its journal, the node starts no containers, and the session ends as soon as the supervisor
responds.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from ...events.specs import AgentInfo
from ..wire import agent_protocol
from ..wire.agent_protocol import AgentCommand, AgentMessage
from ..wire.errors import ClewError, UnavailableError
from ..wire.requests import NodeSpec
from .disk import describe_write_error, find_disk_problem
from .gpus import GpuMap, NoFreeGpuError
from .launch import Launcher
from .log_store import LogStore
from .protocol import Outcome, RetainedOutcome, build_never_started_outcome
from .state_file import StateFile
from .supervisor import processes
from .supervisor.clock import get_uptime, read_boot_id
from .supervisor.journal import JournalEntry, build_inventory, load_journal
from .supervisor.messages import (
    JOURNAL_FILE,
    VERSION,
    Acknowledge,
    Inventory,
    Refuse,
    StatusUpdate,
    SupervisorCommand,
)
from .supervisor_client import SupervisorClient
from .task_group import FailFastTaskGroup

logger = logging.getLogger("clew.agent")

# Polling intervals in seconds: for disk problems, and for exits during a supervisor stall.
_DISK_INTERVAL, _EXIT_INTERVAL = 1.0, 0.25

_ContainerCommand = (
    agent_protocol.StartCommand | agent_protocol.StopCommand | agent_protocol.ExitAcknowledgment
)


class Channel(Protocol):
    """A connection to the service. Either method raises `OSError` once it is lost."""

    async def send_message(self, message: AgentMessage, /) -> None: ...

    async def receive_message(self) -> list[AgentCommand]: ...


class SupervisorChangedError(Exception):
    """The supervisor has stalled, recovered or become replaceable, so a new session must begin."""


@dataclass
class NodeContext:
    """The node's state that is shared by successive sessions."""

    directory: Path
    spec: NodeSpec
    # Its `journal` is filled in for each session.
    agent_info: AgentInfo
    launcher: Launcher
    gpu_map: GpuMap
    state_file: StateFile
    log_store: LogStore
    heartbeat_interval: float
    is_supervisor_stalled: bool = False
    # The uptimes at which containers were seen to have exited while the supervisor was stalled.
    exit_times: dict[str, float] = field(default_factory=dict)
    logged_problem: str | None = None


class ServiceSession:
    """Executes the service's commands and reports container starts, exits and node problems."""

    def __init__(self, node: NodeContext, channel: Channel) -> None:
        self._node, self._channel = node, channel
        self._state = node.state_file.state
        self._supervisor = SupervisorClient(node.directory, node.is_supervisor_stalled)
        self._tasks = FailFastTaskGroup()
        self._supervisor_version = VERSION
        self._supervisor_problem: str | None = None
        self._disk_problem: str | None = None
        self._reported_problem: str | None = None
        # A service of release 1.0.0 ignores `problem`, and would immediately reassign a refused
        # container to this node.
        self._service_handles_problems = False

    async def run(self, on_admission: Callable[[agent_protocol.Welcome], None]) -> None:
        """Serve until the session fails, and raise that error."""
        with ExitStack() as stack:
            stack.enter_context(closing(self._supervisor))
            stack.enter_context(closing(self._tasks))
            connect_task = asyncio.create_task(self._supervisor.open())
            stall_task = asyncio.create_task(self._supervisor.wait_until_stalled())
            stack.callback(connect_task.cancel)
            stack.callback(stall_task.cancel)
            await asyncio.wait([connect_task, stall_task], return_when=asyncio.FIRST_COMPLETED)
            self._node.is_supervisor_stalled = stall_task.done()
            if stall_task.done():
                self._supervisor_problem = stall_task.result()
                header, entries = load_journal(self._node.directory / JOURNAL_FILE, read_boot_id())
                inventory = build_inventory(header, entries)
                launched = [entry for entry in entries.values() if entry.pid and not entry.end]
                started = [entry.work.id for entry in launched]
                self._tasks.start_task(self._watch_exits(launched, connect_task))
            else:
                inventory = connect_task.result()
                started = [work.id for work in inventory.running]
            welcome, commands = await self._perform_handshake(inventory)
            await self._channel.send_message(self._state.build_first_report(started, get_uptime()))
            on_admission(welcome)
            if not self._supervisor_problem:
                self._tasks.start_task(self._forward_status_updates())
                self._tasks.start_task(self._report_stall(stall_task))
            self._tasks.start_task(self._receive_commands(commands))
            self._tasks.start_task(self._send_heartbeats())
            self._tasks.start_task(self._watch_disk())
            self._tasks.start_task(self._node.log_store.prune_periodically())
            await self._tasks.failure

    async def _perform_handshake(
        self, inventory: Inventory
    ) -> tuple[agent_protocol.Welcome, list[AgentCommand]]:
        """Send `Hello` until the node is admitted. Return the `Welcome` and any later commands."""
        node, state = self._node, self._state
        self._supervisor_version = inventory.version
        outcomes = self._build_outcomes(inventory)
        state.begin_connection([*inventory.running, *inventory.ended], outcomes)
        self._disk_problem = find_disk_problem(node.directory, probe_write=True)
        self._reported_problem = problem = self._log_problem()
        agent_info, recall = replace(node.agent_info, journal=inventory.journal), None
        commands: list[AgentCommand] = []
        while True:
            hello = state.build_hello(
                node.spec, agent_info, get_uptime(), problem=problem, recall=recall
            )
            await self._channel.send_message(hello)
            welcome = None
            while welcome is None:
                while not commands:
                    commands = await self._channel.receive_message()
                message = commands.pop(0)
                if isinstance(message, agent_protocol.ErrorMessage):
                    raise _build_service_error(message)
                if isinstance(message, agent_protocol.Welcome):
                    welcome = message
            if state.accept_welcome(welcome):
                self._service_handles_problems = welcome.log_head is not None
                return welcome, commands
            recall = welcome

    def _build_outcomes(self, update: Inventory | StatusUpdate) -> list[Outcome]:
        """Convert the ends in `update`, correcting the end times of exits during a stall."""
        outcomes: list[Outcome] = []
        for end in update.ends:
            end_time, size = update.end_times.get(end.id), update.output_sizes.get(end.id)
            exit_time = self._node.exit_times.get(end.id)
            if exit_time and end_time and end.runtime and exit_time < end_time:
                end.runtime = max(0.0, end.runtime - (end_time - exit_time))
                end_time = exit_time
            if size is None:
                size = self._node.log_store.measure_output(end.id)
            outcomes.append(Outcome(end, end_time, size))
        return outcomes

    async def _receive_commands(self, commands: list[AgentCommand]) -> None:
        while True:
            await self._execute_commands(commands)
            commands = await self._channel.receive_message()

    async def _execute_commands(self, messages: list[AgentCommand]) -> None:
        """Apply `messages` to the protocol state, persist it, then dispatch the commands."""
        commands: list[_ContainerCommand] = []
        retained: list[RetainedOutcome] = []
        for message in messages:
            if isinstance(message, agent_protocol.ErrorMessage):
                raise _build_service_error(message)
            if isinstance(message, agent_protocol.ReadOutputCommand):
                self._start_read(message)
            elif isinstance(message, _ContainerCommand):
                if not self._state.accept_command(message):
                    continue
                commands.append(message)
                if isinstance(message, agent_protocol.ExitAcknowledgment):
                    retained += self._state.retain_outcomes(message, time.time())
        for outcome in retained:
            self._node.exit_times.pop(outcome.work.id, None)
        try:
            # After a failure this rewrites the whole file, which a read must not wait for.
            if commands or not self._disk_problem:
                self._node.state_file.save_changes(retained)
        except OSError as error:
            self._disk_problem = describe_write_error(self._node.directory, error)
            # The supervisor then keeps these ends, and the next session reports them again.
            commands = [
                command
                for command in commands
                if not isinstance(command, agent_protocol.ExitAcknowledgment)
            ]
        if any(isinstance(command, agent_protocol.StartCommand) for command in commands):
            directory = self._node.directory
            self._disk_problem = self._disk_problem or find_disk_problem(
                directory, probe_write=False
            )
        await self._report_problem()
        await self._dispatch_commands(commands)

    async def _dispatch_commands(self, commands: list[_ContainerCommand]) -> None:
        """Send `commands` to the supervisor, and report the containers that cannot be started."""
        supervisor_commands: list[SupervisorCommand] = []
        never_started: list[Outcome] = []
        unlaunched = {
            command.work.id
            for command in commands
            if isinstance(command, agent_protocol.StartCommand)
        }
        for command in commands:
            if not isinstance(command, agent_protocol.StartCommand):
                supervisor_commands.append(command)
                continue
            id, problem = command.work.id, self._disk_problem or self._supervisor_problem
            if problem and self._can_refuse_work():
                never_started.append(build_never_started_outcome(id, problem, get_uptime()))
                continue
            try:
                gpus = self._assign_gpus(command.work, unlaunched)
            except (NoFreeGpuError, OSError) as error:
                never_started.append(build_never_started_outcome(id, str(error), get_uptime()))
                never_started[-1].end.blame = "node"
                continue
            unlaunched.discard(id)
            if command.byte_escapes and self._supervisor_version < VERSION:
                reason = "its node's supervisor is of release 1.0.0, and takes only UTF-8 text"
                supervisor_commands.append(Refuse(command.work, reason))
                continue
            supervisor_commands.append(await self._node.launcher.build_spawn(command, gpus))
        # If the supervisor is stalled, the service resends these in the session that follows its
        # recovery.
        if not self._supervisor_problem:
            self._supervisor.send(supervisor_commands)
        if never_started:
            await self._report_changes([], never_started)

    def _can_refuse_work(self) -> bool:
        """Return whether no earlier `Spawn` can start a container that the inventory lacks."""
        is_fenced = not self._supervisor_problem or self._supervisor_version >= VERSION
        return is_fenced and self._service_handles_problems

    def _assign_gpus(
        self, work: agent_protocol.ContainerDescriptor, unlaunched: set[str]
    ) -> list[str]:
        if not work.devices:
            return []
        others = (other for id, other in self._state.running.items() if id not in unlaunched)
        allocated_indexes = {index for other in others for index in other.devices}
        return self._node.gpu_map.assign_gpus(work.devices, allocated_indexes)

    def _start_read(self, command: agent_protocol.ReadOutputCommand) -> None:
        if command.reader and self._supervisor_version >= VERSION and not self._supervisor_problem:
            offsets = {id: offset for id, offset in command.offsets.items() if offset >= 0}
            self._supervisor.send([Acknowledge(command.reader, offsets)])
        self._tasks.start_task(self._serve_read(command))

    async def _serve_read(self, command: agent_protocol.ReadOutputCommand) -> None:
        excerpts = await self._node.log_store.read_excerpts(command)
        await self._channel.send_message(agent_protocol.OutputResponse(command.call, excerpts))

    async def _forward_status_updates(self) -> None:
        while True:
            update = await self._supervisor.receive_update()
            self._node.log_store.record_update(update)
            if update.started or update.ends:
                await self._report_changes(update.started, self._build_outcomes(update))
                if self._supervisor_version < VERSION and update.ends and not self._state.running:
                    raise SupervisorChangedError

    async def _report_changes(self, started: list[str], outcomes: list[Outcome]) -> None:
        self._state.record_outcomes(outcomes)
        now = get_uptime()
        ends = [outcome.build_end(now) for outcome in outcomes]
        await self._channel.send_message(agent_protocol.StatusReport(started, ends))

    async def _report_stall(self, stall_task: asyncio.Task[str]) -> None:
        problem = await stall_task
        self._node.is_supervisor_stalled = True
        await self._channel.send_message(agent_protocol.StatusReport(problem=problem))
        raise SupervisorChangedError

    async def _watch_exits(
        self, entries: list[JournalEntry], connect_task: asyncio.Task[Inventory]
    ) -> None:
        """Record exit times until the supervisor responds, since it would record them too late."""
        while not connect_task.done():
            for entry in entries:
                leader = processes.read_process(entry.pid)
                if leader and leader.start_ticks == entry.birth and leader.is_zombie:
                    self._node.exit_times.setdefault(entry.work.id, get_uptime())
            await asyncio.wait([connect_task], timeout=_EXIT_INTERVAL)
        self._node.is_supervisor_stalled = False
        raise SupervisorChangedError

    async def _watch_disk(self) -> None:
        directory = self._node.directory
        while True:
            await asyncio.sleep(_DISK_INTERVAL)
            self._disk_problem = await asyncio.to_thread(
                find_disk_problem, directory, probe_write=True
            )
            # This also retries a write of the state file that has failed.
            if not self._disk_problem:
                await self._execute_commands([])
            await self._report_problem()

    async def _report_problem(self) -> None:
        if (problem := self._log_problem()) != self._reported_problem:
            self._reported_problem = problem
            await self._channel.send_message(agent_protocol.StatusReport(problem=problem or ""))

    def _log_problem(self) -> str | None:
        """Return the node's problem, and log it if it has changed."""
        problem = self._disk_problem or self._supervisor_problem
        if problem != self._node.logged_problem:
            self._node.logged_problem = problem
            if problem:
                logger.warning("node %s takes no work: %s", self._node.spec.id, problem)
            else:
                logger.info("node %s takes work again", self._node.spec.id)
        return problem

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._node.heartbeat_interval)
            await self._channel.send_message(agent_protocol.HeartbeatMessage())


def _build_service_error(error_message: agent_protocol.ErrorMessage) -> ClewError:
    is_temporary = error_message.status == 429 or error_message.status >= 500
    return (
        UnavailableError(error_message.detail) if is_temporary else ClewError(error_message.detail)
    )

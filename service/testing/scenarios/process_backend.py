"""The backend for `--live`: a real `clew serve` process in real time, crashed with SIGKILL."""

import asyncio
import resource
import shutil
import signal
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from ....events import event_types
from ....events.log import read_verified_commits
from ....events.records import GENESIS_HASH, Record
from ....events.sql_log import SqlLogReader
from ....events.units import SECOND, Instant
from ...client import AsyncClient
from ...client.session import build_path
from ...engine.commands import applications, containers, nodes, recovery, tokens
from ...engine.commands.config import ApplyConfig
from ...engine.commands.submit import DryRunSubmit, SubmitApplications
from ...engine.commands.transaction import Caller, Command
from ...storage.location import HISTORY_FILE, LOG_FILE, list_sqlite_files
from ...wire.errors import ClewError, InvalidError, NotFoundError
from ..checker.checker import LogChecker
from ..server_process import AgentProcess, ServeProcess, format_resource_options, run_clew
from .backend import (
    ADMIN,
    CommandCall,
    CommitFault,
    FaultInjectedError,
    NodeFault,
    ObjectKind,
    StartOptions,
    UnsupportedError,
)
from .runner import ScenarioResult, execute_run
from .schema import AgentSpec, Scenario
from .state_inspector import split_queue_name
from .step_executor import ScenarioRun

_HEARTBEAT_INTERVAL_SECONDS = 0.2
_POLL_INTERVAL_SECONDS = 0.1
_MAX_POLL_COUNT = 150


async def run_live_scenario(scenario: Scenario) -> ScenarioResult:
    if scenario.crash_rate or scenario.small_commits:
        return ScenarioResult(skip_reason="a real service takes no crash_rate or small_commits")
    result = ScenarioResult()
    with TemporaryDirectory(prefix="clew-scenario-") as directory:
        backend = ProcessBackend(Path(directory))
        try:
            await execute_run(backend, ScenarioRun(scenario, backend), result)
        finally:
            await backend.close()
    return result


class ProcessBackend:
    """Implements `Backend` with real processes.

    Scenario time is the sum of the durations in the steps. Each wait is shortened by the real time
    that other steps took.
    """

    has_exact_timing = False

    def __init__(self, directory: Path) -> None:
        self.silent_nodes: set[str] = set()
        self.fault: CommitFault | None = None
        self.crash_count = 0
        self._process = ServeProcess(directory)
        self._directory = directory
        self._agents: dict[str, AgentProcess] = {}
        # By name: the backup's directory, and the position and hash of its last commit.
        self._backups: dict[str, tuple[Path, tuple[int, bytes]]] = {}
        self._log = SqlLogReader(self._process.data / LOG_FILE)
        self._read_cursor = (0, GENESIS_HASH)
        self._now = 0
        self._start_time = 0.0
        self._clients: dict[str, AsyncClient] = {}
        self._secrets: dict[Caller, str] = {}
        self._heartbeat_nodes: set[str] = set()
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())

    @property
    def is_running(self) -> bool:
        return self._process.pid is not None

    def activate_runtime(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_time(self) -> Instant:
        return self._now

    async def start_service(self, options: StartOptions) -> None:
        self._reject_armed_fault("a restart")
        if options.reboot:
            raise UnsupportedError("a real machine cannot be rebooted")
        if options.drop_snapshots:
            for file in list_sqlite_files(self._process.data / HISTORY_FILE):
                file.unlink(missing_ok=True)
        self._process.start(options.config and options.config.text)
        await self._get_caller_client(ADMIN)
        self._start_time = self._start_time or time.monotonic()

    async def kill_service(self, during_snapshot: bool = False) -> None:
        if during_snapshot:
            raise UnsupportedError("a real service cannot be killed during a snapshot")
        # With a reader still open, SQLite would skip its crash recovery at the next start.
        await self._log.close()
        self._process.kill()
        self.crash_count += 1

    async def send_command(self, call: CommandCall) -> Any:
        fault = self.fault
        if fault and (not fault.is_crash or fault.commit_number > 1):
            raise UnsupportedError("a real service can only crash, at a step's first commit")
        client = (
            self._get_client(call.secret)
            if call.secret
            else await self._get_caller_client(call.caller)
        )
        if fault is None:
            return await _send_request(client, call)
        if fault.phase == "before-commit":
            self._process.freeze()
        request_task = asyncio.create_task(_send_request(client, call))
        await asyncio.wait(
            [request_task],
            timeout=_POLL_INTERVAL_SECONDS if fault.phase == "before-commit" else None,
        )
        self.fault = None
        await self.kill_service()
        with suppress(ClewError):
            await request_task
        raise FaultInjectedError

    async def advance_time(self, until: Instant, *, frozen: bool = False) -> None:
        self._reject_armed_fault("a wait")
        self._now = until
        if frozen:
            self._process.freeze()
        await asyncio.sleep(self._start_time + until / SECOND - time.monotonic())
        self._process.freeze(False)

    async def stall_service(self, until: Instant) -> None:
        # A stall must last its full duration, regardless of how long the earlier steps took.
        self._start_time = time.monotonic() - self._now / SECOND
        await self.advance_time(until, frozen=True)

    async def step_clock(self, offset: int) -> None:
        raise UnsupportedError("a real clock cannot be stepped")

    async def start_agent(self, spec: AgentSpec) -> None:
        options = [
            *format_resource_options(spec.capacity),
            *(f"--label={key}={value}" for key, value in spec.labels.items()),
            *(f"--taint={taint.key}={taint.value}:{taint.effect}" for taint in spec.taints),
            f"--partition={spec.partition}",
            f"--heartbeat-timeout={spec.heartbeat_timeout}",
        ]
        issued = await self._get_client(self._process.token).create_token(role="node", node=spec.id)
        directory = self._directory / f"agent-{len(self._agents)}"
        agent = AgentProcess(directory, self._process.url, issued.token or "", spec.id, options)
        self._agents[spec.id] = agent
        await asyncio.to_thread(agent.start)
        self._start_time = time.monotonic() - self._now / SECOND

    async def inject_node_fault(self, node: str, fault: NodeFault) -> None:
        agent = self._agents[node]
        match fault:
            case "stall-agent":
                agent.freeze()
            case "kill-agent":
                agent.kill()
            case "stall-supervisor":
                agent.signal_supervisor(signal.SIGSTOP)
            case "kill-supervisor":
                agent.signal_supervisor(signal.SIGKILL)

    async def recover_node(self, node: str) -> None:
        agent = self._agents[node]
        agent.signal_supervisor(signal.SIGCONT)
        agent.freeze(False)
        agent.start(wait=False)

    async def save_backup(self, name: str) -> int:
        """Copy the data directory while the process is suspended, like a disk snapshot."""
        directory = self._directory / f"files-{time.monotonic_ns()}"
        self._process.freeze()
        try:
            shutil.copytree(self._process.data, directory)
        finally:
            self._process.freeze(False)
        log = SqlLogReader(directory / LOG_FILE)
        try:
            head = await log.read_head()
        finally:
            await log.close()
        self._backups[name] = directory, (head.position, head.hash)
        return head.position

    async def restore_backup(self, name: str, *, is_marked: bool) -> None:
        (directory, self._read_cursor), process = self._backups[name], self._process
        shutil.rmtree(process.data)
        if is_marked:
            run_clew(["restore", str(directory), "--data", str(process.data)], {})
        else:
            shutil.copytree(directory, process.data)
        # Tokens that were created after the backup no longer exist.
        self._secrets.clear()

    async def check_outcomes(self, records: list[Record]) -> None:
        """Do nothing: the log is the only record of what real agents ran."""

    async def set_disk_full(self, is_full: bool) -> None:
        self._reject_armed_fault("a change of the disk")
        if not (self.is_running and hasattr(psutil.Process, "rlimit")):
            raise UnsupportedError("a full disk needs a running service on Linux")
        # With a file size limit of 0, every write to a file fails, as on a full disk.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        psutil.Process(self._process.pid).rlimit(
            resource.RLIMIT_FSIZE, (0 if is_full else hard_limit, hard_limit)
        )
        session = self._get_client(self._process.token).session
        if is_full:
            return
        for attempt_count in range(_MAX_POLL_COUNT):
            with suppress(ClewError):
                if not (await session.get("/healthz", dict[str, Any]))["writes_refused"]:
                    return
            await self.wait_before_retry(attempt_count)

    async def take_snapshot(self) -> None:
        """Do nothing: a real service schedules its own snapshots."""

    async def get_object(self, kind: ObjectKind, id: str) -> dict[str, Any] | None:
        partition, id = split_queue_name(id) if kind == "queues" else (None, id)
        route, session = (
            build_path(kind, id) if id else build_path(kind),
            self._get_client(self._process.token).session,
        )
        try:
            return await session.get(route, dict[str, Any], {"partition": partition})
        except (NotFoundError, InvalidError):
            # The name of a container that has not been requested yet is not a valid id.
            return None

    async def read_new_commits(self) -> list[list[Record]]:
        commits = (
            [commit async for commit in read_verified_commits(self._log, *self._read_cursor)]
            if self.is_running
            else []
        )
        if commits:
            self._read_cursor = (commits[-1].last, commits[-1].hash)
        commit_records = [commit.decode_records() for commit in commits]
        for event in (record.event for records in commit_records for record in records):
            if (
                isinstance(event, event_types.NodeRegistered)
                and event.heartbeat_timeout
                and not event.agent
            ):
                self._heartbeat_nodes.add(event.node)
        return commit_records

    async def check_state(self, checker: LogChecker) -> None:
        """Do nothing: a real service has no observable idle state, so only its log is checked."""

    async def wait_before_retry(self, attempt_count: int) -> bool:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        return attempt_count < _MAX_POLL_COUNT

    async def close(self) -> None:
        self._heartbeat_task.cancel()
        for agent in self._agents.values():
            agent.close()
        self._process.close()
        await self._log.close()
        for client in self._clients.values():
            await client.close()

    def _reject_armed_fault(self, action: str) -> None:
        if self.fault:
            self.fault = None
            raise UnsupportedError(f"a real service cannot be killed at a commit of {action}")

    def _get_client(self, secret: str) -> AsyncClient:
        if secret not in self._clients:
            # Retry just long enough to replace a stale connection to the previous process.
            self._clients[secret] = AsyncClient(
                self._process.url, secret, retry_for=_POLL_INTERVAL_SECONDS
            )
        return self._clients[secret]

    async def _get_caller_client(self, caller: Caller) -> AsyncClient:
        if caller not in self._secrets:
            issued = await self._get_client(self._process.token).create_token(
                caller.user, groups=caller.groups, role=caller.role, node=caller.node
            )
            self._secrets[caller] = issued.token or ""
        return self._get_client(self._secrets[caller])

    async def _send_heartbeats(self) -> None:
        while True:
            node_ids = self._heartbeat_nodes - self.silent_nodes if self.is_running else set()
            for node in node_ids:
                with suppress(ClewError):
                    await self._get_client(self._process.token).heartbeat(node)
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)


async def _send_request(client: AsyncClient, call: CommandCall) -> Any:
    """Send `call` over HTTP, and return the reply in the form that the engine returns it."""
    command = call.command
    method, segments, body = _get_route(command)
    if isinstance(command, applications.CancelWorkload):
        with suppress(NotFoundError):
            segments = ("containers", (await client.container(command.id)).id)
    query = {"dry_run": call.is_dry_run or None}
    reply = await client.session.send(
        method,
        build_path(*segments),
        dict[str, Any],
        body,
        query,
        key=call.idempotency_key or False,
    )
    reply.pop("position", None)
    return reply.get("items", reply) if command.response_type else None


def _get_route(command: Command[Any]) -> tuple[str, tuple[str | int, ...], object]:
    """Return the HTTP method, path segments and body for `command`."""
    match command:
        case SubmitApplications(specs) | DryRunSubmit(specs):
            return "POST", ("applications",), specs
        case applications.AddRequests(id, specs):
            return "POST", ("applications", id, "requests"), specs
        case applications.CancelWorkload(id):
            return "DELETE", ("applications", id), None
        case applications.MoveApplication(id, queue):
            return "POST", ("applications", id, "move"), {"queue": queue}
        case applications.RenewLease(id):
            return "POST", ("applications", id, "renew"), None
        case containers.StartContainers(ids):
            return "POST", ("containers", "start"), {"ids": ids}
        case containers.ReleaseContainers(spec):
            return "POST", ("containers", "release"), spec
        case containers.RefusePreemption(ids):
            return "POST", ("containers", "refuse"), {"ids": ids}
        case containers.AdoptContainers(specs):
            return "POST", ("containers", "adopt"), specs
        case nodes.RegisterNodes(specs):
            return "POST", ("nodes",), specs
        case nodes.DrainNode(id):
            return "POST", ("nodes", id, "drain"), None
        case nodes.UndrainNode(id):
            return "POST", ("nodes", id, "undrain"), None
        case nodes.RemoveNode(id):
            return "DELETE", ("nodes", id), None
        case nodes.SetDeviceHealth(id, index, healthy):
            return "PUT", ("nodes", id, "devices", index), {"healthy": healthy}
        case nodes.PutForeign(id, key, spec):
            return "PUT", ("nodes", id, "foreign", key), spec
        case nodes.DeleteForeign(id, key):
            return "DELETE", ("nodes", id, "foreign", key), None
        case ApplyConfig(text):
            return "PUT", ("config",), text.encode()
        case recovery.ResumeService():
            return "POST", ("resume",), None
        case tokens.CreateToken(spec):
            return "POST", ("tokens",), spec
        case tokens.RevokeToken(id):
            return "DELETE", ("tokens", id), None
        case _:
            raise UnsupportedError("only a real agent can report that it lacks a container")

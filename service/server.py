"""Assembles a service from its storage, engine and API, and shuts it down in order."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..events.database import Database
from ..projections.state.cluster import Cluster
from .admin_token import AdminTokenSource, issue_token_on_pause
from .agent.agent import Agent, AgentOptions
from .api.agents.local import run_local_node
from .api.http_server import run_http_server
from .api.listener import Listener
from .api.request_context import ServiceContext
from .common.paths import (
    ADDRESS_FILE,
    READ_ONLY_TOKEN_FILE,
    TOKEN_FILE,
    get_operator_name,
    write_private_file,
)
from .config.queue_file import BUILT_IN_QUEUE_FILE, parse_queue_file
from .engine.clock import SystemClock
from .engine.commands.config import ApplyConfig
from .engine.commands.recovery import ResumeService
from .engine.commands.transaction import Command
from .engine.engine import Engine
from .engine.read_replica import ReadReplica
from .storage.location import Location
from .storage.locks import InUseError
from .storage.query_store import open_store
from .storage.schema_version import read_log_revision
from .storage.sql_storage import open_storage
from .wire.admission_limits import Limits
from .wire.errors import InvalidError

logger = logging.getLogger("clew.service")


@dataclass(frozen=True)
class ServerSettings:
    """The options of `clew serve`."""

    data: Path
    listener: Listener
    database: str | None = None
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    # From `--config`. It is applied only if it differs from the previous `--config`.
    config: ApplyConfig | None = None
    # The admin secret for a log that has no tokens or is paused. If None, one is generated.
    admin_token: str | None = None
    access_log: bool = False
    local_node: AgentOptions | None = None
    # Serve reads only, and append nothing.
    read_only: bool = False
    # End the pause of a restored log without a review.
    resume: bool = False

    @property
    def token_file(self) -> Path:
        return self.data / (READ_ONLY_TOKEN_FILE if self.read_only else TOKEN_FILE)

    @property
    def token_source(self) -> AdminTokenSource:
        return AdminTokenSource(self.token_file, self.admin_token)


@dataclass(frozen=True)
class RunningServer:
    service: ServiceContext
    # It ends early only with an error, such as `FencedError`.
    engine_task: asyncio.Task[None]
    local_node: Agent | None = None


@asynccontextmanager
async def run_server(
    settings: ServerSettings, on_standby: Callable[[], object] = lambda: None
) -> AsyncGenerator[RunningServer]:
    """Run the service for the duration of the context. Accepted writes are committed on exit.

    If another service is the leader of the database, call `on_standby` and wait to become the
    leader.
    """
    listener = settings.listener
    async with AsyncExitStack() as stack:
        storage = await open_storage(settings.data, settings.database)
        stack.push_async_callback(storage.close)
        engine = Engine(storage, SystemClock(), settings.limits)
        service = ServiceContext(engine, storage.store, has_lease=storage.has_lease)
        await stack.enter_async_context(
            run_http_server(service, listener, access_log=settings.access_log)
        )

        def enter_standby() -> None:
            service.unavailable_reason = "this service is a standby"
            on_standby()

        await storage.wait_for_leadership(enter_standby)
        await engine.start(lambda cluster: _create_startup_commands(cluster, settings))
        _write_address_file(settings.data / ADDRESS_FILE, listener.url)
        engine_task = asyncio.create_task(
            storage.election.run(engine) if storage.election else engine.run()
        )
        token_issuer = asyncio.create_task(issue_token_on_pause(engine, settings.token_source))
        stack.callback(token_issuer.cancel)
        service.unavailable_reason = None
        try:
            options = settings.local_node
            async with (
                run_local_node(service.session_manager, options)
                if options
                else nullcontext() as agent
            ):
                yield RunningServer(service, engine_task, agent)
        finally:
            service.unavailable_reason = "the service is shutting down"
            service.commit_notifier.wake_all()
            service.session_manager.close()
            engine.close()
            await engine_task


@asynccontextmanager
async def run_read_only_server(settings: ServerSettings) -> AsyncGenerator[RunningServer]:
    """Run a read replica. It takes no lock, so another service may append to the log meanwhile."""
    async with open_store(settings.data, settings.database, use_workers=True) as store:
        engine = ReadReplica(store, settings.limits)
        service = ServiceContext(engine, store)
        async with run_http_server(service, settings.listener, access_log=settings.access_log):
            await engine.load_state(get_operator_name(), settings.token_source.create_secret())
            engine_task = asyncio.create_task(engine.run())
            service.unavailable_reason = None
            try:
                yield RunningServer(service, engine_task)
            finally:
                service.unavailable_reason = "the service is shutting down"
                service.commit_notifier.wake_all()
                engine.close()
                await engine_task


async def reset_admin_token(data_directory: Path, database: str | None = None) -> Path:
    """Add an admin token to the log of a stopped service, and return the path of its file."""
    location = Location.from_options(data_directory, database)
    connection = Database(location.log, "read")
    try:
        if await read_log_revision(connection) is None:
            raise InvalidError(f"there is no log in {location}")
    finally:
        await connection.close()

    def raise_in_use() -> None:
        raise InUseError(f"another service is already using {location}")

    storage = await open_storage(data_directory, database)
    try:
        await storage.wait_for_leadership(raise_in_use)
        source = AdminTokenSource(data_directory / TOKEN_FILE)
        await Engine(storage, SystemClock()).start(lambda _: [source.create_command()])
    finally:
        await storage.close()
    return source.path


def _create_startup_commands(cluster: Cluster, settings: ServerSettings) -> Iterator[Command[Any]]:
    """Yield the commands of the first commit: the queue file, the admin token and a resume."""
    if config := settings.config:
        if config.text != cluster.config_file_text:
            # Validate strictly only a changed file: an earlier release accepted names that are now
            # invalid.
            parse_queue_file(config.text, settings.limits)
            yield config
        elif config.text != cluster.config_event.text:
            logger.warning(
                "--config is unchanged since the last start, so the newer queue file is kept"
            )
        for warning in config.warnings:
            logger.warning("--config: %s", warning)
    elif not cluster.partitions:
        yield ApplyConfig(BUILT_IN_QUEUE_FILE, parse_queue_file(BUILT_IN_QUEUE_FILE).config)
    if settings.token_source.is_needed(cluster):
        yield settings.token_source.create_command()
    if settings.resume:
        yield ResumeService()


def _write_address_file(path: Path, url: str) -> None:
    if not path.exists() or path.read_text().strip() != url:
        write_private_file(path, url + "\n")

"""The agent: relays between the service and the supervisor, and reconnects to both."""

import asyncio
import hashlib
import logging
import math
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path

from ...events.queue_config import DEFAULT_PARTITION
from ...events.specs import AgentInfo, Taint
from ..common.backoff import Backoff
from ..wire import agent_protocol
from ..wire.errors import BusyError, ClewError, InvalidError, UnavailableError
from ..wire.quantities import Quantity, parse_resources
from ..wire.requests import NodeSpec
from . import resource_discovery
from .data_directory import lock_directory, resolve_node_id
from .gpus import GpuMap, find_gpus
from .launch import Launcher
from .log_store import LogStore
from .session import Channel, NodeContext, ServiceSession, SupervisorChangedError
from .state_file import StateFile
from .supervisor import cgroups

logger = logging.getLogger("clew.agent")

DEFAULT_OUTPUT_LIMIT = 128 * 2**20
DEFAULT_OUTPUT_TOTAL = 4 * 2**30
# Bounds of the exponential reconnect backoff, in seconds.
_MIN_RECONNECT_DELAY, _MAX_RECONNECT_DELAY = 0.1, 4.0

ChannelFactory = Callable[[], AbstractAsyncContextManager[Channel]]


@dataclass(frozen=True)
class AgentOptions:
    """The agent's configuration, from `clew agent` or `clew serve --local-node`."""

    data_directory: Path
    # Defaults to the id stored in `data_directory`, or else to the hostname.
    node_id: str | None = None
    # Overrides of the detected capacity, by resource name.
    resources: dict[str, Quantity] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    partition: str = DEFAULT_PARTITION
    # The address at which other gang members reach this machine.
    host: str | None = None
    shared: bool = False
    heartbeat_timeout: float = agent_protocol.DEFAULT_HEARTBEAT_TIMEOUT
    output_limit: int = DEFAULT_OUTPUT_LIMIT
    output_total: int = DEFAULT_OUTPUT_TOTAL
    # Run all users' containers under the agent's account, even if that is root.
    single_account: bool = False


class Agent:
    """Locks the data directory, detects the node's capacity, and runs one session at a time."""

    def __init__(self, options: AgentOptions) -> None:
        if sys.platform != "linux":
            raise InvalidError("an agent runs only on Linux")
        directory = options.data_directory.resolve()
        declared_resources = parse_resources(options.resources, "--resources", keep_zeros=True)
        self._lock_fd = lock_directory(directory)
        declared_gpus = declared_resources.pop("gpu", None)
        gpus = find_gpus(None if declared_gpus is None else math.ceil(declared_gpus))
        agent_cgroups, hostname = resource_discovery.find_agent_cgroups(), socket.gethostname()
        gpu_count = min(len(gpus), declared_gpus or len(gpus))
        self.detected_capacity = resource_discovery.detect_capacity(agent_cgroups, gpu_count)
        self.capacity = parse_resources(self.detected_capacity | declared_resources, "capacity")
        self.id = resolve_node_id(directory, options.node_id)
        cgroup_parent = (
            cgroups.prepare_parent_cgroup(agent_cgroups[""]) if "" in agent_cgroups else None
        )
        self._launcher = Launcher(
            self.id,
            options.output_limit,
            cgroup_parent and str(cgroup_parent),
            options.shared or options.single_account,
            is_root=os.geteuid() == 0 and not options.single_account,
        )
        spec = NodeSpec(
            self.id,
            dict(self.capacity),
            options.labels,
            options.partition,
            options.taints,
            confirms=True,
            heartbeat_timeout=options.heartbeat_timeout,
        )
        instance_id = hashlib.sha256(os.fsencode(f"{hostname}:{directory}")).hexdigest()[:16]
        state_file = StateFile(directory)
        self._node = NodeContext(
            directory,
            spec,
            AgentInfo(
                self._launcher.only_user, options.host or hostname, self.enforcement, instance_id
            ),
            self._launcher,
            GpuMap(directory, gpus),
            state_file,
            LogStore(directory, options.output_total, state_file.state),
            agent_protocol.compute_heartbeat_interval(options.heartbeat_timeout),
        )
        self._connected = False
        # Set when the service first admits the node.
        self.ready = asyncio.Event()

    @property
    def enforcement(self) -> str:
        return "cgroup" if self._launcher.cgroup_parent else "memory-watch"

    @property
    def running_count(self) -> int:
        """The number of containers that were running when the supervisor last reported."""
        return len(self._node.state_file.state.running)

    def describe_isolation(self) -> list[str]:
        """Return the startup banner's lines on user identity and resource enforcement."""
        launcher = self._launcher
        if launcher.is_root:
            identity = "It runs each container as the user who submitted it."
        elif launcher.shared:
            identity = f"It runs everyone's work, as {launcher.agent_identity.name}."
        else:
            identity = (
                f"It runs the work of {launcher.agent_identity.name} and of admins, as that user."
            )
        if launcher.cgroup_parent:
            return [identity, "It limits CPU and memory with cgroups."]
        return [identity, "With no cgroup v2 delegated to it, it kills on excess memory."]

    async def run(self, connect: ChannelFactory) -> None:
        """Serve until cancelled. Non-transient errors are raised only before first admission."""
        sync_task = asyncio.create_task(self._node.state_file.sync_periodically())
        try:
            await self._run_sessions(connect)
        finally:
            sync_task.cancel()

    async def _run_sessions(self, connect: ChannelFactory) -> None:
        last_error, backoff = None, Backoff(_MIN_RECONNECT_DELAY, _MAX_RECONNECT_DELAY, jitter=True)
        while True:
            try:
                async with connect() as channel:
                    await ServiceSession(self._node, channel).run(self._record_admission)
            except SupervisorChangedError:
                await asyncio.sleep(_MIN_RECONNECT_DELAY)
            except (OSError, ClewError) as error:
                is_transient = isinstance(error, OSError | UnavailableError | BusyError)
                if not (is_transient or self.ready.is_set()):
                    raise
                if self._connected or str(error) != last_error:
                    last_error = str(error)
                    logger.warning(
                        "%s; containers keep running while the agent reconnects", last_error
                    )
                if self._connected:
                    backoff.reset()
                self._connected = False
                await asyncio.sleep(backoff.next_delay())

    def _record_admission(self, welcome: agent_protocol.Welcome) -> None:
        if welcome.paused:
            logger.warning("the service is paused: node %s ignores its commands", self.id)
        elif self.ready.is_set() and not self._connected:
            logger.info("node %s is connected again", self.id)
        self._connected = True
        self.ready.set()

    def close(self) -> None:
        self._node.state_file.close()
        os.close(self._lock_fd)

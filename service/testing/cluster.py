"""A real service for users' tests, which the `clew_cluster` fixture provides."""

import time
from pathlib import Path
from typing import Any, Self

from ..client import AsyncClient, Client
from ..wire.errors import ConflictError
from ..wire.quantities import Duration, Quantity
from ..wire.requests import NodeSpec
from ..wire.responses import NodeInfo
from .fault_proxy import FaultProxy
from .server_process import AgentProcess, ServeProcess, format_resource_options

_MIN_HEARTBEAT_TIMEOUT_SECONDS = 0.01
_NODE_LOSS_TIMEOUT_SECONDS = 30


class ClewCluster:
    """A `clew serve` process behind a fault proxy. `url` and all tokens survive restarts."""

    def __init__(self, directory: Path) -> None:
        self._process = ServeProcess(directory)
        self._directory = directory
        self._agents: dict[str, AgentProcess] = {}
        self._proxy = FaultProxy(self._process.port)
        self.url = self._proxy.url
        self.token = self._process.token
        self.data = self._process.data
        # The admin's client. It retries while the service is down.
        self.client = Client(self.url, self.token)
        # Bypasses the proxy, so that test setup does not consume a `lose_reply`.
        self._direct_client = Client(self._process.url, self.token)
        self._clients = [self.client, self._direct_client]

    def __enter__(self) -> Self:
        try:
            self._process.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._clients:
            client.close()
        for agent in self._agents.values():
            agent.close()
        self._process.close()
        self._proxy.close()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that connect a program under test as the admin."""
        return {"CLEW_URL": self.url, "CLEW_TOKEN": self.token}

    def token_for(self, user: str, **fields: Any) -> str:
        """Create a token for `user`. `fields` are passed to `Client.create_token`."""
        return self._direct_client.create_token(user, **fields).token or ""

    def client_for(self, user: str, **fields: Any) -> Client:
        """Return a client with a new token for `user`. It is closed with the cluster."""
        self._clients.append(Client(self.url, self.token_for(user, **fields)))
        return self._clients[-1]

    def async_client(self) -> AsyncClient:
        """Return an asynchronous admin client, for use in `async with`."""
        return AsyncClient(self.url, self.token)

    def add_node(self, id: str, **capacity: Quantity) -> NodeInfo:
        """Register a node that has no agent."""
        return self._direct_client.register_node(NodeSpec(id, capacity))

    def add_agent(
        self, id: str, *, heartbeat_timeout: Duration = "5m", **capacity: Quantity
    ) -> AgentProcess:
        """Start a real `clew agent`, and return once its node can run commands."""
        if id in self._agents:
            raise ConflictError(f"node {id} already has an agent")
        token = self._direct_client.create_token(role="node", node=id).token or ""
        options = [f"--heartbeat-timeout={heartbeat_timeout}", *format_resource_options(capacity)]
        directory = self._directory / "agents" / str(len(self._agents))
        agent = self._agents[id] = AgentProcess(directory, self._process.url, token, id, options)
        agent.start()
        return agent

    def kill(self) -> None:
        """Kill the service with SIGKILL."""
        self._process.kill()

    def restart(self, config: str | None = None) -> None:
        """Kill and start the service, and wait until it is ready. `config` is queue file text."""
        self._process.kill()
        self._process.start(config)

    def lose_reply(self, count: int = 1) -> None:
        """Commit the next `count` writes, and close their connections without a reply."""
        self._proxy.drop_permits.release(count)

    @property
    def replies_lost(self) -> int:
        return self._proxy.dropped_reply_count

    def lose_node(self, id: str) -> None:
        """Expire the heartbeat timeout of node `id`. Registering it again reactivates it."""
        if id in self._agents:
            raise ConflictError(f"node {id} has an agent: kill or freeze that to lose the node")
        node = self._direct_client.node(id)
        spec = NodeSpec(id, {**node.capacity}, node.labels, node.partition or "", node.taints)
        spec.confirms, spec.heartbeat_timeout = node.confirms, _MIN_HEARTBEAT_TIMEOUT_SECONDS
        self._direct_client.register_node(spec)
        deadline = time.monotonic() + _NODE_LOSS_TIMEOUT_SECONDS
        while self._direct_client.node(id).state != "lost":
            if time.monotonic() > deadline:
                raise TimeoutError(f"node {id} is not lost: a client is sending its heartbeats")
            time.sleep(_MIN_HEARTBEAT_TIMEOUT_SECONDS)

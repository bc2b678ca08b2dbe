"""The soak test's workload. Names and sizes never repeat, but the live set is bounded."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

import aiohttp

from .harness import TIMEOUT

_NODE_COUNT = 40
_PROPERTIES = {
    "preemption.delay": "1s",
    "preemption.grace": "1s",
    # A short half-life makes one run span as many half-lives as years do with the default.
    "usage.halflife": "5s",
}
# These statuses are expected when an application or node is removed before a request names it.
_STALE_STATUSES = (404, 409)


def build_queue_file(weight: int = 1) -> str:
    def build_leaf(name: str, policy: str, **fields: Any) -> dict[str, Any]:
        return {"name": name, "properties": {"application.sort.policy": policy}, **fields}

    queues = [
        build_leaf("prod", "fifo", resources={"guaranteed": "50%"}),
        build_leaf("batch", "fair-share", limits=[{"users": ["*"], "maxresources": {"cpu": 64}}]),
        build_leaf("short", "short-first", resources={"max": {"cpu": 100}}, weight=weight),
        build_leaf("teams", "fair", parent=True),
    ]
    root = {"name": "root", "submitacl": "*", "properties": _PROPERTIES, "queues": queues}
    rules = [{"name": "provided", "create": True}]
    return json.dumps(
        {"partitions": [{"name": "default", "placementrules": rules, "queues": [root]}]}
    )


class SoakDriver:
    """Sends random operations, and retries each write with the same idempotency key."""

    def __init__(self, session: aiohttp.ClientSession, seed: int) -> None:
        # Acknowledged writes: each submission's response by name, and the released containers.
        self.submitted: dict[str, tuple[str, list[str]]] = {}
        self.released: set[str] = set()
        self.retries = 0
        # The containers that hold resources. The event stream's observer maintains this.
        self.allocated: dict[str, None] = {}
        self.position = 0
        self._session = session
        self._random = Random(seed)
        self._serials = count()
        self._nodes: list[str] = []
        self._cancel_deadlines: list[tuple[float, str]] = []
        self._latest_application_id = "none"
        # Each operation, with its rate per second.
        self._operation_rates: dict[Callable[[], Awaitable[None]], float] = {
            self._submit_application: 25,
            self._release_containers: 15,
            self._start_containers: 3,
            self._cancel_overdue: 10,
            self._move_application: 0.5,
            self._replace_node: 1,
            self._drain_and_undrain_node: 1,
            self._submit_with_new_token: 1,
            self._abort_stream: 2,
            self._read_live_state: 3,
            self._query_history: 0.5,
            self._apply_config: 0.1,
            self._archive_log: 0.02,
        }
        self.operations_per_second = sum(self._operation_rates.values())

    async def register_nodes(self) -> None:
        for _ in range(_NODE_COUNT):
            await self._add_node()

    async def run_random_operation(self) -> None:
        (operation,) = self._random.choices(
            [*self._operation_rates], [*self._operation_rates.values()]
        )
        await operation()

    async def send_request(
        self,
        method: str,
        path: str,
        body: Any = None,
        allowed_statuses: tuple[int, ...] = (),
        **headers: str,
    ) -> Any:
        """Return the response body, or None for an error status in `allowed_statuses`."""
        if method != "GET":
            headers["Idempotency-Key"] = self._generate_name("key")
        data = body if body is None or isinstance(body, str) else json.dumps(body)
        async with asyncio.timeout(TIMEOUT):
            while True:
                with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                    async with self._session.request(
                        method, path, data=data, headers=headers
                    ) as reply:
                        text = await reply.text()
                    if reply.ok:
                        return (
                            json.loads(text) if reply.content_type == "application/json" else text
                        )
                    if reply.status in allowed_statuses:
                        return None
                    if reply.status != 503:
                        raise RuntimeError(f"{method} {path}: {text}")
                self.retries += 1
                await asyncio.sleep(0.1)

    def _generate_name(self, kind: str) -> str:
        return f"{kind}{next(self._serials)}"

    def _build_request(self) -> dict[str, Any]:
        random = self._random
        resources = {"cpu": f"{random.randint(100, 4000)}m", "memory": random.randint(2**26, 2**32)}
        request: dict[str, Any] = {"count": random.choice((1, 1, 1, 2, 4, 16))}
        match random.randrange(12):
            case 0:
                resources["gpu"] = random.choice((1, f"{random.randint(50, 950)}m"))
            case 1:
                request |= {"gang": self._generate_name("gang"), "count": random.randint(2, 12)}
            case 2 | 3:
                zones = [f"z{random.randrange(4)}", self._generate_name("z")]
                request["node_selector"] = {"zone": zones}
            case 4:
                request["node_selector"] = {self._generate_name("label"): "on no node"}
            case 5:
                request |= {"count": 1, "node": random.choice(self._nodes), "privileged": False}
            case 6:
                request |= {"count": 1, "id": self._generate_name("own."), "master": True}
            case 7:
                request["tolerations"] = [
                    {"key": self._generate_name("taint"), "operator": "Exists"}
                ]
            case 8:
                request |= {"count": 1, "ports": [random.randint(1024, 65535)], "retries": 1}
            case 9:
                request |= {
                    "count": 1,
                    "command": ["true"],
                    "env": {"RUN": self._generate_name("")},
                }
            case _:
                request["max_runtime"] = round(random.uniform(1, 10), 3)
        return request | {"resources": resources}

    def _choose_queue(self) -> str:
        team = f"teams.t{self.position // 300}"
        return f"root.{self._random.choice(('prod', 'batch', 'batch', 'short', team, team))}"

    async def _submit_application(self, token: str | None = None) -> None:
        random, name = self._random, self._generate_name("job")
        spec = {
            "name": name,
            "queue": self._choose_queue(),
            "priority": random.randrange(3),
            "tags": {"run": name},
            "requests": [self._build_request() for _ in range(random.choice((1, 1, 2)))],
        }
        if random.random() < 0.5:
            spec["id"] = name
        if random.random() < 0.1:
            spec["lease"] = 5
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        if not token:
            user = self.position // 100 + random.randrange(20)
            spec |= {"user": f"user{user}", "groups": [f"group{user // 5}"]}
        if reply := await self.send_request("POST", "/v1/applications", spec, (), **headers):
            self.submitted[name] = reply["id"], reply["containers"]
            self._latest_application_id = reply["id"]
            heappush(
                self._cancel_deadlines, (time.monotonic() + random.uniform(1, 20), reply["id"])
            )

    def _sample_allocated(self) -> list[str]:
        return self._random.sample([*self.allocated], min(len(self.allocated), 3))

    async def _release_containers(self) -> None:
        if ids := self._sample_allocated():
            exit_code = int(self._random.random() < 0.1)
            await self.send_request(
                "POST", "/v1/containers/release", {"ids": ids, "exit_code": exit_code}
            )
            self.released.update(ids)

    async def _start_containers(self) -> None:
        if ids := self._sample_allocated():
            await self.send_request("POST", "/v1/containers/start", {"ids": ids}, _STALE_STATUSES)

    async def _cancel_overdue(self) -> None:
        while self._cancel_deadlines and self._cancel_deadlines[0][0] < time.monotonic():
            await self.send_request(
                "DELETE", f"/v1/applications/{heappop(self._cancel_deadlines)[1]}"
            )

    async def _move_application(self) -> None:
        path = f"/v1/applications/{self._latest_application_id}/move"
        await self.send_request("POST", path, {"queue": "root.batch"}, _STALE_STATUSES)

    async def _add_node(self) -> None:
        random, id = self._random, self._generate_name("node")
        capacity = {"cpu": random.randint(8, 24), "memory": "64Gi", "gpu": random.choice((0, 4))}
        labels = {"zone": f"z{random.randrange(4)}", "host": id}
        # A node with a timeout is marked lost, because the driver sends no heartbeats.
        heartbeat_fields = {"heartbeat_timeout": 10} if random.random() < 0.1 else {}
        spec = {"id": id, "capacity": capacity, "labels": labels, **heartbeat_fields}
        await self.send_request("POST", "/v1/nodes", spec)
        self._nodes.append(id)

    async def _replace_node(self) -> None:
        await self._add_node()
        await self.send_request("DELETE", f"/v1/nodes/{self._nodes.pop(0)}")

    async def _drain_and_undrain_node(self) -> None:
        node = f"/v1/nodes/{self._random.choice(self._nodes)}"
        foreign = f"{node}/foreign/{self._generate_name('pod')}"
        await self.send_request("POST", f"{node}/drain", allowed_statuses=_STALE_STATUSES)
        await self.send_request("PUT", foreign, {"resources": {"cpu": 1}}, _STALE_STATUSES)
        await self.send_request("POST", f"{node}/undrain", allowed_statuses=_STALE_STATUSES)
        await self.send_request("DELETE", foreign, allowed_statuses=_STALE_STATUSES)

    async def _submit_with_new_token(self) -> None:
        issued = await self.send_request(
            "POST", "/v1/tokens", {"user": self._generate_name("visitor")}
        )
        # The response to a retry does not include the secret.
        if token := issued.get("token"):
            await self._submit_application(token)
        await self.send_request("DELETE", f"/v1/tokens/{issued['id']}")

    async def _abort_stream(self) -> None:
        """Open an event stream, and disconnect in the middle of it."""
        filter_query = self._random.choice(
            ("", "&queue=batch", f"&application={self._latest_application_id}")
        )
        path = f"/v1/events/stream?after={max(self.position - 500, 0)}{filter_query}"
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(0.3), self._session.get(path) as reply:
                await reply.content.read(self._random.choice((1, -1)))

    async def _read_live_state(self) -> None:
        paths = (
            *("/metrics", "/v1/cluster", "/v1/queues", "/v1/nodes"),
            *("/v1/applications?limit=50", "/v1/containers?state=pending&limit=50"),
            f"/v1/applications/{self._latest_application_id}",
            f"/v1/events?user=user{self.position // 100}&limit=50",
        )
        await self.send_request(
            "GET", self._random.choice(paths), allowed_statuses=_STALE_STATUSES, Connection="close"
        )

    async def _query_history(self) -> None:
        paths = (
            f"applications/{self._latest_application_id}/explain?detail=true",
            f"state?at={self._random.randint(0, self.position)}&limit=10",
            "usage?by=queue&since=1m",
            "timeline?since=1m",
            "explain?queue=prod&since=10s",
            "history/containers?state=preempted&limit=50",
            "export/applications?since=10s&format=csv",
        )
        await self.send_request(
            "GET", f"/v1/{self._random.choice(paths)}", allowed_statuses=_STALE_STATUSES
        )

    async def _apply_config(self) -> None:
        await self.send_request("PUT", "/v1/config", build_queue_file(self._random.randint(1, 5)))

    async def _archive_log(self) -> None:
        await self.send_request("POST", "/v1/log/archive?until=1m")

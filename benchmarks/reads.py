"""Latency of each HTTP read with 100,000 live containers, and with `--large` a million."""

import asyncio
import time
from collections.abc import Iterator
from random import Random
from statistics import median

import psutil

from .harness import (
    BenchmarkService,
    HttpConnection,
    compute_percentile,
    print_metric,
    start_service,
)
from .options import LARGE, get_seed
from .placement import time_placement
from .workloads import Json, register_node_specs

_QUEUE_COUNT, _BRANCH_COUNT = 5000, 50
_PENDING_COUNT = 100
# A read is repeated until either limit is reached.
_MAX_REPEATS, _MAX_SECONDS = 15, 0.5


async def main() -> None:
    for nodes in (5000, 50_000) if LARGE else (5000,):
        print(f"\n{nodes:,} nodes, {_QUEUE_COUNT:,} queues, {20 * nodes:,} live containers")
        random = Random(get_seed())
        async with start_service(_build_queue_tree()) as clew:
            applications = await _populate_cluster(clew, nodes, random)
            reads = _generate_live_reads(nodes, applications, random)
            latencies = [
                latency for target in reads for latency in await _measure_read(clew, target)
            ]
            print_metric(
                "all of those, p99", compute_percentile(latencies, 0.99) * 1000, "ms", "≤ 50"
            )
            for target in _generate_bulk_reads(nodes, random):
                await _measure_read(clew, target, goal="")


def _build_queue_tree() -> list[Json]:
    guarantee = {"guaranteed": {"cpu": 1}}
    leaves = [
        {"name": f"q{n}", "resources": guarantee} for n in range(_QUEUE_COUNT // _BRANCH_COUNT)
    ]
    return [{"name": f"b{number}", "queues": leaves} for number in range(_BRANCH_COUNT)]


async def _populate_cluster(clew: BenchmarkService, nodes: int, random: Random) -> int:
    """Populate the cluster, and return the application count.

    Half of the applications have one container. A few distinct requests stay pending.
    """
    specs: list[Json] = []
    remaining = 20 * nodes
    while remaining:
        count = min(remaining, random.choice((1, random.randint(1, 16))))
        remaining -= count
        branch, leaf = divmod(random.randrange(_QUEUE_COUNT), _QUEUE_COUNT // _BRANCH_COUNT)
        request = {"resources": {"cpu": 1, "memory": random.randint(1, 10)}, "count": count}
        spec = {"id": f"app-{len(specs)}", "queue": f"root.b{branch}.q{leaf}"}
        specs.append(spec | {"user": f"user{random.randrange(1000)}", "requests": [request]})
    node = {"capacity": {"cpu": 32, "memory": 320}}
    await register_node_specs(
        clew, [node | {"labels": {"rack": f"r{n // 40}"}} for n in range(nodes)]
    )
    await time_placement(clew, specs, 20 * nodes)
    requests = [{"resources": {"cpu": 33 + number}} for number in range(_PENDING_COUNT)]
    late = {"id": "late", "queue": "root.b0.q0", "user": "eve", "requests": requests}
    await clew.send("POST", "/v1/applications", late)
    await clew.send("POST", f"/v1/nodes/n{nodes - 1}/drain")
    await clew.wait_for_history()
    return len(specs)


def _generate_live_reads(nodes: int, applications: int, random: Random) -> Iterator[str]:
    node, application = f"n{random.randrange(nodes)}", f"app-{random.randrange(applications)}"
    branch, user = f"b{random.randrange(_BRANCH_COUNT)}", f"user{random.randrange(1000)}"
    yield from ("/healthz", "/metrics", "/openapi.json", "/v1/whoami", "/v1/tokens", "/v1/config")
    yield from ("/v1/cluster", "/v1/queues", f"/v1/queues/root.{branch}")
    yield f"/v1/queues?cursor=root.{branch}"
    yield from ("/v1/nodes", f"/v1/nodes/{node}", "/v1/nodes?state=draining")
    yield f"/v1/nodes?cursor={nodes - 1000}"
    yield from ("/v1/applications", f"/v1/applications/{application}")
    for query in ("state=pending", "search=LATE", f"cursor={applications - 1000}"):
        yield f"/v1/applications?{query}"
    for query in ("user=eve", f"user={user}", f"queue={branch}", f"queue={branch}.q7"):
        yield from (f"/v1/applications?{query}", f"/v1/containers?{query}")
    yield "/v1/containers"
    for query in ("state=pending", f"node={node}", f"application={application}"):
        yield f"/v1/containers?{query}"
    yield f"/v1/containers?cursor={19 * nodes}"
    yield from ("/v1/events", "/v1/events?last=100", f"/v1/events?after={10 * nodes}")
    yield from (f"/v1/events?node={node}", f"/v1/events?user={user}")


def _generate_bulk_reads(nodes: int, random: Random) -> Iterator[str]:
    """Yield reads that have no latency target, but must not block other requests."""
    for kind in ("queues", "nodes", "applications", "containers", "events"):
        yield f"/v1/{kind}?limit=10000"
    yield from (f"/v1/state?parts=containers&node=n{random.randrange(nodes)}", "/v1/state")


async def _measure_read(clew: BenchmarkService, target: str, goal: str = "≤ 50") -> list[float]:
    reader, other = await clew.open_connection(), await clew.open_connection()
    process = psutil.Process(clew.process.pid)
    latencies: list[float] = []
    stalls: list[float] = []
    cpu = sum(process.cpu_times()[:2])
    while len(latencies) < _MAX_REPEATS and sum(latencies) < _MAX_SECONDS:
        started = time.perf_counter()
        reply = asyncio.create_task(reader.fetch_body("GET", target))
        reply.add_done_callback(
            lambda _, since=started: latencies.append(time.perf_counter() - since)
        )
        stalls.append(await _measure_max_stall(other, reply))
        await reply
        await asyncio.sleep(0)
    cpu = (sum(process.cpu_times()[:2]) - cpu) / len(latencies)
    note = f"blocks others for {median(stalls) * 1000:.0f} ms, at worst {max(stalls) * 1000:.0f}"
    print_metric(target, median(latencies) * 1000, "ms", goal, f"{note}; CPU {cpu * 1000:.0f} ms")
    return latencies


async def _measure_max_stall(other: HttpConnection, reply: asyncio.Task[bytes]) -> float:
    """Return the maximum latency of `/healthz` on `other` while `reply` is pending."""
    longest = 0.0
    while not reply.done():
        started = time.perf_counter()
        await other.fetch_body("GET", "/healthz")
        longest = max(longest, time.perf_counter() - started)
        await asyncio.wait([reply], timeout=0.002)
    return longest

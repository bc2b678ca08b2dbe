"""Preemption on a full cluster, and the cost of unschedulable requests."""

import asyncio
import time

from .harness import BenchmarkService, print_metric, start_service
from .options import SCALES
from .placement import time_placement
from .workloads import FLAT, register_node_specs


async def main() -> None:
    for scale in SCALES:
        await _measure_reclaim(5000 * scale)
    await _measure_unschedulable()


async def _measure_reclaim(nodes: int) -> None:
    queues = [{"name": "owner", "resources": {"guaranteed": "50%"}}, {"name": "borrower"}]
    properties = {"preemption.delay": "0s", "preemption.grace": "0s"}
    async with start_service(queues, properties=properties) as clew:
        await register_node_specs(clew, [{"capacity": {"cpu": 2}}] * nodes)
        borrowed = {
            "queue": "borrower",
            "requests": [{"resources": {"cpu": 1}, "count": 2 * nodes}],
        }
        fill_seconds = await time_placement(clew, [borrowed], 2 * nodes)
        started = time.perf_counter()
        guaranteed = {"queue": "owner", "requests": [{"resources": {"cpu": 1}, "count": nodes}]}
        await clew.send("POST", "/v1/applications", guaranteed)
        async with asyncio.timeout(120):
            while (await clew.send("GET", "/v1/queues/root.owner"))["pending"].get("cpu"):
                await asyncio.sleep(0.005)
        seconds = time.perf_counter() - started
    note = f"{seconds / fill_seconds:.0f} times the time to fill the cluster"
    label = f"reclaiming {nodes:,} containers on {nodes:,} full nodes"
    print_metric(label, seconds, "s", f"≤ {nodes // 2500}", note)


async def _measure_cpu_fraction(clew: BenchmarkService, seconds: float) -> float:
    before = clew.get_cpu_seconds()
    await asyncio.sleep(seconds)
    return (clew.get_cpu_seconds() - before) / seconds


async def _measure_unschedulable() -> None:
    async with start_service(FLAT.build_queue_tree()) as clew:
        await FLAT.register_nodes(clew)
        baseline_seconds = await time_placement(clew, FLAT.build_specs(), FLAT.containers)
    async with start_service(FLAT.build_queue_tree()) as clew:
        await FLAT.register_nodes(clew)
        await clew.send(
            "POST", "/v1/nodes", {"id": "gpus", "capacity": {"gpu": 1, "memory": 10**9}}
        )
        # One request gets the only GPU. The others all differ, so no feasibility result is shared.
        requests = [{"resources": {"gpu": 1, "memory": 1000 + number}} for number in range(100_001)]
        specs = [
            {"queue": f"root.q{part % 2}", "priority": 1, "requests": requests[part::100]}
            for part in range(100)
        ]
        await time_placement(clew, specs, 1)
        # Each request is checked once, again when it may reserve, and has its pending reason
        # recorded.
        started = time.perf_counter()
        while await _measure_cpu_fraction(clew, 2) > 0.05 and time.perf_counter() < started + 60:
            pass
        print_metric(
            "until 100,000 such requests have settled", time.perf_counter() - started - 2, "s"
        )
        print_metric(
            "CPU while they cannot be placed", await _measure_cpu_fraction(clew, 4) * 100, "%", "0"
        )
        seconds = await time_placement(clew, FLAT.build_specs(), FLAT.containers + 1)
    note = f"{baseline_seconds / seconds:.2f} of the rate without them"
    print_metric("flat workload behind them", FLAT.containers / seconds, "/s", "≥ 35,000", note)

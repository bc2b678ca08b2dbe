"""Steady-state churn: a busy cluster with mixed requirements and a backlog of 100,000."""

import asyncio
import time
from itertools import product
from random import Random

from .harness import BenchmarkService, compute_percentile, print_metric, start_service
from .options import SCALES, get_seed
from .storage_baseline import measure_commit_baseline
from .workloads import WIDE, Json, build_requirement

_BACKLOG = 100_000
_CONTAINERS_PER_APPLICATION = 50
_BATCH_SIZE = 500
_MEASUREMENT_SECONDS = 8
# For each case, the resource limit of the parent queue and the number of users.
_CASES = {
    "held 90% full by a maximum": ({"max": "90%"}, 1),
    "nodes full": ({}, 1),
    "nodes full, 1,000 users": ({}, 1000),
}


async def main() -> None:
    baseline_rate = await measure_commit_baseline(100_000, 1000)
    for scale, (name, (maximum, users)) in product(SCALES, _CASES.items()):
        parent = {"name": "all", "resources": maximum, "queues": WIDE.build_queue_tree()}
        async with start_service([parent]) as clew:
            await WIDE.scale_by(scale).register_nodes(clew)
            rate, reads = await _ChurnDriver(clew, _BACKLOG * scale, users).run()
        note = f"releases + placements, each counted; {rate / baseline_rate:.2f} of the baseline"
        print_metric(f"{name}, {_BACKLOG * scale:,} waiting", rate, "/s", "≥ 15,000", note)
        print_metric(
            "  concurrent reads, p99", compute_percentile(reads, 0.99) * 1000, "ms", "≤ 50"
        )


class _ChurnDriver:
    """Releases and submits containers at equal rates, so that the backlog stays constant."""

    def __init__(self, clew: BenchmarkService, backlog: int, users: int) -> None:
        self._users = users
        self._backlog = backlog
        self._clew = clew
        self._random = Random(get_seed())
        self._running: list[str] = []
        self._placed = 0

    def _build_applications(self, containers: int) -> list[Json]:
        randrange = self._random.randrange
        return [
            {
                "queue": f"root.all.q{randrange(WIDE.queues)}",
                "user": f"user{randrange(self._users)}",
                "requests": [
                    {
                        "resources": build_requirement(randrange(WIDE.distinct_requirements)),
                        "count": _CONTAINERS_PER_APPLICATION,
                    }
                ],
            }
            for _ in range(containers // _CONTAINERS_PER_APPLICATION)
        ]

    async def run(self) -> tuple[float, list[float]]:
        clew = self._clew
        watcher = asyncio.create_task(self._track_allocations())
        while (pending := await self._wait_for_steady_state()) < self._backlog:
            container_count = min(self._backlog - pending, _BACKLOG) + _CONTAINERS_PER_APPLICATION
            await clew.send("POST", "/v1/applications", self._build_applications(container_count))
        # Wait until the pending requests are old enough to make reservations.
        await asyncio.sleep(2.5)
        reads: list[float] = []
        reader = asyncio.create_task(self._sample_read_latency(reads))
        placed, released, started = self._placed, 0, time.perf_counter()
        while time.perf_counter() < started + _MEASUREMENT_SECONDS:
            # Throttle releases to the placement rate, so that the cluster stays full.
            if released - (self._placed - placed) > 4 * _BATCH_SIZE:
                await asyncio.sleep(0.001)
                continue
            await clew.send(
                "POST", "/v1/containers/release", {"ids": self._pop_random_running(_BATCH_SIZE)}
            )
            await clew.send("POST", "/v1/applications", self._build_applications(_BATCH_SIZE))
            released += _BATCH_SIZE
        rate = (released + self._placed - placed) / (time.perf_counter() - started)
        watcher.cancel()
        reader.cancel()
        return rate, reads

    def _pop_random_running(self, count: int) -> list[str]:
        running, picked = self._running, list[str]()
        for _ in range(count):
            index = self._random.randrange(len(running))
            running[index], running[-1] = running[-1], running[index]
            picked.append(running.pop())
        return picked

    async def _wait_for_steady_state(self) -> int:
        """Wait until placement stops, and return the number of pending and reserved containers."""
        last = None
        while (counts := (await self._clew.send("GET", "/v1/cluster"))["containers"]) != last:
            last = counts
            await asyncio.sleep(0.1)
        return counts["pending"] + counts["reserved"]

    async def _track_allocations(self) -> None:
        async for events in (await self._clew.open_connection()).stream_events(
            "type=container.allocated"
        ):
            self._running += [event["container"] for event in events]
            self._placed += len(events)

    async def _sample_read_latency(self, seconds: list[float]) -> None:
        connection = await self._clew.open_connection()
        while True:
            started = time.perf_counter()
            await connection.send("GET", "/v1/queues/root.all.q0")
            seconds.append(time.perf_counter() - started)
            await asyncio.sleep(0.02)

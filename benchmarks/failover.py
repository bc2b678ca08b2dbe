"""PostgreSQL: failover time, and the placement rate relative to SQLite."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from statistics import median

from tests.support.postgres import PostgresServer

from .harness import TIMEOUT, BenchmarkService, create_serve_process, print_metric, start_service
from .placement import time_placement
from .workloads import FLAT, SMALL, WIDE, BenchmarkWorkload

_LARGE = BenchmarkWorkload("large", 5000, 100_000, 500, 2, 1)
_RUNS = 3
# The time allowed for a newly started standby to replay the log.
_STANDBY_CATCH_UP_SECONDS = 2


async def main() -> None:
    postgres = PostgresServer()
    try:
        await _measure_failovers(["--database", postgres.create_database()])
        for workload, one_per_request in ((SMALL, True), (FLAT, False), (WIDE, True)):
            await _compare_placement(postgres, workload, one_per_request)
    finally:
        postgres.close()


async def _measure_failovers(arguments: list[str]) -> None:
    async with start_service(_LARGE.build_queue_tree(), arguments) as leader:
        with (
            tempfile.TemporaryDirectory(prefix="clew-bench-") as directory,
            closing(create_serve_process(Path(directory), arguments)) as second,
        ):
            second.token = leader.process.token
            second.start()
            standby = BenchmarkService(second)
            await _LARGE.register_nodes(leader)
            await time_placement(leader, _LARGE.build_specs(), _LARGE.containers)
            await leader.wait_for_history()
            kills: list[float] = []
            for _ in range(_RUNS):
                kills.append(await _time_failover(standby, leader.process.kill))
                leader.close_connections()
                leader.process.start()
                leader, standby = standby, leader
            frozen = await _time_failover(standby, leader.process.freeze)
            leader.close_connections()
            standby.close_connections()
    live = f"{_LARGE.containers:,} live"
    note = f"median of {_RUNS}; slowest {max(kills):.2f}"
    print_metric(f"kill -9 to a standby serving, {live}", median(kills), "s", "≤ 2", note)
    print_metric(f"freeze to a standby serving, {live}", frozen, "s", "≤ 10")


async def _time_failover(standby: BenchmarkService, inject_fault: Callable[[], None]) -> float:
    """Return the seconds from `inject_fault()` until `standby` reports all containers allocated."""
    await standby.open_connection()
    await asyncio.sleep(_STANDBY_CATCH_UP_SECONDS)
    started = time.perf_counter()
    inject_fault()
    async with asyncio.timeout(TIMEOUT):
        while True:
            # A standby rejects requests until it becomes the leader.
            with suppress(RuntimeError):
                await standby.wait_for_count("allocated", _LARGE.containers)
                return time.perf_counter() - started
            await asyncio.sleep(0.01)


async def _compare_placement(
    postgres: PostgresServer, workload: BenchmarkWorkload, one_per_request: bool
) -> None:
    async def measure_rate(*arguments: str) -> float:
        async with start_service(workload.build_queue_tree(), arguments) as clew:
            await workload.register_nodes(clew)
            await clew.wait_for_history()
            seconds = await time_placement(
                clew, workload.build_specs(), workload.containers, one_per_request
            )
            return workload.containers / seconds

    # Interleaved, so that a change in the machine's speed affects both backends.
    runs = [
        (await measure_rate("--database", postgres.create_database()), await measure_rate())
        for _ in range(_RUNS)
    ]
    postgres_rate, sqlite_rate = (median(rates) for rates in zip(*runs, strict=True))
    label = f"{workload.name}, {'a POST each' if one_per_request else 'one POST'}, of SQLite's rate"
    print_metric(
        label,
        postgres_rate / sqlite_rate,
        "times",
        "≥ 0.7",
        f"{postgres_rate:,.0f} per second against {sqlite_rate:,.0f}",
    )

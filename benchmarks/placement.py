"""Containers placed per second over HTTP, from the first submission to the last allocation."""

import asyncio
import time
from collections.abc import Iterator
from statistics import median

import orjson

from .harness import BenchmarkService, HttpConnection, print_metric, start_service
from .options import LARGE, get_run_count, is_selected
from .storage_baseline import measure_commit_baseline
from .workloads import FLAT, SMALL, TWO_LARGE, WIDE, BenchmarkWorkload, Json

_CONNECTIONS = 8


async def main() -> None:
    baseline_rate = await measure_commit_baseline(100_000, 1000)
    print_metric("baseline commit loop, 1,000 events per commit", baseline_rate, "/s")
    for workload in (w.apply_scale_option() for w in (SMALL, TWO_LARGE, FLAT, WIDE)):
        for label, options in (
            ("one POST", {}),
            ("a POST each", {"one_per_request": True}),
            ("limits and ACLs", {"limited": True}),
        ):
            if not is_selected(f"{workload.name}, {label}"):
                continue
            runs = [await _measure_workload(workload, **options) for _ in range(get_run_count())]
            rate, lag = (median(samples) for samples in zip(*runs, strict=True))
            note = f"{rate / baseline_rate:.2f} of the baseline; history {lag:.2f} s behind"
            print_metric(f"{workload.name}, {label}", rate, "/s", "≥ 35,000", note)
        if LARGE:
            rate, lag = await _measure_workload(workload.scale_by(10))
            print_metric(
                "  ten times the size", rate, "/s", "≥ 35,000", f"history {lag:.2f} s behind"
            )


async def _measure_workload(
    workload: BenchmarkWorkload, one_per_request: bool = False, limited: bool = False
) -> tuple[float, float]:
    async with start_service(workload.build_queue_tree(limited=limited)) as clew:
        await workload.register_nodes(clew)
        await clew.wait_for_history()
        seconds = await time_placement(
            clew, workload.build_specs(limited=limited), workload.containers, one_per_request
        )
        return workload.containers / seconds, await clew.wait_for_history()


async def time_placement(
    clew: BenchmarkService,
    specs: list[Json],
    expected_allocated: int,
    one_per_request: bool = False,
) -> float:
    """Submit `specs`, and return the seconds until the allocated count is `expected_allocated`."""
    if one_per_request:
        bodies = [orjson.dumps(spec) for spec in specs]
    else:
        bodies = [orjson.dumps(part) for part in _split_into_batches(specs)]
    connection_count = _CONNECTIONS if one_per_request else 1
    return await time_submissions(clew, bodies, expected_allocated, connection_count)


async def time_submissions(
    clew: BenchmarkService, bodies: list[bytes], expected_allocated: int, connection_count: int = 1
) -> float:
    """POST `bodies`, and return the seconds until the allocated count is `expected_allocated`."""
    connections = [await clew.open_connection() for _ in range(connection_count)]
    remaining = iter(bodies)

    async def submit_remaining(connection: HttpConnection) -> None:
        for body in remaining:
            await connection.send("POST", "/v1/applications", body)

    started = time.perf_counter()
    await asyncio.gather(*map(submit_remaining, connections))
    await clew.wait_for_count("allocated", expected_allocated)
    return time.perf_counter() - started


def _split_into_batches(specs: list[Json]) -> Iterator[list[Json]]:
    """Split `specs` into the fewest batches that respect the limit on containers per call."""
    batch: list[Json] = []
    containers = 0
    for spec in specs:
        count = sum(request.get("count", 1) for request in spec["requests"])
        if containers + count > 200_000:
            yield batch
            batch, containers = [], 0
        batch.append(spec)
        containers += count
    yield batch

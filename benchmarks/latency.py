"""Single submissions: latency on an idle service, and throughput from many clients."""

import asyncio
import time
from itertools import count
from statistics import median

from .harness import (
    BenchmarkService,
    HttpConnection,
    compute_percentile,
    print_metric,
    start_service,
)
from .options import is_selected, scale_count
from .storage_baseline import measure_commit_baseline
from .workloads import FLAT, Json

_SUBMISSIONS = 20_000
_numbers = count()


def _build_application() -> Json:
    return {"id": f"job-{next(_numbers)}", "requests": [{"resources": {"cpu": 1, "memory": 10}}]}


async def main() -> None:
    commit_seconds = 1 / await measure_commit_baseline(500, 1)
    print_metric("baseline commit of one event", commit_seconds * 1000, "ms")
    for case_name, measure in (
        ("idle", _measure_idle_latency),
        ("64 clients", _measure_concurrent_submissions),
    ):
        if is_selected(case_name):
            async with start_service() as clew:
                await FLAT.apply_scale_option().register_nodes(clew)
                await measure(clew, commit_seconds)


async def _measure_idle_latency(clew: BenchmarkService, commit_seconds: float) -> None:
    allocations = (await clew.open_connection()).stream_events("type=container.allocated")
    next_events = asyncio.ensure_future(anext(allocations))
    seconds: list[float] = []
    for _ in range(scale_count(1000)):
        started = time.perf_counter()
        await clew.send("POST", "/v1/applications", _build_application())
        while not await next_events:
            next_events = asyncio.ensure_future(anext(allocations))
        seconds.append(time.perf_counter() - started)
        next_events = asyncio.ensure_future(anext(allocations))
        await asyncio.sleep(0.002)
    next_events.cancel()
    p50, p99 = median(seconds), compute_percentile(seconds, 0.99)
    print_metric(
        "submit to allocated, idle, p50",
        p50 * 1000,
        "ms",
        "≤ 2",
        f"{p50 / commit_seconds:.1f} baseline commits",
    )
    print_metric("submit to allocated, idle, p99", p99 * 1000, "ms", "≤ 10")


async def _measure_concurrent_submissions(clew: BenchmarkService, commit_seconds: float) -> None:
    submission_count = scale_count(_SUBMISSIONS)
    remaining = iter([_build_application() for _ in range(submission_count)])

    async def submit_remaining(connection: HttpConnection) -> None:
        for spec in remaining:
            await connection.send("POST", "/v1/applications", spec)

    connections = [await clew.open_connection() for _ in range(64)]
    started = time.perf_counter()
    await asyncio.gather(*map(submit_remaining, connections))
    rate = submission_count / (time.perf_counter() - started)
    await clew.wait_for_count("allocated", submission_count)
    note = f"{rate * commit_seconds:.1f} for each baseline commit"
    print_metric("single submissions from 64 clients", rate, "/s", "≥ 4,000", note)

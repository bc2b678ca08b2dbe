"""Memory, the time from kill -9 to serving, and the speed of replay."""

import gc
import time

from clew.events.log import read_verified_commits
from clew.events.sql_log import SqlLogReader
from clew.projections.reducers.dispatch import apply_record
from clew.projections.state.cluster import Cluster
from clew.service.storage.location import Location

from .harness import BenchmarkService, print_metric, start_service
from .options import LARGE
from .placement import time_placement
from .workloads import FLAT, TWO_LARGE, BenchmarkWorkload

_FULL = BenchmarkWorkload("full", 5000, 100_000, 500, 2, 1)


async def main() -> None:
    async with start_service(FLAT.build_queue_tree()) as clew:
        idle = clew.get_rss_megabytes()
        await _populate_cluster(clew, FLAT)
        label = "memory for the flat workload, above idle"
        print_metric(
            label,
            clew.get_rss_megabytes() - idle,
            "MB",
            "≤ 90",
            f"both processes; idle is {idle:.0f}",
        )
    cases = [(TWO_LARGE, "≤ 1"), (_FULL, "≤ 2")]
    if LARGE:
        cases.append((_FULL.scale_by(10), ""))
    for workload, target in cases:
        async with start_service(workload.build_queue_tree()) as clew:
            empty = await clew.time_restart()
            await _populate_cluster(clew, workload)
            print_metric(
                f"memory with {workload.containers:,} live", clew.get_rss_megabytes(), "MB"
            )
            seconds = await clew.time_restart()
            await clew.wait_for_count("allocated", workload.containers)
            label = f"kill -9 to serving, {workload.containers:,} live"
            print_metric(label, seconds, "s", target, f"{seconds / empty:.1f} of an empty log's")
    async with start_service(_FULL.build_queue_tree()) as clew:
        await _measure_with_history(clew)


async def _populate_cluster(clew: BenchmarkService, workload: BenchmarkWorkload) -> None:
    await workload.register_nodes(clew)
    await time_placement(clew, workload.build_specs(), workload.containers)
    await clew.wait_for_history()


async def _measure_with_history(clew: BenchmarkService) -> None:
    """Replace all live containers repeatedly, so that only the history grows."""
    await _FULL.register_nodes(clew)
    specs = [{"queue": spec["queue"], "requests": spec["requests"]} for spec in _FULL.build_specs()]
    sizes: list[float] = []
    admitted: list[dict[str, list[str]]] = []
    for _ in range(7):
        for application in admitted:
            await clew.send("POST", "/v1/containers/release", {"ids": application["containers"]})
        admitted = (await clew.send("POST", "/v1/applications", specs))["items"]
        await clew.wait_for_count("allocated", _FULL.containers)
        await clew.wait_for_history()
        sizes.append(clew.get_rss_megabytes())
    events = (await clew.send("GET", "/v1/cluster"))["position"]
    print_metric(
        f"memory at {events:,} events, against 3/7 of them", sizes[-1] / sizes[2], "times", "flat"
    )
    print_metric(
        "kill -9 to serving, 100,000 live, that history", await clew.time_restart(), "s", "≤ 2"
    )
    clew.process.kill()
    print_metric("replay of it all", events / await _time_replay(clew), "/s", "≥ 250,000")


async def _time_replay(clew: BenchmarkService) -> float:
    log, cluster = SqlLogReader(Location.from_options(clew.process.data, None).log), Cluster()
    gc.disable()
    started = time.perf_counter()
    async for commit in read_verified_commits(log):
        for record in commit.decode_records():
            apply_record(cluster, record)
        cluster.prune_finished(cluster.position)
    seconds = time.perf_counter() - started
    gc.enable()
    await log.close()
    return seconds

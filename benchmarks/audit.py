"""Query latency, verification rate, disk size and memory on a log of --events=10000000."""

import asyncio
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from random import Random
from statistics import median

import psutil

from clew.service.common.paths import write_private_file
from clew.service.maintenance.archive import archive_offline
from clew.service.maintenance.verify import verify_store
from clew.service.storage.location import HISTORY_FILE, LOG_FILE, Location
from clew.service.storage.query_store import open_store

from .audit_log import INCARNATION, NODE_COUNT, QUEUE_COUNT, USER_COUNT, build_log
from .harness import (
    BenchmarkService,
    HttpConnection,
    compute_percentile,
    create_serve_process,
    print_metric,
)
from .options import get_option, get_seed

_SHORT_LOG_EVENTS = 100_000

# A label, the target in milliseconds, the repeat count, and a function that builds a random URL.
_Query = tuple[str, int | None, int, Callable[[], str]]


def _build_queries(event_count: int) -> list[_Query]:
    randrange = Random(get_seed()).randrange

    def draw_container_id() -> str:
        return f"c-{INCARNATION}-{randrange(1, event_count // 6)}"

    def draw_events_query() -> str:
        filters = (
            f"user=user-{randrange(USER_COUNT)}",
            f"node=node-{randrange(NODE_COUNT)}",
            f"queue=q{randrange(QUEUE_COUNT)}&type=container.preempted",
            f"node=node-{randrange(NODE_COUNT)}&user=user-{randrange(USER_COUNT)}&type=container.released",
            f"application=app-{INCARNATION}-{randrange(1, event_count // 40)}",
            "type=container.allocated",
        )
        return f"events?{filters[randrange(len(filters))]}&since={randrange(1, 30)}d"

    def draw_position() -> int:
        return randrange(event_count // 3, event_count)

    return [
        ("one container's timeline", 20, 200, lambda: f"containers/{draw_container_id()}/explain"),
        (
            "  with replayed details",
            None,
            3,
            lambda: f"containers/{draw_container_id()}/explain?detail=1",
        ),
        ("a page of filtered events", 50, 120, draw_events_query),
        (
            "a page of finished work",
            None,
            10,
            lambda: f"history/containers?user=user-{randrange(9)}",
        ),
        ("full point-in-time state", 1000, 8, lambda: f"state?at={draw_position()}"),
        ("a month's usage by user", 1000, 3, lambda: "usage?by=user&since=31d"),
        ("  by queue, GPU model and day", 1000, 3, lambda: "usage?by=queue,label:model&period=day"),
        ("the month's timeline", None, 3, lambda: "timeline"),
        (
            "starvation report of a queue, one day",
            None,
            1,
            lambda: f"explain?queue=q{randrange(QUEUE_COUNT)}",
        ),
    ]


async def _prepare_log(root: Path, event_count: int) -> Path:
    """Return the directory of a log with `event_count` events, building it unless it is cached."""
    directory = root / str(event_count)
    if not (directory / "token").exists():
        shutil.rmtree(directory, ignore_errors=True)
        started = time.perf_counter()
        await build_log(directory / "data", event_count)
        write_private_file(directory / "token", secrets.token_urlsafe())
        print_metric(
            f"building {event_count:,} events and their history", time.perf_counter() - started, "s"
        )
    return directory


@asynccontextmanager
async def _serve_log(directory: Path) -> AsyncIterator[BenchmarkService]:
    # The generated log is written as a copy, which would otherwise start paused.
    process = create_serve_process(directory, ["--resume"])
    process.token = (directory / "token").read_text()
    clew = BenchmarkService(process)
    try:
        process.start()
        await clew.open_connection()
        await clew.wait_for_history()
        yield clew
    finally:
        clew.close_connections()
        process.close()


async def _time_request(connection: HttpConnection, target: str) -> float:
    started = time.perf_counter()
    await connection.fetch_body("GET", f"/v1/{target}")
    return (time.perf_counter() - started) * 1000


async def _time_queries(clew: BenchmarkService, event_count: int) -> None:
    connection, queries = await clew.open_connection(), _build_queries(event_count)
    first = await _time_request(connection, "history/containers?limit=1")
    print_metric("the first query, which starts a worker", first, "ms")
    for label, target, repeat_count, build_target in queries:
        latencies = [await _time_request(connection, build_target()) for _ in range(repeat_count)]
        note = f"median of {repeat_count}; slowest {max(latencies):,.0f}"
        print_metric(label, median(latencies), "ms", f"≤ {target:,}" if target else "", note)
    idle_latency = await _measure_scheduling_latency(clew, 300)

    async def run_query_load(load_queries: list[_Query]) -> None:
        load_connection = await clew.open_connection()
        for _ in range(10_000):
            for _, _, _, build_target in load_queries:
                await _time_request(load_connection, build_target())

    load_tasks = [
        asyncio.create_task(run_query_load(load_queries))
        for load_queries in (queries[:4], queries[4:8])
    ]
    note = await _measure_scheduling_latency(clew, 1000)
    for load_task in load_tasks:
        if not load_task.cancel():
            load_task.result()
    print_metric(
        "submit to allocated while queries run, p99",
        note,
        "ms",
        "≤ 50",
        f"{idle_latency:.1f} alone",
    )


async def _measure_scheduling_latency(clew: BenchmarkService, repeat_count: int) -> float:
    """Return the p99 of the milliseconds from submission to allocation."""
    spec = {"queue": "root.q0", "requests": [{"resources": {"cpu": 1}}]}
    latencies: list[float] = []
    for _ in range(repeat_count):
        started = time.perf_counter()
        (id,) = (await clew.send("POST", "/v1/applications", spec))["containers"]
        async with asyncio.timeout(60):
            while (await clew.send("GET", f"/v1/containers/{id}"))["state"] != "allocated":
                pass
        latencies.append((time.perf_counter() - started) * 1000)
        await clew.send("POST", "/v1/containers/release", {"ids": [id]})
        await asyncio.sleep(0.003)
    return compute_percentile(latencies, 0.99)


async def _measure_memory(directory: Path, event_count: int) -> tuple[float, float]:
    """Return the megabytes of the service with its projector, and of a warmed-up query worker."""
    async with _serve_log(directory) as clew:
        service_processes = [main := psutil.Process(clew.process.pid), *main.children()]
        connection = await clew.open_connection()
        for _, _, _, build_target in _build_queries(event_count)[:6]:
            await _time_request(connection, build_target())
        megabytes = sum(process.memory_info().rss for process in service_processes) / 1e6
        return megabytes, clew.get_rss_megabytes() - megabytes


async def _measure_verification(data: Path) -> None:
    async with open_store(data) as store:
        started = time.perf_counter()
        verification = await verify_store(store)
        if not verification.ok:
            raise RuntimeError(verification.faults)
        print_metric(
            "verify", verification.position / (time.perf_counter() - started), "/s", "≥ 200,000"
        )


def _sum_file_sizes(directory: Path, pattern: str = "") -> int:
    return sum(path.stat().st_size for path in directory.glob(f"{pattern}*"))


async def _measure_size(data: Path, event_count: int) -> None:
    history = _sum_file_sizes(data, HISTORY_FILE) / event_count
    note = f"{history:.0f} of them history"
    print_metric(
        "on disk per event, all files", _sum_file_sizes(data) / event_count, "bytes", "≤ 250", note
    )
    # Archive a copy, so that the cached log can be reused.
    with tempfile.TemporaryDirectory(dir=data.parent) as name:
        for path in data.glob(f"{LOG_FILE}*"):
            shutil.copy(path, name)
        await archive_offline(Location.from_options(name))
        log = _sum_file_sizes(Path(name)) / event_count
        print_metric(
            "once archived, the log", log, "bytes", "≤ 25", f"{log + history:.0f} with history"
        )


async def main() -> None:
    """Run the parts in `--only`. The logs are cached in `--directory` for the next run."""
    event_count = max(int(get_option("events", 10_000_000)), _SHORT_LOG_EVENTS)
    root = Path(get_option("directory", Path(tempfile.gettempdir(), "clew-bench-audit")))
    parts = get_option("only", "queries,memory,verify,size").split(",")
    directory = await _prepare_log(root, event_count)
    if "queries" in parts:
        async with _serve_log(directory) as clew:
            await _time_queries(clew, event_count)
    if "memory" in parts:
        short, _ = await _measure_memory(
            await _prepare_log(root, _SHORT_LOG_EVENTS), _SHORT_LOG_EVENTS
        )
        long, worker = await _measure_memory(directory, event_count)
        note = f"as at {_SHORT_LOG_EVENTS:,} events; a query worker has {worker:.0f}"
        print_metric("memory of the service and its projector", long, "MB", f"≈ {short:.0f}", note)
    if "verify" in parts:
        await _measure_verification(directory / "data")
    if "size" in parts:
        await _measure_size(directory / "data", event_count)

"""Placement while 100 readers follow the event stream, and with `--large` the limit of 1,000."""

import asyncio
import re
import socket
import time
import zlib
from itertools import cycle
from random import Random

import psutil

from .harness import TIMEOUT, BenchmarkService, print_metric, start_service
from .options import LARGE, get_seed
from .placement import time_placement
from .workloads import BenchmarkWorkload

_WORKLOADS = (
    BenchmarkWorkload("batches of 200", 5000, 50_000, 250, 20, 1),
    BenchmarkWorkload("one container per application", 5000, 20_000, 20_000, 20, 1),
)
_READER_MODES = ("fast", "slow", "stalled")
# A slow reader receives this many bytes every 0.1 s.
_SLOW_READ_BYTES = 2048
_POSITION = re.compile(rb"\nid: \w+:(\d+)")


async def main() -> None:
    for workload in _WORKLOADS:
        for readers in (0, 100, 1000) if LARGE else (0, 100):
            async with start_service(workload.build_queue_tree()) as clew, asyncio.timeout(TIMEOUT):
                await _measure_workload(clew, workload, readers, Random(get_seed()))


async def _measure_workload(
    clew: BenchmarkService, workload: BenchmarkWorkload, count: int, random: Random
) -> None:
    await workload.register_nodes(clew)
    await clew.wait_for_history()
    start = (await clew.send("GET", "/healthz"))["position"]
    # Each application is submitted, and each container requested and allocated.
    span = f"after={start}&until={start + workload.applications + 2 * workload.containers + 1}"
    modes, drain_event = cycle(_READER_MODES), asyncio.Event()
    queries = [span + _choose_filter(workload, random) for _ in range(count)]
    reading = asyncio.gather(
        *(_read_stream(clew, query, next(modes), drain_event) for query in queries)
    )
    scraper = await clew.open_connection()
    while b"clew_open_streams %d.0" % count not in await scraper.fetch_body("GET", "/metrics"):
        await asyncio.sleep(0.05)
    process = psutil.Process(clew.process.pid)
    sizes, cpu = [process.memory_info().rss], sum(process.cpu_times()[:2])
    memory_sampler = asyncio.create_task(_sample_memory(process, sizes))

    seconds = await time_placement(
        clew, workload.build_specs(), workload.containers, workload.applications < 1000
    )
    cpu, placed = sum(process.cpu_times()[:2]) - cpu, time.perf_counter()
    note = f"{workload.containers / cpu:,.0f} for each second of the service's CPU"
    label = f"{workload.name}, {count:,} readers"
    print_metric(label, workload.containers / seconds, "/s", "≥ 10,000", note)

    drain_event.set()
    checksums = await reading
    drained = time.perf_counter() - placed
    memory_sampler.cancel()
    print_metric(
        "  the service's memory at its peak, above idle", (max(sizes) - sizes[0]) / 1e6, "MB"
    )
    if count:
        note = (
            f"{await _verify_streams(clew, queries, checksums):,} events, none missed or repeated"
        )
        print_metric("  then, until every reader has caught up", drained, "s", note=note)


def _choose_filter(workload: BenchmarkWorkload, random: Random) -> str:
    """Return a random filter for half of the readers, and an empty string for the others."""
    filters = (
        "&type=container.allocated",
        f"&application=app-{random.randrange(workload.applications)}",
        f"&queue=q{random.randrange(workload.queues)}",
        f"&node=n{random.randrange(workload.nodes)}",
    )
    return random.choice(filters) if random.random() < 0.5 else ""


async def _sample_memory(process: psutil.Process, sizes: list[int]) -> None:
    while True:
        await asyncio.sleep(0.02)
        sizes.append(process.memory_info().rss)


async def _read_stream(
    clew: BenchmarkService, query: str, mode: str, drain_event: asyncio.Event
) -> int:
    """Return a checksum of the received positions. `mode` applies until `drain_event` is set."""
    loop, checksum, partial_line = asyncio.get_running_loop(), 0, b""
    with socket.socket() as connection:
        connection.setblocking(False)
        await loop.sock_connect(connection, ("127.0.0.1", clew.process.port))
        # HTTP/1.0 avoids chunked encoding, so the response needs no decoding.
        head = f"GET /v1/events/stream?{query} HTTP/1.0\r\n"
        head += f"Authorization: Bearer {clew.process.token}\r\n\r\n"
        await loop.sock_sendall(connection, head.encode())
        if mode == "stalled":
            await drain_event.wait()
        while True:
            is_slow = mode == "slow" and not drain_event.is_set()
            await asyncio.sleep(0.1 if is_slow else 0)
            if not (
                data := await loop.sock_recv(connection, _SLOW_READ_BYTES if is_slow else 2**18)
            ):
                return checksum
            data = partial_line + data
            lines_end = max(0, data.rfind(b"\n"))
            checksum = zlib.crc32(b"".join(_POSITION.findall(data, 0, lines_end)), checksum)
            partial_line = data[lines_end:]


async def _verify_streams(clew: BenchmarkService, queries: list[str], checksums: list[int]) -> int:
    """Compare each stream with the paginated result of its query, and return the event count."""
    expected = {query: await _checksum_pages(clew, query) for query in set(queries)}
    for query, checksum in zip(queries, checksums, strict=True):
        if checksum != expected[query][0]:
            raise RuntimeError(f"a reader of {query} missed or repeated an event")
    return sum(expected[query][1] for query in queries)


async def _checksum_pages(clew: BenchmarkService, query: str) -> tuple[int, int]:
    positions: list[int] = []
    cursor = "0"
    while cursor:
        page = await clew.send("GET", f"/v1/events?{query}&limit=10000&cursor={cursor}")
        positions += (event["position"] for event in page["items"])
        cursor = page["next"]
    return zlib.crc32("".join(map(str, positions)).encode()), len(positions)

"""The service under test, a minimal HTTP client for it, and result printing."""

import asyncio
import ctypes
import json
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import orjson
import psutil

from clew.service.testing.server_process import ServeProcess

from .options import get_clew_command, get_option

# The timeout of every wait in a benchmark, in seconds.
TIMEOUT = 300
# A process that uses less than this fraction of a core is idle.
_IDLE_CPU_FRACTION = 0.02
_IDLE_SAMPLE_COUNT = 5
_LIBC = ctypes.CDLL(None)


class HttpConnection:
    """A minimal HTTP/1.1 client, since the load generator shares its cores with the service."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str
    ) -> None:
        self._reader, self._writer = reader, writer
        self._headers = f"HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"

    async def send(self, method: str, target: str, body: Any = None) -> Any:
        """Return the decoded JSON response. A `body` of bytes is sent without encoding."""
        return orjson.loads(await self.fetch_body(method, target, body))

    async def fetch_body(self, method: str, target: str, body: Any = None) -> bytes:
        content = body if isinstance(body, bytes) else b"" if body is None else orjson.dumps(body)
        head = await self._send_request(method, target, content)
        length = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0])
        reply = await self._reader.readexactly(length)
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{method} {target}: {reply.decode()}")
        return reply

    async def _send_request(self, method: str, target: str, content: bytes) -> bytes:
        head = f"{method} {target} {self._headers}Content-Length: {len(content)}\r\n\r\n"
        self._writer.write(head.encode() + content)
        return await self._reader.readuntil(b"\r\n\r\n")

    async def stream_events(self, query: str) -> AsyncIterator[list[dict[str, Any]]]:
        """Yield the server-sent events of each HTTP chunk. The connection cannot be reused."""
        await self._send_request("GET", f"/v1/events/stream?{query}", b"")
        while size := int(await self._reader.readline(), 16):
            lines = (await self._reader.readexactly(size + 2)).split(b"\n")
            yield [orjson.loads(line[5:]) for line in lines if line.startswith(b"data:")]

    def close(self) -> None:
        self._writer.close()


class BenchmarkService:
    """`clew serve` with default settings, on a new data directory."""

    def __init__(self, process: ServeProcess) -> None:
        self.process = process
        self._connections: list[HttpConnection] = []

    async def open_connection(self) -> HttpConnection:
        streams = await asyncio.open_connection("127.0.0.1", self.process.port, limit=2**24)
        self._connections.append(HttpConnection(*streams, self.process.token))
        return self._connections[-1]

    async def send(self, method: str, target: str, body: Any = None) -> Any:
        return await self._connections[0].send(method, target, body)

    async def fetch_body(self, method: str, target: str, body: Any = None) -> bytes:
        return await self._connections[0].fetch_body(method, target, body)

    async def time_restart(self) -> float:
        """Kill and restart the service, and return the seconds until it responds."""
        self.close_connections()
        started = time.perf_counter()
        self.process.kill()
        self.process.start()
        await self.open_connection()
        await self.send("GET", "/v1/cluster")
        return time.perf_counter() - started

    def close_connections(self) -> None:
        while self._connections:
            self._connections.pop().close()

    async def wait_for_count(self, state: str, count: int) -> None:
        """Wait until exactly `count` containers are durably in `state`."""
        async with asyncio.timeout(TIMEOUT):
            while (await self.send("GET", "/v1/cluster"))["containers"][state] != count:
                await asyncio.sleep(0.002)

    async def wait_for_history(self) -> float:
        """Wait until history has caught up with the log, and return the seconds that took."""
        started = time.perf_counter()
        await self.send("GET", "/v1/events?user=nobody&limit=1")
        return time.perf_counter() - started

    async def wait_until_idle(self, idle_seconds: float) -> None:
        """Wait until the main process has been idle for `idle_seconds`. Sends no request."""
        process = psutil.Process(self.process.pid)
        samples = deque([self.get_main_cpu_seconds()], maxlen=_IDLE_SAMPLE_COUNT + 1)
        async with asyncio.timeout(TIMEOUT):
            while (
                len(samples) <= _IDLE_SAMPLE_COUNT
                or samples[-1] - samples[0] > _IDLE_CPU_FRACTION * idle_seconds
                # On a busy machine, a runnable process may get no CPU time for a while.
                or process.status() != psutil.STATUS_SLEEPING
            ):
                await asyncio.sleep(idle_seconds / _IDLE_SAMPLE_COUNT)
                samples.append(self.get_main_cpu_seconds())

    def _list_processes(self) -> list[psutil.Process]:
        main = psutil.Process(self.process.pid)
        return [main, *main.children(recursive=True)]

    def get_rss_megabytes(self) -> float:
        """Return the resident memory of the service and its child processes."""
        return sum(process.memory_info().rss for process in self._list_processes()) / 1e6

    def get_cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._list_processes())

    def get_main_rss_megabytes(self) -> float:
        """Return the resident memory of the service, without its child processes."""
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def get_main_cpu_seconds(self) -> float:
        """Return the CPU time of the service, without its child processes."""
        # psutil counts ticks of 10 ms, which is more than one release costs.
        clock_id = ctypes.c_int()
        if error_number := _LIBC.clock_getcpuclockid(self.process.pid, ctypes.byref(clock_id)):
            raise OSError(error_number, f"no CPU clock for process {self.process.pid}")
        return time.clock_gettime(clock_id.value)


def create_serve_process(directory: Path, arguments: Sequence[str] = ()) -> ServeProcess:
    """Return a `ServeProcess`, not yet started, of the installation that is measured."""
    return ServeProcess(directory, arguments, clew_command=get_clew_command())


def format_queue_file(queues: Sequence[dict[str, Any]], **root: Any) -> str:
    tree = {"name": "root", "submitacl": "*", "queues": list(queues), **root}
    return json.dumps({"partitions": [{"name": "default", "queues": [tree]}]})


@asynccontextmanager
async def start_service(
    queues: Sequence[dict[str, Any]] = (), arguments: Sequence[str] = (), **root: Any
) -> AsyncIterator[BenchmarkService]:
    """Start a service, and yield it once its history projector is running."""
    with tempfile.TemporaryDirectory(prefix="clew-bench-") as directory:
        process = create_serve_process(Path(directory), arguments)
        running = BenchmarkService(process)
        try:
            process.start(format_queue_file(queues, **root) if queues else None)
            await running.open_connection()
            await running.wait_for_history()
            yield running
        finally:
            running.close_connections()
            process.close()


def check_equal(description: str, actual: object, expected: object) -> None:
    """Fail the benchmark unless the service did the work that was measured."""
    if actual != expected:
        raise RuntimeError(f"{description}: expected {expected}, found {actual}")


def format_value(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_metric(label: str, value: float, unit: str, target: str = "", note: str = "") -> None:
    """Print a result, and append it as a JSON line to the file `--results=PATH`, if that is set."""
    print(f"{label:<52}{format_value(value):>10} {unit:<6}{target:<16}{note}", flush=True)
    if results_path := get_option("results", ""):
        with open(results_path, "a") as results_file:
            print(json.dumps({"label": label, "value": value, "unit": unit}), file=results_file)


def compute_percentile(values: Sequence[float], fraction: float) -> float:
    return sorted(values)[min(len(values) - 1, int(len(values) * fraction))]

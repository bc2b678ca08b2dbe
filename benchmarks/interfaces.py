"""Every client command and the Python client's main calls, each compared with a baseline."""

import inspect
import os
import random
import subprocess
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import orjson
import psutil

from clew.service.client import AsyncClient, Client

from .harness import TIMEOUT, BenchmarkService, print_metric, start_service
from .options import LARGE, get_clew_interpreter, get_option, get_seed
from .workloads import Json, register_node_specs

_CONTAINERS_PER_APPLICATION = 100
_CALL_COUNT = 200
# Each command also runs with --json. The value is the route whose raw pages are its baseline.
_READ_COMMANDS = {
    "whoami": "",
    "status": "",
    "queues": "",
    "nodes": "/v1/nodes?",
    "nodes n1": "",
    "apps": "/v1/applications?",
    "containers --node n1": "",
    "containers --limit 1000": "",
    "events --app app-9": "",
    "events --until 10001": "/v1/events?until=10001&",
    "explain {waiting}": "",
    "explain app-9": "",
    "explain --queue root.q0": "",
    "state --limit 100": "",
    "usage": "",
    "history apps": "",
    "history containers --limit 100": "",
    "history config": "",
    "history gpu n0 0": "",
    "config show": "",
    "token list": "",
    "logs echo": "",
}
# The run time of these commands is proportional to their row count.
_EXPORT_COMMANDS = {
    "containers": "/v1/containers?",
    "containers --json": "/v1/containers?",
    "state --json": "/v1/state?",
    "history containers --csv": "/v1/history/containers?",
}
_OFFLINE_COMMANDS = ("events --app app-9", "explain app-9", "state", "usage", "history apps")
# `{run}` is replaced by the run number.
_OTHER_COMMANDS = (
    "--help",
    "submit {application}",
    "submit {application} --dry-run",
    "cancel spare-{run}",
    "config check {queues}",
    "config apply {queues}",
    "config import {yarn}",
    "token create user-{run}",
    "node add extra-{run} --resources cpu=1",
    "node drain extra-{run}",
    "node remove extra-{run}",
    "run -q --queue root.q0 --cpu 100m -- true",
)
# Too small for any container but those that have a command.
_LOCAL_NODE = ["--local-node", "--resources", "cpu=1,memory=512Mi"]
_YARN = {"root.queues": "a,b", "root.a.capacity": 30, "root.b.capacity": 70}


async def main() -> None:
    for nodes in (50, 5000, 50_000) if LARGE else (50, 5000):
        print(f"\n{nodes:,} nodes, {nodes * 20:,} live containers\n")
        async with start_service([{"name": "q0"}, {"name": "q1"}], _LOCAL_NODE) as clew:
            with Client(clew.process.url, clew.process.token) as client:
                await _populate_cluster(clew, client, nodes, random.Random(get_seed()))
                await _measure_commands(clew, client)
                await _measure_client_calls(clew, client)


def _build_application(count: int = 1, cpu: float = 1, memory: int = 1, **fields: Any) -> Json:
    request = {"count": count, "resources": {"cpu": cpu, "memory": memory * 2**30}}
    return {"queue": "root.q0", "requests": [request], **fields}


async def _populate_cluster(
    clew: BenchmarkService, client: Client, nodes: int, generator: random.Random
) -> None:
    """Create twenty live containers per node, and a tenth as many ended ones."""
    capacity = {"cpu": 128, "memory": "512Gi"}
    await register_node_specs(
        clew,
        [
            {
                "capacity": capacity | {"gpu": 8 if n % 10 == 0 else 0},
                "labels": {"zone": f"z{n % 3}"},
            }
            for n in range(nodes)
        ],
    )
    live, ended = (
        nodes * 20 // _CONTAINERS_PER_APPLICATION,
        nodes * 2 // _CONTAINERS_PER_APPLICATION,
    )
    for number in range(live + ended):
        requirement = (generator.choice((0.5, 1, 2)), generator.randint(1, 8))
        owner = {"user": f"user{generator.randrange(20)}", "queue": f"root.q{number % 2}"}
        submitted = client.submit(
            _build_application(
                _CONTAINERS_PER_APPLICATION, *requirement, id=f"app-{number}", **owner
            )
        )
        if number < ended:
            await clew.wait_for_count("pending", 0)
            client.release(submitted.containers, exit_code=0)
    await clew.wait_for_count("pending", 0)
    await clew.wait_for_history()


async def _measure_commands(clew: BenchmarkService, client: Client) -> None:
    directory, runs = clew.process.data.parent, int(get_option("runs", 2))
    yarn = {f"yarn.scheduler.capacity.{key}": value for key, value in _YARN.items()}
    properties = (
        f"<property><name>{k}</name><value>{v}</value></property>" for k, v in yarn.items()
    )
    files = {
        "application": orjson.dumps(_build_application()).decode(),
        "queues": client.config(),
        "yarn": f"<configuration>{''.join(properties)}</configuration>",
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    client.submit_all(_build_application(id=f"spare-{run}") for run in range(runs))
    echo = {"resources": {"cpu": "100m"}, "command": ["echo", "hello"]}
    client.submit({"id": "echo", "queue": "root.q0", "requests": [echo]})
    assert client.wait("echo", TIMEOUT).state == "succeeded"
    [waiting] = client.submit(_build_application(cpu=10_000)).containers
    placeholders = {"waiting": waiting, "data": "data", **{name: name for name in files}}
    environment = {"HOME": str(directory), "CLEW_URL": clew.process.url}
    environment["CLEW_TOKEN"] = clew.process.token
    run_python = partial(_run_python, cwd=directory, env=os.environ | environment)
    python, _ = min(run_python(["-c", "pass"]) for _ in range(5))
    print_metric("python -c pass", python * 1000, "ms")

    async def measure_command(
        command: str, route: str = "", target: str = "≤ 200", runs: int = runs
    ) -> None:
        lines = [command.format(run=run, **placeholders) for run in range(runs)]
        seconds, memory = min(run_python(["-m", "clew.service.cli", *x.split()]) for x in lines)
        note = f"{seconds / python:.1f} interpreter starts"
        if route:
            raw = await _time_action(partial(_fetch_all_pages, clew, route))
            note += f"; raw HTTP takes {raw * 1000:,.0f} ms"
        if memory and not target:
            note += f"; {memory / 1e6:,.0f} MB"
        print_metric(f"clew {lines[0]}", seconds * 1000, "ms", target, note)

    for command, route in _READ_COMMANDS.items():
        await measure_command(command, route)
        await measure_command(f"{command} --json")
    for command, route in _EXPORT_COMMANDS.items():
        await measure_command(command, route, target="", runs=1)
    library, _ = min(run_python(["-c", "import sqlalchemy.ext.asyncio"]) for _ in range(runs))
    print_metric("importing SQLAlchemy, as --data must", library * 1000, "ms")
    for command in _OFFLINE_COMMANDS:
        await measure_command(command + " --data {data}", runs=1)
    for command in _OTHER_COMMANDS:
        await measure_command(command)


def _run_python(arguments: Sequence[str], **options: Any) -> tuple[float, int]:
    """Run Python, and return the elapsed seconds and the peak RSS, sampled every 0.25 s."""
    started, memory = time.perf_counter(), 0
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with psutil.Popen([get_clew_interpreter(), "-P", *arguments], **streams, **options) as process:
        while time.perf_counter() < started + TIMEOUT:
            with suppress(subprocess.TimeoutExpired):
                _, stderr = process.communicate(timeout=0.25)
                if process.returncode:
                    raise RuntimeError(f"{arguments}: {stderr.decode()}")
                return time.perf_counter() - started, memory
            memory = max(memory, process.memory_info().rss)
        process.kill()
    raise TimeoutError(arguments)


async def _measure_client_calls(clew: BenchmarkService, client: Client) -> None:
    end, raw = min(client.position, 50_000), await clew.open_connection()
    containers = sum(client.cluster().containers.values())

    async def read_stream() -> None:
        count = 0
        async for events in (await clew.open_connection()).stream_events(f"until={end + 1}"):
            count += len(events)
        assert count == end

    # For each list: the raw HTTP call, the equivalent client call, and the row count.
    lists: dict[str, tuple[Callable[[], Any], Callable[[Any], Any], int]] = {
        "containers": (
            partial(_fetch_all_pages, clew, "/v1/containers?"),
            lambda client: client.containers(),
            containers,
        ),
        "events": (
            partial(_fetch_all_pages, clew, f"/v1/events?until={end + 1}&"),
            lambda client: client.events(until=end + 1),
            end,
        ),
        "follow": (read_stream, lambda client: client.follow(until=end + 1), end),
    }
    # For each single call: the raw HTTP and the client version. Each call gets a new container id.
    single_calls: dict[str, tuple[Callable[[str], Any], Callable[[Any, str], Any]]] = {
        "container": (
            lambda id: raw.send("GET", f"/v1/containers/{id}"),
            lambda client, id: client.container(id),
        ),
        "submit": (
            lambda _: raw.send("POST", "/v1/applications", _build_application()),
            lambda client, _: client.submit(_build_application()),
        ),
        "release": (
            lambda id: raw.send("POST", "/v1/containers/release", {"ids": [id]}),
            lambda client, id: client.release(id),
        ),
    }

    async def measure_mean_latency(action: Callable[[str], Any]) -> float:
        ids = client.submit(_build_application(_CALL_COUNT)).containers
        await clew.wait_for_count("pending", 1)
        return sum([await _time_action(partial(action, id)) for id in ids]) / _CALL_COUNT

    async with AsyncClient(clew.process.url, clew.process.token) as async_client:
        clients = {"Client": client, "AsyncClient": async_client}
        for name, (by_http, by_client, rows) in lists.items():
            baseline_seconds = await _time_action(by_http)
            for kind, measured_client in clients.items():
                seconds = await _time_action(partial(by_client, measured_client))
                note = f"{seconds / baseline_seconds:.1f} times raw HTTP's time"
                print_metric(f"{kind}.{name}, {rows:,} rows", rows / seconds, "/s", "", note)
        for name, (by_http, by_client) in single_calls.items():
            baseline_seconds = await measure_mean_latency(by_http)
            for kind, measured_client in clients.items():
                seconds = await measure_mean_latency(partial(by_client, measured_client))
                note = f"{seconds / baseline_seconds:.1f} times raw HTTP's time"
                print_metric(f"{kind}.{name}", seconds * 1000, "ms", "", note)


async def _time_action(action: Callable[[], Awaitable[Any] | Any]) -> float:
    """Return the seconds until `action()` has returned, or has yielded its last item."""
    started = time.perf_counter()
    result = action()
    if inspect.isawaitable(result):
        await result
    elif inspect.isasyncgen(result):
        async for _ in result:
            pass
    elif inspect.isgenerator(result):
        for _ in result:
            pass
    return time.perf_counter() - started


async def _fetch_all_pages(clew: BenchmarkService, route: str) -> None:
    """Fetch every page of `route`, parsing only the cursor."""
    connection, cursor = await clew.open_connection(), ""
    while True:
        page = await connection.fetch_body("GET", route + cursor)
        _, more, rest = page[-400:].rpartition(b'"next":"')
        if not more:
            return
        cursor = "cursor=" + quote(rest.partition(b'"')[0])

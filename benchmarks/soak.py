"""Mixed load with crashes, for 30 minutes or --minutes=N, to detect leaks and lost writes."""

import asyncio
import hashlib
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, closing, suppress
from pathlib import Path
from statistics import linear_regression, median
from typing import Any

import aiohttp
import orjson
import psutil

from clew.service.testing.server_process import ServeProcess

from .harness import TIMEOUT, create_serve_process, print_metric
from .options import get_option, get_seed
from .soak_workload import SoakDriver, build_queue_file

# Each uptime as a fraction of the run. A restart hides a leak, so trends use the longest one.
_UPTIME_FRACTIONS = (0.02, 0.03, 0.05, 0.02, 0.7, 0.03, 0.02, 0.05, 0.03, 0.05)
# The fraction of that uptime that is excluded from trends, while caches fill.
_WARM_UP_FRACTION = 1 / 3
_CLIENTS = 6
_SAMPLES = 300
_ALLOCATION_TYPES = ("container.allocated", "container.adopted")
_ENDING_TYPES = ("container.released", "container.preempted", "container.lost")
_ROLES = {"projector_process": "the projector", "query_worker_pool": "the largest query worker"}

# Uptime in seconds, RSS in megabytes, and open file descriptors.
_Sample = tuple[float, float, int]


async def _stream_events(session: aiohttp.ClientSession) -> AsyncIterator[dict[str, Any]]:
    """Yield every event from position 1 on, reconnecting after each crash."""
    position = 0
    while True:
        with suppress(aiohttp.ClientError):
            async with session.get(f"/v1/events/stream?after={position}") as reply:
                async for line in reply.content:
                    if line.startswith(b"data:") and line.endswith(b"\n"):
                        event = orjson.loads(line[5:])
                        if event["position"] != (position := position + 1):
                            raise RuntimeError(f"the stream has {event} at position {position}")
                        yield event
        await asyncio.sleep(0.1)


class _StreamObserver:
    """Accumulates a digest and indexes of the events that a stream has delivered."""

    def __init__(self) -> None:
        self.position = 0
        self.digest = hashlib.sha256()
        self.type_counts: Counter[str] = Counter()
        self.allocated: dict[str, None] = {}
        # Application ids by name, and the ids of first attempts by application.
        self.applications_by_name: defaultdict[str, list[str]] = defaultdict(list)
        self.containers_by_application: defaultdict[str, list[str]] = defaultdict(list)
        self.allocation_counts: Counter[str] = Counter()
        self.ending_counts: Counter[str] = Counter()

    def record_event(self, event: dict[str, Any]) -> None:
        self.position, kind = event["position"], event["type"]
        self.digest.update(orjson.dumps(event))
        self.type_counts[kind] += 1
        if kind == "application.submitted":
            self.applications_by_name[event["name"]].append(event["application"])
        elif kind == "container.requested" and event["attempt"] == 1:
            self.containers_by_application[event["application"]].append(event["container"])
        elif kind in _ALLOCATION_TYPES:
            self.allocation_counts[event["container"]] += 1
            self.allocated[event["container"]] = None
        elif kind in _ENDING_TYPES:
            self.ending_counts[event["container"]] += 1
            self.allocated.pop(event["container"], None)

    def find_violations(self, driver: SoakDriver) -> list[str]:
        """Return the names and ids of the writes that are not in the log exactly once."""
        violations = [
            name
            for name, (id, containers) in driver.submitted.items()
            if (self.applications_by_name[name], sorted(self.containers_by_application[id]))
            != ([id], sorted(containers))
        ]
        violations += self.applications_by_name.keys() - driver.submitted.keys()
        violations += driver.released - self.ending_counts.keys()
        return violations + [
            id for id, n in (*self.allocation_counts.items(), *self.ending_counts.items()) if n > 1
        ]


async def _observe_stream(
    session: aiohttp.ClientSession, observer: _StreamObserver, driver: SoakDriver
) -> None:
    driver.allocated = observer.allocated
    async for event in _stream_events(session):
        observer.record_event(event)
        driver.position = observer.position


async def _run_client(driver: SoakDriver, stop: asyncio.Event) -> None:
    due = time.monotonic()
    while not stop.is_set():
        await driver.run_random_operation()
        # After an outage, at most one second of missed operations is caught up.
        due = max(due + _CLIENTS / driver.operations_per_second, time.monotonic() - 1)
        await asyncio.sleep(due - time.monotonic())


async def _sample_processes(
    pid: int | None, seconds: float
) -> tuple[dict[str, list[_Sample]], float]:
    """Return samples by process role, and the fraction of a core that all processes used."""
    main, started = psutil.Process(pid), time.monotonic()
    samples: defaultdict[str, list[_Sample]] = defaultdict(list)
    cpu: dict[int, float] = {}
    while (age := time.monotonic() - started) < seconds:
        current_samples: defaultdict[str, list[_Sample]] = defaultdict(list)
        for process in (main, *main.children(recursive=True)):
            with suppress(psutil.Error, IndexError):
                role = _ROLES.get(process.cmdline()[-1].rpartition(".")[2], "the service")
                current_samples[role].append(
                    (age, process.memory_info().rss / 1e6, process.num_fds())
                )
                cpu[process.pid] = sum(process.cpu_times()[:2])
        for role, role_samples in current_samples.items():
            samples[role].append(max(role_samples))
        await asyncio.sleep(max(seconds / _SAMPLES, 0.5))
    return samples, sum(cpu.values()) / seconds


def _report_trend(role: str, samples: list[_Sample]) -> None:
    ages, megabytes, descriptors = zip(
        *samples[int(len(samples) * _WARM_UP_FRACTION) :], strict=True
    )
    quarter = len(ages) // 4 or 1
    for label, values, unit in (("memory", megabytes, "MB"), ("descriptors", descriptors, "")):
        steps = (median(values[n : n + quarter]) for n in range(0, 4 * quarter, quarter))
        slope = linear_regression(ages, values).slope * 60
        note = f"{slope:+.2f} per minute; by quarters {', '.join(f'{n:.0f}' for n in steps)}"
        print_metric(f"{label} of {role}", values[-1], unit, "flat", note)


async def _run_with_crashes(process: ServeProcess, minutes: float) -> None:
    for restart_count, fraction in enumerate(_UPTIME_FRACTIONS):
        if restart_count:
            process.kill()
            await asyncio.to_thread(process.start)
        samples, cpu = await _sample_processes(process.pid, fraction * minutes * 60)
        if fraction == max(_UPTIME_FRACTIONS):
            print_metric(
                "the longest uptime", fraction * minutes, "min", "", f"using {cpu:.0%} of a core"
            )
            for role, role_samples in samples.items():
                _report_trend(role, role_samples)


async def _verify_log(
    session: aiohttp.ClientSession, driver: SoakDriver, live_observer: _StreamObserver
) -> None:
    """Re-read the log, and check that it extends the streamed events and has every write."""
    verified, replay_observer = (
        await driver.send_request("POST", "/v1/log/verify"),
        _StreamObserver(),
    )
    if not verified["ok"]:
        raise RuntimeError(verified["faults"])
    async with asyncio.timeout(TIMEOUT), aclosing(_stream_events(session)) as events:
        async for event in events:
            replay_observer.record_event(event)
            if (
                replay_observer.position == live_observer.position
                and replay_observer.digest.digest() != live_observer.digest.digest()
            ):
                raise RuntimeError("the log differs from what the stream showed")
            if replay_observer.position == verified["position"]:
                break
    violations = replay_observer.find_violations(driver)
    type_counts = replay_observer.type_counts
    kinds = f"of {len(type_counts)} types; {type_counts['container.preempted']:,} preemptions"
    print_metric(
        f"events verified, after {len(_UPTIME_FRACTIONS) - 1} crashes",
        replay_observer.position,
        "",
        "",
        kinds,
    )
    writes = f"of {len(driver.submitted):,} submissions and {len(driver.released):,} releases"
    print_metric(
        "lost or duplicated", len(violations), "", "0", f"{writes}; {driver.retries:,} retries"
    )
    if violations:
        raise RuntimeError(f"lost or duplicated: {violations[:20]}")


async def main() -> None:
    minutes = float(get_option("minutes", 30))
    with (
        tempfile.TemporaryDirectory(prefix="clew-bench-") as directory,
        closing(create_serve_process(Path(directory))) as process,
    ):
        process.start(build_queue_file())
        headers = {"Authorization": f"Bearer {process.token}"}
        timeout = aiohttp.ClientTimeout(sock_read=TIMEOUT)
        async with aiohttp.ClientSession(process.url, headers=headers, timeout=timeout) as session:
            driver, observer, stop = (
                SoakDriver(session, get_seed()),
                _StreamObserver(),
                asyncio.Event(),
            )
            await driver.register_nodes()
            async with asyncio.TaskGroup() as tasks:
                follower = tasks.create_task(_observe_stream(session, observer, driver))
                for _ in range(_CLIENTS):
                    tasks.create_task(_run_client(driver, stop))
                await _run_with_crashes(process, minutes)
                stop.set()
                follower.cancel()
            await _verify_log(session, driver, observer)
        logged = Path(directory, "serve.log").read_text()
        print_metric("tracebacks in the service's log", logged.count("Traceback"), "", "0")
        if "Traceback" in logged:
            raise RuntimeError(logged[logged.index("Traceback") :][:4000])

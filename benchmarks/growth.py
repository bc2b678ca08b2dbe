"""Costs that should not grow with the backlog, each at a base size and at ten times that."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

import orjson

from .harness import (
    TIMEOUT,
    BenchmarkService,
    check_equal,
    format_queue_file,
    print_metric,
    start_service,
)
from .options import get_seed, is_selected, scale_count
from .workloads import Json, register_node_specs

_NODE_COUNT, _NODE_CPUS = 100, 8
_CLUSTER_CPUS = _NODE_COUNT * _NODE_CPUS
_RELEASE_COUNT = 20
_JOBS_PER_NODE, _USER_COUNT = 10, 50
# Within this time, a pending request has its reason recorded and becomes eligible to reserve.
_PENDING_TIMERS_SECONDS = 3.5
# Reservations are rate-limited per second, so a shorter idle period may precede further work.
_SETTLED_IDLE_SECONDS = 1.1
_RELEASE_IDLE_SECONDS = 0.015
_READ_INTERVAL_SECONDS = 0.005
_DEFAULT_QUEUE = {"name": "default"}


@dataclass(frozen=True)
class _GrowthCase:
    # Contains `{}`, which is replaced by the size.
    label: str
    base_size: int
    # Takes the size, and returns seconds.
    measure: Callable[[int], Awaitable[float]]
    # The target for the cost at ten times the size, relative to the cost at the base size.
    growth_target: str = ""


async def _get_container_counts(clew: BenchmarkService) -> dict[str, int]:
    return (await clew.send("GET", "/v1/cluster"))["containers"]


async def _check_live_count(clew: BenchmarkService, expected_count: int) -> None:
    counts = await _get_container_counts(clew)
    live_count = counts["pending"] + counts["reserved"] + counts["allocated"]
    check_equal("pending, reserved and allocated containers", live_count, expected_count)


async def _submit_and_settle(clew: BenchmarkService, specs: list[Json]) -> None:
    """Submit `specs`, and wait until the service has no work left for those that stay pending."""
    await clew.fetch_body("POST", "/v1/applications", specs)
    await asyncio.sleep(_PENDING_TIMERS_SECONDS - _SETTLED_IDLE_SECONDS)
    async with asyncio.timeout(TIMEOUT):
        last_position = None
        while (position := (await clew.send("GET", "/healthz"))["position"]) != last_position:
            last_position = position
            await clew.wait_until_idle(_SETTLED_IDLE_SECONDS)


async def _measure_settling(node_count: int) -> float:
    """Return the CPU seconds to admit a backlog, fill the nodes and make reservations."""
    random = Random(get_seed())
    specs = [
        {
            "user": f"user{random.randrange(_USER_COUNT)}",
            "requests": [
                {
                    "resources": {"cpu": random.randint(1, _NODE_CPUS)},
                    "max_runtime": random.randint(600, 36_000),
                }
            ],
        }
        for _ in range(node_count * _JOBS_PER_NODE)
    ]
    async with start_service() as clew:
        await register_node_specs(clew, [{"capacity": {"cpu": _NODE_CPUS}}] * node_count)
        cpu_before = clew.get_main_cpu_seconds()
        await _submit_and_settle(clew, specs)
        cpu_seconds = clew.get_main_cpu_seconds() - cpu_before
        await _check_live_count(clew, len(specs))
        nodes = (await clew.send("GET", "/v1/nodes?limit=10000"))["items"]
        check_equal("empty nodes", sum(not node["allocated"].get("cpu") for node in nodes), 0)
        check_equal("any reservation", (await _get_container_counts(clew))["reserved"] > 0, True)
    return cpu_seconds


async def _measure_release(
    waiting_specs: list[Json], queues: Sequence[Json] = (), refills: bool = True
) -> float:
    """Return the mean CPU seconds of one release on a full cluster, with `waiting_specs` pending.

    `refills` says that each released CPU fits a pending container, which is then verified.
    """
    nodes = [
        {"capacity": {"cpu": _NODE_CPUS}, "labels": {"pool": "shared", "host": f"h{index}"}}
        for index in range(_NODE_COUNT)
    ]
    filler = {"requests": [{"resources": {"cpu": 1}, "count": _CLUSTER_CPUS}]}
    waiting_count = sum(r.get("count", 1) for spec in waiting_specs for r in spec["requests"])
    async with start_service([_DEFAULT_QUEUE, *queues] if queues else ()) as clew:
        await register_node_specs(clew, nodes)
        running_ids = (await clew.send("POST", "/v1/applications", filler))["containers"]
        await clew.wait_for_count("allocated", _CLUSTER_CPUS)
        await _submit_and_settle(clew, waiting_specs)
        await clew.wait_for_history()
        cpu_before = clew.get_main_cpu_seconds()
        for container_id in running_ids[:_RELEASE_COUNT]:
            await clew.send("POST", "/v1/containers/release", {"ids": [container_id]})
            # Releases that overlap would share a scheduling pass.
            await clew.wait_until_idle(_RELEASE_IDLE_SECONDS)
        cpu_seconds = clew.get_main_cpu_seconds() - cpu_before
        await _check_live_count(clew, _CLUSTER_CPUS + waiting_count - _RELEASE_COUNT)
        if refills:
            allocated_count = (await _get_container_counts(clew))["allocated"]
            check_equal("allocated containers", allocated_count, _CLUSTER_CPUS)
    return cpu_seconds / _RELEASE_COUNT


def _build_waiting_spec(node_selector: Json | None = None, **fields: str) -> Json:
    request = {"resources": {"cpu": 1}, "count": 5, "node_selector": node_selector or {}}
    return {"requests": [request], **fields}


def _build_guaranteed_queues(queue_count: int, guaranteed_cpus: float = 0.1) -> list[Json]:
    return [
        {"name": f"q{index}", "resources": {"guaranteed": {"cpu": guaranteed_cpus}}}
        for index in range(queue_count)
    ]


async def _measure_release_with_queues(queue_count: int) -> float:
    specs = [_build_waiting_spec(queue=f"root.q{index}") for index in range(queue_count)]
    return await _measure_release(specs, _build_guaranteed_queues(queue_count))


async def _measure_release_with_users(user_count: int) -> float:
    return await _measure_release([_build_waiting_spec(user=f"u{n}") for n in range(user_count)])


async def _measure_release_with_selectors(selector_count: int) -> float:
    # The selectors all differ, and each matches every node.
    selectors = [{"pool": ["shared", f"other{index}"]} for index in range(selector_count)]
    return await _measure_release(list(map(_build_waiting_spec, selectors)))


async def _measure_release_with_gangs(gang_count: int) -> float:
    driver = {"resources": {"cpu": 1}, "gang": "job", "master": True}
    workers = {"resources": {"cpu": 2}, "gang": "job", "count": 3}
    return await _measure_release([{"requests": [driver, workers]}] * gang_count, refills=False)


async def _measure_longest_read(
    clew: BenchmarkService, send_call: Callable[[], Awaitable[bytes]]
) -> tuple[float, Json]:
    """Return the seconds of the slowest read during `send_call`, and the call's response."""
    reader, longest_seconds = await clew.open_connection(), 0.0
    call = asyncio.ensure_future(send_call())
    async with asyncio.timeout(TIMEOUT):
        while not call.done():
            started = time.perf_counter()
            await reader.send("GET", "/v1/cluster")
            longest_seconds = max(longest_seconds, time.perf_counter() - started)
            await asyncio.sleep(_READ_INTERVAL_SECONDS)
    # Decoded only now, because decoding a large response would delay the reader in this process.
    return longest_seconds, orjson.loads(call.result())


async def _measure_read_during_submission(application_count: int) -> float:
    body = orjson.dumps([{"requests": [{"resources": {"cpu": 1}}]}] * application_count)
    async with start_service() as clew:
        await register_node_specs(clew, [{"capacity": {"cpu": _NODE_CPUS}}] * _NODE_COUNT)
        seconds, response = await _measure_longest_read(
            clew, partial(clew.fetch_body, "POST", "/v1/applications", body)
        )
        check_equal("admitted applications", len(response["items"]), application_count)
        await _check_live_count(clew, application_count)
    return seconds


async def _measure_read_during_queue_change(queue_count: int) -> float:
    body = format_queue_file(_build_guaranteed_queues(queue_count, 0.15)).encode()
    async with start_service(_build_guaranteed_queues(queue_count)) as clew:
        await register_node_specs(clew, [{"capacity": {"cpu": _NODE_CPUS}}] * _NODE_COUNT)
        seconds, response = await _measure_longest_read(
            clew, partial(clew.fetch_body, "PUT", "/v1/config", body)
        )
        check_equal("changed queues", len(response["changed"]), queue_count)
    return seconds


_CASES = (
    _GrowthCase("CPU to settle a backlog on {} nodes", 200, _measure_settling, "≤ 13"),
    _GrowthCase("CPU per release, {} waiting queues", 500, _measure_release_with_queues, "≤ 2"),
    _GrowthCase("CPU per release, {} waiting users", 100, _measure_release_with_users, "≤ 2"),
    _GrowthCase("CPU per release, {} selectors", 200, _measure_release_with_selectors, "≤ 2"),
    _GrowthCase("CPU per release, {} gangs", 500, _measure_release_with_gangs, "≤ 2"),
    _GrowthCase(
        "longest read, submitting {} applications", 10_000, _measure_read_during_submission
    ),
    _GrowthCase("longest read, changing {} queues", 500, _measure_read_during_queue_change),
)


async def main() -> None:
    for case in _CASES:
        if not is_selected(case.label):
            continue
        # With this minimum, a pending container remains for every release.
        base_size = scale_count(case.base_size, minimum=5)
        costs: list[float] = []
        for size in (base_size, 10 * base_size):
            costs.append(await case.measure(size))
            print_metric(case.label.format(f"{size:,}"), costs[-1] * 1000, "ms")
        if case.growth_target:
            print_metric("  growth at ten times", costs[1] / costs[0], "x", case.growth_target)

"""A realistic mix of queues, users, sizes and selectors: placement rate, and memory."""

from dataclasses import replace
from random import Random
from statistics import median
from typing import NamedTuple

import orjson

from .harness import check_equal, print_metric, start_service
from .mixed_workload import MIXED, SINGLE_CONTAINER, MixedWorkload
from .options import get_run_count, get_seed, is_selected, scale_count
from .placement import time_submissions

_APPLICATIONS_PER_POST = 500
# With fewer, a zone has so few nodes that its requests may not all fit.
_MIN_CONTAINER_COUNT = 1500


class _Measurement(NamedTuple):
    containers_per_second: float
    cpu_seconds_per_container: float
    service_bytes_per_application: float
    total_bytes_per_application: float


async def main() -> None:
    for full_workload in (MIXED, SINGLE_CONTAINER):
        if not is_selected(name := full_workload.name):
            continue
        container_count = scale_count(full_workload.container_count, _MIN_CONTAINER_COUNT)
        workload = replace(full_workload, container_count=container_count)
        runs = [await _measure_workload(workload) for _ in range(get_run_count())]
        result = _Measurement(*map(median, zip(*runs, strict=True)))
        print_metric(f"{name}, {container_count:,}", result.containers_per_second, "/s")
        print_metric("  service CPU per container", result.cpu_seconds_per_container * 1e6, "µs")
        if full_workload is SINGLE_CONTAINER:
            for label, byte_count in (
                ("  memory per application, service", result.service_bytes_per_application),
                (
                    "  memory per application, with the projector",
                    result.total_bytes_per_application,
                ),
            ):
                print_metric(label, byte_count / 1000, "KB")


async def _measure_workload(workload: MixedWorkload) -> _Measurement:
    random = Random(get_seed())
    async with start_service(workload.build_queue_tree(random)) as clew:
        await clew.send("POST", "/v1/nodes", workload.build_nodes(random))
        specs = workload.build_applications(random)
        requests = [request for spec in specs for request in spec["requests"]]
        bodies = [
            orjson.dumps(specs[start : start + _APPLICATIONS_PER_POST])
            for start in range(0, len(specs), _APPLICATIONS_PER_POST)
        ]
        await clew.wait_for_history()
        service_megabytes = clew.get_main_rss_megabytes()
        total_megabytes = clew.get_rss_megabytes()
        cpu_before = clew.get_main_cpu_seconds()
        seconds = await time_submissions(clew, bodies, len(requests))
        cpu_seconds = clew.get_main_cpu_seconds() - cpu_before
        check_equal(
            "allocated memory",
            (await clew.send("GET", "/v1/cluster"))["allocated"]["memory"],
            sum(request["resources"]["memory"] for request in requests),
        )
        await clew.wait_for_history()
        return _Measurement(
            len(requests) / seconds,
            cpu_seconds / len(requests),
            (clew.get_main_rss_megabytes() - service_megabytes) * 1e6 / len(specs),
            (clew.get_rss_megabytes() - total_megabytes) * 1e6 / len(specs),
        )

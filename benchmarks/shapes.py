"""Seeded worst-case workloads, at the default size and with `--large` at ten times that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from .harness import print_metric, start_service
from .options import SCALES, get_seed, is_selected
from .placement import time_placement
from .workloads import Json, register_node_specs

_CONTAINER_COUNT = 50_000
_NODE_COUNT = 5000
_GI = 2**30


@dataclass
class WorkloadCase:
    """The nodes, queues and applications of one measurement."""

    nodes: list[Json]
    specs: list[Json]
    queues: list[Json] = field(default_factory=lambda: [{"name": "default"}])
    # Applications that are allocated before the measurement starts.
    preallocated: list[Json] = field(default_factory=list)


def _build_nodes(scale: int, **capacity: int) -> list[Json]:
    return [{"capacity": {"cpu": 64, "memory": 256 * _GI, **capacity}}] * _NODE_COUNT * scale


def _group_into_applications(requests: list[Json], group_size: int) -> list[Json]:
    return [
        {"requests": requests[start : start + group_size]}
        for start in range(0, len(requests), group_size)
    ]


def _build_distinct_sizes_case(random: Random, scale: int) -> WorkloadCase:
    requests = [
        {
            "resources": {
                "cpu": random.randint(100, 6000) / 1000,
                "memory": random.randint(1, 16 * _GI),
            }
        }
        for _ in range(_CONTAINER_COUNT * scale)
    ]
    return WorkloadCase(_build_nodes(scale), _group_into_applications(requests, 100))


def _build_single_container_case(random: Random, scale: int) -> WorkloadCase:
    requests = [
        {"resources": {"cpu": random.randint(1, 4)}} for _ in range(_CONTAINER_COUNT * scale)
    ]
    return WorkloadCase(_build_nodes(scale), _group_into_applications(requests, 1))


def _build_deep_tree_case(random: Random, scale: int) -> WorkloadCase:
    def build_queue(name: str, depth: int) -> Json:
        children = [build_queue(f"q{n}", depth - 1) for n in range(4)] if depth else []
        return {"name": name, "queues": children, "weight": random.randint(1, 3)}

    specs = [
        {
            "queue": "root.top." + ".".join(f"q{random.randrange(4)}" for _ in range(6)),
            "requests": [{"resources": {"cpu": random.randint(1, 4)}, "count": 10}],
        }
        for _ in range(_CONTAINER_COUNT * scale // 10)
    ]
    return WorkloadCase(_build_nodes(scale), specs, [build_queue("top", 6)])


def _build_selector_case(random: Random, scale: int) -> WorkloadCase:
    nodes = [
        node | {"labels": {"model": f"m{number % 5}", "zone": f"z{number % 4}"}}
        for number, node in enumerate(_build_nodes(scale, gpu=8))
    ]
    requests = [
        {
            "resources": {"cpu": random.randint(1, 4), "gpu": random.choice([0.1, 0.25, 0.5, 1])},
            "node_selector": {
                "model": f"m{random.randrange(5)}",
                "zone": f"z{random.randrange(4)}",
            },
            "count": 10,
        }
        for _ in range(_CONTAINER_COUNT * scale // 10)
    ]
    return WorkloadCase(nodes, _group_into_applications(requests, 1))


def _build_fragmented_case(random: Random, scale: int) -> WorkloadCase:
    """Build a case in which most nodes have free CPU or free memory, but not both."""
    nodes = _build_nodes(scale)
    large_requirements = [
        {"cpu": 64, "memory": _GI},
        {"cpu": 1, "memory": 256 * _GI},
        {"cpu": 33, "memory": 129 * _GI},
    ]
    preallocated = [
        {
            "resources": large_requirements[0 if number % 5 < 2 else 1 if number % 5 < 4 else 2],
            "node": f"n{number}",
        }
        for number in range(len(nodes))
    ]
    requests = [
        {
            "resources": {"cpu": random.randint(1, 10) / 10, "memory": random.randint(1, 3) * _GI},
            "count": 10,
        }
        for _ in range(_CONTAINER_COUNT * scale // 10)
    ]
    return WorkloadCase(
        nodes,
        _group_into_applications(requests, 1),
        preallocated=_group_into_applications(preallocated, 100),
    )


_CASES: dict[str, Callable[[Random, int], WorkloadCase]] = {
    "every request a different size": _build_distinct_sizes_case,
    "one container per application": _build_single_container_case,
    "5,461 queues, 8 levels": _build_deep_tree_case,
    "selectors and GPU fractions": _build_selector_case,
    "nearly full and fragmented": _build_fragmented_case,
}


def _count_containers(specs: list[Json]) -> int:
    return sum(request.get("count", 1) for spec in specs for request in spec["requests"])


async def main() -> None:
    for name, build_case in _CASES.items():
        if not is_selected(name):
            continue
        for scale in SCALES:
            case = build_case(Random(get_seed()), scale)
            async with start_service(case.queues) as clew:
                idle = clew.get_rss_megabytes()
                await register_node_specs(clew, case.nodes)
                preallocated_count, count = (
                    _count_containers(case.preallocated),
                    _count_containers(case.specs),
                )
                await time_placement(clew, case.preallocated, preallocated_count)
                seconds = await time_placement(clew, case.specs, preallocated_count + count)
                await clew.wait_for_history()
                kilobytes = (clew.get_rss_megabytes() - idle) * 1000
            print_metric(f"{name}, {count:,}", count / seconds, "/s", "≥ 10,000")
            print_metric("  memory per container", kilobytes / count, "KB")

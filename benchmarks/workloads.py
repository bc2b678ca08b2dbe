"""The clusters and applications that the benchmarks submit."""

from dataclasses import dataclass, replace
from typing import Any

from .harness import BenchmarkService
from .options import scale_count

Json = dict[str, Any]


def build_requirement(number: int) -> dict[str, int]:
    return {"cpu": 1 + number % 8, "memory": 10 * (1 + number // 8)}


@dataclass(frozen=True)
class BenchmarkWorkload:
    """The numbers of nodes, containers, applications, queues and distinct requirements."""

    name: str
    nodes: int
    containers: int
    applications: int
    queues: int
    distinct_requirements: int

    def scale_by(self, scale: int) -> "BenchmarkWorkload":
        sizes = (self.nodes * scale, self.containers * scale, self.applications * scale)
        return BenchmarkWorkload(
            f"{self.name} x{scale}", *sizes, self.queues, self.distinct_requirements
        )

    def apply_scale_option(self) -> "BenchmarkWorkload":
        applications = scale_count(self.applications)
        containers = applications * scale_count(self.containers // applications)
        return replace(
            self, nodes=scale_count(self.nodes), containers=containers, applications=applications
        )

    def build_queue_tree(self, *, limited: bool = False) -> list[Json]:
        """Return the leaf queues. `limited` adds an ACL, and limits that are never reached."""
        maximum = {"cpu": 10**7, "memory": 10**9}
        limits = [
            {"users": ["*"], "maxresources": maximum, "maxapplications": 10**6},
            {"groups": ["staff"], "maxresources": maximum},
        ]
        queues: list[Json] = [
            {"name": f"q{number}", "resources": {"guaranteed": {"cpu": 10, "memory": 100}}}
            for number in range(self.queues)
        ]
        if not limited:
            return queues
        for queue in queues:
            queue |= {"submitacl": "nobody staff", "maxapplications": 10**6, "limits": limits}
            queue["resources"]["max"] = maximum
        return queues

    async def register_nodes(self, service: BenchmarkService) -> None:
        cpu_count = self.containers // self.nodes + 1 if self.distinct_requirements == 1 else 63
        capacity = {"cpu": cpu_count, "memory": 10 * cpu_count}
        await register_node_specs(service, [{"capacity": capacity}] * self.nodes)

    def build_specs(self, *, limited: bool = False) -> list[Json]:
        count = self.containers // self.applications
        return [
            {
                "id": f"app-{number}",
                "queue": f"root.q{number % self.queues}",
                "requests": [
                    {
                        "resources": build_requirement(number % self.distinct_requirements),
                        "count": count,
                    }
                ],
                **({"user": f"user{number % 7}", "groups": ["staff"]} if limited else {}),
            }
            for number in range(self.applications)
        ]


async def register_node_specs(service: BenchmarkService, nodes: list[Json]) -> None:
    await service.send(
        "POST", "/v1/nodes", [{"id": f"n{n}", **node} for n, node in enumerate(nodes)]
    )


SMALL = BenchmarkWorkload("small", 500, 5000, 50, 2, 1)
TWO_LARGE = BenchmarkWorkload("two large applications", 5000, 10_000, 2, 2, 1)
FLAT = BenchmarkWorkload("flat", 5000, 50_000, 250, 2, 1)
WIDE = BenchmarkWorkload("wide", 5000, 50_000, 1000, 100, 32)

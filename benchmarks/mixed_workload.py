"""A cluster like a real one: many queues and users, and requests that all differ."""

from dataclasses import dataclass
from random import Random

from .workloads import Json

_PARENT_COUNT, _LEAVES_PER_PARENT = 25, 20
_USER_COUNT, _ZONE_COUNT = 300, 7
_CONTAINERS_PER_NODE = 15
# Cores. Together they hold about twice what the containers request, so that every one is placed.
_NODE_SIZES = (64, 96, 192)
_GIBIBYTE = 2**30


@dataclass(frozen=True)
class MixedWorkload:
    name: str
    container_count: int
    requests_per_application: int

    def build_queue_tree(self, random: Random) -> list[Json]:
        return [
            {
                "name": f"p{parent}",
                "queues": [
                    {"name": f"q{leaf}", "weight": random.randint(1, 5)}
                    for leaf in range(_LEAVES_PER_PARENT)
                ],
            }
            for parent in range(_PARENT_COUNT)
        ]

    def build_nodes(self, random: Random) -> list[Json]:
        sizes = random.choices(_NODE_SIZES, k=self.container_count // _CONTAINERS_PER_NODE)
        return [
            {
                "id": f"n{index}",
                "capacity": {"cpu": cores, "memory": 4 * cores * _GIBIBYTE},
                "labels": {"zone": f"z{index % _ZONE_COUNT}"},
            }
            for index, cores in enumerate(sizes)
        ]

    def build_applications(self, random: Random) -> list[Json]:
        return [
            {
                "user": f"user{random.randrange(_USER_COUNT)}",
                "queue": (
                    f"root.p{random.randrange(_PARENT_COUNT)}"
                    f".q{random.randrange(_LEAVES_PER_PARENT)}"
                ),
                "requests": [_build_request(random) for _ in range(self.requests_per_application)],
            }
            for _ in range(self.container_count // self.requests_per_application)
        ]


def _build_request(random: Random) -> Json:
    return {
        "resources": {
            "cpu": random.randint(1, 32) / 4,
            "memory": random.randint(1, 128) * _GIBIBYTE // 4,
        },
        "node_selector": {"zone": f"z{random.randrange(_ZONE_COUNT)}"},
    }


MIXED = MixedWorkload("mixed", 30_000, 5)
SINGLE_CONTAINER = MixedWorkload("one container an application", 30_000, 1)

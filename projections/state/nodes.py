"""The state of a node: its capacity, containers, reservations and GPUs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from ...events.event_types import ForeignAdded, NodeRegistered
from ...events.specs import AGENT_DISCONNECTED_TAINT, PROBLEM_TAINT_KEY
from ..resource_vector import (
    AMOUNT_MASK,
    GPU_INDEX,
    GPU_SHIFT,
    MILLI_PER_DEVICE,
    ResourceVector,
    get_amount,
    subtract_saturating,
)

if TYPE_CHECKING:
    from .workloads import Container

NodeState = Literal["active", "draining", "lost"]


class Node:
    __slots__ = (
        "allocated",
        "capacity",
        "containers",
        "device_usage",
        "drained",
        "foreign",
        "id",
        "lost",
        "occupied",
        "reserved_containers",
        "sequence",
        "spec",
        "unhealthy_devices",
    )

    def __init__(self, spec: NodeRegistered, sequence: int) -> None:
        self.id = spec.node
        self.spec = spec
        # The registration order, which breaks ties between nodes.
        self.sequence = sequence
        self.capacity: ResourceVector = 0
        self.allocated: ResourceVector = 0
        # The resources of foreign allocations.
        self.occupied: ResourceVector = 0
        self.drained = False
        self.lost = False
        self.containers: dict[str, Container] = {}
        # The containers that have a reservation on this node, by id.
        self.reserved_containers: dict[str, Container] = {}
        self.foreign: dict[str, ForeignAdded] = {}
        # The thousandths in use, by GPU index. An entry remains if the node's GPU count shrinks.
        self.device_usage: list[int] = []
        self.unhealthy_devices: frozenset[int] = frozenset()

    @property
    def state(self) -> NodeState:
        return "lost" if self.lost else "draining" if self.drained else "active"

    @property
    def connected(self) -> bool:
        """False if the node is lost, or its agent is disconnected beyond the grace period."""
        return not self.lost and AGENT_DISCONNECTED_TAINT not in self.spec.taints

    @property
    def problem(self) -> str | None:
        """The reason that the agent reported for being unable to start containers, if any."""
        return next((t.value for t in self.spec.taints if t.key == PROBLEM_TAINT_KEY), None)

    @property
    def device_count(self) -> int:
        return get_amount(self.capacity, GPU_INDEX) // MILLI_PER_DEVICE

    @property
    def available(self) -> ResourceVector:
        """The capacity minus allocations, foreign allocations and unhealthy GPUs."""
        free = subtract_saturating(self.capacity, self.allocated + self.occupied)
        if not self.unhealthy_devices:
            return free
        return replace_gpu_amount(
            free, min(get_amount(free, GPU_INDEX), sum(self.get_device_availability()))
        )

    def get_device_availability(self, device_usage: Sequence[int] | None = None) -> list[int]:
        """Return the available thousandths of each GPU under `device_usage` (default: current)."""
        device_usage = self.device_usage if device_usage is None else device_usage
        available = [
            MILLI_PER_DEVICE - u if u < MILLI_PER_DEVICE else 0
            for u in device_usage[: self.device_count]
        ]
        for index in self.unhealthy_devices:
            if index < len(available):
                available[index] = 0
        return available

    def update_device_usage(self, devices: Sequence[int], gpu: int, sign: int) -> None:
        """Allocate (`sign` 1) or free (`sign` -1) `devices` for a request of `gpu` thousandths."""
        self.ensure_device_count(max(devices, default=-1) + 1)
        for index in devices:
            self.device_usage[index] += sign * min(gpu, MILLI_PER_DEVICE)

    def ensure_device_count(self, count: int) -> None:
        self.device_usage.extend([0] * (count - len(self.device_usage)))


def replace_gpu_amount(vector: ResourceVector, thousandths: int) -> ResourceVector:
    return vector & ~(AMOUNT_MASK << GPU_SHIFT) | thousandths << GPU_SHIFT

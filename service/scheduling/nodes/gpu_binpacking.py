"""Bin packing for GPU nodes, which avoids leaving GPUs without enough CPU or memory to use them."""

from collections.abc import Iterable

from ....projections.resource_vector import (
    GPU_INDEX,
    MILLI_PER_DEVICE,
    ResourceRequirement,
    ResourceVector,
    subtract_saturating,
    unpack_vector,
)
from .scheduler_node import SchedulerNode


class GpuBinPacker:
    """Scores placements by the mix of GPU work that runs now, the best estimate of future work."""

    def __init__(self) -> None:
        # The total resources of the running containers that have a GPU.
        self.running_gpu_total: ResourceVector = 0

    def choose_node(
        self, scheduler_nodes: Iterable[SchedulerNode], requirement: ResourceRequirement
    ) -> SchedulerNode | None:
        """Return the first node with no fragmentation cost, or else the one with the lowest."""
        totals = unpack_vector(self.running_gpu_total)
        # For CPU and for memory, the amount of GPU that running work uses per unit.
        ratios = [
            (resource_index, totals[GPU_INDEX] / used)
            for resource_index, used in enumerate(totals[:GPU_INDEX])
            if used
        ]
        best, min_cost = None, (True, 0.0)
        for scheduler_node in scheduler_nodes:
            cost = _compute_fragmentation_cost(scheduler_node, requirement, ratios)
            if cost == (False, 0):
                return scheduler_node
            if best is None or cost < min_cost:
                best, min_cost = scheduler_node, cost
        return best


def _compute_fragmentation_cost(
    scheduler_node: SchedulerNode, requirement: ResourceRequirement, ratios: list[tuple[int, float]]
) -> tuple[bool, float]:
    """Return whether the placement splits an idle device, and how much more GPU it strands."""
    if not scheduler_node.device_usage:
        return False, 0
    splits_device = 0 < requirement.gpu < MILLI_PER_DEVICE and not any(
        requirement.gpu <= free < MILLI_PER_DEVICE
        for free in scheduler_node.node.get_device_availability(scheduler_node.device_usage)
    )
    free = subtract_saturating(scheduler_node.node.capacity, scheduler_node.used)
    return splits_device, max(
        0,
        _compute_stranded_gpu(free - requirement.vector, ratios)
        - _compute_stranded_gpu(free, ratios),
    )


def _compute_stranded_gpu(free: ResourceVector, ratios: list[tuple[int, float]]) -> float:
    """Return the free GPU that lacks the CPU or memory to be used at the given `ratios`."""
    remaining = unpack_vector(free)
    if len(remaining) <= GPU_INDEX:
        return 0
    return max(
        [
            0,
            *(
                remaining[GPU_INDEX] - remaining[resource_index] * ratio
                for resource_index, ratio in ratios
            ),
        ]
    )

"""Node scoring by utilization: least allocated first to spread, most allocated first to pack."""

from collections.abc import Mapping

from msgspec import Struct

from ....events.units import MILLI
from ....projections.resource_vector import (
    AMOUNT_MASK,
    FIELD_WIDTH,
    GPU_INDEX,
    ResourceRegistry,
    ResourceVector,
    get_amount,
    unpack_vector,
)
from ....projections.state.nodes import Node
from .scheduler_node import SchedulerNode

_CPU_AND_MEMORY = {0: 1.0, 1: 1.0}
_ORDER_BITS = 32
_SIZE_BITS = 64
# Greater than the score of any node that has resources available.
_GPU_NODE_PENALTY = 2**62
_UTILIZATION_SCALE = 2.0**30
_MAX_FORMULAS = 50_000


class _Formula(Struct):
    """How the score of a node with one capacity follows from its usage."""

    # Each resource's bit offset, capacity and normalized weight.
    terms: list[tuple[int, int, float]]
    offset: int
    multiplier: int
    # The last result, which equal containers that spread over equal nodes use again.
    last_used: ResourceVector = -1
    last_score: int = 0


class NodeScorer:
    """Computes nodes' sort keys: the weighted mean utilization, then the order of registration.

    Bin packing sorts by size before that order, so that nodes of equal size and usage are adjacent.
    """

    def __init__(
        self,
        weights: Mapping[str, float],
        registry: ResourceRegistry,
        *,
        is_binpacking: bool,
        gpu_nodes_last: bool = False,
    ) -> None:
        default = _CPU_AND_MEMORY | {GPU_INDEX: 1.0} if is_binpacking else _CPU_AND_MEMORY
        self._weights = {
            registry.register_resource(name): weight for name, weight in weights.items()
        } or default
        self._is_binpacking = is_binpacking
        self._gpu_nodes_last = gpu_nodes_last
        self._formulas: dict[ResourceVector, _Formula] = {}

    def compute_key(self, scheduler_node: SchedulerNode) -> int:
        node, used = scheduler_node.node, scheduler_node.used
        formula = self._formulas.get(node.capacity) or self._create_formula(node)
        if used != formula.last_used:
            utilization = 0.0
            for shift, total, weight in formula.terms:
                utilization += weight * ((used >> shift & AMOUNT_MASK) / total)
            formula.last_used = used
            formula.last_score = (
                round(utilization * _UTILIZATION_SCALE) * formula.multiplier + formula.offset
            )
        return formula.last_score + node.sequence

    def _create_formula(self, node: Node) -> _Formula:
        capacity = node.capacity
        if len(self._formulas) > _MAX_FORMULAS:
            self._formulas.clear()
        offset, multiplier = 0, 1
        if self._is_binpacking:
            offset, multiplier = _pack_size(capacity), -1 << _SIZE_BITS
        elif self._gpu_nodes_last and node.device_count:
            offset = _GPU_NODE_PENALTY
        terms = self._compute_weighted_totals(capacity)
        formula = _Formula(terms, offset << _ORDER_BITS, multiplier << _ORDER_BITS)
        self._formulas[capacity] = formula
        return formula

    def _compute_weighted_totals(self, capacity: ResourceVector) -> list[tuple[int, int, float]]:
        """Return each resource's bit offset, capacity and normalized weight.

        If none of the node's resources has a weight, all count equally.
        """
        totals = {
            resource_index: total
            for resource_index, total in enumerate(unpack_vector(capacity))
            if total
        }
        weights = {
            resource_index: self._weights.get(resource_index, 0.0) for resource_index in totals
        }
        if not any(weights.values()):
            weights = dict.fromkeys(totals, 1.0)
        total_weight = sum(weights.values())
        return [
            (resource_index * FIELD_WIDTH, totals[resource_index], w / total_weight)
            for resource_index, w in weights.items()
            if w
        ]


def _pack_size(capacity: ResourceVector) -> int:
    """Return GPUs, cores and mebibytes as one comparable integer."""
    gpus, cores, memory = (
        get_amount(capacity, resource_index) // MILLI for resource_index in (GPU_INDEX, 0, 1)
    )
    return min(gpus, 2**12 - 1) << 52 | min(cores, 2**20 - 1) << 32 | min(memory >> 20, 2**32 - 1)


def get_last_equivalent_key(key: int) -> int:
    """Return the highest key that a node of the same size and score could have."""
    return key | (1 << _ORDER_BITS) - 1

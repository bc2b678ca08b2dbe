"""What pending units and reservations have in common: their links to nodes and quotas."""

from ....projections.state.workloads import Request
from ..nodes.node_index import NodeIndex
from .failed_node_avoidance import NodeAvoidance
from .quota_index import QuotaIndex
from .scheduling_unit import SchedulingUnit


class UnitRegistry:
    """Resolves each unit's candidate sets and quotas, and lists the units of special kinds."""

    def __init__(self, nodes: NodeIndex, quotas: QuotaIndex, avoidance: NodeAvoidance) -> None:
        self._nodes = nodes
        self._quotas = quotas
        self._avoidance = avoidance
        # The units of admins' requests for one node, which may preempt there.
        self.pinned_units: dict[SchedulingUnit, None] = {}
        # The units that replace members of a running gang. The other members may have ended since.
        self.missing_members: dict[SchedulingUnit, None] = {}

    def resolve_unit(self, unit: SchedulingUnit, counts: list[tuple[Request, int]]) -> None:
        """Set the requirement, quotas and `parts` of `unit`, so that it can be checked."""
        unit.compute_requirements(counts, self._nodes, self._quotas)

    def add_unit(self, unit: SchedulingUnit) -> None:
        """Register a resolved `unit`, which keeps its candidate sets cached after this pass."""
        for _, fit_cache, _ in unit.parts:
            self._nodes.count_unit(fit_cache.matcher, 1)
        if unit.request.options.is_privileged_pin:
            self.pinned_units[unit] = None
        if unit.is_gang or unit.request.failed_nodes:
            self._avoidance.add_unit(unit)
            is_replacement = unit.continues_on_failure and all(r.replaces for r, _, _ in unit.parts)
            if is_replacement and unit.has_running_member():
                self.missing_members[unit] = None

    def remove_unit(self, unit: SchedulingUnit) -> None:
        for _, fit_cache, _ in unit.parts:
            self._nodes.count_unit(fit_cache.matcher, -1)
        unit.parts = []
        self.pinned_units.pop(unit, None)
        if unit.is_gang or self._avoidance.units:
            self._avoidance.units.pop(unit, None)
            self.missing_members.pop(unit, None)

"""Serves the missing members of a running gang before all other work.

The running members hold resources and may make no progress until the gang is complete.
"""

from ...events import event_types
from ...projections.resource_vector import subtract_saturating
from ...projections.state.workloads import Request
from . import lifecycle
from .allocator import find_hard_blocker
from .event_emitter import EventEmitter, create_rule_cause
from .nodes.scheduler_node import SchedulerNode
from .pending.partition_index import PartitionIndex
from .pending.scheduling_unit import SchedulingUnit
from .reservation_nodes import choose_nodes

_MISSING_MEMBER = create_rule_cause("missing-member")


class GangRecovery:
    """Reserves nodes for the replacements of failed members under `on_member_failure: continue`."""

    def __init__(self, index: PartitionIndex, emitter: EventEmitter) -> None:
        self._index = index
        self._emitter = emitter

    def list_units(self) -> list[SchedulingUnit]:
        """Return the units of missing members, oldest request first."""
        units = self._index.units.missing_members
        for unit in [unit for unit in units if not unit.has_running_member()]:
            del units[unit]
        return sorted(units, key=lambda unit: unit.request.serial)

    def reserve_nodes(self, unit: SchedulingUnit) -> bool:
        """Reserve nodes for a blocked `unit`, taking over reservations. Return whether it did."""
        index = self._index
        if unit.is_preemptor or find_hard_blocker(index, unit) or _exceeds_quota(unit):
            return False
        reserved_nodes = [
            scheduler_node
            for scheduler_node in index.nodes.reserved
            # Once it has nodes, it moves only to those on which it can start at once.
            if not unit.reserved_nodes
            or any(scheduler_node.fits_request(request) for request, _, _ in unit.parts)
            if index.reserved.get_node_reservations(scheduler_node.node)[0]
            not in index.units.missing_members
        ]
        if unit.reserved_nodes and not reserved_nodes:
            return False
        scheduler_nodes = choose_nodes(index, unit, [*reserved_nodes, *unit.reserved_nodes])
        members = unit.get_members()
        if not scheduler_nodes or (
            unit.reserved_nodes and not _can_start_on(unit, scheduler_nodes)
        ):
            return False
        for scheduler_node in dict.fromkeys(scheduler_nodes):
            for reservation in index.reserved.get_node_reservations(scheduler_node.node):
                if reservation is not unit:
                    lifecycle.unreserve_containers(
                        self._emitter,
                        reservation.reserved_containers,
                        _MISSING_MEMBER,
                        by=members[0].id,
                    )
        container_ids, node_ids = (
            [c.id for c in members],
            [scheduler_node.node.id for scheduler_node in scheduler_nodes],
        )
        event = event_types.ContainerReserved(unit.request.application.id, container_ids, node_ids)
        self._emitter.emit(event, _MISSING_MEMBER)
        return True


def _exceeds_quota(unit: SchedulingUnit) -> bool:
    """Return whether a quota would block `unit` even if no reservation held headroom."""
    for quota in unit.quotas:
        account = quota.account
        headroom = subtract_saturating(account.limit, account.allocated + account.nominated)
        if unit.get_requirement(quota).get_insufficient_mask(headroom) & account.limit_mask:
            return True
    return False


def _can_start_on(unit: SchedulingUnit, scheduler_nodes: list[SchedulerNode]) -> bool:
    """Return whether each member fits now on the node at its index in `scheduler_nodes`."""
    requests: dict[SchedulerNode, list[Request]] = {}
    for container, scheduler_node in zip(unit.get_members(), scheduler_nodes, strict=True):
        requests.setdefault(scheduler_node, []).append(container.request)
    return all(
        scheduler_node.fits_requests(node_requests)
        for scheduler_node, node_requests in requests.items()
    )

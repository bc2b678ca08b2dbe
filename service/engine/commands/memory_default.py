"""Applies default memory, so that a command cannot bypass a memory limit by requesting none."""

from ....events.queue_config import QueueConfig
from ...scheduling.queue_placement import PlacementInput, QueuePlacer
from ...wire.default_resources import compute_default_memory
from ...wire.errors import InvalidError
from .request_admission import ValidatedRequest
from .transaction import Transaction


def apply_memory_defaults(
    tx: Transaction,
    requests: list[ValidatedRequest],
    queue_placer: QueuePlacer,
    queue: str,
    owner: PlacementInput,
    prefix_format: str,
) -> None:
    """Set default memory on each command request that has none, if a memory limit applies.

    `prefix_format`, formatted with a request's index, prefixes the field name in an error.
    """
    for index, request in enumerate(requests):
        if not request.spec.command or "memory" in request.resources:
            continue
        limit = _find_memory_limit(queue_placer, queue, owner)
        if limit is None:
            return
        field = f"{prefix_format.format(index)}resources.memory"
        if "memory" in request.spec.resources:
            raise InvalidError(f"{field}: 0 (no limit) is refused, as {queue} has a memory limit")
        capacities = (
            node.spec.capacity
            for node in tx.cluster.nodes.values()
            if node.spec.agent
            and not node.lost
            and node.spec.partition == queue_placer.partition.name
        )
        memory = compute_default_memory(request.resources.get("cpu", 1), capacities)
        if not memory:
            raise InvalidError(
                f"{field}: it is required, as {queue} has a memory limit "
                "and no agent's node has a capacity to derive a default from"
            )
        # A default above the limit could never start.
        request.resources = request.resources | {"memory": min(memory, int(limit) or memory)}


def _find_memory_limit(queue_placer: QueuePlacer, path: str, owner: PlacementInput) -> float | None:
    """Return the lowest memory limit in bytes for `owner` from `path` to root, or None."""
    partition, limits = queue_placer.partition, list[float]()
    partition.resolve_quotas()
    while path:
        config, queue = queue_placer.get_config(path), partition.queues.get(path)
        assert config
        limits += _get_owner_limits(config, owner)
        if config.max and "memory" in config.max.amounts:
            limits.append(config.max.amounts["memory"])
        elif config.max and config.max.percent.keys() & {"memory", "*"}:
            effective_max = queue.effective_max if queue else partition.capacity
            limits.append(partition.resource_registry.to_resources(effective_max).get("memory", 0))
        path = path.rpartition(".")[0]
    return min(limits, default=None)


def _get_owner_limits(config: QueueConfig, owner: PlacementInput) -> list[float]:
    # A limit that names the user overrides the limit for "*".
    named = [limit for limit in config.limits if owner.user in limit.users]
    limits = named or [limit for limit in config.limits if "*" in limit.users]
    limits += [limit for limit in config.limits if {"*", *owner.groups} & set(limit.groups)]
    return [limit.max_resources["memory"] for limit in limits if "memory" in limit.max_resources]

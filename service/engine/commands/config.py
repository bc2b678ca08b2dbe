"""The command that replaces the queue file atomically."""

from collections.abc import Iterator

from msgspec.structs import replace

from ....events import event_types
from ....events.queue_config import DEFAULT_PARTITION, ClusterConfig, QueueConfig
from ....events.records import Record
from ....projections import snapshot
from ....projections.reducers.dispatch import apply_record
from ....projections.resource_vector import apply_mask, subtract_saturating
from ....projections.state.cluster import Cluster
from ....projections.state.queues import Account, Queue
from ...common.yaml.loader import format_suggestion
from ...wire.errors import ConflictError, TooLargeError
from ...wire.quantities import BUILT_IN_RESOURCES
from ...wire.requests import ConfigEffect, LimitExcess
from .slicing import Sliced, SlicedCommand
from .transaction import Transaction


class ApplyConfig(SlicedCommand[ConfigEffect]):
    """Apply a queue file, and return the changes that it causes.

    The caller parses `text` into `config`, so that a large file does not block the engine.
    """

    kind = "ApplyConfig"
    response_type = ConfigEffect

    text: str
    config: ClusterConfig
    warnings: list[str] = []
    dry_run: bool = False
    from_file: bool = False

    def count_items(self) -> int:
        return sum(_count_queues(partition.root) for partition in self.config.partitions)

    def run_in_slices(self, tx: Transaction) -> Sliced[ConfigEffect]:
        tx.require_admin("change the queue file")
        cluster = tx.cluster
        if len(self.config.get_resource_names()) > tx.limits.resource_names:
            raise TooLargeError(f"the limit is {tx.limits.resource_names} resource names")
        yield
        _check_config_transition(cluster, self.config)
        warnings = [*self.warnings, *_describe_unoffered_resources(cluster, self.config)]
        yield
        before = {name: _get_queue_settings(queue) for name, queue in _iterate_queues(cluster)}
        event = event_types.ConfigChanged(self.text, self.config, self.from_file)
        is_new = self.text != (
            cluster.config_file_text if self.from_file else cluster.config_event.text
        )
        applied = (is_new or not cluster.partitions) and not self.dry_run
        yield
        if applied:
            tx.emit(event)
        elif is_new:
            encoded_state = snapshot.encode_snapshot(cluster)
            yield
            cluster = snapshot.decode_snapshot(encoded_state)
            yield
            apply_record(cluster, Record(cluster.position + 1, tx.now, tx.cause, event))
            yield
        cluster.resolve_quotas()
        after = dict(_iterate_queues(cluster))
        return ConfigEffect(
            applied=applied,
            added=sorted(after.keys() - before.keys()),
            changed=sorted(
                n for n, q in after.items() if n in before and before[n] != _get_queue_settings(q)
            ),
            removed=sorted(before.keys() - after.keys()),
            draining=sorted(name for name, queue in after.items() if queue.draining),
            over_limit=[
                excess
                for _, queue in sorted(after.items())
                for account in (queue, *queue.accounts.values())
                if (excess := _find_excess(cluster, account))
            ],
            warnings=warnings,
        )


def _count_queues(config: QueueConfig) -> int:
    return 1 + sum(map(_count_queues, config.children))


def _describe_unoffered_resources(cluster: Cluster, config: ClusterConfig) -> Iterator[str]:
    """Yield a warning for each custom resource in `config` that no node of its partition offers."""
    for partition in config.partitions:
        names = {*partition.root.get_resource_names(), *partition.resource_weights}
        if not (names := names - BUILT_IN_RESOURCES):
            continue
        specs = (node.spec for node in cluster.nodes.values())
        offered = {
            name for spec in specs if spec.partition == partition.name for name in spec.capacity
        }
        for name in sorted(names - offered):
            hint = format_suggestion(name, sorted(offered | BUILT_IN_RESOURCES))
            yield f"no node in partition {partition.name} offers the resource {name}{hint}"


def _iterate_queues(cluster: Cluster) -> Iterator[tuple[str, Queue]]:
    for name, partition in cluster.partitions.items():
        prefix = "" if name == DEFAULT_PARTITION else f"{name}:"
        for path, queue in partition.queues.items():
            yield prefix + path, queue


def _get_queue_settings(queue: Queue) -> object:
    """Return a value that changes if the config of `queue`, excluding its children, changes."""
    queue_config = replace(queue.config, children=())
    return queue_config if queue.parent else replace(queue.partition.config, root=queue_config)


def _find_excess(cluster: Cluster, account: Account) -> LimitExcess | None:
    """Return the amounts by which `account` exceeds its limits, or None."""
    excess = apply_mask(subtract_saturating(account.allocated, account.limit), account.limit_mask)
    limit = account.max_applications
    applications = 0 if limit is None else max(0, account.running_application_count - limit)
    if not (excess or applications):
        return None
    queue = account.queue
    name = "queue" if account is queue else f"{account.kind} {account.name}".strip()
    return LimitExcess(
        queue.partition.name,
        queue.path,
        name,
        cluster.resource_registry.to_resources(excess),
        applications,
    )


def _check_config_transition(cluster: Cluster, config: ClusterConfig) -> None:
    """Raise `ConflictError` if `config` conflicts with existing nodes or applications."""
    new_roots = {partition.name: partition.root for partition in config.partitions}
    for name, partition in cluster.partitions.items():
        if name in new_roots:
            _check_leaf_changes(partition.root, new_roots[name])
        elif partition.root.application_count or any(
            node.spec.partition == name for node in cluster.nodes.values()
        ):
            raise ConflictError(f"partition {name} still has nodes or applications")


def _check_leaf_changes(queue: Queue, config: QueueConfig) -> None:
    """Raise `ConflictError` if a queue with applications changes between leaf and parent."""
    if queue.application_count and queue.config.leaf != config.leaf:
        kind = "a leaf" if config.leaf else "a parent"
        raise ConflictError(f"{queue.path} has applications, so it cannot become {kind} yet")
    for child in config.children:
        if child.name in queue.children:
            _check_leaf_changes(queue.children[child.name], child)

"""Reducers for the events that change the queue tree."""

from ...events import event_types
from ...events.queue_config import QueueConfig
from ..state.accounting import charge_application, uncharge_application
from ..state.cluster import Cluster
from ..state.queues import Partition, Queue


def apply_config_changed(cluster: Cluster, event: event_types.ConfigChanged) -> None:
    cluster.config_event = event
    if event.from_file:
        cluster.config_file_text = event.text
    for name in event.config.get_resource_names():
        cluster.resource_registry.register_resource(name)
    # The limits determine which accounts exist, so every application is uncharged and then charged
    # again.
    for application in cluster.applications.values():
        uncharge_application(cluster, application)
    previous_partitions, cluster.partitions = cluster.partitions, {}
    for config in event.config.partitions:
        partition = previous_partitions.get(config.name) or Partition(
            config, cluster.resource_registry
        )
        partition.config = config
        partition.has_stale_quotas = True
        cluster.partitions[config.name] = partition
    nonempty_queues = {
        queue for app in cluster.applications.values() for queue in app.queue.path_to_root
    }
    for partition in cluster.partitions.values():
        _reconfigure_subtree(partition.root, partition.config.root, nonempty_queues)
    for application in cluster.applications.values():
        charge_application(cluster, application)


def _reconfigure_subtree(queue: Queue, config: QueueConfig, nonempty_queues: set[Queue]) -> None:
    """Update `queue` and its descendants to match `config`."""
    partition = queue.partition
    queue.set_config(config)
    queue.dynamic = queue.draining = False
    queue.accounts.clear()
    child_configs = {child.name: child for child in config.children}
    for name, child in list(queue.children.items()):
        if name not in child_configs:
            _handle_unconfigured_queue(
                child, nonempty_queues, is_retained=child.dynamic and not config.leaf
            )
    for name, child in child_configs.items():
        _reconfigure_subtree(
            queue.children.get(name) or partition.add_queue(queue, child), child, nonempty_queues
        )


def _handle_unconfigured_queue(
    queue: Queue, nonempty_queues: set[Queue], is_retained: bool
) -> None:
    """Handle a subtree that is not in the new queue file.

    If `is_retained` (a dynamic queue whose parent is still a parent queue), it stays active.
    Otherwise each queue drains if it is in `nonempty_queues`, and is removed if not.
    """
    if not is_retained and queue not in nonempty_queues:
        queue.partition.remove_queue(queue)
        return
    queue.draining = not is_retained
    queue.accounts.clear()
    for child in list(queue.children.values()):
        _handle_unconfigured_queue(child, nonempty_queues, is_retained)


def apply_queue_created(cluster: Cluster, event: event_types.QueueCreated) -> None:
    partition = cluster.partitions[event.partition]
    queue = partition.add_queue(partition.queues[event.queue.rpartition(".")[0]], event.config)
    queue.dynamic = True
    queue.idle_since = cluster.last_event_at


def apply_queue_removed(cluster: Cluster, event: event_types.QueueRemoved) -> None:
    partition = cluster.partitions[event.partition]
    partition.remove_queue(partition.queues[event.queue])


def apply_queue_exceeded(cluster: Cluster, event: event_types.QueueExceeded) -> None:
    cluster.partitions[event.partition].queues[event.queue].quota_preemption_at = event.deadline


def apply_queue_restored(cluster: Cluster, event: event_types.QueueRestored) -> None:
    cluster.partitions[event.partition].queues[event.queue].quota_preemption_at = None

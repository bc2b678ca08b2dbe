"""`clew status` and `clew queues`."""

from typing import Annotated

from ...client import Client
from ..columns import QUEUE_COLUMNS
from ..formatting import format_utilization
from ..names import qualify_queue, suggest_names
from ..options import PartitionOption
from ..output import Output, truncate_to_second
from ..parameters import Argument


def show_status(client: Client, out: Output) -> None:
    """Show the cluster's capacity, allocation and backlog."""
    cluster = client.cluster()
    paused_at = truncate_to_second(cluster.paused_at)
    out.print_fields(
        cluster,
        {
            "service": f"{client.session.url}, Clew {cluster.version}",
            "paused": paused_at and f"since {paused_at}: nothing starts until `clew resume`",
            "position": client.position,
            "partitions": [*cluster.partitions] if len(cluster.partitions) > 1 else None,
            "nodes": _format_counts(cluster.nodes)
            or "none: add one with `clew node add` or `clew agent`",
            "unavailable nodes": _format_counts(
                {"disconnected": cluster.disconnected_nodes, "unhealthy": cluster.problem_nodes}
            ),
            "allocated": format_utilization(cluster.allocated, cluster.capacity),
            "pending": cluster.pending,
            "applications": f"{cluster.applications:,}",
            "containers": _format_counts(cluster.containers) or "0",
        },
    )


def _format_counts(by_state: dict[str, int]) -> list[str]:
    return [f"{count:,} {state}" for state, count in by_state.items() if count]


def list_queues(
    client: Client,
    out: Output,
    path: Annotated[str | None, Argument(help="Show the details of this queue.")] = None,
    partition: PartitionOption = None,
) -> None:
    """List queues, with their quotas and allocated resources."""
    with suggest_names(client, queue=path, partition=partition):
        if path is not None:
            return out.print_fields(client.queue(path and qualify_queue(path), partition=partition))
        return out.print_table(client.queues(partition=partition), QUEUE_COLUMNS, "No queues.")

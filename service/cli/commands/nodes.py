"""`clew nodes` and `clew node`."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Annotated, Literal

import click
from msgspec import to_builtins

from ....events.queue_config import DEFAULT_PARTITION
from ...client import Client
from ...wire.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError
from ...wire.requests import NodeSpec
from ...wire.responses import NodeInfo
from ..columns import NODE_COLUMNS, describe_node_state
from ..field_errors import rename_fields
from ..formatting import format_cell
from ..names import format_suggestion, suggest_names
from ..options import LimitOption, PartitionOption, parse_pairs, parse_resource_options
from ..output import Output, format_count, print_stderr
from ..parameters import Argument, Option
from ..run_options import parse_duration_option
from ..strict_options import reject_filters

NodeArgument = Annotated[str, Argument(metavar="NODE", help="The node's id.")]
_RESOURCES_OPTION = Option(
    "--resources", metavar="NAME=N,…", help="Resource amounts, such as cpu=16,memory=32Gi."
)
# For more ids than this, one listing of all nodes is cheaper than a request for each.
_MAX_SINGLE_LOOKUPS = 20


def list_nodes(
    client: Client,
    out: Output,
    id: Annotated[str | None, Argument(help="Show the details of this node.")] = None,
    partition: PartitionOption = None,
    state: Annotated[
        Literal["active", "disconnected", "unhealthy", "draining", "lost"] | None,
        Option(help="Only nodes in this state."),
    ] = None,
    limit: LimitOption = None,
) -> None:
    """List nodes, with their state and allocated resources."""
    if id is not None:
        reject_filters(partition=partition, state=state, limit=limit)
        node = _get_node(client, id)
        return out.print_fields(node, to_builtins(node) | {"state": describe_node_state(node)})
    if state in ("active", "disconnected", "unhealthy"):
        # In the API, the last two are fields of a node whose state may be `active`.
        candidates = client.nodes(partition=partition)
        nodes = islice((n for n in candidates if state in describe_node_state(n).split(",")), limit)
    else:
        nodes = client.nodes(partition=partition, state=state, limit=limit)
    return out.print_table(nodes, NODE_COLUMNS, "No nodes.")


def add_nodes(
    client: Client,
    out: Output,
    ids: Annotated[list[str], Argument(metavar="NODE", help="An id for each node.")],
    resources: Annotated[list[str], _RESOURCES_OPTION],
    label: Annotated[
        list[str] | None, Option(metavar="K=V", help="A node label. May be repeated.")
    ] = None,
    partition: PartitionOption = None,
    heartbeat_timeout: Annotated[
        str | None,
        Option(metavar="DURATION", help="Mark the node lost after this long without a heartbeat."),
    ] = None,
) -> None:
    """Register nodes that have no agent, or replace all their settings."""
    capacity, labels = parse_resource_options(resources), parse_pairs(label, "--label")
    timeout = parse_duration_option(heartbeat_timeout, "--heartbeat-timeout")
    specs = [
        NodeSpec(id, capacity, labels, partition or DEFAULT_PARTITION, heartbeat_timeout=timeout)
        for id in ids
    ]
    existing = _find_nodes(client, ids)
    for node in existing.values():
        if node.confirms:
            manager = "an agent" if node.agent else "Kubernetes or another program"
            raise ConflictError(
                f"node {node.id} is managed by {manager}, and would stop running its work. "
                "Change its settings there, or `clew node remove` it first"
            )
    fields = {"id": "NODE", "capacity.": "--resources", "labels.": "--label"}
    with rename_fields(fields), suggest_names(client, partition=partition):
        added = client.register_nodes(specs)
    for node in added:
        if node.id in existing and (cleared := _list_cleared_settings(existing[node.id], node)):
            print_stderr(
                f"clew: node {node.id} already existed, and no longer has {', '.join(cleared)}"
            )
    lines = (
        f"Node {node.id} is {node.state}, with {format_cell(node.capacity) or 'no resources'}."
        for node in added
    )
    out.print_result({"items": added}, *lines)


def _find_nodes(client: Client, ids: list[str]) -> dict[str, NodeInfo]:
    if len(ids) > _MAX_SINGLE_LOOKUPS:
        requested = set(ids)
        return {node.id: node for node in client.nodes() if node.id in requested}
    nodes: dict[str, NodeInfo] = {}
    for id in ids:
        # The registration reports an invalid or forbidden id.
        with suppress(NotFoundError, ForbiddenError, InvalidError):
            nodes[id] = client.node(id)
    return nodes


def _list_cleared_settings(old: NodeInfo, new: NodeInfo) -> list[str]:
    """Return the settings of `old` that re-registering the node as `new` has removed."""
    cleared = [
        *(f"resource {name}" for name in old.capacity if name not in new.capacity),
        *(f"label {key}" for key in old.labels if key not in new.labels),
        *(f"taint {taint.key}" for taint in old.taints if taint not in new.taints),
    ]
    if old.partition != new.partition:
        cleared.append(f"partition {old.partition}")
    if old.heartbeat_timeout and not new.heartbeat_timeout:
        cleared.append("a heartbeat timeout")
    return cleared


def drain_node(client: Client, out: Output, id: NodeArgument) -> None:
    """Stop scheduling on a node. Its containers keep running."""
    with suggest_names(client, node=id):
        node = client.drain_node(id)
    _print_state(out, node)


def undrain_node(client: Client, out: Output, id: NodeArgument) -> None:
    """Resume scheduling on a drained node."""
    with suggest_names(client, node=id):
        node = client.undrain_node(id)
    _print_state(out, node)


def remove_node(
    client: Client,
    out: Output,
    id: NodeArgument,
    force: Annotated[
        bool, Option("--force", help="Remove it even if it has containers, which are lost.")
    ] = False,
) -> None:
    """Remove a node that has no containers."""
    node = _get_node(client, id)
    containers = format_count(node.containers, "container")
    if node.containers and not force:
        raise ConflictError(
            f"node {id} has {containers}, which would be lost. "
            f"Run `clew node drain {id}` and wait until it is empty, or use --force"
        )
    removed = client.remove_node(id)
    if node.agent and node.connected:
        print_stderr(f"clew: stop the agent of {id}, or it will register the node again")
    loss = f", and {containers} lost" if node.containers else ""
    out.print_result(removed, f"Node {id} is removed{loss}.")


def send_heartbeat(client: Client, out: Output, id: NodeArgument) -> None:
    """Send a heartbeat for a node that has no agent."""
    if _get_node(client, id).agent:
        raise ConflictError(f"node {id} has an agent: a heartbeat from here would hide its failure")
    client.heartbeat(id)
    out.print_result({})


def set_device_health(
    client: Client,
    out: Output,
    id: NodeArgument,
    index: Annotated[int, Argument(help="The GPU's index on the node, from 0.")],
    healthy: Annotated[bool, Option("--healthy/--unhealthy", help="Whether it may be allocated.")],
) -> None:
    """Mark one GPU as unhealthy, or as healthy again."""
    with suggest_names(client, node=id):
        node = client.set_device(id, index, healthy=healthy)
    if not healthy and node.devices[index].used:
        print_stderr(
            f"clew: GPU {index} is in use by work that continues: see `clew containers --node {id}`"
        )
    count = Counter(gpu.healthy for gpu in node.devices)
    out.print_result(
        node, f"Node {id} has {format_count(count[True], 'healthy GPU')} of {count.total()}."
    )


def report_foreign(
    client: Client,
    out: Output,
    id: NodeArgument,
    key: Annotated[str, Argument(help="A name for the allocation, unique on the node.")],
    resources: Annotated[list[str] | None, _RESOURCES_OPTION] = None,
    static: Annotated[bool, Option("--static", help="It is a permanent part of the node.")] = False,
    remove: Annotated[bool, Option("--remove", help="Remove the allocation.")] = False,
) -> None:
    """Report an allocation that another scheduler made on a node."""
    if remove == bool(resources):
        raise click.BadParameter("give one of them", param_hint="--resources or --remove")
    node = _get_node(client, id)
    if remove:
        _require_known_foreign_key(client, node, key)
        node = client.remove_foreign(id, key)
    else:
        amounts = parse_resource_options(resources, lambda: node.capacity)
        with rename_fields({"resources.": "--resources"}):
            node = client.set_foreign(id, key, amounts, static=static)
    out.print_result(
        node, f"Foreign work holds {format_cell(node.occupied) or 'nothing'} on node {id}."
    )


def _require_known_foreign_key(client: Client, node: NodeInfo, key: str) -> None:
    keys = [allocation.key for allocation in node.foreign]
    # A node token cannot read history, so it cannot distinguish a repeated removal from a typo.
    with suppress(ForbiddenError):
        additions = client.events(node=node.id, type="foreign.added")
        if key not in keys and all(event["key"] != key for event in additions):
            hint = format_suggestion(key, keys)
            raise NotFoundError(f"node {node.id} has no foreign allocation {key}{hint}")


def _get_node(client: Client, id: str) -> NodeInfo:
    with suggest_names(client, node=id):
        return client.node(id)


def _print_state(out: Output, node: NodeInfo) -> None:
    problem = f" It cannot start work: {node.problem}" if node.problem else ""
    containers = format_count(node.containers, "container")
    out.print_result(
        node, f"Node {node.id} is {describe_node_state(node)}, with {containers}.{problem}"
    )

"""Routes for nodes, their devices and their foreign allocations."""

from ....projections.state.cluster import Cluster
from ....projections.state.nodes import Node
from ...engine.commands import nodes as commands
from ...engine.commands.transaction import Command
from ...engine.views import to_node_info
from ...wire.errors import NotFoundError
from ...wire.queries import NodeQuery
from ...wire.requests import Device, DeviceSpec, ForeignReport, ForeignSpec, Id, Name, NodeSpec
from ...wire.responses import EmptyResponse, NodeInfo, Page
from ..request_context import RequestContext
from ..routing import ADMINS, ALL_ROLES, NODES, READERS, HandlerResult, RouteTable

routes = RouteTable()


@routes.add("POST", "/v1/nodes", NODES, operation_id="register_nodes")
async def register_nodes(
    context: RequestContext, body: list[NodeSpec]
) -> HandlerResult[list[NodeInfo]]:
    """Register or update nodes."""
    await context.execute_command(commands.RegisterNodes(body))
    return await context.read_state(
        lambda cluster: [_get_node_info_after_write(cluster, spec.id) for spec in body]
    )


@routes.add("GET", "/v1/nodes", READERS, operation_id="list_nodes")
async def list_nodes(context: RequestContext, query: NodeQuery) -> HandlerResult[Page[NodeInfo]]:
    """List nodes in registration order."""
    partition = query.partition and query.partition.lower()

    def filter_items(nodes: list[Node]) -> list[Node]:
        if partition:
            nodes = [node for node in nodes if node.spec.partition == partition]
        if query.connected is not None:
            nodes = [node for node in nodes if node.connected == query.connected]
        return [node for node in nodes if node.state == query.state] if query.state else nodes

    def to_infos(cluster: Cluster, nodes: list[Node]) -> list[NodeInfo]:
        return [to_node_info(cluster, node) for node in nodes]

    return await context.service.node_paginator.get_page(
        context.engine, query, to_infos, filter_items
    )


@routes.add("GET", "/v1/nodes/{id}", ALL_ROLES, operation_id="get_node")
async def get_node(context: RequestContext, id: Id) -> HandlerResult[NodeInfo]:
    """Get one node."""
    context.require_node(id)

    def build_response(cluster: Cluster) -> NodeInfo:
        if id not in cluster.nodes:
            raise NotFoundError(f"there is no node {id}")
        return to_node_info(cluster, cluster.nodes[id])

    return await context.read_state(build_response)


@routes.add("DELETE", "/v1/nodes/{id}", ADMINS, operation_id="remove_node")
async def remove_node(context: RequestContext, id: Id) -> HandlerResult[NodeInfo]:
    """Remove a node. Its containers are lost."""
    return await _execute_node_command(context, id, commands.RemoveNode(id))


@routes.add("POST", "/v1/nodes/{id}/drain", NODES, operation_id="drain_node")
async def drain_node(context: RequestContext, id: Id) -> HandlerResult[NodeInfo]:
    """Stop allocating containers to a node. Its running containers continue."""
    return await _execute_node_command(context, id, commands.DrainNode(id))


@routes.add("POST", "/v1/nodes/{id}/undrain", ADMINS, operation_id="undrain_node")
async def undrain_node(context: RequestContext, id: Id) -> HandlerResult[NodeInfo]:
    """Make a drained node schedulable again."""
    return await _execute_node_command(context, id, commands.UndrainNode(id))


@routes.add("POST", "/v1/nodes/{id}/heartbeat", NODES, operation_id="heartbeat")
async def record_heartbeat(context: RequestContext, id: Id) -> HandlerResult[EmptyResponse]:
    """Record a node's heartbeat. It appends no event, unless the node was lost."""
    context.require_node(id)
    if context.engine.is_serving and context.engine.record_heartbeat(id):
        return EmptyResponse(), context.engine.durable_position
    _, position = await context.execute_command(
        commands.RecordHeartbeat(id), use_idempotency_key=False
    )
    return EmptyResponse(), position


@routes.add("PUT", "/v1/nodes/{id}/devices/{index}", NODES, operation_id="set_device")
async def set_device(
    context: RequestContext, id: Id, index: Device, body: DeviceSpec
) -> HandlerResult[NodeInfo]:
    """Mark one GPU as healthy or unhealthy."""
    return await _execute_node_command(
        context, id, commands.SetDeviceHealth(id, index, body.healthy)
    )


@routes.add("PUT", "/v1/nodes/{id}/foreign/{key}", NODES, operation_id="put_foreign")
async def put_foreign(
    context: RequestContext, id: Id, key: Name, body: ForeignSpec
) -> HandlerResult[NodeInfo]:
    """Add or resize a foreign allocation, which another scheduler placed on the node."""
    return await _execute_node_command(context, id, commands.PutForeign(id, key, body))


@routes.add("DELETE", "/v1/nodes/{id}/foreign/{key}", NODES, operation_id="delete_foreign")
async def delete_foreign(context: RequestContext, id: Id, key: Name) -> HandlerResult[NodeInfo]:
    """Remove a foreign allocation."""
    return await _execute_node_command(context, id, commands.DeleteForeign(id, key))


@routes.add("POST", "/v1/foreign", ADMINS, operation_id="report_foreign")
async def report_foreign(
    context: RequestContext, body: list[ForeignReport]
) -> HandlerResult[list[EmptyResponse]]:
    """Add, resize and remove foreign allocations on any nodes."""
    _, position = await context.execute_command(commands.ReportForeign(body))
    return [EmptyResponse()] * len(body), position


async def _execute_node_command(
    context: RequestContext, id: str, command: Command[None]
) -> HandlerResult[NodeInfo]:
    await context.execute_command(command)
    return await context.read_state(lambda cluster: _get_node_info_after_write(cluster, id))


def _get_node_info_after_write(cluster: Cluster, id: str) -> NodeInfo:
    """Return the node's info, with the state "removed" if it no longer exists."""
    node = cluster.nodes.get(id)
    return to_node_info(cluster, node) if node else NodeInfo(id, "removed", connected=False)

"""Methods for the cluster, its queues, nodes and tokens."""

from collections.abc import AsyncGenerator, Iterable, Mapping

from ....events.specs import Role
from ...wire.quantities import Duration, Quantity
from ...wire.recovery import ResumeReview
from ...wire.requests import (
    ConfigEffect,
    DeviceSpec,
    ForeignReport,
    ForeignSpec,
    IssuedToken,
    NodeSpec,
    TokenSpec,
)
from ...wire.responses import (
    ClusterInfo,
    EmptyResponse,
    Identity,
    Items,
    NodeInfo,
    QueueInfo,
    TokenInfo,
)
from ...wire.tickets import LoginTicket
from ..method_descriptors import Fields, MethodGroup, streaming_method, to_list, unary_method
from ..session import build_path


class ClusterMethods(MethodGroup):
    @unary_method
    async def cluster(self, *, partition: str | None = None) -> ClusterInfo:
        return await self.session.get(build_path("cluster"), ClusterInfo, {"partition": partition})

    @unary_method
    async def resume_review(self) -> ResumeReview:
        """Return the waiting work and the tokens that `resume` would release. For admins."""
        return await self.session.get(build_path("resume"), ResumeReview)

    @unary_method
    async def resume(self) -> ResumeReview:
        """End the pause of a restored log, and return what that released. For admins."""
        return await self.session.send("POST", build_path("resume"), ResumeReview)

    @unary_method
    async def config(self) -> str:
        """Return the text of the active queue file, as it was submitted."""
        return (await self.session.fetch_body("GET", build_path("config"))).decode()

    @unary_method
    async def apply_config(self, text: str | bytes, *, dry_run: bool = False) -> ConfigEffect:
        body = text.encode() if isinstance(text, str) else text
        query = {"dry_run": dry_run}
        return await self.session.send("PUT", build_path("config"), ConfigEffect, body, query)

    @streaming_method
    def queues(self, *, partition: str | None = None) -> AsyncGenerator[QueueInfo]:
        return self.session.iterate_pages(build_path("queues"), QueueInfo, {"partition": partition})

    @unary_method
    async def queue(self, name: str, *, partition: str | None = None) -> QueueInfo:
        return await self.session.get(
            build_path("queues", name), QueueInfo, {"partition": partition}
        )


class NodeMethods(MethodGroup):
    @unary_method
    async def register_node(self, node: NodeSpec | Fields) -> NodeInfo:
        """Register a node, or update it."""
        return await self.session.send("POST", build_path("nodes"), NodeInfo, node)

    @unary_method
    async def register_nodes(self, nodes: Iterable[NodeSpec | Fields]) -> list[NodeInfo]:
        return (
            await self.session.send("POST", build_path("nodes"), Items[NodeInfo], list(nodes))
        ).items

    @streaming_method
    def nodes(
        self,
        *,
        partition: str | None = None,
        state: str | None = None,
        connected: bool | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[NodeInfo]:
        query = {"partition": partition, "state": state, "connected": connected, "limit": limit}
        return self.session.iterate_pages(build_path("nodes"), NodeInfo, query)

    @unary_method
    async def node(self, id: str) -> NodeInfo:
        return await self.session.get(build_path("nodes", id), NodeInfo)

    @unary_method
    async def drain_node(self, id: str) -> NodeInfo:
        return await self.session.send("POST", build_path("nodes", id, "drain"), NodeInfo)

    @unary_method
    async def undrain_node(self, id: str) -> NodeInfo:
        return await self.session.send("POST", build_path("nodes", id, "undrain"), NodeInfo)

    @unary_method
    async def remove_node(self, id: str) -> NodeInfo:
        return await self.session.send("DELETE", build_path("nodes", id), NodeInfo)

    @unary_method
    async def heartbeat(self, id: str) -> None:
        await self.session.send(
            "POST", build_path("nodes", id, "heartbeat"), EmptyResponse, key=False
        )

    @unary_method
    async def set_device(self, node: str, index: int, *, healthy: bool) -> NodeInfo:
        route = build_path("nodes", node, "devices", index)
        return await self.session.send("PUT", route, NodeInfo, DeviceSpec(healthy))

    @unary_method
    async def set_foreign(
        self, node: str, key: str, resources: Mapping[str, Quantity], *, static: bool = False
    ) -> NodeInfo:
        route, body = (
            build_path("nodes", node, "foreign", key),
            ForeignSpec(dict(resources), static),
        )
        return await self.session.send("PUT", route, NodeInfo, body)

    @unary_method
    async def remove_foreign(self, node: str, key: str) -> NodeInfo:
        return await self.session.send(
            "DELETE", build_path("nodes", node, "foreign", key), NodeInfo
        )

    @unary_method
    async def report_foreign(self, reports: Iterable[ForeignReport | Fields]) -> None:
        """Add, resize and remove foreign allocations on any nodes, atomically."""
        await self.session.send(
            "POST", build_path("foreign"), Items[EmptyResponse], list(reports), key=False
        )


class TokenMethods(MethodGroup):
    @unary_method
    async def whoami(self) -> Identity:
        return await self.session.get(build_path("whoami"), Identity)

    @unary_method
    async def create_token(
        self,
        user: str | None = None,
        *,
        groups: str | Iterable[str] = (),
        role: Role = "user",
        node: str | None = None,
        expires: Duration | None = None,
    ) -> IssuedToken:
        spec = TokenSpec(user, tuple(to_list(groups)), role, node, expires)
        issued = await self.session.send("POST", build_path("tokens"), IssuedToken, spec)
        if issued.token:
            return issued
        # This is the response to a retry. The original, which had the only copy of the secret, was
        # lost.
        replacement = await TokenMethods.create_token.run(
            self, user, groups=spec.groups, role=role, node=node, expires=expires
        )
        await TokenMethods.revoke_token.run(self, issued.id)
        return replacement

    @streaming_method
    def tokens(self) -> AsyncGenerator[TokenInfo]:
        return self.session.iterate_pages(build_path("tokens"), TokenInfo, {})

    @unary_method
    async def revoke_token(self, id: str) -> None:
        await self.session.send("DELETE", build_path("tokens", id), EmptyResponse)

    @unary_method
    async def dashboard_link(self) -> str:
        """Return a link that signs one browser in as this client, valid for five minutes."""
        issued = await self.session.send("POST", build_path("tickets"), LoginTicket, key=False)
        return f"{self.session.url}/#ticket={issued.ticket}"

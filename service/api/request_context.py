"""The context of a route handler: the running service, and one request to it."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from aiohttp import web

from ...projections.state.cluster import Cluster
from ...projections.state.nodes import Node
from ...projections.state.workloads import Application, Container, get_serial
from ..engine.commands.tokens import authenticate_token
from ..engine.commands.transaction import Caller, Command
from ..engine.state_reader import StateReader
from ..storage.protocol import Finished
from ..storage.query_store import QueryStore
from ..storage.query_worker_pool import WORKER_COUNT
from ..wire.errors import ForbiddenError, InvalidError, UnauthorizedError, UnavailableError
from .access_log import log_significant_events
from .agents.session_manager import AgentSessionManager
from .body_reader import BoundedBodyReader
from .commit_notifier import CommitNotifier
from .login_tickets import LoginTicketStore
from .metrics import ServiceMetrics
from .pagination import Paginator
from .query_slots import QuerySlots
from .streams.source import EventStreamSource

T = TypeVar("T")

_IDEMPOTENCY_KEY_PATTERN = re.compile(r"[ -~]{1,255}")
_ANONYMOUS_CALLER = Caller("", "auditor")
_NO_LEASE_MESSAGE = (
    "the service has lost its database lease, or its last commit is still unconfirmed"
)


@dataclass
class ServiceContext:
    """The components that all requests share."""

    engine: StateReader
    store: QueryStore
    # While set, the service responds with 503 and this reason.
    unavailable_reason: str | None = "the service is starting"
    # False while another service may be the leader.
    has_lease: Callable[[], bool] = lambda: True
    tickets: LoginTicketStore = field(default_factory=LoginTicketStore)

    def __post_init__(self) -> None:
        self.body_reader = BoundedBodyReader(self.engine.limits.body_bytes)
        self.commit_notifier = CommitNotifier(self.engine)
        self.event_source = EventStreamSource(self.engine, self.store)
        self.session_manager = AgentSessionManager(self.engine)
        self.metrics = ServiceMetrics(self.engine)
        self.node_paginator = Paginator[Node](
            lambda cluster: cluster.nodes, lambda node: node.sequence
        )
        self.application_paginator = Paginator[Application](
            lambda cluster: cluster.applications, lambda application: application.sequence
        )
        self.container_paginator = Paginator[Container](
            lambda cluster: cluster.containers, get_serial
        )
        self.query_slots = QuerySlots(WORKER_COUNT)
        self.engine.commit_listeners.append(log_significant_events)

    def get_unavailable_reason(self) -> str | None:
        return self.unavailable_reason or (None if self.has_lease() else _NO_LEASE_MESSAGE)


class RequestContext:
    """One HTTP request, its authenticated caller, and access to the engine."""

    __slots__ = ("caller", "engine", "is_suspended", "request", "service")

    def __init__(
        self, service: ServiceContext, request: web.Request, *, requires_token: bool
    ) -> None:
        self.service = service
        self.engine = service.engine
        self.request = request
        self.caller = self.authenticate_caller() if requires_token else _ANONYMOUS_CALLER
        # A pause suspends the caller's token, so the handler may serve only what is public.
        self.is_suspended = False

    def authenticate_caller(self) -> Caller:
        """Return the caller that the token identifies now. Streams call this repeatedly."""
        if reason := self.service.get_unavailable_reason():
            raise UnavailableError(reason)
        return authenticate_token(self.engine.cluster, self.secret, self.engine.clock.now())

    def authenticate_on_standby(self) -> Caller:
        """Like `authenticate_caller`, but use the replica's state if the service is a standby."""
        replica_state = self.service.store.live_cluster
        if replica_state and self.service.get_unavailable_reason():
            return authenticate_token(replica_state, self.secret, self.engine.clock.now())
        return self.authenticate_caller()

    @property
    def secret(self) -> str:
        scheme, _, secret = self.request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret:
            raise UnauthorizedError("send a token in the header Authorization: Bearer TOKEN")
        return secret.strip()

    @property
    def viewer(self) -> str | None:
        """The user whose commands the caller may see, or None for all users."""
        return self.caller.viewer

    def require_node(self, node: str | None) -> None:
        """Raise `ForbiddenError` if the caller has a node token for a node other than `node`."""
        if self.caller.node not in (None, node):
            raise ForbiddenError(f"this token serves node {self.caller.node} alone")

    def read_state(self, read_view: Callable[[Cluster], T]) -> Awaitable[tuple[T, int]]:
        """Return the result of `read_view` on durable state, and that state's position."""
        return self.engine.read_state(read_view)

    def execute_command(
        self, command: Command[T], *, use_idempotency_key: bool = True
    ) -> asyncio.Future[tuple[T, int]]:
        """Run `command` as the caller. The future has its result and position after the commit."""
        key = self.request.headers.get("Idempotency-Key") if use_idempotency_key else None
        if key is not None and not _IDEMPOTENCY_KEY_PATTERN.fullmatch(key):
            raise InvalidError("Idempotency-Key: expected 1 to 255 printable ASCII characters")
        return self.engine.enqueue_command(command, self.caller, key)

    @asynccontextmanager
    async def acquire_query_slot(self) -> AsyncGenerator[None]:
        """Hold one slot of the query worker pool for the caller."""
        async with self.service.query_slots.acquire_slot(self.caller.user):
            # A client that timed out has sent the query again, and would wait behind this one.
            if self.request.transport is None:
                raise UnavailableError("the client disconnected while its query was queued")
            yield

    async def find_in_history(self, id: str) -> Finished | None:
        """Look up a finished application or container, which leaves memory once history has it."""
        return (await self.engine.storage.find_finished([id])).get(id)

"""The `Command` base class, and the `Transaction` through which a command reads and emits."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import msgspec
from msgspec import Struct

from ....events.event_types import Event
from ....events.records import Cause, Environment
from ....events.specs import Role, SchedulingOptions
from ....events.units import Resources
from ....projections.state.nodes import Node
from ....projections.state.workloads import Application, Container
from ....projections.summaries import summarize_application, summarize_container
from ...scheduling.scheduler import Scheduler
from ...storage.protocol import Finished
from ...wire.admission_limits import Limits
from ...wire.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError, TooLargeError
from ...wire.quantities import Quantity, parse_resources
from ..heartbeat_monitor import HeartbeatMonitor

ResponseT = TypeVar("ResponseT")

_canonical_encoder = msgspec.msgpack.Encoder(order="deterministic")


class Caller(Struct, frozen=True):
    """The authenticated identity that sends a command."""

    user: str
    role: Role = "user"
    groups: tuple[str, ...] = ()
    node: str | None = None

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    @property
    def viewer(self) -> str | None:
        """The user whose launch commands the caller may see: None for all, and "" for none."""
        return None if self.is_admin else self.user if self.role == "user" else ""

    @property
    def cause(self) -> Cause:
        return Cause("node", self.node) if self.node else Cause("user", self.user)


class Command(Struct, Generic[ResponseT]):
    """An atomic state change: `run` must finish validating before it emits its first event."""

    # Part of the fingerprint in idempotency records, as are the field names, so it never changes.
    kind: ClassVar[str]
    # The type to which a stored response is decoded.
    response_type: ClassVar[Any] = None

    def get_referenced_ids(self) -> Iterable[str]:
        """Return the ids that may be of finished workloads, to be prefetched from history."""
        return ()

    def run(self, tx: "Transaction") -> ResponseT:
        raise NotImplementedError

    def redact_response(self, response: ResponseT) -> ResponseT:
        """Return `response` without secrets, as it is stored in the idempotency record."""
        return response


def compute_fingerprint(*values: object) -> str:
    """Return a hash of `values` that is stable across releases."""
    return hashlib.sha256(_canonical_encoder.encode(values)).hexdigest()[:20]


class Transaction:
    """The context of one command: the state, the caller, validation helpers and `emit`.

    There is no rollback. Each event is applied immediately, and is committed with the rest of the
    engine's iteration.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        heartbeat_monitor: HeartbeatMonitor,
        limits: Limits,
        caller: Caller,
        history: Mapping[str, Finished],
    ) -> None:
        self.scheduler = scheduler
        self.emitter = scheduler.emitter
        self.cluster = scheduler.emitter.cluster
        self.now = scheduler.emitter.now
        self.heartbeat_monitor = heartbeat_monitor
        self.limits = limits
        self.caller = caller
        self.cause = caller.cause
        self.environments: list[Environment] = []
        self._history = history
        self._new_resources: set[str] = set()
        # The results of `validate_options`, which depend on `caller` and `limits`.
        self.options_cache: dict[object, tuple[SchedulingOptions, int]] = {}

    def emit(self, event: Event) -> None:
        self.emitter.emit(event, self.cause)

    def find_finished(self, key: str) -> Finished | None:
        """Return the finished workload or idempotency entry with `key`, or None.

        An entry that only history has is found only if `Command.get_referenced_ids` listed it.
        """
        entry = self.cluster.finished.get(key)
        if isinstance(entry, Container):
            return summarize_container(entry)
        if isinstance(entry, Application):
            return summarize_application(entry)
        return entry or self._history.get(key)

    def is_id_in_use(self, id: str) -> bool:
        cluster = self.cluster
        is_live = id in cluster.applications or id in cluster.containers
        return is_live or id in cluster.finished or id in self._history

    def require_admin(self, action: str) -> None:
        if not self.caller.is_admin:
            raise ForbiddenError(f"only an admin may {action}")

    def require_node(self, id: str, action: str) -> None:
        if not (self.caller.is_admin or self.caller.node == id):
            raise ForbiddenError(f"only an admin, or node {id} itself, may {action}")

    def require_user_or_admin(self, action: str) -> None:
        if self.caller.role not in ("user", "admin"):
            raise ForbiddenError(f"a token with the role {self.caller.role} may not {action}")

    def is_owner_or_admin(self, user: str) -> bool:
        return self.caller.is_admin or (self.caller.role == "user" and self.caller.user == user)

    def get_node(self, id: str) -> Node:
        if id not in self.cluster.nodes:
            raise NotFoundError(f"there is no node {id}")
        return self.cluster.nodes[id]

    def get_active_application(self, id: str) -> Application:
        """Return the application `id`. Raise if it is unknown, stopping or ended."""
        application = self.cluster.applications.get(id)
        if application is None and not self.find_finished(id):
            raise NotFoundError(f"there is no application {id}")
        if application is None or application.outcome:
            raise ConflictError(f"application {id} has ended", "application_ended")
        return application

    def validate_resources(
        self, quantities: Mapping[str, Quantity], field: str, *, offered: bool = False
    ) -> Resources:
        """Parse `quantities` and check the `resource_names` limit. Set `offered` for a capacity."""
        limit = self.limits.resource_names
        if len(quantities) > limit:
            raise TooLargeError(f"{field}: the limit is {limit} resource names")
        resources = parse_resources(quantities, field)
        registry = self.cluster.resource_registry
        if new_names := registry.find_unknown_names(resources):
            self._new_resources.update(new_names)
            # For a capacity, only names that nodes offer count, so that arbitrary names in requests
            # cannot prevent an operator from adding a resource.
            known_count = (
                self.scheduler.count_offered_resources() if offered else len(registry.names)
            )
            if known_count + len(self._new_resources) > limit:
                raise TooLargeError(f"{field}.{new_names[0]}: the limit is {limit} resource names")
        return resources

    def validate_container_resources(
        self, quantities: Mapping[str, Quantity], field: str
    ) -> Resources:
        """Parse and validate `quantities` as the resources of one container."""
        resources = self.validate_resources(quantities, field)
        if not resources:
            raise InvalidError(f"{field}: a container must request at least one resource")
        gpu = resources.get("gpu", 0)
        if gpu > 1 and gpu % 1:
            raise InvalidError(f"{field}.gpu: ask for whole GPUs, or for a fraction of one")
        return resources

    def check_entry_count(
        self, entries: Mapping[str, object] | tuple[object, ...], field: str
    ) -> None:
        if len(entries) > self.limits.labels:
            raise TooLargeError(f"{field}: the limit is {self.limits.labels} entries")


def format_item_prefix(index: int, count: int) -> str:
    """Return the prefix that identifies item `index` of `count` in an error message."""
    return f"[{index}]." if count > 1 else ""

"""Admission control for container requests: validates them, and emits their events."""

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from ....events import event_types
from ....events.queue_config import Policy
from ....events.records import Environment
from ....events.specs import (
    LaunchSpec,
    SchedulingOptions,
)
from ....events.units import Resources
from ....projections.state.workloads import WAITING_STATES, Container
from ...scheduling import lifecycle
from ...scheduling.ids import assign_container_ids, get_next_container_id, is_reserved_id
from ...scheduling.user_usage import FREE_TEXT_BYTES
from ...wire.errors import BusyError, ConflictError, InvalidError, TooLargeError
from ...wire.requests import RequestSpec
from .request_options import validate_options
from .transaction import Transaction

_get_spec = attrgetter("spec")


class ValidatedRequest(Struct, gc=False):
    spec: RequestSpec
    resources: Resources
    options: SchedulingOptions
    # The total that its containers count against `live_text_bytes`.
    text_bytes: int


class NewIdValidator:
    """Checks that each explicit id in one command is unused, and unique within the command."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._seen: set[str] = set()

    def reserve_id(self, id: str, field: str) -> None:
        """Raise an error that names `field` unless `id` is available."""
        if id in self._seen or self._tx.is_id_in_use(id):
            raise ConflictError(f"{field}: the id {id} is already in use", "id_in_use")
        if is_reserved_id(self._tx.cluster, id):
            raise InvalidError(f"{field}: ids like {id} are reserved for those that Clew generates")
        self._seen.add(id)


def check_container_limits(
    tx: Transaction, count: int, *, applications: int = 0, already_running: bool = False
) -> None:
    """Raise unless the admission limits allow `count` containers and `applications` more.

    With `already_running`, only the limit for one call applies.
    """
    limits, cluster = tx.limits, tx.cluster
    if count > limits.containers_per_call:
        raise TooLargeError(f"count: the limit is {limits.containers_per_call} containers a call")
    if already_running:
        return
    if max(len(cluster.containers) + count, len(cluster.applications)) > limits.live_containers:
        raise BusyError(f"the limit is {limits.live_containers} live containers")
    user_usage, user_limit = tx.scheduler.user_usage, limits.live_containers // 2
    user = tx.caller.user
    user_count = max(
        user_usage.containers[user] + count, user_usage.applications[user] + applications
    )
    if user_count > user_limit and not tx.caller.is_admin:
        raise BusyError(f"the limit for one user is {user_limit} live containers, or applications")
    if len(cluster.finished) > limits.live_containers:
        raise BusyError("history is too far behind the log to accept new requests")


def check_text_limit(tx: Transaction, size: int) -> None:
    """Raise unless the caller can add `size` bytes under `live_text_bytes`.

    A request's text is repeated for each container in every list, event and agent command.
    """
    limit = tx.limits.live_text_bytes
    if size and size + tx.scheduler.user_usage.text_bytes[tx.caller.user] > limit:
        raise (TooLargeError if size > limit else BusyError)(
            f"the limit for one user is {limit} bytes of tags, commands, variables and selectors, "
            f"beyond {FREE_TEXT_BYTES} for each live application and container"
        )


def check_selected_node_limit(
    tx: Transaction, partition: str, requests: Iterable[ValidatedRequest]
) -> None:
    """Raise if the caller's distinct constraints would match more than `selected_nodes` nodes.

    Each distinct constraint has its own candidate set, which every allocation must update.
    """
    distinct_constraints = {request.options.constraints for request in requests}
    if not (
        distinct_constraints := {
            constraints for constraints in distinct_constraints if constraints.has_filters
        }
    ):
        return
    partition_index, limit = tx.scheduler.get_partition_index(partition), tx.limits.selected_nodes
    waiting = partition_index.pending.constraint_counts.get(tx.caller.user, ())
    message = (
        f"node_selector, node_affinity, tolerations: the limit is {limit} nodes, summed over "
        "the different constraints that one user has waiting"
    )
    added = 0
    for constraints in distinct_constraints:
        added += (
            0 if constraints in waiting else partition_index.nodes.estimate_index_cost(constraints)
        )
        if added > limit:
            raise TooLargeError(message)
    if added and added + sum(map(partition_index.nodes.estimate_index_cost, waiting)) > limit:
        raise BusyError(message)


def check_gang_limit(
    tx: Transaction, requests: list[ValidatedRequest], existing_containers: Iterable[Container] = ()
) -> None:
    """Raise if a gang would have more than `gang_shapes` distinct member requirements.

    Each distinct requirement needs its own node search, in every attempt to place the gang.
    """
    members = [(request.options, request.resources) for request in requests if request.options.gang]
    if not members or tx.caller.is_admin:
        return
    waiting = {
        container.request for container in existing_containers if container.state in WAITING_STATES
    }
    members += [
        (request.options, request.requirement.resources)
        for request in waiting
        if request.options.gang
    ]
    member_types = {
        (t.gang, t.ports, t.max_runtime, *resources.items()) for t, resources in members
    }
    [(gang, count)] = Counter(member_type[0] for member_type in member_types).most_common(1)
    if count > tx.limits.gang_shapes:
        raise TooLargeError(
            f"gang {gang}: the limit is {tx.limits.gang_shapes} distinct member requirements"
        )


def validate_request(
    tx: Transaction,
    spec: RequestSpec,
    priority: int,
    policy: Policy,
    ids: NewIdValidator,
    field_prefix: str,
) -> ValidatedRequest:
    """Validate `spec` and resolve its defaults. `field_prefix` prefixes field names in errors."""
    resources = tx.validate_container_resources(spec.resources, f"{field_prefix}resources")
    if spec.id is not None:
        if spec.count != 1:
            raise InvalidError(f"{field_prefix}id: only a request for one container can give an id")
        ids.reserve_id(spec.id, f"{field_prefix}id")
    options, text_bytes = validate_options(tx, spec, priority, policy, field_prefix)
    return ValidatedRequest(spec, resources, options, text_bytes * spec.count)


def emit_requests(
    tx: Transaction, application: str, requests: list[ValidatedRequest]
) -> list[list[str]]:
    """Emit `container.requested` for each of `requests`, and return the container ids of each."""
    ids = assign_container_ids(get_next_container_id(tx.cluster), map(_get_spec, requests))
    for index, request in enumerate(requests):
        spec, containers, launch = request.spec, ids[index], None
        if spec.command:
            launch = LaunchSpec(
                spec.command,
                spec.cwd,
                containers[0] if spec.env else None,
                spec.umask,
                tuple(sorted(spec.rlimits.items())),
                spec.byte_escapes,
            )
            if spec.env:
                tx.environments.append(Environment(containers[0], application, spec.env))
        event = event_types.ContainerRequested(
            application, containers, request.resources, spec.master, request.options, launch
        )
        lifecycle.request_containers(tx.emitter, event, tx.cause)
    tx.scheduler.take_over_reservations(tx.cluster.applications[application], ids)
    return ids

"""Commands on an application that has been admitted."""

from collections.abc import Iterable

from msgspec.structs import replace

from ....events import event_types
from ....projections.resource_vector import get_greater_mask
from ....projections.state.queues import Queue
from ....projections.state.workloads import Application
from ...scheduling import lifecycle
from ...scheduling.dry_run import admit_temporarily
from ...scheduling.queue_placement import (
    PlacementError,
    PlacementInput,
    QueuePlacer,
    may_administer,
)
from ...wire.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError
from ...wire.requests import RequestedContainers, RequestSpec
from .memory_default import apply_memory_defaults
from .request_admission import (
    NewIdValidator,
    check_container_limits,
    check_gang_limit,
    check_selected_node_limit,
    check_text_limit,
    emit_requests,
    validate_request,
)
from .transaction import Command, Transaction, format_item_prefix


def require_owner_or_queue_admin(tx: Transaction, application: Application, action: str) -> None:
    caller = tx.caller
    if tx.is_owner_or_admin(application.spec.user):
        return
    if caller.role != "user" or not may_administer(application.queue, caller.user, caller.groups):
        raise ForbiddenError(
            f"only its owner, or an admin of its queue, may {action} {application.id}"
        )


def require_owner(tx: Transaction, application: Application, action: str) -> None:
    if not tx.is_owner_or_admin(application.spec.user):
        raise ForbiddenError(f"only its owner, or an admin, may {action} {application.id}")


class AddRequests(Command[list[RequestedContainers]]):
    """Add requests to a live application."""

    kind = "AddRequests"
    response_type = list[RequestedContainers]

    application: str
    specs: list[RequestSpec]

    def get_referenced_ids(self) -> Iterable[str]:
        return [self.application, *(spec.id for spec in self.specs if spec.id)]

    def run(self, tx: Transaction) -> list[RequestedContainers]:
        application = tx.get_active_application(self.application)
        require_owner(tx, application, "add requests to")
        # An agent trusts the commands of an application that an admin submitted.
        if application.spec.by_admin and any(spec.command for spec in self.specs):
            tx.require_admin("add commands to an application that an admin submitted")
        check_container_limits(tx, sum(spec.count for spec in self.specs))
        ids, count = NewIdValidator(tx), len(self.specs)
        priority, policy = application.spec.priority, application.queue.policy
        requests = [
            validate_request(tx, spec, priority, policy, ids, format_item_prefix(index, count))
            for index, spec in enumerate(self.specs)
        ]
        spec, queue = application.spec, application.queue
        owner = PlacementInput(spec.user, spec.groups, queue.path, {}, force=False, admin=False)
        queue_placer = QueuePlacer(queue.partition, tx.limits)
        apply_memory_defaults(
            tx, requests, queue_placer, queue.path, owner, "[{}]." if count > 1 else ""
        )
        if not tx.caller.is_admin:
            check_text_limit(tx, sum(request.text_bytes for request in requests))
            check_selected_node_limit(tx, application.spec.partition, requests)
        check_gang_limit(tx, requests, application.containers.values())
        return [
            RequestedContainers(containers)
            for containers in emit_requests(tx, application.id, requests)
        ]


class CancelWorkload(Command[None]):
    """Cancel an application or one container. It has no effect on one that has ended."""

    kind = "Cancel"

    id: str

    def get_referenced_ids(self) -> Iterable[str]:
        return (self.id,)

    def run(self, tx: Transaction) -> None:
        tx.require_user_or_admin("cancel applications or containers")
        if application := tx.cluster.applications.get(self.id):
            require_owner_or_queue_admin(tx, application, "cancel")
            lifecycle.end_application(tx.emitter, application, "cancelled", tx.cause)
        elif container := tx.cluster.containers.get(self.id):
            require_owner_or_queue_admin(tx, container.request.application, "cancel containers of")
            lifecycle.stop_containers(tx.emitter, [container], tx.cause, "cancelled")
        elif not tx.find_finished(self.id):
            raise NotFoundError(f"there is no application or container {self.id}")


class MoveApplication(Command[None]):
    """Move an application, with its containers, to another leaf queue."""

    kind = "Move"

    application: str
    queue: str

    def get_referenced_ids(self) -> Iterable[str]:
        return (self.application,)

    def run(self, tx: Transaction) -> None:
        application = tx.get_active_application(self.application)
        require_owner_or_queue_admin(tx, application, "move")
        target = self._resolve_target_queue(tx, application)
        if target is application.queue:
            return
        if not tx.caller.is_admin:
            _check_runtimes(application, target)
            _check_limits(tx, application, target)
        tx.scheduler.move_application(application, target.path, tx.cause)

    def _resolve_target_queue(self, tx: Transaction, application: Application) -> Queue:
        partition, caller = application.queue.partition, tx.caller
        name = self.queue.lower()
        target = partition.queues.get(name) or partition.queues.get(f"root.{name}")
        if target is None:
            raise InvalidError(f"queue: there is no queue {name}")
        placement_input = PlacementInput(
            caller.user, caller.groups, name, {}, force=False, admin=caller.is_admin
        )
        try:
            QueuePlacer(partition, tx.limits).check_leaf(target.path, placement_input)
        except PlacementError as error:
            error_type = ForbiddenError if error.is_forbidden else InvalidError
            raise error_type(f"queue: {error}") from None
        return target


def _check_runtimes(application: Application, target: Queue) -> None:
    """Raise `ConflictError` if a container could exceed the `runtime.max` of `target`."""
    limit = target.policy.runtime_max
    if not limit:
        return
    for container in application.containers.values():
        runtime = container.request.options.max_runtime
        if runtime is None or runtime > limit:
            raise ConflictError(
                f"queue: {container.id} may run past the runtime.max of {target.path}, {limit:g} s"
            )


def _check_limits(tx: Transaction, application: Application, target: Queue) -> None:
    """Raise `ConflictError` if the move would exceed a limit of `target`.

    Otherwise a move could bypass a limit that would have kept the containers pending.
    """
    allocated = application.allocated
    spec = replace(application.spec, queue=target.path)
    with admit_temporarily(target.partition, spec, {}, tx.now) as moved:
        new_accounts = [
            account for account in moved.accounts if account not in application.accounts
        ]
    for account in new_accounts:
        owner = account.queue.path
        if account.kind != "queue":
            owner = f"{account.kind} {account.name} in {owner}"
        if (
            exceeded_mask := get_greater_mask(account.allocated + allocated, account.limit)
            & account.limit_mask
            & get_greater_mask(allocated, 0)
        ):
            names = ", ".join(tx.cluster.resource_registry.get_names(exceeded_mask))
            raise ConflictError(f"queue: the move would put {owner} over its limit of {names}")
        max_applications = account.max_applications
        if (
            application.started_at is not None
            and max_applications is not None
            and account.running_application_count >= max_applications
        ):
            raise ConflictError(f"queue: {owner} may run only {max_applications} applications")


class RenewLease(Command[None]):
    """Restart the lease of an application."""

    kind = "Renew"

    application: str

    def get_referenced_ids(self) -> Iterable[str]:
        return (self.application,)

    def run(self, tx: Transaction) -> None:
        application = tx.get_active_application(self.application)
        require_owner(tx, application, "renew")
        if application.spec.lease is None:
            raise ConflictError(f"application {application.id} has no lease")
        tx.emit(event_types.ApplicationRenewed(application.id))

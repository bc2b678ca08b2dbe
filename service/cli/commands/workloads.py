"""Commands that list and change applications and containers."""

from typing import Annotated, get_args

from msgspec.structs import asdict

from ...client import Client
from ...client.methods.workloads import WorkloadFilters
from ...wire.audit_queries import ApplicationOutcome, ContainerOutcome
from ...wire.errors import InvalidError, NotFoundError
from ..columns import APPLICATION_COLUMNS, CONTAINER_COLUMNS
from ..field_errors import rename_fields
from ..names import build_unknown_id_error, suggest_names
from ..options import (
    ApplicationFilter,
    LimitOption,
    NodeFilter,
    PartitionOption,
    QueueFilter,
    StateFilter,
    UserFilter,
)
from ..output import Output, truncate_to_second
from ..parameters import Argument
from ..strict_options import reject_filters

OptionalIdArgument = Annotated[
    str | None, Argument(help="Show the details of this one, even if it has ended.")
]
ApplicationArgument = Annotated[str, Argument(help="The application's id.")]


def list_applications(
    client: Client,
    out: Output,
    id: OptionalIdArgument = None,
    partition: PartitionOption = None,
    queue: QueueFilter = None,
    user: UserFilter = None,
    state: StateFilter = None,
    limit: LimitOption = None,
) -> None:
    """List live applications."""
    filters = WorkloadFilters(partition=partition, queue=queue, user=user, state=state, limit=limit)
    if id is not None:
        reject_filters(**filters)
        with suggest_names(client, application=id):
            return out.print_fields(client.application(id))
    _reject_final_state(state, "apps")
    items = client.applications(**filters)
    return out.print_table(items, APPLICATION_COLUMNS, "No live applications.")


def list_containers(
    client: Client,
    out: Output,
    id: OptionalIdArgument = None,
    application: ApplicationFilter = None,
    partition: PartitionOption = None,
    queue: QueueFilter = None,
    node: NodeFilter = None,
    user: UserFilter = None,
    state: StateFilter = None,
    limit: LimitOption = None,
) -> None:
    """List live containers, with the reason why each pending one waits."""
    filters = WorkloadFilters(partition=partition, queue=queue, user=user, state=state, limit=limit)
    if id is not None:
        reject_filters(application=application, node=node, **filters)
        with suggest_names(client, container=id):
            container = client.container(id)
        waiting = container.waiting and container.waiting.summary
        return out.print_fields(container, asdict(container) | {"waiting": waiting})
    _reject_final_state(state, "containers")
    items = client.containers(application=application, node=node, **filters)
    return out.print_table(items, CONTAINER_COLUMNS, "No live containers.")


def _reject_final_state(state: str | None, command: str) -> None:
    if state in (*get_args(ApplicationOutcome), *get_args(ContainerOutcome)):
        raise InvalidError(f"--state: this lists only live work: use `clew history {command}`")


def cancel_workload(
    client: Client,
    out: Output,
    id: Annotated[str, Argument(help="An application id or a container id.")],
) -> None:
    """Cancel an application, or one container."""
    try:
        previous = client.application(id)
    except NotFoundError:
        return _cancel_container(client, out, id)
    application = client.cancel(id)
    if previous.ended_at:
        return out.print_result(
            application, f"Application {id} had already ended ({previous.state})."
        )
    state = "stopping" if application.stopping else application.state
    return out.print_result(application, f"Application {id} is {state}.")


def _cancel_container(client: Client, out: Output, id: str) -> None:
    try:
        previous = client.container(id)
    except NotFoundError:
        raise build_unknown_id_error(client, id) from None
    container = client.cancel_container(id)
    if previous.ended_at:
        # A retry or a requeue has another id, and is not cancelled with this attempt.
        is_live = not client.application(container.application).ended_at
        hint = f" Its application, {container.application}, has not." if is_live else ""
        outcome = previous.reason or previous.state
        return out.print_result(container, f"Container {id} had already ended ({outcome}).{hint}")
    reason = f" ({container.reason})" if container.reason else ""
    return out.print_result(container, f"Container {id} is {container.state}{reason}.")


def move_application(
    client: Client,
    out: Output,
    id: ApplicationArgument,
    queue: Annotated[str, Argument(help="The queue to move_application it to.")],
) -> None:
    """Move an application to another queue."""
    with rename_fields({"queue": "QUEUE"}), suggest_names(client, application=id, queue=queue):
        application = client.move(id, queue)
    out.print_result(application, f"Application {id} is in {application.queue}.")


def renew_lease(client: Client, out: Output, id: ApplicationArgument) -> None:
    """Renew an application's lease."""
    with suggest_names(client, application=id):
        application = client.renew(id)
    out.print_result(
        application,
        f"The lease of {id} lasts until {truncate_to_second(application.lease_deadline)}.",
    )

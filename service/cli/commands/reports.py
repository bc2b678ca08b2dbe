"""`clew container start` and `clew container release`, for containers that no agent runs."""

from typing import Annotated

from ...client import Client
from ...wire.errors import ConflictError
from ...wire.responses import ContainerInfo
from ..field_errors import rename_fields
from ..names import suggest_names
from ..output import Output, format_count, print_stderr
from ..parameters import Argument, Option

ContainersArgument = Annotated[list[str], Argument(metavar="ID", help="Container ids.")]


def start_containers(client: Client, out: Output, ids: ContainersArgument) -> None:
    """Report that allocated containers are running."""
    for container in _get_containers_without_command(client, ids):
        if container.ended_at:
            raise ConflictError(_describe_ended(container))
    with rename_fields({"ids": "ID"}):
        client.start(ids)
    out.print_result({}, f"Started {format_count(len(set(ids)), 'container')}.")


def release_containers(
    client: Client,
    out: Output,
    ids: ContainersArgument,
    exit_code: Annotated[
        int | None,
        Option(metavar="N", help="Their exit code. Any but 0 marks them as failed."),
    ] = None,
) -> None:
    """Report that containers have ended."""
    containers = _get_containers_without_command(client, ids)
    with rename_fields({"ids": "ID"}):
        client.release(ids, exit_code=exit_code)
    for container in containers:
        if container.ended_at:
            print_stderr(f"clew: {_describe_ended(container)}")
        elif not container.allocated_at:
            print_stderr(f"clew: container {container.id} was still waiting, so it is cancelled")
    released_count = sum(not container.ended_at for container in containers)
    out.print_result({}, f"Released {format_count(released_count, 'container')}.")


def _get_containers_without_command(client: Client, ids: list[str]) -> list[ContainerInfo]:
    """Return the containers with `ids`. Raise `ConflictError` if a live one has a command."""
    containers: list[ContainerInfo] = []
    for id in dict.fromkeys(ids):
        with suggest_names(client, container=id):
            container = client.container(id)
        if container.command and not container.ended_at:
            raise ConflictError(
                f"container {id} has a command, whose start and end its agent reports. "
                f"To stop it: clew cancel {id}"
            )
        containers.append(container)
    return containers


def _describe_ended(container: ContainerInfo) -> str:
    return f"container {container.id} had already ended ({container.reason or container.state})"

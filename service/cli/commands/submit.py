"""`clew submit` and `clew container adopt`, which read specs from a file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypeVar

from ...client import Client
from ...wire.admission_limits import Limits
from ...wire.errors import ClewError, InvalidError, NotFoundError
from ...wire.quantities import check_resource_spelling, find_intended_resource, parse_amount_option
from ...wire.requests import AdoptionSpec, ApplicationSpec, DryRun, RequestSpec, Submission
from ..field_errors import rename_fields
from ..names import suggest_names
from ..older_service import send_with_fallback
from ..options import describe_file, prefix_errors_with_file, read_file
from ..output import Output, format_count, print_stderr
from ..parameters import Argument, Option
from ..run_options import list_offered_resources

T = TypeVar("T")

FileArgument = Annotated[
    Path,
    Argument(help="A YAML or JSON file with one item or a list, or - for standard input."),
]
_MAX_LISTED_NODES = 5
# The checks around a submission cost a request each, so a long list is checked only in part.
_MAX_LOOKUPS, _MAX_CHECKED_APPLICATIONS = 100, 10


def submit_applications(
    client: Client,
    out: Output,
    file: FileArgument,
    queue: Annotated[
        str | None,
        Option(
            "--queue",
            metavar="QUEUE",
            help="Submit to this queue, or fail. Overrides the file's queue.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only report whether and where they would start.")
    ] = False,
) -> None:
    """Submit applications from a file, atomically."""
    specs, is_single = read_specs(file, ApplicationSpec)
    if queue:
        for spec in specs:
            spec.queue, spec.require_queue = queue, True
    with (
        prefix_errors_with_file(file),
        rename_fields({"queue": "--queue"} if queue else {}),
        suggest_names(client, queue=queue),
    ):
        _check_resources(client, [request for spec in specs for request in spec.requests])
        if dry_run:
            replies = send_with_fallback(specs, lambda: client.dry_run_all(specs))
            lines = [line for reply in replies for line in _describe_dry_run(reply)]
        else:
            earlier_states = _find_earlier_states(client, specs)
            replies = send_with_fallback(specs, lambda: client.submit_all(specs))
            lines = [_describe_submission(reply, earlier_states.get(reply.id)) for reply in replies]
            _warn_if_unschedulable(client, replies)
    out.print_result(replies[0] if is_single else {"items": replies}, *lines)


def adopt_containers(client: Client, out: Output, file: FileArgument) -> None:
    """Adopt containers that are already running, regardless of limits."""
    specs, is_single = read_specs(file, AdoptionSpec)
    with prefix_errors_with_file(file):
        _check_resources(client, specs)
        adopted = client.adopt(*specs)
    line = f"Adopted {format_count(len(adopted), 'container')}."
    out.print_result(adopted[0] if is_single else {"items": adopted}, line)


def read_specs(file: Path, spec_type: type[T]) -> tuple[list[T], bool]:
    """Return the specs in `file`, and whether it contains a single spec rather than a list."""
    from ...common.yaml.loader import load_yaml

    data = read_file(file, Limits().body_bytes)
    if data.startswith(b"#!"):
        raise InvalidError(
            f"{describe_file(file)} is a script, not YAML or JSON: use `clew run --detach`"
        )
    document = load_yaml(data, describe_file(file))
    if document.get_keys():
        return [document.convert_to(spec_type)], True
    if not (content := document.value):
        raise InvalidError(f"{describe_file(file)} is empty")
    if not isinstance(content, list):
        raise document.make_error("expected a mapping of fields, or a list of them")
    return document.convert_to(list[spec_type]), False


def _check_resources(client: Client, specs: Sequence[RequestSpec | AdoptionSpec]) -> None:
    """Reject a misspelled built-in resource that no node offers, and warn of a unitless memory."""
    names = {name for spec in specs for name in spec.resources}
    if misspelled_names := set(filter(find_intended_resource, names)):
        for name in sorted(misspelled_names - list_offered_resources(client)):
            check_resource_spelling(name)
    commands = (spec for spec in specs if isinstance(spec, RequestSpec) and spec.command)
    for memory in {str(spec.resources.get("memory", 0)) for spec in commands}:
        try:
            parse_amount_option("memory", memory, "memory")
        except InvalidError as error:
            # Files keep the API's meaning, so this is not an error.
            print_stderr(f"clew: {error.detail}")


def _find_earlier_states(client: Client, specs: list[ApplicationSpec]) -> dict[str, str]:
    """Return the state of each application in `specs` that was submitted before."""
    states: dict[str, str] = {}
    for id in [spec.id for spec in specs if spec.id][:_MAX_LOOKUPS]:
        with suppress(NotFoundError):
            states[id] = client.application(id).state
    return states


def _warn_if_unschedulable(client: Client, submissions: list[Submission]) -> None:
    """Warn of each application that has a container which no current node could run."""
    # The submission has succeeded, so a failure here must not change the exit status.
    with suppress(ClewError):
        for submission in submissions[:_MAX_CHECKED_APPLICATIONS]:
            pending = client.containers(
                application=submission.id, state="pending", limit=_MAX_LOOKUPS
            )
            if reason := next((c.waiting for c in pending if c.waiting and c.waiting.never), None):
                print_stderr(
                    f"clew: {submission.id} cannot start on the current cluster: {reason.summary}"
                )


def _describe_submission(submission: Submission, earlier_state: str | None) -> str:
    if earlier_state:
        return f"{submission.id} was submitted before ({earlier_state}), and is not run again."
    containers = format_count(len(submission.containers), "container")
    return f"Submitted {submission.id} to {submission.queue}, with {containers}."


def _describe_dry_run(dry_run: DryRun) -> Iterator[str]:
    outcome = "start now" if dry_run.would_start else "wait"
    yield f"{dry_run.id or 'The application'} would go to {dry_run.queue}, and {outcome}."
    for index, request in enumerate(dry_run.requests):
        nodes = [f"{node} ({count})" for node, count in Counter(request.nodes).items()]
        if len(nodes) > _MAX_LISTED_NODES:
            nodes[_MAX_LISTED_NODES:] = [f"{len(nodes) - _MAX_LISTED_NODES:,} more"]
        if nodes:
            yield f"  requests[{index}]: {len(request.nodes):,} would start on {', '.join(nodes)}"
        if waiting := request.count - len(request.nodes):
            reason_suffix = f": {request.reason.summary}" if request.reason else ""
            yield f"  requests[{index}]: {waiting:,} would wait{reason_suffix}"

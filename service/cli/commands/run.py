"""`clew run`."""

import math
import os
import signal
from typing import Annotated, Any

import click

from ....events.queue_config import DEFAULT_PARTITION
from ....events.specs import MemberFailurePolicy
from ...client import Client
from ...wire.errors import ClewError, ConflictError, InvalidError, NotFoundError
from ...wire.requests import ApplicationSpec, RequestSpec
from .. import run_options, submitter_context
from ..attach import Attachment
from ..field_errors import rename_fields
from ..names import require_known_names, suggest_names
from ..older_service import send_with_fallback
from ..options import PartitionOption, parse_pairs
from ..output import Output, print_stderr
from ..parameters import Argument, Option
from ..run_outcome import OUTPUT_MISSING_STATUS, summarize_endings

# The request fields whose option has another name.
_OPTION_BY_FIELD = {
    "resources.cpu": "--cpu",
    "resources.memory": "--memory",
    "resources.gpu": "--gpu",
    "resources.": "--resources",
    "max_runtime": "--time",
    "node_selector.": "--selector",
    "node_affinity.": "--affinity",
    "tolerations.": "--tolerate",
    "ports": "--port",
    "tags.": "--tag",
    "env.": "--env",
    "command": "COMMAND",
}


def _declare_option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, **settings)


def _declare_flag(help: str, *names: str) -> Any:
    return Option(*names, help=help, show_default=False)


def run_workload(
    client: Client,
    out: Output,
    command: Annotated[list[str], Argument(help="The program and its arguments, after --.")],
    queue: Annotated[
        str | None, _declare_option("QUEUE", "Submit to this queue, or fail.", "--queue")
    ] = None,
    cpu: Annotated[
        str | None, _declare_option("N", "CPU cores per container. [default: 1]")
    ] = None,
    memory: Annotated[
        str | None,
        _declare_option(
            "SIZE", "Memory limit per container, such as 4Gi. [default: proportional to --cpu]"
        ),
    ] = None,
    gpu: Annotated[
        str | None, _declare_option("N", "GPUs per container, or a fraction of one.")
    ] = None,
    resources: Annotated[
        list[str] | None, _declare_option("NAME=N,…", "Other resources per container.")
    ] = None,
    count: Annotated[
        int, _declare_option("N", "Number of containers, each with a CLEW_INDEX.", min=1)
    ] = 1,
    gang: Annotated[
        bool, _declare_flag("Start all containers together, or none.", "--gang")
    ] = False,
    gang_timeout: Annotated[
        str | None, _declare_option("DURATION", "Maximum wait for the gang to start.")
    ] = None,
    on_member_failure: Annotated[
        MemberFailurePolicy | None,
        Option(help="What a member's failure does to the gang. [default: stop_gang]"),
    ] = None,
    time: Annotated[
        str | None, _declare_option("DURATION", "Time limit per container, such as 90m or 1:30:00.")
    ] = None,
    priority: Annotated[int, _declare_option("N", "Scheduling priority. Higher starts first.")] = 0,
    retries: Annotated[
        int, _declare_option("N", "Maximum number of retries after a failure.", min=0)
    ] = 0,
    preemptible: Annotated[
        bool, _declare_flag("With --no-preemptible, other work is preempted first.")
    ] = True,
    requeue: Annotated[
        bool, _declare_flag("Run again after a preemption. [default: requeue]")
    ] = True,
    master: Annotated[bool, _declare_flag("Be the last to be preempted.", "--master")] = False,
    node: Annotated[str | None, _declare_option("ID", "Run only on this node.")] = None,
    preempt: Annotated[
        bool, _declare_flag("With --node, allow preempting work on that node.", "--preempt")
    ] = False,
    selector: Annotated[
        list[str] | None, _declare_option("K=V[|V]", "Require this node label. May be repeated.")
    ] = None,
    affinity: Annotated[
        list[str] | None,
        _declare_option(
            "EXPRESSIONS",
            "Node affinity, such as 'zone In a b,ssd Exists'. If repeated, one must match.",
        ),
    ] = None,
    tolerate: Annotated[
        list[str] | None, _declare_option("K[=V][:EFFECT]", "Tolerate this taint. May be repeated.")
    ] = None,
    port: Annotated[
        list[int] | None, _declare_option("N", "Reserve this host port. May be repeated.")
    ] = None,
    partition: PartitionOption = None,
    id: Annotated[str | None, _declare_option("ID", "An unused application id.", "--id")] = None,
    name: Annotated[
        str | None, _declare_option("TEXT", "A display name, visible to all users.")
    ] = None,
    tag: Annotated[
        list[str] | None, _declare_option("K=V", "An application tag. May be repeated.")
    ] = None,
    user: Annotated[
        str | None, _declare_option("USER", "Submit as this user (admins only).", "--user")
    ] = None,
    cwd: Annotated[
        str | None, _declare_option("DIR", "Working directory. [default: the current one]")
    ] = None,
    env: Annotated[
        list[str] | None, _declare_option("K=V", "Set an environment variable. May be repeated.")
    ] = None,
    inherit_env: Annotated[
        bool, _declare_flag("Pass on the current environment. [default: inherit-env]")
    ] = True,
    wait: Annotated[
        bool, _declare_flag("Queue it even if no current node could run_workload it.", "--wait")
    ] = False,
    detach: Annotated[
        bool, _declare_flag("Print the application id and exit.", "--detach", "-d")
    ] = False,
    prefix: Annotated[
        bool, _declare_flag("Prefix each output line with its index.", "--prefix")
    ] = False,
    quiet: Annotated[
        bool, _declare_flag("Do not report defaults and progress.", "--quiet", "-q")
    ] = False,
) -> None:
    """Run a command on the cluster, stream its output, and exit with its status.

    Example: clew run --cpu 4 --memory 8Gi --time 2h -- python train.py
    """
    _require_option("--gang", gang, gang_timeout=gang_timeout, on_member_failure=on_member_failure)
    _require_option("--node", node, preempt=preempt)
    _require_option("--detach", detach, json=out.as_json)
    if not command[0]:
        raise click.BadParameter("the program's name is empty", param_hint="COMMAND")
    request = RequestSpec(
        run_options.parse_amounts(client, resources, {"cpu": cpu, "memory": memory, "gpu": gpu}),
        count,
        master=master,
        gang="gang" if gang else None,
        node=node,
        node_selector=run_options.parse_selector(selector),
        node_affinity=run_options.parse_affinity(affinity),
        tolerations=run_options.parse_tolerations(tolerate),
        ports=tuple(port or ()),
        gang_timeout=run_options.parse_duration_option(gang_timeout, "--gang-timeout"),
        max_runtime=run_options.parse_duration_option(time, "--time"),
        preemptible=preemptible,
        preempts=preempt or node is None,
        requeue=requeue,
        retries=retries,
        on_member_failure=on_member_failure,
        umask=submitter_context.get_umask(),
        rlimits=submitter_context.get_rlimits(),
    )
    directory = os.path.abspath(cwd or ".")
    token = client.session.login.token
    inherited = submitter_context.get_inherited_environment(token, directory) if inherit_env else {}
    submitter_context.set_launch(
        request, command, directory, inherited | run_options.parse_variables(env)
    )
    application = ApplicationSpec(
        id,
        name,
        queue,
        user,
        priority=priority,
        tags=parse_pairs(tag, "--tag"),
        ends_with_master=False,
        partition=partition or DEFAULT_PARTITION,
        requests=[request],
        require_queue=queue is not None,
    )
    with rename_fields(_OPTION_BY_FIELD), suggest_names(client, queue=queue, partition=partition):
        defaults = run_options.add_default_amounts(client, request.resources, application.partition)
        _check_submission(client, application, wait=wait, detach=detach)
        run_options.warn_of_batch_directives(command, directory)
        if not quiet:
            run_options.warn_of_unread_input()
        if defaults and not quiet:
            print_stderr(f"clew: using {' '.join(defaults)}, as none was given")
        if detach:
            submission = client.submit(application)
            return out.print_result(submission, submission.id)
        raise SystemExit(_run_attached(client, application, prefix=prefix, quiet=quiet))


# Options after the program name are passed to the program.
run_workload.context_settings = {"allow_interspersed_args": False}  # pyright: ignore[reportFunctionMemberAccess]


def _require_option(required: str, required_value: object, **dependents: object) -> None:
    """Fail if any option in `dependents` is set without the option `required`."""
    for name, value in dependents.items():
        if value and not required_value:
            option = f"--{name.replace('_', '-')}"
            raise click.BadParameter(f"it has no effect without {required}", param_hint=option)


def _check_submission(
    client: Client, application: ApplicationSpec, *, wait: bool, detach: bool
) -> None:
    """Raise if the id is in use or, without `wait`, if `application` can never start."""
    try:
        dry_run = send_with_fallback([application], lambda: client.dry_run(application))
    except ConflictError:
        # Submitting the same body again would succeed, and replay the earlier run's output.
        raise _build_used_id_error(client, application.id or "") from None
    except ClewError as error:
        if error.status in (403, 422):
            # The submission gets the same error, and unlike a dry run is recorded in the log.
            return
        raise
    reason = dry_run.requests[0].reason
    if not (reason and reason.never):
        return
    if not wait:
        require_known_names(client, node=application.requests[0].node)
        raise InvalidError(f"it can never start: {reason.summary}. To queue it anyway, use --wait")
    if detach:
        print_stderr(f"clew: it cannot start on the current cluster: {reason.summary}")


def _build_used_id_error(client: Client, id: str) -> ConflictError:
    try:
        existing = client.application(id)
    except NotFoundError:
        return ConflictError(f"--id: {id} is already a container's id", "id_in_use")
    status = (
        f"has already run ({existing.state})" if existing.ended_at else f"is still {existing.state}"
    )
    return ConflictError(
        f"--id: application {id} {status}. Choose another id, or use --name, which may repeat. "
        f"For its output: clew logs -f {id}",
        "id_in_use",
    )


def _run_attached(
    client: Client, application: ApplicationSpec, *, prefix: bool, quiet: bool
) -> int:
    """Submit `application`, follow it to its end, and return the exit status."""
    attachment: Attachment | None = None
    received_signal = 0

    def handle_signal(number: int, _: object) -> None:
        nonlocal received_signal
        if received_signal:
            os._exit(128 + number)
        received_signal = number
        os.write(2, b"clew: cancelling (once more to leave without waiting)\n")
        if attachment:
            attachment.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle_signal)
    start_position = client.position
    # The dry run reached the service, so a later connection failure is an outage and is retried.
    client.session.retry_for = math.inf
    id = client.submit(application).id
    attachment = Attachment(client, id, prefix=prefix, quiet=quiet)
    if received_signal:
        attachment.cancel()
    try:
        attachment.follow_application(start_position)
    except BrokenPipeError:
        client.cancel(id)
        raise
    if received_signal:
        return 128 + received_signal
    request = application.requests[0]
    stops_gang = bool(request.gang) and request.on_member_failure != "continue"
    status, summary = summarize_endings(attachment.endings, stops_gang=stops_gang)
    if status and request.count > 1:
        print_stderr(f"clew: {summary}")
    if not status and attachment.is_output_missing:
        print_stderr("clew: the command succeeded, but part of its output is missing")
        return OUTPUT_MISSING_STATUS
    return status

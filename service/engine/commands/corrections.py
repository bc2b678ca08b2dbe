"""Corrects containers that were recorded as lost, once their node reports their actual end."""

from ....events import event_types
from ....events.units import Instant
from ....projections.state.nodes import Node
from ....projections.state.workloads import WAITING_STATES, Application, Container
from ....projections.summaries import ApplicationSummary, ContainerSummary
from ...scheduling import lifecycle
from ...scheduling.event_emitter import create_rule_cause
from ...wire.agent_protocol import ContainerExit
from .end_reports import measure_end
from .transaction import Transaction

_CORRECTION_CAUSE = create_rule_cause("correction")

# A lost container, and its actual release reason.
_Correction = tuple[ContainerSummary, event_types.ReleaseReason]


def correct_lost_containers(
    tx: Transaction, node: Node, ends: list[ContainerExit], received_at: Instant | None
) -> None:
    """Emit a correction for each of `ends` whose container was recorded as lost on `node`."""
    by_application: dict[str, list[_Correction]] = {}
    summaries: dict[str, ApplicationSummary | None] = {}
    for end in ends:
        lost = tx.cluster.lost_workloads.containers.get(end.id)
        if lost is None or lost.node != node.id:
            continue
        # The last correction removes the summary of a finished application from the state.
        summaries.setdefault(
            lost.application, tx.cluster.lost_workloads.applications.get(lost.application)
        )
        reason, measurement = _get_release_reason(end), measure_end(end, tx.now, received_at)
        if not (reason or measurement):
            continue
        event = event_types.ContainerCorrected(
            lost.application,
            [lost.id],
            [node.id],
            runtimes=[measurement.runtime] if measurement else [],
            delays=[measurement.delay] if measurement else [],
            reason=reason,
            exit_code=end.exit_code if reason else None,
            message=end.message if reason else None,
        )
        tx.emit(event)
        # A failure counts, and is retried, exactly as the loss was.
        if reason in ("completed", "expired"):
            by_application.setdefault(lost.application, []).append((lost, reason))
    for id, corrections in by_application.items():
        if application := tx.cluster.applications.get(id):
            _correct_live_application(tx, application, corrections)
        elif summary := summaries[id]:
            _correct_finished_application(tx, summary, corrections)


def _get_release_reason(end: ContainerExit) -> event_types.ReleaseReason | None:
    """Return the release reason, or None if the container stays lost, as a stopped orphan does."""
    if end.lost or (end.signalled and end.stop_reason != "expired"):
        return None
    return "expired" if end.signalled else "failed" if end.exit_code else "completed"


def _count_unreplaced_completions(corrections: list[_Correction]) -> int:
    """Count the completed containers that had no retry left, and so counted as unsuccessful."""
    return sum(
        reason == "completed" and lost.retried >= lost.options.retries
        for lost, reason in corrections
    )


def _has_master_completed(
    spec: event_types.ApplicationSubmitted, corrections: list[_Correction]
) -> bool:
    return spec.ends_with_master and any(
        lost.master and reason == "completed" and lost.retried >= lost.options.retries
        for lost, reason in corrections
    )


def _correct_finished_application(
    tx: Transaction, application: ApplicationSummary, corrections: list[_Correction]
) -> None:
    count = min(_count_unreplaced_completions(corrections), application.unsuccessful)
    if not count:
        return
    unsuccessful, spec = application.unsuccessful - count, application.spec
    # An application that is kept open fails only by its lease or its master.
    has_succeeded = _has_master_completed(spec, corrections) or not (unsuccessful or spec.keep_open)
    state = "succeeded" if has_succeeded and application.state == "failed" else None
    event = event_types.ApplicationCorrected(
        application.id, application.completed + count, unsuccessful, state
    )
    tx.emitter.emit(event, _CORRECTION_CAUSE)


def _correct_live_application(
    tx: Transaction, application: Application, corrections: list[_Correction]
) -> None:
    emitter = tx.emitter
    withdrawn = _find_withdrawable_retries(application, corrections)
    for _, fields in lifecycle.split_batches(retry for retry, _ in withdrawn):
        message = "withdrawn: its node has reported that the previous attempt ran to its end"
        event = event_types.ContainerReleased(*fields, reason="cancelled", message=message)
        emitter.emit(event, _CORRECTION_CAUSE)
    count = min(_count_unreplaced_completions(corrections), application.unsuccessful)
    if not (count or withdrawn):
        return
    expired_count = sum(reason == "expired" for _, reason in withdrawn)
    has_succeeded = _has_master_completed(application.spec, corrections)
    event = event_types.ApplicationCorrected(
        application.id,
        completed=application.completed + count + len(withdrawn) - expired_count,
        unsuccessful=application.unsuccessful - count + expired_count,
        state="succeeded" if has_succeeded and application.outcome == "failed" else None,
    )
    emitter.emit(event, _CORRECTION_CAUSE)
    for retry, reason in withdrawn:
        if retry.request.master and application.spec.ends_with_master:
            outcome = lifecycle.get_master_outcome(reason)
            lifecycle.end_application(emitter, application, outcome, _CORRECTION_CAUSE)
    lifecycle.end_if_empty(emitter, application)


def _find_withdrawable_retries(
    application: Application, corrections: list[_Correction]
) -> list[tuple[Container, event_types.ReleaseReason]]:
    """Return each waiting retry of a corrected container, with that container's release reason."""
    reasons: dict[str | None, event_types.ReleaseReason] = {
        lost.id: reason for lost, reason in corrections
    }
    retries: list[tuple[Container, event_types.ReleaseReason]] = []
    # A gang's retry is withdrawn only if no member still needs it.
    needed_gangs: set[str | None] = set()
    for container in application.containers.values():
        request = container.request
        if container.state in WAITING_STATES and request.replaces in reasons:
            retries.append((container, reasons[request.replaces]))
        elif request.options.on_member_failure == "stop_gang":
            needed_gangs.add(request.options.gang)
    return [entry for entry in retries if entry[0].request.options.gang not in needed_gangs]

"""Commands that submit applications: validation, queue placement and the dry run."""

import sys
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter

from msgspec import Struct

from ....events import event_types
from ....projections.summaries import ApplicationSummary
from ...scheduling.dry_run import ReasonBuilder, simulate_submission
from ...scheduling.event_emitter import create_rule_cause
from ...scheduling.ids import assign_container_ids, get_next_application_id, get_next_container_id
from ...scheduling.queue_placement import PlacementError, PlacementInput, QueuePlacer, get_tag
from ...scheduling.user_usage import count_application_text
from ...wire.errors import (
    BusyError,
    ClewError,
    ConflictError,
    ForbiddenError,
    InvalidError,
    TooLargeError,
)
from ...wire.quantities import parse_positive_duration
from ...wire.requests import ApplicationSpec, DryRun, Submission
from ..reason_formatting import format_forecast
from .memory_default import apply_memory_defaults
from .request_admission import (
    NewIdValidator,
    ValidatedRequest,
    check_container_limits,
    check_gang_limit,
    check_selected_node_limit,
    check_text_limit,
    emit_requests,
    validate_request,
)
from .slicing import Sliced, SlicedCommand, run_to_completion
from .transaction import Command, Transaction, compute_fingerprint, format_item_prefix

_PLACEMENT_CAUSE = create_rule_cause("placement")
# A user with at most this many live applications may create dynamic queues up to the full `queues`
# limit.
_QUEUE_LIMIT_APPLICATION_THRESHOLD = 100
_TRUE_VALUES = ("1", "t", "true")
# An application keeps its event while it is live, so those without tags share this dict.
_NO_TAGS: dict[str, str] = {}

_get_count = attrgetter("count")
_get_requests = attrgetter("requests")


class RejectedError(Exception):
    """A rejection that is recorded: the processor emits `event`, then raises `error`."""

    def __init__(self, event: event_types.ApplicationRejected, error: ClewError) -> None:
        self.event = event
        self.error = error


class _ValidatedApplication(Struct, gc=False):
    spec: ApplicationSpec
    placement_input: PlacementInput
    queue_placer: QueuePlacer
    queue: str
    lease: float | None
    # None without an explicit id: only a submission with one can be recognized as a retry.
    fingerprint: str | None
    requests: list[ValidatedRequest]


class SubmitApplications(SlicedCommand[list[Submission]]):
    """Submit applications atomically. A retry with the same id gets the original response."""

    kind = "Submit"
    response_type = list[Submission]

    specs: list[ApplicationSpec]

    def get_referenced_ids(self) -> Iterable[str]:
        return _get_explicit_ids(self.specs)

    def count_items(self) -> int:
        return len(self.specs) + sum(map(len, map(_get_requests, self.specs)))

    def run_in_slices(self, tx: Transaction) -> Sliced[list[Submission]]:
        validated, queue_placers = yield from _validate_applications(tx, self.specs)
        for partition, queue_placer in queue_placers.items():
            for path, config in queue_placer.new_queues.items():
                tx.emitter.emit(event_types.QueueCreated(partition, path, config), _PLACEMENT_CAUSE)
        return [
            item if isinstance(item, Submission) else _emit_application(tx, item)
            for item in validated
        ]


class DryRunSubmit(Command[list[DryRun]]):
    """Report whether and where each application would start if it were submitted alone."""

    kind = "TrySubmit"
    response_type = list[DryRun]

    specs: list[ApplicationSpec]

    def get_referenced_ids(self) -> Iterable[str]:
        return _get_explicit_ids(self.specs)

    def run(self, tx: Transaction) -> list[DryRun]:
        # Each such request may scan every node that uses one of its ports, all in one iteration.
        with_ports = sum(bool(request.ports) for spec in self.specs for request in spec.requests)
        if with_ports > (limit := tx.limits.labels):
            raise TooLargeError(f"ports: the limit is {limit} requests with ports in a dry run")
        try:
            validated, _ = run_to_completion(_validate_applications(tx, self.specs))
        except RejectedError as rejection:
            raise rejection.error from None
        explainer = ReasonBuilder()
        return [self._dry_run_application(tx, item, explainer) for item in validated]

    def _dry_run_application(
        self, tx: Transaction, item: _ValidatedApplication | Submission, explainer: ReasonBuilder
    ) -> DryRun:
        if isinstance(item, Submission):
            raise ConflictError(
                f"id: application {item.id} has already been submitted", "id_in_use"
            )
        request_specs = [
            (r.resources, r.options, r.spec.master, r.spec.count) for r in item.requests
        ]
        queues = item.queue_placer.new_queues
        forecasts = simulate_submission(
            tx.scheduler, _create_submitted_event(tx, item), queues, request_specs, explainer
        )
        would_start = all(len(request.nodes) == request.count for request in forecasts)
        return DryRun(item.spec.id, item.queue, would_start, list(map(format_forecast, forecasts)))


def _get_explicit_ids(specs: list[ApplicationSpec]) -> list[str]:
    return [item.id for spec in specs for item in (spec, *spec.requests) if item.id]


def _validate_applications(
    tx: Transaction, specs: list[ApplicationSpec]
) -> Sliced[tuple[list[_ValidatedApplication | Submission], dict[str, QueuePlacer]]]:
    """Validate `specs` without emitting events.

    Return a validated application, or the original response of a retry, for each of `specs`, and
    the queue placement state by partition.
    """
    tx.require_user_or_admin("submit applications")
    # Both are keyed by the index in `specs`, and cover only applications with an explicit id.
    fingerprints: dict[int, str] = {}
    original_responses: dict[int, Submission] = {}
    container_count = 0
    for index, spec in enumerate(specs):
        if spec.id:
            fingerprints[index] = compute_fingerprint(tx.caller.user, spec)
            response = _find_original_response(tx, spec.id, spec, fingerprints[index])
            yield
            if response:
                original_responses[index] = response
                continue
        container_count += sum(map(_get_count, spec.requests))
    if application_count := len(specs) - len(original_responses):
        check_container_limits(tx, container_count, applications=application_count)
    ids = NewIdValidator(tx)
    queue_placers: dict[str, QueuePlacer] = {}
    validated: list[_ValidatedApplication | Submission] = []
    for index, spec in enumerate(specs):
        if index in original_responses:
            validated.append(original_responses[index])
            continue
        field_prefix, fingerprint = format_item_prefix(index, len(specs)), fingerprints.get(index)
        validated.append(
            _validate_application(tx, spec, fingerprint, ids, queue_placers, field_prefix)
        )
        yield
    if not tx.caller.is_admin:
        _check_user_limits(
            tx, [i for i in validated if type(i) is _ValidatedApplication], queue_placers
        )
    return validated, queue_placers


def _check_user_limits(
    tx: Transaction,
    validated_applications: list[_ValidatedApplication],
    queue_placers: dict[str, QueuePlacer],
) -> None:
    """Check the per-user admission limits, from which admins are exempt."""
    for partition, queue_placer in queue_placers.items():
        requests = (
            r
            for item in validated_applications
            if item.queue_placer is queue_placer
            for r in item.requests
        )
        check_selected_node_limit(tx, partition, requests)
        if queue_placer.new_queues:
            _check_new_queues(tx, queue_placer, len(validated_applications))
    check_text_limit(tx, sum(map(_count_text_bytes, validated_applications)))


def _count_text_bytes(item: _ValidatedApplication) -> int:
    application_bytes = count_application_text(item.spec.name, item.spec.tags)
    return application_bytes + sum(request.text_bytes for request in item.requests)


def _check_new_queues(tx: Transaction, queue_placer: QueuePlacer, applications: int) -> None:
    """Prevent one user from exhausting the `queues` limit with dynamic queues."""
    if (
        tx.scheduler.user_usage.applications[tx.caller.user] + applications
        <= _QUEUE_LIMIT_APPLICATION_THRESHOLD
    ):
        return
    queues, max_dynamic_queues = queue_placer.partition.queues.values(), tx.limits.queues // 2
    new_count = len(queue_placer.new_queues)
    if (
        len(queues) + new_count > max_dynamic_queues
        and sum(queue.dynamic for queue in queues) + new_count > max_dynamic_queues
    ):
        raise BusyError(
            f"queue: the limit is {max_dynamic_queues} dynamic queues, "
            f"for a user with more than {_QUEUE_LIMIT_APPLICATION_THRESHOLD} live applications"
        )


def _find_original_response(
    tx: Transaction, id: str, spec: ApplicationSpec, spec_fingerprint: str
) -> Submission | None:
    """Return the original response if `spec` is a retry, or None if no application has `id`."""
    application = tx.cluster.applications.get(id)
    if application is None:
        application = tx.find_finished(id)
        if not isinstance(application, ApplicationSummary):
            return None
    if application.spec.fingerprint != spec_fingerprint:
        raise ConflictError(
            f"id: application {id} was submitted before, with another body", "id_in_use"
        )
    ids = assign_container_ids(application.spec.first_generated or "", spec.requests)
    return Submission(id, application.spec.queue, "pending", list(chain.from_iterable(ids)))


def _validate_application(
    tx: Transaction,
    spec: ApplicationSpec,
    spec_fingerprint: str | None,
    ids: NewIdValidator,
    queue_placers: dict[str, QueuePlacer],
    field_prefix: str,
) -> _ValidatedApplication:
    placement_input = _resolve_placement_input(tx, spec, field_prefix)
    if spec.require_queue and spec.queue is None:
        raise InvalidError(f"{field_prefix}require_queue: it requires a queue")
    if spec.id is not None:
        ids.reserve_id(spec.id, f"{field_prefix}id")
    lease = (
        None if spec.lease is None else parse_positive_duration(spec.lease, f"{field_prefix}lease")
    )
    name = spec.partition.lower()
    if name not in queue_placers:
        if name not in tx.cluster.partitions:
            raise InvalidError(f"{field_prefix}partition: the queue file has no partition {name}")
        queue_placers[name] = QueuePlacer(tx.cluster.partitions[name], tx.limits)
    queue_placer = queue_placers[name]
    try:
        queue = queue_placer.place_application(placement_input, require_queue=spec.require_queue)
    except PlacementError as error:
        # Validate the requests first, so that invalid input does not emit `application.rejected`.
        _validate_requests(tx, spec, queue_placer, "root", ids, field_prefix)
        event = event_types.ApplicationRejected(
            placement_input.user, str(error), spec.id, name, spec.queue
        )
        error_type = ForbiddenError if error.is_forbidden else InvalidError
        raise RejectedError(
            event, error_type(f"{field_prefix}queue: {error}", "placement_rejected")
        ) from None
    requests = _validate_requests(tx, spec, queue_placer, queue, ids, field_prefix)
    apply_memory_defaults(
        tx, requests, queue_placer, queue, placement_input, f"{field_prefix}requests[{{}}]."
    )
    if len(requests) > 1:
        check_gang_limit(tx, requests)
    return _ValidatedApplication(
        spec, placement_input, queue_placer, queue, lease, spec_fingerprint, requests
    )


def _validate_requests(
    tx: Transaction,
    spec: ApplicationSpec,
    queue_placer: QueuePlacer,
    queue: str,
    ids: NewIdValidator,
    field_prefix: str,
) -> list[ValidatedRequest]:
    config = queue_placer.get_config(queue)
    assert config
    return [
        validate_request(
            tx, request, spec.priority, config.policy, ids, f"{field_prefix}requests[{index}]."
        )
        for index, request in enumerate(spec.requests)
    ]


def _resolve_placement_input(
    tx: Transaction, spec: ApplicationSpec, field_prefix: str
) -> PlacementInput:
    """Return the identity to submit as. Only an admin may change it or set `force`."""
    caller = tx.caller
    force = spec.force
    if spec.tags:
        tx.check_entry_count(spec.tags, f"{field_prefix}tags")
        force |= (get_tag(spec.tags, "application.create.force") or "").lower() in _TRUE_VALUES
    user = spec.user or caller.user
    groups = caller.groups if user == caller.user else ()
    if spec.groups is not None:
        tx.check_entry_count(spec.groups, f"{field_prefix}groups")
        groups = spec.groups
    is_own_identity = user == caller.user and (
        groups is caller.groups or {*groups} == {*caller.groups}
    )
    if not is_own_identity:
        tx.require_admin(
            f"act for another user or other groups ({field_prefix}user, {field_prefix}groups)"
        )
    if force:
        tx.require_admin(f"force an application ({field_prefix}force)")
    return PlacementInput(
        user, groups, spec.queue, spec.tags, force, caller.is_admin and is_own_identity
    )


def _create_submitted_event(
    tx: Transaction, item: _ValidatedApplication
) -> event_types.ApplicationSubmitted:
    spec, placement_input = item.spec, item.placement_input
    return event_types.ApplicationSubmitted(
        application=spec.id or get_next_application_id(tx.cluster),
        queue=item.queue,
        user=sys.intern(placement_input.user),
        fingerprint=item.fingerprint,
        first_generated=get_next_container_id(tx.cluster) if spec.id else None,
        partition=item.queue_placer.partition.name,
        name=spec.name,
        groups=placement_input.groups,
        priority=spec.priority,
        tags=spec.tags or _NO_TAGS,
        by_admin=tx.caller.is_admin,
        force=placement_input.force,
        keep_open=spec.keep_open,
        ends_with_master=spec.ends_with_master,
        lease=item.lease,
    )


def _emit_application(tx: Transaction, item: _ValidatedApplication) -> Submission:
    event = _create_submitted_event(tx, item)
    tx.emitter.emit(event, tx.cause)
    ids = emit_requests(tx, event.application, item.requests)
    return Submission(event.application, item.queue, "pending", [*chain(*ids)])

"""Checks the container lifecycle: retries, and timeouts that fire neither early nor late."""

from collections.abc import Iterator

from ....events import event_types
from ....events.records import Record
from ....events.units import Instant, to_microseconds
from .reference_model import (
    ACTIVE_STATES,
    WAITING_STATES,
    ModelApplication,
    ModelContainer,
    ReferenceModel,
    ViolationError,
)


class LifecycleChecker:
    """Checks that exactly the eligible containers are retried, and that deadlines are enforced."""

    def __init__(self, model: ReferenceModel) -> None:
        self._model = model
        # The containers that ended in this commit and must, or may, be requested again.
        self._required_retries: set[str] = set()
        self._allowed_retries: set[str] = set()

    def check_record(self, record: Record) -> None:
        """Check `record`. Call it before `record` is applied to the model."""
        event, model = record.event, self._model
        match event:
            case event_types.ContainerRequested(replaces=str(id)):
                # After a restore, a node reports the attempts that the log lacks.
                is_reported = record.cause.kind == "node" and event.launch is not None
                if not (id in self._allowed_retries or is_reported or self._is_gang_retry(event)):
                    raise ViolationError(
                        f"{id} is requested again, but is not eligible for a retry", id
                    )
                self._allowed_retries.discard(id)
                self._required_retries.discard(id)
            case (
                event_types.ContainerPreempted()
                | event_types.ContainerLost()
                | event_types.ContainerReleased()
            ):
                for id in event.containers:
                    self._record_retry_eligibility(model.containers[id], event)
            case event_types.ApplicationStopping() | event_types.ApplicationEnded():
                application = model.applications[event.application]
                if _is_caused_by_rule(record, "lease") and not application.is_stopping:
                    _check_deadline_reached(
                        _get_lease_deadline(application), record.at, "lease", event.application
                    )
            case _:
                pass
        if isinstance(event, event_types.ContainerReleased | event_types.ContainerStopping):
            for container in map(model.containers.__getitem__, event.containers):
                if _is_caused_by_rule(record, "max-runtime"):
                    _check_deadline_reached(
                        _get_runtime_deadline(container), record.at, "max_runtime", container.id
                    )

    def _is_gang_retry(self, event: event_types.ContainerRequested) -> bool:
        """Return whether `event` repeats a member of a `stop_gang` gang within its `retries`."""
        previous, options = self._model.ended[event.replaces or ""], event.terms
        return (
            isinstance(previous, ModelContainer)
            and options.on_member_failure == "stop_gang"
            and previous.retry_count <= event.retried <= options.retries
        )

    def _record_retry_eligibility(
        self, container: ModelContainer, event: event_types.BatchEvent
    ) -> None:
        """Record whether `container`, which `event` ends, must or may be requested again."""
        # The node enforces a command's `max_runtime`, and may report a failure instead of an
        # expiry.
        is_enforced_by_node = container.is_command and container.stop_reason == "expired"
        if container.application.is_stopping or (
            container.state == "stopping" and not is_enforced_by_node
        ):
            if container.retries_with_gang and not container.application.is_stopping:
                self._required_retries.add(container.id)
                if container.retry_count < container.options.retries:
                    self._allowed_retries.add(container.id)
            return
        is_lost = type(event) is event_types.ContainerLost
        is_preempted = type(event) is event_types.ContainerPreempted
        has_failed = is_lost or getattr(event, "reason", None) == "failed"
        has_retries = container.retry_count < container.options.retries
        # Whether a `stop_gang` gang is retried depends on all its members.
        is_independent = (
            not container.options.gang or container.options.on_member_failure == "continue"
        )
        if (is_preempted and container.options.requeue) or (
            has_failed and has_retries and is_independent
        ):
            self._required_retries.add(container.id)
        # The log does not record whether a lost container is known to have exited, which would make
        # a retry safe.
        never_ran = 0 in getattr(event, "runtimes", ())
        if container.id in self._required_retries or (
            is_lost and (container.options.requeue or never_ran)
        ):
            self._allowed_retries.add(container.id)

    def check_commit_end(self) -> None:
        """Raise if the commit omits a required retry."""
        for id in sorted(self._required_retries):
            raise ViolationError(f"{id} requires another attempt, but none is requested", id)
        self._allowed_retries.clear()

    def check_idle_state(self, now: Instant) -> None:
        """Raise if a deadline is overdue at `now`, or if an application should have ended."""
        for id, timeout_name, deadline in self._iter_deadlines():
            if deadline is not None and deadline <= now:
                raise ViolationError(f"{timeout_name} of {id} has passed, but is not enforced", id)
        for id, application in self._model.applications.items():
            if not application.containers and (
                application.is_stopping
                or (application.has_requests and not application.spec.keep_open)
            ):
                raise ViolationError(f"{id} outlives its last container", id)

    def _iter_deadlines(self) -> Iterator[tuple[str, str, Instant | None]]:
        """Yield the container or application id, the name and the deadline of each timeout."""
        for id, container in self._model.containers.items():
            # A command's node enforces its `max_runtime`.
            if container.state in ACTIVE_STATES and not container.is_command:
                yield id, "the max_runtime", _get_runtime_deadline(container)
            elif container.state in WAITING_STATES and container.options.gang_timeout is not None:
                start = max(container.requested_at, container.application.gang_timeout_start)
                yield (
                    id,
                    "the gang_timeout",
                    start + to_microseconds(container.options.gang_timeout),
                )
            elif (
                container.state == "preempting"
                and not self._model.nodes[container.node_id or ""].spec.confirms
            ):
                yield id, "the preemption deadline", container.deadline
        for id, application in self._model.applications.items():
            if not application.is_stopping:
                yield id, "the lease", _get_lease_deadline(application)


def _is_caused_by_rule(record: Record, name: str) -> bool:
    return (record.cause.kind, record.cause.name) == ("rule", name)


def _get_runtime_deadline(container: ModelContainer) -> Instant | None:
    limit, start = (
        container.options.max_runtime,
        container.started_at if container.is_command else container.allocated_at,
    )
    return start + to_microseconds(limit) if limit and start is not None else None


def _get_lease_deadline(application: ModelApplication) -> Instant | None:
    return (
        application.renewed_at + to_microseconds(application.spec.lease)
        if application.spec.lease
        else None
    )


def _check_deadline_reached(
    deadline: Instant | None, now: Instant, timeout_name: str, id: str
) -> None:
    if deadline is None or now < deadline:
        raise ViolationError(f"{id} is ended before its {timeout_name} has elapsed", id)

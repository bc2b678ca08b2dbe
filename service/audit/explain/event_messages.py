"""Formats the lifecycle events of a container or an application as sentences."""

from collections.abc import Iterator
from typing import assert_never

from ....events import event_types
from ....events.public_events import TYPE_NAMES, is_private
from ....events.records import Record
from ....events.specs import SchedulingOptions
from ....projections.history.filters import MAX_REPORT_DELAY
from ...wire.quantities import format_resources
from ..attempt_fold import AttemptRecord
from ..formatting import (
    format_actor,
    format_count,
    format_duration,
    format_names,
    format_selected_resources,
    join_with_and,
)

_NODE_RULE_MESSAGES = {
    "fair": "the least allocated of the feasible nodes",
    "binpacking": "the most allocated of the feasible nodes",
    "reservation": "using its reservation",
}
_RULE_MESSAGES = {
    "lease": "the application's lease was not renewed",
    "gang-timeout": "the gang did not start within its gang_timeout",
    "master-ended": "the application's master had ended",
    "max-runtime": "max_runtime was reached",
    "heartbeat-timeout": "the node's heartbeat timed out",
    "room-not-made": "the victims did not release their resources in time",
    "need-gone": "the resources were no longer needed",
    "missing-member": "a running gang needed the resources for a missing member",
    "member-failed": "a member of the gang had failed",
    "correction": "a node reported how an attempt that was recorded as lost had ended",
}
_OUTCOME_MESSAGES = {"succeeded": "succeeded", "failed": "failed", "cancelled": "was cancelled"}


class EventFormatter:
    """Formats events for one explanation.

    The container `container_id` is called "it", and any other is named by its id. Private messages
    are included only if `is_owner`.
    """

    def __init__(
        self, attempts: dict[str, AttemptRecord], container_id: str | None, is_owner: bool
    ) -> None:
        self._attempts = attempts
        self._container_id = container_id
        self._is_owner = is_owner
        # Owner descriptions by container id, such as "ann's application x".
        self.owners: dict[str, str] = {}

    def format_records(self, records: list[Record], subject: str | None = None) -> str:
        """Return one sentence for `records`, which have the same type.

        The details come from the first record. `subject` overrides the sentence's subject.
        """
        first = records[0]
        event, actor_name = first.event, format_actor(first.cause)
        match event:
            case event_types.ApplicationSubmitted():
                name = f" ({event.name})" if event.name else ""
                owner = f" for {event.user}" if event.user != actor_name else ""
                return f"{actor_name} submitted {event.application}{name} to {event.queue}{owner}."
            case event_types.ApplicationRejected():
                return f"{event.user}'s submission was rejected: {event.message}."
            case event_types.ApplicationMoved():
                return f"{actor_name} moved {event.application} to {event.queue}."
            case event_types.ApplicationStopping():
                return f"{event.application} began to stop, as {event.state}{_format_cause(first)}."
            case event_types.ApplicationEnded():
                return (
                    f"{event.application} {_OUTCOME_MESSAGES[event.state]}{_format_cause(first)}."
                )
            case event_types.ApplicationCorrected():
                counts = f"{event.completed:,} completed and {event.unsuccessful:,} unsuccessful"
                outcome = f" to {event.state}" if event.state else ""
                return f"{event.application} was corrected{outcome}, with {counts}."
            case event_types.ServicePaused():
                return "The service paused, because its log was restored and may lack events."
            case event_types.ServiceResumed():
                return f"{actor_name} resumed the service."
            case event_types.ClockStepped():
                direction = "forward" if event.offset > 0 else "back"
                offset = format_duration(abs(event.offset))
                step = f"The service's clock stepped {direction} by {offset}"
                return f"{step}. Earlier times are corrected for that."
            case event_types.BatchEvent():
                return self._format_container_records(records, subject)
            case (
                event_types.ApplicationRenewed()
                | event_types.RequestWaiting()
                | event_types.ServiceStarted()
                | event_types.ConfigChanged()
                | event_types.TokenCreated()
                | event_types.TokenRevoked()
                | event_types.QueueCreated()
                | event_types.QueueRemoved()
                | event_types.QueueExceeded()
                | event_types.QueueRestored()
                | event_types.NodeRegistered()
                | event_types.NodeDrained()
                | event_types.NodeUndrained()
                | event_types.NodeLost()
                | event_types.NodeRemoved()
                | event_types.DeviceChanged()
                | event_types.ForeignAdded()
                | event_types.ForeignRemoved()
            ):
                raise ValueError(f"{TYPE_NAMES[type(event)]} is not part of an explanation")
            case _:
                assert_never(event)

    def _format_container_records(self, records: list[Record], subject: str | None) -> str:
        first = records[0]
        event, events = first.event, [_get_batch_event(record) for record in records]
        assert isinstance(event, event_types.BatchEvent)
        ids = [*dict.fromkeys(id for item in events for id in item.containers)]
        is_single = len(ids) == 1
        subject = subject or self._format_subject(ids)
        if ids[0] not in self._attempts and isinstance(event, event_types.VictimSelectionEvent):
            subject = f"{format_names(ids, 'container')} of application {event.application}"
        was, its = ("was", "its") if is_single else ("were", "their")
        nodes = [node for item in events for node in getattr(item, "nodes", ())]
        node_names = format_names(nodes, "node")
        match event:
            case event_types.ContainerRequested():
                request_text = format_resources(event.resources) + ("" if is_single else " each")
                request_text += "".join(
                    f", {option}" for option in _format_options(event.terms, event.master)
                )
                if not event.replaces:
                    return f"{subject} requested {request_text}."
                attempt_text = f"attempt {event.attempt}, replacing {event.replaces}"
                role = attempt_text if is_single else "later attempts"
                return f"{subject} {was} queued as {role}, for {request_text}."
            case event_types.ContainerAdopted():
                resources = format_resources(event.resources)
                return f"{subject} already ran on {node_names} with {resources}, and {was} adopted."
            case event_types.ContainerResized():
                old, new = map(format_resources, (event.previous, event.resources))
                return (
                    f"{subject} {was} resized by {format_actor(first.cause)}, from {old} to {new}."
                )
            case event_types.ContainerReserved():
                if event.taker:
                    return f"{subject} {was} nominated for the victims' resources on {node_names}."
                target = node_names if nodes else "headroom under the limit"
                return f"{subject} reserved {target}, to prevent further delay by later requests."
            case event_types.ContainerUnreserved():
                cause = (
                    f" to {self._format_other_container(event.by)}"
                    if event.by
                    else _format_cause(first)
                )
                target = f" of {node_names}" if nodes else ""
                return f"{subject} lost {its} reservation{target}{cause}."
            case event_types.ContainerAllocated() if first.cause.kind == "node":
                return (
                    f"{subject} {was} found on {node_names}, which the restored log did not show."
                )
            case event_types.ContainerDeallocated():
                return f"{subject} {was} pending again, having never started on {node_names}."
            case event_types.ContainerAllocated():
                details = self._format_allocation(records, ids)
                return f"{subject} {was} allocated on {node_names}{details}."
            case event_types.ContainerStarted():
                return f"{subject} started."
            case event_types.ContainerPreempting() if first.cause.kind == "node":
                return f"{subject} had been selected for preemption, as {node_names} reported."
            case event_types.ContainerPreempting():
                grace = event.deadline - first.at
                grace_text = format_duration(grace) if grace else "0s"
                return (
                    f"{subject} {was} selected for preemption, "
                    f"with a grace period of {grace_text}. {self.format_preemption(first)}"
                )
            case event_types.PreemptionObserved():
                prefix = f"{subject} would have been preempted, but preemption.observe is on. "
                return prefix + self.format_preemption(first)
            case event_types.ContainerSpared():
                cause_text = (
                    _format_cause(first)
                    if first.cause.kind == "rule"
                    else ": the node refused to evict"
                )
                return f"{subject} {was} not preempted{cause_text}."
            case event_types.ContainerStopping():
                cause_text = (
                    f", because {event.by} of {its} gang had failed"
                    if event.by
                    else _format_cause(first)
                )
                return f"{subject} {was} requested to stop{cause_text}."
            case event_types.ContainerCorrected():
                return f"{subject} {self._format_correction(first, event, ids, node_names)}."
            case (
                event_types.ContainerReleased()
                | event_types.ContainerPreempted()
                | event_types.ContainerLost()
            ):
                end_text = self._format_end(records, ids, node_names if nodes else "")
                return f"{subject} {end_text}{_format_delay(event) if is_single else ''}."
            case _:
                assert_never(event)

    def _format_subject(self, ids: list[str]) -> str:
        if ids == [self._container_id]:
            return "It"
        return ids[0] if len(ids) == 1 else format_count(len(ids), "container")

    def _format_correction(
        self, record: Record, event: event_types.ContainerCorrected, ids: list[str], node_names: str
    ) -> str:
        was = "was" if len(ids) == 1 else "were"
        outcome = {None: "ended", "cancelled": "been cancelled"}.get(event.reason, event.reason)
        text = f"{was} recorded as lost, but had {outcome} on {node_names}"
        if event.runtimes and len(ids) == 1:
            text += f" after {format_duration(event.runtimes[0])}"
        if event.exit_code:
            text += f", with exit code {event.exit_code}"
        if event.message and (self._is_owner or not is_private(record)):
            text += f": {event.message}"
        return f"{text}. The record was corrected when the node returned"

    def _format_allocation(self, records: list[Record], ids: list[str]) -> str:
        """Return the GPU indexes, wait time and node selection rule of an allocation."""
        record = records[0]
        assert isinstance(record.event, event_types.ContainerAllocated)
        attempts = [self._attempts[id] for id in ids]
        wait = max(
            item.at - self._attempts[id].requested_at
            for item in records
            for id in _get_batch_event(item).containers
        )
        wait_text = f"up to {format_duration(wait)}" if len(ids) > 1 else format_duration(wait)
        text = " immediately" if wait < 1000 else f" after {wait_text}"
        if len(ids) > 1:
            rule = _NODE_RULE_MESSAGES.get(record.cause.name)
            if record.cause.name == "reservation":
                return f"{text}: using their reservations"
            return f"{text}: each time {rule}" if rule else text
        if gpus := next(iter(record.event.devices), ()):
            noun = "GPUs" if len(gpus) > 1 else "GPU"
            text = f" ({noun} {join_with_and(map(str, gpus))}){text}"
        is_pinned = attempts[0].creation_event.terms.constraints.node
        rule = (
            "the node that it was pinned to"
            if is_pinned
            else _NODE_RULE_MESSAGES.get(record.cause.name)
        )
        return f"{text}: {rule}" if rule else text

    def _format_end(self, records: list[Record], ids: list[str], node_names: str) -> str:
        """Return the predicate of a sentence about how the containers `ids` ended."""
        first, attempt = records[0], self._attempts[ids[0]]
        event = first.event
        assert isinstance(
            event,
            event_types.ContainerReleased
            | event_types.ContainerPreempted
            | event_types.ContainerLost,
        )
        was = "was" if len(ids) == 1 else "were"
        if attempt.allocated_at is None:
            location = f" after waiting {format_duration(first.at - attempt.requested_at)}"
        elif len(ids) == 1:
            runtime = event.runtimes[0] if event.runtimes else first.at - attempt.allocated_at
            location = f" on {node_names} after {format_duration(runtime)}"
        else:
            location = f" on {node_names}"
        if isinstance(event, event_types.ContainerPreempted):
            preemptor_ids = [getattr(record.event, "by", None) for record in records]
            if attempt.stop_record and attempt.stop_record.cause.kind == "node":
                return f"{was} preempted{location}"
            if not event.by:
                return f"{was} preempted{location}, to bring a queue back under its maximum"
            preemptors = format_names(
                map(self._format_other_container, filter(None, preemptor_ids)), "preemptor"
            )
            return f"{was} preempted{location}, to free resources for {preemptors}"
        # The cause of `container.stopping` names who requested the stop. The end event is only the
        # node's confirmation.
        stop_record = (
            attempt.stop_record
            if attempt.stop_record
            and type(attempt.stop_record.event) is event_types.ContainerStopping
            else first
        )
        message = event.message if self._is_owner or not is_private(first) else None
        suffix = f": {message}" if message else ""
        if isinstance(event, event_types.ContainerLost):
            return f"{was} lost{location}{suffix}"
        if event.reason == "completed":
            return f"completed{location}"
        if event.reason == "failed":
            code = "" if event.exit_code is None else f", with exit code {event.exit_code}"
            return f"failed{location}{code}{suffix}"
        verb = f"{was} cancelled" if event.reason == "cancelled" else "expired"
        if event.by:
            return f"{was} stopped{location}, because {event.by} of the same gang had failed"
        if event.reason == "expired" and stop_record.cause.kind == "node":
            return f"expired{location}, because {_RULE_MESSAGES['max-runtime']}"
        if stop_record.cause.kind == "rule":
            return f"{verb}{location}{_format_cause(stop_record)}"
        return f"{verb}{_format_cause(stop_record)}{location}{suffix}"

    def format_preemption(self, record: Record) -> str:
        """Describe the preemptor, the preemption rule and the queue usage that it compared."""
        event = record.event
        assert isinstance(event, event_types.VictimSelectionEvent)
        victim_queue, preemptor_queue, names = event.giver, event.taker, event.lacking
        if victim_queue is None:
            return ""
        victim_used = format_selected_resources(victim_queue.used, names)
        victim_usage = f"{victim_queue.queue} used {victim_used}"
        rule = f"(rule {record.cause.name})"
        if not (event.by and preemptor_queue):
            maximum = format_selected_resources(victim_queue.max, names)
            return f"Queue {victim_usage}, over its maximum of {maximum} {rule}."
        preemptor = self._format_other_container(event.by)
        prefix = f"The preemptor, {preemptor}, lacked {join_with_and(names)}"
        if event.by == self._container_id:
            prefix = f"It lacked {join_with_and(names)}"
        if record.cause.name == "pinned-preemption":
            return f"{prefix} on the node that an admin had pinned it to {rule}."
        if record.cause.name == "master-deadlock":
            return f"{prefix}, and only masters of newer applications were using it {rule}."
        guarantee = "no guarantee"
        if any(victim_queue.guaranteed.get(name) for name in names):
            guarantee = (
                f"a guarantee of {format_selected_resources(victim_queue.guaranteed, names)}"
            )
        used = format_selected_resources(preemptor_queue.used, names)
        guaranteed = format_selected_resources(preemptor_queue.guaranteed, names)
        preemptor_usage = f"{preemptor_queue.queue} used only {used} of its guaranteed {guaranteed}"
        return f"{prefix}: {preemptor_usage}, while {victim_usage} with {guarantee} {rule}."

    def _format_other_container(self, id: str) -> str:
        return f"{id} ({self.owners[id]})" if id in self.owners else id


def _get_batch_event(record: Record) -> event_types.BatchEvent:
    assert isinstance(record.event, event_types.BatchEvent)
    return record.event


def _format_delay(event: event_types.ContainerEnded) -> str:
    if event.delays and event.delays[0] > MAX_REPORT_DELAY:
        return f" (reported {format_duration(event.delays[0])} later)"
    return ""


def _format_cause(record: Record) -> str:
    """Return a clause that names the actor or the rule that caused `record`."""
    cause = record.cause
    if cause.kind != "rule":
        return f" by {format_actor(cause)}"
    return f", because {_RULE_MESSAGES[cause.name]}" if cause.name in _RULE_MESSAGES else ""


def _format_options(options: SchedulingOptions, master: bool) -> Iterator[str]:
    """Return a phrase for each scheduling option that differs from its default."""
    constraints = options.constraints
    labels = join_with_and(
        f"{requirement.key}={'|'.join(requirement.values)}" for requirement in constraints.selector
    )
    phrases = (
        (master, "as master"),
        (options.gang, f"in gang {options.gang}"),
        (options.priority, f"at priority {options.priority}"),
        (constraints.node, f"on node {constraints.node}"),
        (constraints.selector, f"on a node with {labels}"),
        (options.max_runtime, f"for at most {format_duration((options.max_runtime or 0) * 1e6)}"),
        (not options.preemptible, "not preemptible"),
    )
    return (phrase for applies, phrase in phrases if applies)

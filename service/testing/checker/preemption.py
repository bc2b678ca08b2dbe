"""Checks preemption: atomic gangs, minimal victim sets, masters last, and no preemption loop."""

from collections import Counter
from collections.abc import Iterator

from ....events import event_types
from ....events.records import Record
from ....events.units import SECOND, Instant, to_microseconds
from .capacity import (
    NodeCapacity,
    find_certain_placement,
    has_only_static_limits,
    iter_quotas,
    list_feasible_nodes,
)
from .reference_model import (
    ACTIVE_STATES,
    ALLOCATED_STATES,
    WAITING_STATES,
    ModelApplication,
    ModelContainer,
    ReferenceModel,
    ViolationError,
    sum_resources,
    to_milli_resources,
)

# A victim this far past its deadline no longer counts as terminating.
_EVICTION_OVERDUE_TIMEOUT = 30 * SECOND
# More preemptions of one container for the same preemptor, with no external command in between, are
# a loop.
_MAX_REPEATED_PREEMPTIONS = 4


class PreemptionChecker:
    """Checks each eviction notice, and the victim set when its preemptor reserves."""

    def __init__(self, model: ReferenceModel) -> None:
        self._model = model
        # The victims of the preemptor that is about to reserve. Each is a container or a gang.
        self._victims: list[tuple[list[ModelContainer], event_types.ContainerPreempting]] = []
        self._preemption_counts: Counter[tuple[str, str | None]] = Counter()

    def check_record(self, record: Record) -> None:
        """Check `record`. Call it before `record` is applied to the model."""
        event, containers = record.event, self._model.containers
        if record.cause.kind != "rule":
            self._preemption_counts.clear()
        if isinstance(event, event_types.ContainerPreempting):
            self._check_eviction_notice([containers[id] for id in event.containers], event, record)
        elif isinstance(event, event_types.ContainerReserved) and event.taker:
            self._check_victim_selection(
                [containers[id] for id in event.containers], event.nodes, record.at
            )
            self._victims.clear()
        elif isinstance(event, event_types.ContainerPreempted):
            preemptor = containers.get(event.by or "")
            for first_attempt_id in (containers[id].first_attempt_id for id in event.containers):
                pair = (first_attempt_id, preemptor and preemptor.first_attempt_id)
                self._preemption_counts[pair] += 1
                if self._preemption_counts[pair] > _MAX_REPEATED_PREEMPTIONS:
                    message = f"{first_attempt_id} is preempted in a loop"
                    raise ViolationError(message, event.application)

    def check_commit_end(self) -> None:
        """Raise if the commit has victims whose preemptor reserved nothing."""
        for victim, event in self._victims:
            raise ViolationError(
                f"no resources are reserved for {event.by}", victim[0].id, event.by or ""
            )

    def _check_eviction_notice(
        self, victim: list[ModelContainer], event: event_types.ContainerPreempting, record: Record
    ) -> None:
        first = victim[0]
        for container in victim:
            if container.state in ACTIVE_STATES and (
                reason := self._find_protection_reason(container, event, record)
            ):
                raise ViolationError(f"{container.id} is preempted, though {reason}", container.id)
        for omitted_member in set(first.get_gang_members(ACTIVE_STATES)).difference(victim):
            raise ViolationError(
                f"{first.id} is preempted without {omitted_member.id} of its gang", first.id
            )
        if event.by:
            self._victims.append((victim, event))

    def _find_protection_reason(
        self, container: ModelContainer, event: event_types.ContainerPreempting, record: Record
    ) -> str | None:
        """Return why `container` must not get the eviction notice `event`, or None."""
        model, application, now = self._model, container.application, record.at
        leaf = model.queues[application.spec.partition, application.queue]
        if container.options.is_privileged_pin or container.exempt_until > now:
            return "it is exempt"
        if event.deadline < now + to_microseconds(leaf.policy.preemption_grace):
            return "its grace period is shorter than preemption.grace"
        if event.by is None or (preemptor := model.containers[event.by]).options.is_privileged_pin:
            return None
        if not preemptor.options.preempts:
            return f"{preemptor.id} does not preempt"
        if record.cause.name == "master-deadlock":
            reason = _find_deadlock_protection_reason(model, container, preemptor, now)
            if reason or preemptor.application.queue == application.queue:
                return reason
        if leaf.policy.preemption == "disabled" or preemptor.application.queue == application.queue:
            return f"{preemptor.id} may not preempt in {application.queue}"
        guarantee = to_milli_resources(leaf.guaranteed.amounts if leaf.guaranteed else {})
        queue_applications = [
            other
            for other in model.applications.values()
            if other.is_in_subtree(application.spec.partition, application.queue)
        ]
        # Preemptors count as allocated, and terminating containers as released.
        preemptors = [
            other
            for other in model.containers.values()
            if other.is_preemptor and other.application in queue_applications
        ]
        used = sum((other.allocated for other in queue_applications), sum_resources(preemptors))
        used.subtract(
            sum_resources(
                other
                for other in self._get_terminating_containers(now)
                if other.application in queue_applications
            )
        )
        if all(used[name] <= guarantee[name] for name in used):
            return f"{application.queue} is within its guarantee"
        return None

    def _get_terminating_containers(self, now: Instant) -> set[ModelContainer]:
        containers = self._model.containers.values()
        return {
            container
            for container in containers
            if container.deadline and now < container.deadline + _EVICTION_OVERDUE_TIMEOUT
        }

    def _check_victim_selection(
        self, preemptors: list[ModelContainer], node_ids: list[str], now: Instant
    ) -> None:
        """Raise if a victim is unnecessary, or is a master that workers could have replaced."""
        model, preemptor = self._model, preemptors[0]
        reservations = [
            other
            for other in model.containers.values()
            if other.state == "reserved" and other not in preemptors
        ]
        nominated = [reservation for reservation in reservations if reservation.is_preemptor]
        terminating = self._get_terminating_containers(now)
        for victim, event in self._victims:
            id, other_terminating = victim[0].id, terminating.difference(victim)
            if find_certain_placement(model, preemptors, nominated, other_terminating, node_ids):
                raise ViolationError(
                    f"{preemptor.id} would fit without the victim {id}", id, preemptor.id
                )
            if len(preemptors) > 1 or not any(container.is_master for container in victim):
                continue
            for alternative in self._iter_alternative_victims(
                victim, event, preemptor, other_terminating, now
            ):
                if find_certain_placement(
                    model, preemptors, reservations, other_terminating.union(alternative)
                ):
                    message = (
                        f"the master {id} is preempted, though {alternative[0].id} would suffice"
                    )
                    raise ViolationError(message, id, alternative[0].id, preemptor.id)

    def _iter_alternative_victims(
        self,
        master: list[ModelContainer],
        event: event_types.ContainerPreempting,
        preemptor: ModelContainer,
        terminating: set[ModelContainer],
        now: Instant,
    ) -> Iterator[list[ModelContainer]]:
        """Yield sets of workers that are certainly as eligible for preemption as `master`."""
        # The victim order does not determine which GPUs and ports are released.
        if preemptor.resources["gpu"] or preemptor.options.ports or not event.giver:
            return
        leaf, parent = master[0].application.queue, preemptor.application.queue.rpartition(".")[0]
        usage_over_guarantee = to_milli_resources(event.giver.used) - to_milli_resources(
            event.giver.guaranteed
        )
        for node in self._model.list_partition_nodes(preemptor.application.spec.partition):
            available = NodeCapacity(node, terminating).available
            lacking_resources = {
                name for name, amount in preemptor.resources.items() if amount > available[name]
            }
            if not lacking_resources.issubset(event.lacking):
                continue
            workers = [
                container
                for container in node.containers.values()
                if _is_equally_preemptible(container, master, now)
            ]
            if len(self._victims) > 1:
                yield from (
                    [container]
                    for container in workers
                    if container.resources == sum_resources(master)
                )
                continue
            yield from ([container] for container in workers)
            if workers and leaf.rpartition(".")[0] == parent:
                reclaimed = sum_resources(workers)
                if all(reclaimed[name] <= usage_over_guarantee[name] for name in event.lacking):
                    yield workers


def _runs_only_masters(application: ModelApplication) -> bool:
    allocated_containers = [
        container
        for container in application.containers.values()
        if container.state in ALLOCATED_STATES and +container.resources
    ]
    return bool(allocated_containers) and all(
        container.is_master for container in allocated_containers
    )


def is_deadlock_victim(
    model: ReferenceModel, victim: ModelContainer, preemptor: ModelContainer
) -> bool:
    """Return whether a deadlock of masters may be resolved by requeueing `victim`."""
    applications, partition = list(model.applications.values()), victim.application.spec.partition
    return (
        victim.options.preemptible
        and victim.options.requeue
        and partition == preemptor.application.spec.partition
        and model.queues[partition, victim.application.queue].policy.preemption != "disabled"
        and _runs_only_masters(victim.application)
        and _runs_only_masters(preemptor.application)
        and applications.index(victim.application) > applications.index(preemptor.application)
    )


def _find_deadlock_protection_reason(
    model: ReferenceModel, victim: ModelContainer, preemptor: ModelContainer, now: Instant
) -> str | None:
    """Return why `victim` must not be preempted to resolve a deadlock, or None."""
    if not is_deadlock_victim(model, victim, preemptor):
        return f"it is not the preemptible master of an application newer than {preemptor.id}'s"
    policy = model.queues[preemptor.application.spec.partition, preemptor.application.queue].policy
    # The delay of a later attempt is measured from the request of the first.
    is_first_attempt = preemptor.first_attempt_id == preemptor.id
    if is_first_attempt and now < preemptor.requested_at + to_microseconds(policy.preemption_delay):
        return f"{preemptor.id} has not waited its preemption.delay"
    # Under a limit, only the containers that count against it matter, which is not modeled.
    if any(iter_quotas(model, preemptor.application)) or not has_only_static_limits(
        model, preemptor
    ):
        return None
    for node in list_feasible_nodes(model, preemptor):
        for allocated in node.containers.values():
            is_avoided = any(
                node.spec.node in member.failed_nodes
                for member in preemptor.get_gang_members(WAITING_STATES)
            )
            if (
                not (allocated.is_master or is_avoided)
                and allocated.resources & preemptor.resources
            ):
                return f"{allocated.id} is not a master, and uses resources of {preemptor.id}"
    return None


def _is_equally_preemptible(
    container: ModelContainer, master: list[ModelContainer], now: Instant
) -> bool:
    options, master_options = container.options, master[0].options
    return (
        container.application.queue == master[0].application.queue
        and container.state in ACTIVE_STATES
        and container.exempt_until <= now
        and not (container.is_master or options.gang or options.constraints.node)
        and options.priority <= master_options.priority
        and options.privileged <= master_options.privileged
    )

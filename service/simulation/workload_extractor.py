"""Extracts a replayable workload from a log: the commands, and each attempt's run time."""

from collections import defaultdict, deque
from typing import Any, assert_never

from msgspec.structs import replace

from ...events import event_types
from ...events.queue_config import DEFAULT_QUEUE, RECOVERY_QUEUE, ClusterConfig
from ...events.records import Record
from ...events.units import Instant, Resources
from ..audit.attempt_fold import AttemptRecord, update_attempts
from ..engine.commands import nodes
from ..engine.commands.applications import AddRequests, CancelWorkload, MoveApplication
from ..engine.commands.config import ApplyConfig
from ..engine.commands.containers import AdoptContainers
from ..engine.commands.recovery import ResumeService
from ..engine.commands.submit import SubmitApplications
from ..engine.commands.transaction import Caller, Command, Transaction
from ..engine.engine import OPERATOR
from ..wire.requests import AdoptionSpec, ApplicationSpec, ForeignSpec, RequestSpec
from .attempts import AttemptHistory, CancelReplayedContainer, ResizeReplayedContainer
from .engine_driver import build_node_spec
from .workload_runner import (
    AttemptOutcome,
    ScheduledCommand,
    build_node_registration,
    list_leaf_paths,
)

_NEVER_CREATED_QUEUES = (DEFAULT_QUEUE, RECOVERY_QUEUE)

_NodeEvent = (
    event_types.NodeRegistered
    | event_types.NodeDrained
    | event_types.NodeUndrained
    | event_types.NodeLost
    | event_types.NodeRemoved
    | event_types.DeviceChanged
    | event_types.ForeignAdded
    | event_types.ForeignRemoved
)


class _PauseReplay(Command[None]):
    """Pauses the replay, so that its waits compare with the recorded ones."""

    def run(self, tx: Transaction) -> None:
        tx.emit(event_types.ServicePaused())


class _RegisterRecordedNode(Command[None]):
    """Registers a recorded node, including the taints that the service itself had set on it."""

    event: event_types.NodeRegistered

    def run(self, tx: Transaction) -> None:
        build_node_registration([build_node_spec(self.event)]).run(tx)
        spec = tx.cluster.nodes[self.event.node].spec
        if spec.taints != self.event.taints:
            tx.emit(replace(spec, taints=self.event.taints))


class WorkloadExtractor:
    """Converts records to scheduled commands and attempt histories.

    If `config` is given, it replaces the recorded queue files. Node events are skipped unless
    `use_recorded_nodes` is set.
    """

    def __init__(self, config: ClusterConfig | None, *, use_recorded_nodes: bool) -> None:
        self.start_time: Instant | None = None
        self.commands: list[ScheduledCommand] = []
        # For each application, in order: each request's resources and its containers' histories.
        self.requests: defaultdict[str, deque[tuple[Resources, list[AttemptHistory]]]] = (
            defaultdict(deque)
        )
        self._use_recorded_config = config is None
        self._set_config(config or ClusterConfig())
        self._use_recorded_nodes = use_recorded_nodes
        # Containers that are live, or lost and so may still be corrected.
        self._attempts: dict[str, AttemptRecord] = {}
        self._histories: dict[str, AttemptHistory] = {}
        # The retry count of each lost container, which a correction may follow.
        self._lost_attempts: dict[str, int] = {}
        self._owners: dict[str, Caller] = {}
        self._gangs: set[tuple[str, str]] = set()
        # The time of the last allocation or reservation, or None if a command has followed it.
        self._last_pass_at: Instant | None = None

    def _set_config(self, config: ClusterConfig) -> None:
        self._config = config
        self._leaf_paths = {
            partition.name: set(list_leaf_paths(partition.root)) for partition in config.partitions
        }

    def add_record(self, record: Record) -> None:
        event, at = record.event, record.at
        self.start_time = self.start_time or at
        update_attempts(self._attempts, record)
        match event:
            case event_types.ApplicationSubmitted():
                self._add_submission(event, at)
            case event_types.ContainerRequested(replaces=str(replaced)):
                history = self._histories[event.containers[0]] = self._histories[replaced]
                history.start_attempt(event.retried)
            case event_types.ContainerRequested() | event_types.ContainerAdopted():
                self._add_request(event, at)
            case event_types.ContainerAllocated() | event_types.ContainerReserved():
                self._last_pass_at = at
            case event_types.ContainerCorrected():
                self._correct_containers(event)
            case event_types.ServicePaused():
                self._schedule_command(at, _PauseReplay())
            case event_types.ServiceResumed():
                self._schedule_command(at, ResumeService())
            case event_types.ContainerResized():
                for id in event.containers:
                    self._schedule_command(
                        at, ResizeReplayedContainer(self._histories[id], event.resources)
                    )
            case event_types.ContainerReleased() | event_types.ContainerPreempted():
                self._end_containers(event, record)
                for id in event.containers:
                    del self._attempts[id]
            case event_types.ContainerLost():
                self._end_containers(event, record)
            case event_types.ApplicationStopping() | event_types.ApplicationEnded():
                if record.cause.kind == "user" or "lease" in record.cause.name:
                    self._schedule_command(at, CancelWorkload(event.application))
                    self._owners.pop(event.application, None)
            case event_types.ApplicationMoved():
                self._schedule_command(at, MoveApplication(event.application, event.queue))
            case event_types.ConfigChanged():
                if self._use_recorded_config:
                    self._set_config(event.config)
                    self._schedule_command(at, ApplyConfig(event.text, event.config))
            case (
                event_types.NodeRegistered()
                | event_types.NodeDrained()
                | event_types.NodeUndrained()
                | event_types.NodeLost()
                | event_types.NodeRemoved()
                | event_types.DeviceChanged()
                | event_types.ForeignAdded()
                | event_types.ForeignRemoved()
            ):
                if self._use_recorded_nodes:
                    self._schedule_command(at, _build_node_command(event))
            case (
                event_types.RequestWaiting()
                | event_types.ContainerUnreserved()
                | event_types.ContainerStarted()
                | event_types.ContainerDeallocated()
                | event_types.ContainerPreempting()
                | event_types.ContainerSpared()
                | event_types.ContainerStopping()
                | event_types.PreemptionObserved()
                | event_types.ApplicationRejected()
                | event_types.ApplicationRenewed()
                | event_types.ApplicationCorrected()
                | event_types.ServiceStarted()
                | event_types.ClockStepped()
                | event_types.TokenCreated()
                | event_types.TokenRevoked()
                | event_types.QueueCreated()
                | event_types.QueueRemoved()
                | event_types.QueueExceeded()
                | event_types.QueueRestored()
            ):
                # The replay derives these from its commands, or does not need them.
                pass
            case _:
                assert_never(event)

    def _schedule_command(
        self, at: Instant, command: Command[Any], caller: Caller = OPERATOR, job_count: int = 0
    ) -> None:
        self.commands.append(
            ScheduledCommand(at, command, caller, job_count, after_pass=self._last_pass_at == at)
        )
        self._last_pass_at = None

    def _add_submission(self, event: event_types.ApplicationSubmitted, at: Instant) -> None:
        spec = ApplicationSpec(
            id=event.application,
            queue=self._select_queue(event),
            priority=event.priority,
            tags=event.tags,
            force=event.force,
            keep_open=event.keep_open,
            ends_with_master=event.ends_with_master,
            partition=event.partition,
        )
        owner = Caller(event.user, "admin" if event.by_admin else "user", event.groups)
        self._owners[event.application] = owner
        self._schedule_command(at, SubmitApplications([spec]), owner)

    def _select_queue(self, event: event_types.ApplicationSubmitted) -> str | None:
        """Return the recorded queue if the config accepts it. None lets the rules choose."""
        for partition in self._config.partitions:
            provided = [rule for rule in partition.rules if rule.name == "provided"]
            if partition.name == event.partition and provided:
                paths = self._leaf_paths[partition.name]
                can_create = any(rule.create for rule in provided)
                if event.queue in paths or (
                    can_create and event.queue not in _NEVER_CREATED_QUEUES
                ):
                    return event.queue
                return min(paths) if len(paths) == len(partition.rules) == 1 else None
        return None

    def _add_request(
        self, event: event_types.ContainerRequested | event_types.ContainerAdopted, at: Instant
    ) -> None:
        application, histories = event.application, [AttemptHistory() for _ in event.containers]
        self._histories.update(zip(event.containers, histories, strict=True))
        self.requests[application].append((event.resources, histories))
        if isinstance(event, event_types.ContainerAdopted) and self._use_recorded_nodes:
            # An adopted container keeps its id, and may be resized at the same timestamp.
            histories[0].replay_id = event.containers[0]
            self._schedule_command(at, AdoptContainers([_build_adoption_spec(event)]))
            return
        spec, last = _build_request_spec(event, self._use_recorded_nodes), self.commands[-1]
        job_count = self._count_jobs(application, spec)
        if (
            isinstance(last.command, SubmitApplications)
            and (last.at, last.command.specs[0].id) == (at, application)
            and self._last_pass_at != at
            and not (event.terms.privileged and not last.caller.is_admin)
        ):
            last.command.specs[0].requests.append(spec)
            self.commands[-1] = last._replace(job_count=last.job_count + job_count)
        else:
            caller = OPERATOR if event.terms.privileged else self._owners[application]
            self._schedule_command(at, AddRequests(application, [spec]), caller, job_count)

    def _count_jobs(self, application: str, spec: RequestSpec) -> int:
        if spec.gang is None:
            return spec.count
        is_new = (application, spec.gang) not in self._gangs
        self._gangs.add((application, spec.gang))
        return is_new

    def _end_containers(self, event: event_types.ContainerEnded, record: Record) -> None:
        reason = event.reason if isinstance(event, event_types.ContainerReleased) else None
        is_gang_stop = isinstance(event, event_types.ContainerReleased) and event.by is not None
        # The replay itself reproduces ends caused by the application, its master or a timeout.
        if event.application not in self._owners or (reason == "expired" and not is_gang_stop):
            return
        if reason == "cancelled" and record.cause.name == "master-ended":
            return
        for id in event.containers:
            history, runtime = self._histories[id], self._attempts[id].runtime
            if runtime is None:
                # After a restore, a node's report cancels an attempt to replace it by a later one.
                if not is_gang_stop and record.cause.kind != "node":
                    self._schedule_command(record.at, CancelReplayedContainer(history))
                continue
            if reason is None or is_gang_stop:
                history.interrupted_runtimes[history.retry_count] = runtime
                history.is_interrupted = True
            else:
                history.outcomes[history.retry_count] = _build_outcome(runtime, reason)
            if isinstance(event, event_types.ContainerLost):
                self._lost_attempts[id] = history.retry_count

    def _correct_containers(self, event: event_types.ContainerCorrected) -> None:
        for index, id in enumerate(event.containers):
            if (retry_count := self._lost_attempts.pop(id, None)) is None:
                continue
            history = self._histories[id]
            if event.runtimes:
                history.interrupted_runtimes[retry_count] = event.runtimes[index]
            if event.reason:
                runtime = history.interrupted_runtimes[retry_count]
                history.outcomes[retry_count] = _build_outcome(runtime, event.reason)
                history.is_retry_withdrawn = event.reason != "failed"


def _build_outcome(runtime: int, reason: event_types.ReleaseReason) -> AttemptOutcome:
    return AttemptOutcome(runtime, 1 if reason == "failed" else None)


def _build_request_spec(
    event: event_types.ContainerRequested | event_types.ContainerAdopted, keep_pin: bool
) -> RequestSpec:
    options, constraints = event.terms, event.terms.constraints
    return RequestSpec(
        resources={**event.resources},
        count=len(event.containers),
        priority=options.priority,
        master=event.master,
        gang=options.gang,
        node=constraints.node if keep_pin else None,
        node_selector={
            requirement.key: list(requirement.values) for requirement in constraints.selector
        },
        node_affinity=constraints.affinity,
        tolerations=constraints.tolerations,
        ports=options.ports,
        gang_timeout=options.gang_timeout,
        max_runtime=options.max_runtime,
        preemptible=options.preemptible,
        requeue=options.requeue,
        retries=options.retries,
        preempts=options.preempts,
        on_member_failure=options.on_member_failure if options.gang else None,
        privileged=options.privileged,
    )


def _build_adoption_spec(event: event_types.ContainerAdopted) -> AdoptionSpec:
    options = event.terms
    return AdoptionSpec(
        id=event.containers[0],
        application=event.application,
        node=event.nodes[0],
        resources={**event.resources},
        master=event.master,
        priority=options.priority,
        preemptible=options.preemptible,
        requeue=options.requeue,
        privileged=options.privileged,
        gang=options.gang,
        devices=event.devices[0] if event.devices else None,
        ports=options.ports,
    )


def _build_node_command(event: _NodeEvent) -> Command[Any]:
    match event:
        case event_types.NodeRegistered():
            return _RegisterRecordedNode(event)
        case event_types.NodeDrained():
            return nodes.DrainNode(event.node)
        case event_types.NodeUndrained():
            return nodes.UndrainNode(event.node)
        case event_types.NodeLost() | event_types.NodeRemoved():
            return nodes.RemoveNode(event.node)
        case event_types.DeviceChanged():
            return nodes.SetDeviceHealth(event.node, event.device, event.healthy)
        case event_types.ForeignAdded():
            spec = ForeignSpec({**event.resources}, event.static, event.ports)
            return nodes.PutForeign(event.node, event.key, spec, event.devices)
        case event_types.ForeignRemoved():
            return nodes.DeleteForeign(event.node, event.key)
        case _:
            assert_never(event)

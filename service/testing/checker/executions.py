"""Compares the log with the ground truth: what the nodes ran, and how much time elapsed.

Every `now` parameter is true time, which clock steps do not affect.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from copy import copy

from msgspec import Struct, field

from ....events import event_types
from ....events.records import Record
from ....events.specs import SchedulingOptions
from ....events.units import SECOND, Instant, to_microseconds
from .reference_model import ViolationError

# Microseconds. Runtimes are sent as floating-point seconds, and small clock errors are slewed.
_TOLERANCE = 1000


class CommandHistory(Struct, eq=False):
    """The executions of one container that has a command, across all attempts and restores."""

    first_id: str
    application: str
    options: SchedulingOptions
    executions: "list[Execution]" = []


class Execution(Struct, eq=False):
    """One attempt for which the service has sent a start command to a node."""

    id: str
    command: CommandHistory
    node: str
    started_at: Instant | None = None
    ended_at: Instant | None = None
    # Set only if it exited without having been signalled.
    exit_code: int | None = None
    is_preempted: bool = False
    # Its node was declared lost or removed, so a retry may have begun before its outcome was known.
    is_abandoned: bool = False
    # A restored log resumed before its node reconnected, so the log may have no record of it.
    is_unreported: bool = False


class _LogState(Struct):
    """The state derived from the current log. A restore replaces it."""

    commands: dict[str, CommandHistory] = {}
    # The latest stop reason and the latest end reason, by container id.
    stop_reasons: dict[str, str] = {}
    end_reasons: dict[str, str] = {}
    # The containers that the service is stopping because of their `max_runtime`.
    time_limited: set[str] = set()
    # The start time and duration of each lease or gang timeout, by application or container id.
    timeouts: dict[str, tuple[Instant, int]] = {}
    lease_durations: dict[str, int] = {}
    # Applications that have containers without a command, which no node measures.
    unmeasured: set[str] = set()
    # The executions whose start this log has recorded.
    recorded: set[Execution] = field(default_factory=set)
    is_paused: bool = False
    # The timestamp of the last record minus true time.
    clock_offset: int = 0
    saved_at: Instant = 0


class ExecutionChecker:
    """Checks execution counts, timeouts and billed usage across outages and restores."""

    def __init__(self) -> None:
        self._log = _LogState()
        self._backups: dict[str, _LogState] = {}
        self._executions: list[Execution] = []
        # By node and container id.
        self._latest_executions: dict[tuple[str, str], Execution] = {}
        # Past intervals in which the service received no messages, and the start of the current
        # one.
        self._outages: list[tuple[Instant, Instant]] = []
        self._outage_start: Instant | None = None
        self._awaits_resume = False
        # The nodes that the service has not admitted since the last restore.
        self._unreconciled_nodes: set[str] = set()
        self._removed_nodes: set[str] = set()

    def begin_outage(self, now: Instant) -> None:
        if self._outage_start is None:
            self._outage_start = now

    def end_outage(self, now: Instant) -> None:
        if self._outage_start is not None and not self._log.is_paused:
            self._outages.append((self._outage_start, now))
            self._outage_start = None

    def save_backup(self, name: str, now: Instant) -> None:
        self._log.saved_at = now if self._outage_start is None else self._outage_start
        self._backups[name] = _copy_state(self._log)

    def restore_backup(self, name: str, nodes: Collection[str], *, is_marked: bool) -> None:
        self._log = _copy_state(self._backups[name])
        self._outages = [outage for outage in self._outages if outage[1] <= self._log.saved_at]
        self._outage_start = self._log.saved_at
        self._awaits_resume, self._unreconciled_nodes = is_marked, set(nodes)

    def record_admission(self, node: str) -> None:
        self._unreconciled_nodes.discard(node)

    def record_start_command(self, node: str, id: str, max_runtime: float | None) -> Execution:
        """Record that the service sent a start command, whether or not it is delivered."""
        if self._awaits_resume or self._log.is_paused:
            raise ViolationError(
                f"{id} is started by a restored log before an admin resumes it", id
            )
        command = self._log.commands[id]
        if max_runtime != command.options.max_runtime:
            raise ViolationError(f"the start command of {id} on {node} has a wrong max_runtime", id)
        self._mark_unreported_executions()
        command.executions.append(execution := Execution(id, command, node))
        self._executions.append(execution)
        return execution

    def record_start(self, execution: Execution, now: Instant) -> None:
        """Record that a process started. Raise if its command has now run too often."""
        command, id = execution.command, execution.id
        earlier = [
            other
            for other in command.executions
            if other.started_at is not None and not other.is_unreported
        ]
        execution.started_at = now
        self._latest_executions[execution.node, id] = execution
        if execution.is_unreported:
            return
        retries, preemptions = command.options.retries, sum(other.is_preempted for other in earlier)
        if len(earlier) > retries + preemptions:
            raise ViolationError(
                f"{command.first_id} starts {len(earlier) + 1} times, with retries={retries} and "
                f"{preemptions} preemptions",
                command.application,
            )
        if not command.options.gang and any(
            other.exit_code == 0 and not other.is_abandoned for other in earlier
        ):
            message = f"{command.first_id} starts again after it has succeeded"
            raise ViolationError(message, command.application)

    def check_stop_command(self, node: str, id: str) -> None:
        """Raise if the service stops container `id` while paused, or without a logged reason."""
        execution, log = self._latest_executions.get((node, id)), self._log
        if self._awaits_resume or self._log.is_paused:
            raise ViolationError(
                f"{id} is stopped by a restored log before an admin resumes it", id
            )
        if execution is None or execution.ended_at is not None:
            return
        # Two logs may each have started the command, and then only one execution is kept.
        is_duplicate = any(other.is_unreported for other in execution.command.executions)
        if not (id in log.stop_reasons or execution.is_abandoned or is_duplicate):
            raise ViolationError(f"{id} is killed as an orphan, though it is healthy", id)

    def check_node_loss(self, node: str, silent_since: Instant, timeout: int, now: Instant) -> None:
        """Raise unless the service has been available for `timeout` since `silent_since`."""
        outage_time = sum(max(0, end - max(start, silent_since)) for start, end in self._outages)
        silence = now - silent_since - outage_time
        if silence + _TOLERANCE < timeout:
            raise ViolationError(
                f"{node} is lost because of a service outage: it sent no heartbeat for only "
                f"{silence / SECOND:g} s while the service was available",
                node,
            )

    def record_commit(self, records: list[Record], now: Instant) -> None:
        for record in records:
            self._track_clock_offset(record, now)
            self._check_expiry(record, now)
            self._apply_event(record.event, now)

    def _track_clock_offset(self, record: Record, now: Instant) -> None:
        """Count a forward clock step across a reboot as an outage: they are indistinguishable."""
        log, event, offset = self._log, record.event, record.at - now
        is_unmeasured = (
            isinstance(event, event_types.ServiceStarted) and not event.is_outage_measured
        )
        if is_unmeasured and (step := offset - log.clock_offset) > 0:
            log.timeouts = {
                id: (start - step, duration) for id, (start, duration) in log.timeouts.items()
            }
        log.clock_offset = offset

    def _apply_event(self, event: event_types.Event, now: Instant) -> None:
        log = self._log
        match event:
            case event_types.ServicePaused():
                self.begin_outage(now)
                self._log.is_paused = True
            case event_types.ServiceResumed():
                self._log.is_paused = self._awaits_resume = False
                self.end_outage(now)
                self._mark_unreported_executions()
            case event_types.ApplicationSubmitted(lease=float() | int() as lease):
                log.lease_durations[event.application] = to_microseconds(lease)
                log.timeouts[event.application] = now, to_microseconds(lease)
            case event_types.ApplicationRenewed() if event.application in log.lease_durations:
                log.timeouts[event.application] = now, log.lease_durations[event.application]
            case event_types.ContainerRequested():
                self._apply_request(event, now)
            case event_types.ContainerAdopted():
                self._apply_adoption(event)
            case event_types.ContainerStarted():
                keys = zip(event.nodes, event.containers, strict=True)
                log.recorded.update(
                    self._latest_executions[key] for key in keys if key in self._latest_executions
                )
            case event_types.ContainerPreempting() | event_types.ContainerStopping():
                reason = getattr(event, "reason", "preempted")
                log.stop_reasons |= dict.fromkeys(event.containers, reason)
                if reason == "preempted":
                    self._preempt_gang_members(event)
            case event_types.ContainerEnded():
                reason = "preempted" if isinstance(event, event_types.ContainerPreempted) else None
                reason = reason or getattr(event, "reason", None) or "lost"
                log.end_reasons |= dict.fromkeys(event.containers, reason)
            case event_types.NodeLost() | event_types.NodeRemoved():
                self._abandon_node(event)
            case _:
                pass

    def _apply_request(self, event: event_types.ContainerRequested, now: Instant) -> None:
        log = self._log
        if self._unreconciled_nodes:
            # A rewound log that reuses an id cannot also record the earlier use of that id.
            for execution in self._executions:
                if execution.id in event.containers and execution.node in self._unreconciled_nodes:
                    execution.is_unreported = True
        for id in event.containers:
            if event.terms.gang_timeout:
                log.timeouts[id] = now, to_microseconds(event.terms.gang_timeout)
            if event.launch is None:
                log.unmeasured.add(event.application)
            else:
                previous = log.commands.get(event.replaces or "")
                log.commands[id] = previous or CommandHistory(id, event.application, event.terms)

    def _apply_adoption(self, event: event_types.ContainerAdopted) -> None:
        for key in zip(event.nodes, event.containers, strict=True):
            if key in self._latest_executions:
                self._log.commands[key[1]] = self._latest_executions[key].command
                self._log.recorded.add(self._latest_executions[key])
            else:
                self._log.unmeasured.add(event.application)

    def _preempt_gang_members(self, event: event_types.NodeBatchEvent) -> None:
        """Mark running members as preempted: one may fail from its peers' exit before SIGTERM."""
        for key in zip(event.nodes, event.containers, strict=True):
            execution = self._latest_executions.get(key)
            if execution and execution.command.options.gang and execution.ended_at is None:
                execution.is_preempted = True

    def _abandon_node(self, event: event_types.NodeLost | event_types.NodeRemoved) -> None:
        if isinstance(event, event_types.NodeRemoved):
            self._removed_nodes.add(event.node)
        for execution in self._executions:
            if execution.node == event.node:
                execution.is_abandoned |= self._log.end_reasons.get(execution.id) == "lost"

    def _mark_unreported_executions(self) -> None:
        """Exempt from the checks the unrecorded executions on nodes that have not reconnected."""
        if not self._unreconciled_nodes:
            return
        for execution in self._executions:
            if execution.node in self._unreconciled_nodes and execution not in self._log.recorded:
                execution.is_unreported = True

    def _check_expiry(self, record: Record, now: Instant) -> None:
        event, rule = record.event, record.cause.kind == "rule" and record.cause.name
        if rule == "max-runtime" and isinstance(event, event_types.ContainerStopping):
            self._log.time_limited.update(event.containers)
        elif rule == "lease" and isinstance(event, event_types.ApplicationStopping):
            self._check_timeout("lease", [event.application], now)
            # Its containers now expire with the lease, regardless of their run time.
            self._log.time_limited -= {
                id
                for id, command in self._log.commands.items()
                if command.application == event.application
            }
        elif rule == "gang-timeout" and isinstance(event, event_types.ContainerReleased):
            self._check_timeout("gang_timeout", event.containers, now)
        elif isinstance(event, event_types.ContainerReleased) and event.reason == "expired":
            self._check_max_runtime(event, now)

    def _check_timeout(self, name: str, ids: list[str], now: Instant) -> None:
        """Raise if the earliest timeout of `ids` has not elapsed, or expires as an outage ends."""
        deadline = min(sum(self._log.timeouts[id]) for id in ids if id in self._log.timeouts)
        if now + _TOLERANCE < deadline:
            raise ViolationError(f"the {name} of {ids[0]} expires early, by true time", ids[0])
        if any(start < deadline <= end == now for start, end in self._outages):
            raise ViolationError(f"the {name} of {ids[0]} expires in the service's outage", ids[0])

    def _check_max_runtime(self, event: event_types.ContainerReleased, now: Instant) -> None:
        for key in zip(event.nodes, event.containers, strict=False):
            execution = self._latest_executions.get(key)
            if execution and execution.started_at is not None and key[1] in self._log.time_limited:
                runtime = (execution.ended_at or now) - execution.started_at
                if runtime + _TOLERANCE < to_microseconds(
                    execution.command.options.max_runtime or 0
                ):
                    raise ViolationError(f"{key[1]} expires before its max_runtime", key[1])

    def check_outcomes(self, usage: Mapping[str, int], live: Collection[str]) -> None:
        """Check the recorded outcomes and usage. Call it after every node has reported.

        `usage` is the usage that the production code computes, in microseconds by application. The
        applications in `live` are skipped, because a running container is billed from its
        allocation until it ends.
        """
        skipped, runtimes = {*live, *self._log.unmeasured}, Counter[str]()
        for execution in self._executions:
            application = execution.command.application
            if execution.is_unreported or execution.node in self._removed_nodes:
                skipped.add(application)
            elif execution.started_at is None:
                runtimes[application] += 0
            elif execution.ended_at is None:
                skipped.add(application)
            else:
                runtimes[application] += execution.ended_at - execution.started_at
                self._check_outcome(execution)
        billed = Counter[str]()
        for application, microseconds in usage.items():
            # An application whose id is already in use is adopted as APPLICATION@NODE.
            billed[application if application in runtimes else application.partition("@")[0]] += (
                microseconds
            )
        applications_with_commands = {
            command.application for command in self._log.commands.values()
        }
        for application in sorted((runtimes.keys() | applications_with_commands) - skipped):
            if abs(billed[application] - runtimes[application]) > _TOLERANCE:
                raise ViolationError(
                    f"{application} is billed {billed[application] / SECOND:g} s, but its nodes "
                    f"ran it for {runtimes[application] / SECOND:g} s",
                    application,
                )

    def _check_outcome(self, execution: Execution) -> None:
        id, log = execution.id, self._log
        if execution.exit_code == 0 and log.commands.get(id) is execution.command:
            # An execution that a restored log had already cancelled is recorded as ID@NODE.
            recorded = log.end_reasons.get(f"{id}@{execution.node}") or log.end_reasons.get(id)
            if recorded != "completed" and log.stop_reasons.get(id) in (None, "expired"):
                raise ViolationError(f"{id} exited with 0, but is recorded as {recorded}", id)


def _copy_state(state: _LogState) -> _LogState:
    return _LogState(*(copy(getattr(state, name)) for name in state.__struct_fields__))

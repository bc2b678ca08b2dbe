"""The agent's side of the recovery protocol. It does no I/O, so simulated agents share it.

`uptime` is always seconds on the node's monotonic clock, and `wall_time` seconds since the epoch.
"""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from ...events.specs import AgentInfo
from ..wire.agent_protocol import (
    ContainerDescriptor,
    ContainerExit,
    ExitAcknowledgment,
    Hello,
    LogHead,
    StartCommand,
    StatusReport,
    StopCommand,
    Welcome,
)
from ..wire.requests import NodeSpec

RETENTION_SECONDS = 30 * 86400
MAX_RETAINED_OUTCOMES = 50_000


class Outcome(Struct, omit_defaults=True, gc=False):
    """How a container ended. Its `end` has no `age`: that is computed for each message."""

    end: ContainerExit
    # The `uptime` of its end. None if that is unknown, or was in an earlier boot.
    end_time: float | None = None
    # The offset that its output reached, if known.
    output_size: int | None = None

    def build_end(self, uptime: float) -> ContainerExit:
        age = None if self.end_time is None else max(0.0, uptime - self.end_time)
        return replace(self.end, age=age)


class RetainedOutcome(Struct, gc=False):
    """An outcome that the service has acknowledged."""

    work: ContainerDescriptor
    outcome: Outcome
    # The acknowledgment's log head. None if the service's release sends none; the outcome is then
    # never recalled.
    log_head: LogHead | None
    wall_time: float


class ProtocolState:
    """Tracks a node's containers and the latest log head, and builds the agent's messages.

    An outcome is retained after the service acknowledges it, so that a service that was restored
    from a backup can recall the outcomes that its log lacks.
    """

    def __init__(
        self, log_head: LogHead | None = None, retained: Iterable[RetainedOutcome] = ()
    ) -> None:
        # These two must survive a restart of the agent. The oldest outcome comes first.
        self.log_head = log_head
        self.retained: OrderedDict[str, RetainedOutcome] = OrderedDict()
        self._add_retained(retained)
        self.running: dict[str, ContainerDescriptor] = {}
        # The outcomes that the service has not acknowledged.
        self.ended: dict[str, tuple[ContainerDescriptor, Outcome]] = {}
        self.accepts_commands = False

    def begin_connection(
        self, inventory: Iterable[ContainerDescriptor], outcomes: Iterable[Outcome]
    ) -> None:
        """Reset to the supervisor's `inventory` of containers and the `outcomes` of ended ones."""
        self.running, self.ended = {work.id: work for work in inventory}, {}
        self.accepts_commands = False
        self.record_outcomes(outcomes)

    def record_outcomes(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if work := self.running.pop(outcome.end.id, None):
                self.ended[work.id] = work, outcome

    def find_outcome(self, id: str) -> Outcome | None:
        if id in self.ended:
            return self.ended[id][1]
        return self.retained[id].outcome if id in self.retained else None

    def build_hello(
        self,
        node: NodeSpec,
        agent_info: AgentInfo,
        uptime: float,
        *,
        problem: str | None = None,
        recall: Welcome | None = None,
    ) -> Hello:
        """Build a `Hello`. `recall` is the `Welcome` that requested it, or None for the first."""
        ended = [
            (retained.work, retained.outcome)
            for id, retained in self.retained.items()
            if recall and _is_recalled(retained, recall)
            if id not in self.running and id not in self.ended
        ]
        ended += self.ended.values()
        return Hello(
            node,
            agent_info,
            running=list(self.running.values()),
            ended=[work for work, _ in ended],
            ends=[outcome.build_end(uptime) for _, outcome in ended],
            log_head=self.log_head,
            problem=problem,
        )

    def build_first_report(self, started: Iterable[str], uptime: float) -> StatusReport:
        """Return the report that follows admission. `started` are the running containers' ids."""
        ends = [outcome.build_end(uptime) for _, outcome in self.ended.values()]
        started_and_ended = [end.id for end in ends if not (end.blame or end.never_started)]
        return StatusReport([*started, *started_and_ended], ends)

    def accept_welcome(self, welcome: Welcome) -> bool:
        """Return whether the node is admitted. If not, `welcome` asks for another `Hello`."""
        if welcome.recall is not None:
            return False
        self.accepts_commands = not welcome.paused
        if self.accepts_commands:
            self.log_head = welcome.log_head or self.log_head
        return True

    def accept_command(self, command: StartCommand | StopCommand | ExitAcknowledgment) -> bool:
        """Record `command` and return whether it is accepted. If so, the caller must execute it."""
        if not self.accepts_commands:
            return False
        if not isinstance(command, StopCommand) and (new := command.log_head):
            old = self.log_head
            if old is None or old.log_id != new.log_id or old.position <= new.position:
                self.log_head = new
        if isinstance(command, StartCommand) and command.work.id not in self.ended:
            self.running.setdefault(command.work.id, command.work)
        return True

    def retain_outcomes(
        self, acknowledgment: ExitAcknowledgment, wall_time: float
    ) -> list[RetainedOutcome]:
        """Retain the outcomes that an accepted `acknowledgment` acknowledges, and return them."""
        acknowledged: list[RetainedOutcome] = []
        for id in acknowledgment.ids:
            if id in self.ended:
                work, outcome = self.ended.pop(id)
            elif id in self.retained and id not in self.running:
                work, outcome = self.retained[id].work, self.retained[id].outcome
            else:
                continue
            acknowledged.append(RetainedOutcome(work, outcome, acknowledgment.log_head, wall_time))
        self._add_retained(acknowledged)
        return acknowledged

    def expire_outcomes(self, wall_time: float) -> None:
        cutoff = wall_time - RETENTION_SECONDS
        for id in [id for id, retained in self.retained.items() if retained.wall_time < cutoff]:
            del self.retained[id]

    def _add_retained(self, outcomes: Iterable[RetainedOutcome]) -> None:
        for retained in outcomes:
            self.retained.pop(retained.work.id, None)
            self.retained[retained.work.id] = retained
            if len(self.retained) > MAX_RETAINED_OUTCOMES:
                self.retained.popitem(last=False)


def build_never_started_outcome(id: str, problem: str, uptime: float) -> Outcome:
    """Return the outcome of a container that the node refuses because it has `problem`."""
    message = f"its node could not start it: {problem}"
    return Outcome(
        ContainerExit(id, message=message, lost=True, runtime=0, never_started=True), uptime, 0
    )


def _is_recalled(retained: RetainedOutcome, welcome: Welcome) -> bool:
    """Return whether the commit that acknowledged `retained` is missing from the service's log."""
    head, positions = retained.log_head, welcome.recall or {}
    if head is None or (welcome.log_head and welcome.log_head.log_id != head.log_id):
        return False
    return head.position > positions.get(head.incarnation, -1)

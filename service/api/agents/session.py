"""The state of one agent's connection: the commands already sent, and those in its outbox."""

import asyncio
from itertools import count
from typing import Protocol

from ....events.units import SECOND, Instant
from ....projections.state.nodes import Node
from ....projections.state.workloads import Container, EvictionNotice
from ...engine.commands.reconciliation import Orphans
from ...scheduling.lifecycle import is_time_limit_order
from ...wire.agent_protocol import (
    AgentCommand,
    AgentMessage,
    Hello,
    LogHead,
    ReadOutputCommand,
    StartCommand,
    StopCommand,
    StopReason,
)
from ...wire.output import OutputExcerpt, OutputOffsets
from .launch_failures import LaunchFailureTracker
from .start_command import GangRankCache, build_start_command

_ORPHAN_GRACE_SECONDS = 15.0
# Seconds that an agent has to answer a `ReadOutputCommand`, in addition to its `wait`.
_READ_TIMEOUT_MARGIN = 20.0


class AgentConnection(Protocol):
    """The transport to an agent. Both methods raise `OSError` once it is disconnected."""

    async def send_message(self, commands: list[AgentCommand], /) -> None: ...

    async def receive_message(self) -> AgentMessage: ...


class AgentSession:
    """Tracks which commands one connected agent has been sent, and queues new ones."""

    def __init__(self, hello: Hello) -> None:
        self.node_id = hello.node.id
        self.instance_id = hello.runner.seat
        self.launch_failures = LaunchFailureTracker()
        # Containers that the agent has and the log lacks. None until reconciliation is committed.
        self.orphans: Orphans | None = None
        # `Welcome.paused` was true, so the agent gets no commands on this connection.
        self.is_paused = False
        # Containers that the agent reported or was told to start, until their exit is acknowledged.
        self.assigned_ids = {descriptor.id for descriptor in (*hello.running, *hello.ended)}
        # By container id: the deadline for which a `StopCommand` was last sent.
        self.stop_deadlines: dict[str, Instant] = {}
        self.outbox: list[AgentCommand] = []
        # Each start command in the outbox that needs an environment, with the environment's key.
        self.pending_environments: list[tuple[StartCommand, str]] = []
        self.wakeup = asyncio.Event()
        # Set when the session is closed.
        self.close_error: Exception | None = None
        self._pending_reads: dict[int, asyncio.Future[list[OutputExcerpt] | None]] = {}
        self._read_ids = count()

    def enqueue_command(self, command: AgentCommand) -> None:
        self.outbox.append(command)
        self.wakeup.set()

    def close(self, error: Exception) -> None:
        self.close_error = self.close_error or error
        self.wakeup.set()
        for read_id in self._pending_reads:
            self.complete_read(read_id, None)

    def enqueue_due_commands(
        self, node: Node, now: Instant, gang_cache: GangRankCache, log_head: LogHead
    ) -> Instant | None:
        """Enqueue the start and stop commands that the durable state of `node` requires.

        Return the next time at which another command may be due, if there is one.
        """
        next_due_at = None
        for id, container in node.containers.items():
            notice, launch = container.eviction_notice, container.request.launch
            if notice is None:
                if launch and id not in self.assigned_ids:
                    self.assigned_ids.add(id)
                    self.enqueue_command(command := build_start_command(container, gang_cache))
                    command.log_head = log_head
                    if launch.environment:
                        self.pending_environments.append((command, launch.environment))
            elif not (notice.reason or id in self.assigned_ids or launch) and notice.deadline > now:
                # Its owner runs the container, and has until the deadline to release it.
                next_due_at = min(next_due_at or notice.deadline, notice.deadline)
            elif self.stop_deadlines.get(id) != notice.deadline:
                self.stop_deadlines[id] = notice.deadline
                # A process gets its full grace period from when its node first receives the stop
                # command, even if an outage delayed that. A repeated command does not extend it.
                grace = (
                    notice.grace_period
                    if id in self.assigned_ids
                    else max(0, notice.deadline - now)
                )
                self.enqueue_command(
                    StopCommand(id, grace / SECOND, _get_stop_reason(container, notice))
                )
        if self.orphans:
            for id in self.orphans.ids_to_stop:
                if id not in self.stop_deadlines:
                    self.stop_deadlines[id] = now
                    self.enqueue_command(StopCommand(id, _ORPHAN_GRACE_SECONDS))
        return next_due_at

    def forget_containers(self, ids: list[str]) -> None:
        assert self.orphans
        for id_set in (self.assigned_ids, self.orphans.ids, self.orphans.ids_to_stop):
            id_set.difference_update(ids)
        for id in ids:
            self.stop_deadlines.pop(id, None)
            self.orphans.running.pop(id, None)

    async def read_output(
        self, offsets: OutputOffsets, wait: float, reader: str | None = None
    ) -> list[OutputExcerpt] | None:
        """Read output from `offsets`, waiting up to `wait` seconds. Return None on no response."""
        read_id = next(self._read_ids)
        self._pending_reads[read_id] = future = asyncio.get_running_loop().create_future()
        self.enqueue_command(ReadOutputCommand(read_id, offsets, wait, reader))
        try:
            excerpts = await asyncio.wait_for(future, wait + _READ_TIMEOUT_MARGIN)
        except TimeoutError:
            return None
        finally:
            del self._pending_reads[read_id]
        # Accept only the requested containers, which are those on this agent's node.
        return excerpts and [excerpt for excerpt in excerpts if excerpt.container in offsets]

    def complete_read(self, read_id: int, excerpts: list[OutputExcerpt] | None) -> None:
        if (future := self._pending_reads.get(read_id)) and not future.done():
            future.set_result(excerpts)


def _get_stop_reason(container: Container, notice: EvictionNotice) -> StopReason:
    if notice.reason is None:
        return "preempted"
    # A node that enforces `max_runtime` ignores "expired", so lease expiry uses another reason.
    if is_time_limit_order(container):
        return "expired"
    # With "failed", this member still fails its gang if a restore loses the other member's failure.
    return "failed" if notice.by else "cancelled"

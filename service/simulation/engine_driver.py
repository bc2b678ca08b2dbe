"""Runs the real engine on a virtual clock, for scenarios, simulations and what-if replays."""

import logging
import sys
from collections.abc import Awaitable, Iterable
from datetime import UTC, datetime
from typing import Any

from ...events.event_types import NodeRegistered
from ...events.records import Record
from ...events.units import Instant, to_instant
from ..common.gc_tuning import GcProfile, configure_gc
from ..engine.clock import VirtualClock
from ..engine.commands.transaction import Command
from ..engine.engine import Engine
from ..scheduling.timers import get_earliest
from ..storage.protocol import Storage
from ..wire.admission_limits import Limits
from ..wire.requests import NodeSpec

# The initial virtual time, unless a trace has a start date.
VIRTUAL_START_TIME = to_instant(datetime(2020, 1, 1, tzinfo=UTC))

_LIMITS = Limits(queued_writes=sys.maxsize)


def tune_process() -> None:
    """Configure logging and garbage collection for a process that only runs simulations."""
    # The engine would log a warning for each snapshot that a scenario corrupts on purpose.
    logging.getLogger("clew").setLevel(logging.ERROR)
    configure_gc(GcProfile.REPLAY, freeze=True)


class EngineDriver:
    """A discrete-event loop: jumps to each due time, and runs the engine there until it is idle.

    A subclass models the environment, by overriding `get_next_action_time`, `run_due_actions` and
    `step_engine`.
    """

    def __init__(self, storage: Storage, start: Instant) -> None:
        self.storage = storage
        self.clock = VirtualClock(start)
        self.engine = Engine(storage, self.clock, _LIMITS)

    async def start_engine(
        self, setup: Iterable[Command[Any]] = (), *, after_outage: bool = True
    ) -> None:
        """Discard the engine and its in-memory state, and recover a new one from the log."""
        self.engine = Engine(self.storage, self.clock, _LIMITS)
        # Process all commands with the same timestamp before scheduling.
        self.engine.max_commands_per_iteration = sys.maxsize
        self.engine.commit_listeners.append(lambda records, _: self.on_commit(records))
        self.attach_engine()
        await self.engine.start(lambda _: setup, after_outage=after_outage)

    def attach_engine(self) -> None:
        """Hook that is called for each new engine, before it starts."""

    def on_commit(self, records: list[Record]) -> None:
        """Hook that is called with each commit's records, when subscribers are notified."""

    def get_next_action_time(self) -> Instant | None:
        """Return the time of the environment's next action, or None if there is none."""
        return None

    def run_due_actions(self) -> None:
        """Run the environment's actions that are due now, before the engine's timers."""

    def step_engine(self) -> Awaitable[object]:
        return self.engine.run_iteration()

    async def run_until_idle(self) -> None:
        while self.engine.has_work and not self.engine.unavailable_reason:
            await self.step_engine()

    async def run_until(self, until: Instant = sys.maxsize) -> None:
        """Process every action and timer that is due at or before `until`."""
        while not self.engine.unavailable_reason:
            due = get_earliest(self.engine.get_next_wake_time(), self.get_next_action_time())
            if due is None or due > until:
                return
            self.clock.advance_to(due)
            self.run_due_actions()
            await self.run_until_idle()


def build_node_spec(node: NodeRegistered) -> NodeSpec:
    """Return the spec whose registration leaves `node` unchanged."""
    return NodeSpec(
        node.node,
        {**node.capacity},
        node.labels,
        node.partition,
        node.taints,
        node.confirms,
        node.heartbeat_timeout,
    )

"""The backend that runs a scenario in virtual time."""

from typing import Any

import msgspec

from ....events.records import Record
from ....events.units import to_microseconds
from ....projections.history.usage_intervals import compute_usage
from ...storage.memory_storage import MemoryStorage
from ...wire.requests import NodeSpec
from ..agents.agent import SimulatedAgent
from ..checker.checker import LogChecker
from ..checker.reference_model import ReferenceModel, ViolationError
from . import state_inspector
from .backend import NodeFault, ObjectKind
from .indexes import check_indexes
from .schema import AgentSpec
from .virtual_service import CrashPredicate, VirtualService


class SimulatedBackend(VirtualService):
    """Completes `Backend` by adding node faults, backups and state checks to `VirtualService`."""

    has_exact_timing = True

    def __init__(
        self, *, small_commits: bool = False, crash_predicate: CrashPredicate | None = None
    ) -> None:
        super().__init__(small_commits=small_commits, crash_predicate=crash_predicate)
        self._backups: dict[str, MemoryStorage] = {}
        self._restore_count = 0
        self._last_checked_state: tuple[object, ...] = ()

    async def step_clock(self, offset: int) -> None:
        self.clock.step_wall_clock(offset)
        await self.advance_time(self._now)

    async def start_agent(self, spec: AgentSpec) -> None:
        node = NodeSpec(**msgspec.structs.asdict(spec), confirms=True)
        self._fleet.agents[spec.id] = SimulatedAgent(node, self._execution_checker, self._now)
        self._fleet.attach_engine(self.engine)
        await self.advance_time(self._now)

    async def inject_node_fault(self, node: str, fault: NodeFault) -> None:
        agent = self._fleet.agents[node]
        match fault:
            case "stall-agent":
                agent.is_running = False
            case "kill-agent":
                agent.kill_agent()
            case "stall-supervisor":
                agent.stall_supervisor(self._now)
            case "kill-supervisor":
                agent.kill_supervisor(self._now)
        await self.advance_time(self._now)

    async def recover_node(self, node: str) -> None:
        self._fleet.agents[node].recover_processes()
        await self.advance_time(self._now)

    async def save_backup(self, name: str) -> int:
        self._backups[name] = MemoryStorage()
        self._backups[name].copy_from(self._memory_storage)
        self._execution_checker.save_backup(name, self._now)
        return self.engine.durable_position

    async def restore_backup(self, name: str, *, is_marked: bool) -> None:
        self._memory_storage.copy_from(self._backups[name])
        self._restore_count += 1
        if is_marked:
            self._memory_storage.mark_restored(f"lab{self._restore_count}")
        self._execution_checker.restore_backup(name, self._fleet.agents, is_marked=is_marked)
        self._unread_commits, self._last_running_at = [], 0

    async def check_outcomes(self, records: list[Record]) -> None:
        agents, cluster = self._fleet.agents.values(), self.engine.cluster
        if agents and self.is_running and all(agent.is_settled for agent in agents):
            live = {container.request.application.id for container in cluster.containers.values()}
            self._execution_checker.check_outcomes(compute_usage(records), live)

    async def set_disk_full(self, is_full: bool) -> None:
        self._is_disk_full = is_full
        if not is_full:
            self.engine.resume_writes()
            await self.advance_time(self.get_time(), frozen=True)

    async def get_object(self, kind: ObjectKind, id: str) -> dict[str, Any] | None:
        return await state_inspector.get_object_view(self.engine, kind, id)

    async def read_new_commits(self) -> list[list[Record]]:
        commits, self._unread_commits = self._unread_commits, []
        return commits

    async def check_state(self, checker: LogChecker) -> None:
        state_key = (self.engine.cluster, checker.position, self.get_time())
        if not self.is_running or state_key == self._last_checked_state:
            return
        if state_key[:2] != self._last_checked_state[:2]:
            state_inspector.compare_with_model(self.engine.cluster, checker.model)
        if not (self.engine.unavailable_reason or self.engine.has_work):
            check_indexes(self.engine.cluster, self.engine.scheduler)
            checker.check_idle_state(self.clock.now())
            self._check_silent_nodes(checker.model)
            # Explaining a request wakes the scheduler, which could mask a missing wake-up in a run
            # without injected crashes.
            if self._crash_predicate:
                state_inspector.check_pending_reasons(self.engine)
            self._last_checked_state = state_key

    def _check_silent_nodes(self, model: ReferenceModel) -> None:
        if model.is_paused:
            return
        for id in sorted(self.silent_nodes & model.nodes.keys()):
            node, since = model.nodes[id], max(self._last_heartbeat_at[id], self._recovered_at)
            timeout = node.spec.heartbeat_timeout
            if timeout and not node.is_lost and since + to_microseconds(timeout) <= self.get_time():
                raise ViolationError(f"{id} is past its heartbeat_timeout, but is not lost", id)

    async def wait_before_retry(self, attempt_count: int) -> bool:
        return False

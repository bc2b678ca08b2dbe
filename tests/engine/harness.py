"""The real engine on an in-memory log, with the calls that an agent and a user make."""

import copy

from clew.events.specs import AgentInfo
from clew.events.units import to_microseconds
from clew.projections import snapshot
from clew.projections.invariants import find_violations
from clew.service.api.agents.start_command import build_start_command
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.clock import VirtualClock
from clew.service.engine.commands.agents import RecordNodeReport
from clew.service.engine.commands.reconciliation import ReconcileNode
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.engine.commands.transaction import Caller
from clew.service.engine.engine import Engine
from clew.service.storage.memory_storage import MemoryStorage
from clew.service.wire.agent_protocol import Hello, LogHead
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import ADMIN, START, create_config_command


class EngineHarness:
    def __init__(self):
        self.storage = MemoryStorage()
        self.clock = VirtualClock(START)
        self.engine = None

    @property
    def cluster(self):
        return self.engine.cluster

    async def start(self, config=BUILT_IN_QUEUE_FILE):
        self.engine = Engine(self.storage, self.clock)
        await self.engine.start(
            lambda cluster: [] if cluster.partitions else [create_config_command(config)]
        )
        await self.run_until_idle()
        return self

    def create_backup(self):
        return copy.deepcopy(self.storage)

    async def restore_backup(self, backup):
        self.storage = backup
        backup.select_incarnation = lambda _: "restored"
        await self.start()

    async def run_until_idle(self):
        """Run until idle, and check that the state is consistent and survives a snapshot."""
        while self.engine.has_work:
            assert await self.engine.run_iteration()
        assert not find_violations(self.cluster)
        recovered, _ = await self.storage.recover_state()
        assert snapshot.encode_snapshot(
            snapshot.decode_snapshot(snapshot.encode_snapshot(recovered))
        ) == snapshot.encode_snapshot(self.cluster)

    async def advance_clock(self, seconds):
        self.clock.advance_by(to_microseconds(seconds))
        await self.run_until_idle()

    async def send_command(self, command, caller=ADMIN):
        reply = self.engine.enqueue_command(command, caller)
        await self.run_until_idle()
        return (await reply)[0]

    async def submit_job(self, id, *, application=None, caller=ADMIN, **fields):
        """Submit an application with one command request, and return its container ids."""
        request = RequestSpec(**{"resources": {"cpu": 1}, "command": ("true",), **fields})
        spec = ApplicationSpec(id, requests=[request], **(application or {}))
        [submission] = await self.send_command(SubmitApplications([spec]), caller)
        return submission.containers

    async def connect_agent(
        self, node="n1", *, cpu=1, running=(), ended=(), timeout=None, **capacity
    ):
        """Reconcile an agent. `ended` has a (workload, exit report) pair for each container."""
        hello = Hello(
            NodeSpec(node, {"cpu": cpu, **capacity}, confirms=True, heartbeat_timeout=timeout),
            AgentInfo(seat=node, journal="journal"),
            list(running),
            [workload for workload, _ in ended],
            [end for _, end in ended],
            LogHead("sim", "sim", 0, b""),
        )
        return await self.send_command(ReconcileNode(hello), Caller(node, "admin", node=node))

    async def send_report(self, *ends, started=(), node="n1", **fields):
        command = RecordNodeReport(node, list(started), list(ends), **fields)
        await self.send_command(command, Caller(node, "node", node=node))

    async def start_container(self, id):
        """Report the start of container `id`, and return the node's record of it."""
        container = self.cluster.containers[id]
        workload = build_start_command(container, {}).work
        await self.send_report(started=[id], node=container.node.id)
        return workload

    def get_live_states(self):
        return [(c.state, c.request.attempt) for c in self.cluster.containers.values()]

    def get_live_ids(self):
        return list(self.cluster.containers)

    def get_outcome(self, application):
        return self.cluster.finished[application].state

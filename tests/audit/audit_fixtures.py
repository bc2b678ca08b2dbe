"""Builds a log by running commands on a virtual clock, and saves it for offline queries."""

import asyncio
from contextlib import contextmanager
from datetime import datetime
from itertools import groupby

import msgspec

from clew.events import event_types
from clew.events.memory_log import MemoryLog
from clew.events.records import encode_commit
from clew.events.units import format_rfc3339, to_instant
from clew.projections import snapshot
from clew.service.audit.offline import OfflineClient
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.command_processor import CommandProcessor
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.engine.commands.transaction import Caller
from clew.service.maintenance.backup import copy_log
from clew.service.wire.admission_limits import Limits
from clew.service.wire.errors import ClewError
from clew.service.wire.requests import ApplicationSpec, NodeSpec, ReleaseSpec
from tests.scheduling.scheduler_harness import ADMIN, SchedulerHarness

HOUR = 3600
TWO_QUEUES = """
partitions:
- name: default
  queues:
  - name: root
    submitacl: "*"
    properties: {{preemption.delay: {delay}, preemption.grace: {grace}}}
    queues:
    - {{name: batch, resources: {{{batch}}}}}
    - {{name: prod, resources: {{guaranteed: {guaranteed}}}}}
"""


def build_two_queue_config(guaranteed="{cpu: 4}", batch="", delay="30s", grace="15s"):
    return TWO_QUEUES.format(guaranteed=guaranteed, batch=batch, delay=delay, grace=grace)


class AuditLogBuilder(SchedulerHarness):
    def __init__(self, config=BUILT_IN_QUEUE_FILE):
        super().__init__(config)

    @property
    def timestamp(self):
        return format_rfc3339(self.now)

    def execute_or_raise(self, command, caller=ADMIN):
        outcome = self.run(command, caller)
        if isinstance(outcome, ClewError):
            raise outcome
        return outcome

    def register_node(self, id, labels=None, **capacity):
        self.execute_or_raise(RegisterNodes([NodeSpec(id, capacity, labels or {})]))

    def submit_application(self, id, *requests, user="ann", groups=(), **fields):
        """Submit an application, and return its container ids."""
        spec = msgspec.convert({"id": id, "requests": requests, **fields}, ApplicationSpec)
        return self.execute_or_raise(SubmitApplications([spec]), Caller(user, groups=groups))[
            0
        ].containers

    def release_containers(self, *ids, exit_code=0):
        self.execute_or_raise(ReleaseContainers(ReleaseSpec([*ids], exit_code)))

    def cancel_application(self, id):
        self.execute_or_raise(CancelWorkload(id))

    def get_live_container_ids(self, application):
        return [*self.cluster.applications[application].containers]

    def advance_to_timestamp(self, time):
        self.advance_time((to_instant(datetime.fromisoformat(time)) - self.now) / 1e6)

    def restart_service(self):
        self.core = CommandProcessor(
            snapshot.decode_snapshot(snapshot.encode_snapshot(self.cluster)), self.now, Limits()
        )
        self.core.record_service_start(event_types.ServiceStarted("test", "0"))
        self.run_until_idle()

    def save_log(self, directory):
        asyncio.run(self._write_log(directory))
        return directory

    async def _write_log(self, directory):
        log = MemoryLog()
        for _, records in groupby(self.records, lambda record: record.at):
            head = await log.read_head()
            await log.append(head, encode_commit([*records], head.hash))
        await copy_log(log, directory)

    @contextmanager
    def open_offline_client(self, directory):
        with OfflineClient(self.save_log(directory / "data")) as client:
            yield client


def build_request(cpu=None, gpu=None, **options):
    """Return a request in JSON form."""
    resources = {"cpu": cpu, "gpu": gpu}
    return {"resources": {name: n for name, n in resources.items() if n}, **options}

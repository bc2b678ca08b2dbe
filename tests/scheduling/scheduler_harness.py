"""The command processor and scheduler with no log, on a clock that the test advances."""

from clew.events import event_types
from clew.events.units import to_microseconds
from clew.projections import snapshot
from clew.projections.state.cluster import Cluster
from clew.service.config.queue_file import parse_queue_file
from clew.service.engine.command_processor import CommandProcessor
from clew.service.engine.commands.config import ApplyConfig
from clew.service.engine.commands.transaction import Caller
from clew.service.wire.admission_limits import Limits
from clew.service.wire.errors import ClewError

ADMIN = Caller("admin", "admin")
START = 1_800_000_000_000_000


def create_config_command(text):
    return ApplyConfig(text, parse_queue_file(text).config)


class SchedulerHarness:
    def __init__(self, config, *, rebuilds_indexes=False):
        """With `rebuilds_indexes`, the state is reloaded from a snapshot before each decision."""
        self.rebuilds_indexes = rebuilds_indexes
        self.records = []
        self.core = CommandProcessor(Cluster(), START, Limits())
        self.core.record_service_start(event_types.ServiceStarted("test", "0"))
        self.run(create_config_command(config))

    @property
    def cluster(self):
        return self.core.cluster

    @property
    def now(self):
        return self.core.emitter.now

    def run(self, command, caller=ADMIN):
        """Execute `command`, schedule until idle, and return the response or the error."""
        try:
            outcome = self.core.execute(command, caller, None, {})
        except ClewError as error:
            outcome = error
        self.run_until_idle()
        return outcome

    def run_until_idle(self):
        for _ in range(1000):
            self.records += self.core.take_uncommitted()[0]
            if self.rebuilds_indexes:
                self._rebuild_from_snapshot()
            if not self.core.run_scheduler(1):
                self.records += self.core.take_uncommitted()[0]
                return
        raise AssertionError("the scheduler is not idle after 1000 steps")

    def advance_time(self, seconds):
        until = self.now + to_microseconds(seconds)
        while self.now < until:
            wake_time = self.core.get_next_wake_time()
            assert wake_time is None or wake_time > self.now
            self.core.emitter.now = min(wake_time or until, until)
            self.run_until_idle()

    def _rebuild_from_snapshot(self):
        cluster = snapshot.decode_snapshot(snapshot.encode_snapshot(self.cluster))
        cluster.finished = self.cluster.finished
        self.core = CommandProcessor(cluster, self.now, Limits())

"""The root of the live state."""

from collections import deque
from collections.abc import Sequence
from typing import get_args

from ...events.event_types import ConfigChanged, TokenCreated
from ...events.queue_config import ClusterConfig
from ...events.records import IdempotencyRecord
from ...events.units import Instant
from ..reducers.clock import ClockState
from ..reducers.corrections import LostWorkloads
from ..resource_vector import ResourceRegistry
from ..summaries import ApplicationSummary, ContainerSummary
from .nodes import Node
from .queues import Partition
from .workloads import Application, Container, EquivalenceClass, LiveState

# An idempotency record, with the timestamp of its write.
IdempotencyEntry = tuple[Instant, IdempotencyRecord]
Summary = ApplicationSummary | ContainerSummary


class Cluster:
    """The in-memory projection of the log up to `position`. `apply_record` advances it."""

    def __init__(self) -> None:
        # The position and timestamp of the last event applied.
        self.position = 0
        self.last_event_at: Instant = 0
        # The timestamp of the previous record. Only reducers read it, so snapshots omit it.
        self.previous_event_at: Instant = 0
        self.clock = ClockState()
        self.incarnation = ""
        # For each earlier incarnation, oldest first, the position up to which this log has it.
        self.past_incarnations: dict[str, int] = {}
        self.paused_at: Instant | None = None
        # The ids of the tokens that existed when the pause began, other than those of nodes.
        self.suspended_tokens: frozenset[str] = frozenset()
        self.config_event = ConfigChanged("", ClusterConfig())
        # The queue file text that `serve --config` last applied.
        self.config_file_text: str | None = None
        self.resource_registry = ResourceRegistry()
        self.partitions: dict[str, Partition] = {}
        self.nodes: dict[str, Node] = {}
        self.drained_nodes: set[Node] = set()
        self.applications: dict[str, Application] = {}
        self.containers: dict[str, Container] = {}
        # The number of live containers by state.
        self.container_counts: dict[str, int] = dict.fromkeys(get_args(LiveState), 0)
        self.equivalence_classes: dict[tuple[object, ...], EquivalenceClass] = {}
        # Keyed by the hash of the secret.
        self.tokens: dict[str, TokenCreated] = {}
        # The last sequence number assigned to each kind of object.
        self.node_sequence = 0
        self.application_sequence = 0
        self.container_sequence = 0
        self.reservation_sequence = 0
        # Finished workloads by id, and idempotency records by key, until history has stored them. A
        # corrected workload is stored as its summary.
        self.finished: dict[str, Application | Container | IdempotencyEntry | Summary] = {}
        # (position, keys added to `finished` at that position), oldest first.
        self._finished_positions: deque[tuple[int, Sequence[str]]] = deque()
        # By id, the position of the latest correction of each summary in `finished`.
        self._correction_positions: dict[str, int] = {}
        self.lost_workloads = LostWorkloads()

    @property
    def log_id(self) -> str:
        """The first incarnation, which identifies the log and all of its copies."""
        return next(iter(self.past_incarnations), self.incarnation)

    def track_finished(self, ids: Sequence[str]) -> None:
        """Record that `ids` were added to `finished` at the current position."""
        self._finished_positions.append((self.position, ids))

    def replace_finished(self, summary: Summary) -> None:
        """Keep a corrected `summary` in `finished` until history reaches the current position."""
        self.finished[summary.id] = summary
        self._correction_positions[summary.id] = self.position
        self.track_finished((summary.id,))

    def prune_finished(self, position: int) -> None:
        """Remove the entries of `finished` that were added at or before `position`."""
        correction_positions = self._correction_positions
        while self._finished_positions and self._finished_positions[0][0] <= position:
            for key in self._finished_positions.popleft()[1]:
                if correction_positions and correction_positions.get(key, 0) > position:
                    continue
                self.finished.pop(key, None)
                if correction_positions:
                    correction_positions.pop(key, None)

    def break_reference_cycles(self) -> None:
        """Let reference counting free the containers. The cyclic GC is several times slower.

        The state is unusable afterwards.
        """
        for container in self.containers.values():
            container.request.members = ()
        for node in self.nodes.values():
            node.containers.clear()
            node.reserved_containers.clear()
        for application in self.applications.values():
            application.containers.clear()
        self.containers.clear()
        self.finished.clear()

    def resolve_quotas(self) -> None:
        """Recompute the stale quotas of every partition. Call it before reading a quota."""
        for partition in self.partitions.values():
            partition.resolve_quotas()

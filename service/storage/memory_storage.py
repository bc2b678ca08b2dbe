"""An in-memory log and history, with no threads or tasks. They survive engine restarts."""

from collections.abc import AsyncIterator, Sequence

from ...events.memory_log import MemoryLog
from ...events.records import GENESIS_HASH, Commit, Head
from ...projections.recovery import StoredSnapshot, load_latest_valid_snapshot, replay_log
from ...projections.reducers.clock import shift_finished
from ...projections.snapshot import encode_snapshot
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Application, Container
from ...projections.summaries import summarize_application, summarize_container
from .protocol import Finished


class MemoryStorage:
    """A `Storage` whose history advances only when `create_checkpoint` is called."""

    def __init__(self, incarnation: str = "sim") -> None:
        self.log = MemoryLog()
        self.projected_position = 0
        # Oldest first.
        self.snapshots: list[StoredSnapshot] = []
        self.is_rewound = False
        self._incarnation = incarnation
        # Whether the log is a restored copy that has yet to record its new incarnation.
        self._is_restored = False
        self._finished: dict[str, Finished] = {}
        self._last_commit = (0, GENESIS_HASH)
        # The clock of the engine's state, and the position of the last step applied to `_finished`.
        self._clock = Cluster().clock
        self._step_position = 0

    async def recover_state(self) -> tuple[Cluster, Head]:
        cluster, hash = await load_latest_valid_snapshot(
            self.log, self._iterate_snapshots_newest_first()
        )
        hash = await replay_log(self.log, cluster, hash, self.projected_position)
        self._last_commit, self._clock = (cluster.position, hash), cluster.clock
        self._apply_clock_step()
        return cluster, await self.log.read_head()

    def select_incarnation(self, cluster: Cluster) -> str:
        if self._incarnation in (*cluster.past_incarnations, cluster.incarnation):
            self._is_restored = False
        return self._incarnation if self._is_restored else cluster.incarnation or self._incarnation

    def copy_from(self, source: "MemoryStorage") -> None:
        """Replace the log and history with those of `source`, as a copy of its files would."""
        self.log.copy_from(source.log)
        self.projected_position, self.snapshots = source.projected_position, source.snapshots.copy()
        self._finished, self._last_commit = source._finished.copy(), source._last_commit
        self._step_position = source._step_position
        self._incarnation, self._is_restored = source._incarnation, source._is_restored

    def mark_restored(self, incarnation: str) -> None:
        """Make the next start use `incarnation`, as `copied_at` in a backup's head row does."""
        self._incarnation, self._is_restored = incarnation, True

    async def find_finished(self, keys: Sequence[str]) -> dict[str, Finished]:
        return {key: self._finished[key] for key in keys if key in self._finished}

    def on_commit(self, commit: Commit) -> None:
        self._last_commit = (commit.last, commit.hash)
        self._apply_clock_step()

    def _apply_clock_step(self) -> None:
        """Apply the latest clock step to the finished work, unless it is already applied.

        No step is missed: a commit has at most one, and `on_commit` or `recover_state` follows each
        commit.
        """
        step = self._clock.last_step
        if step and step.position > self._step_position:
            self._finished = {k: shift_finished(v, step) for k, v in self._finished.items()}
            self._step_position = step.position

    def create_checkpoint(self, cluster: Cluster, snapshot: bool = True) -> None:
        """Copy the finished work of `cluster` into history. All its events must be committed."""
        position, hash = self._last_commit
        assert cluster.position == position, "the state is not that of the last commit"
        for key, finished in cluster.finished.items():
            if isinstance(finished, Container):
                self._finished[key] = summarize_container(finished)
            elif isinstance(finished, Application):
                self._finished[key] = summarize_application(finished)
            else:
                self._finished[key] = finished
        self.projected_position = position
        if snapshot:
            self.snapshots = [*self.snapshots[-1:], (position, hash, encode_snapshot(cluster))]

    def drop_snapshots(self) -> None:
        self.snapshots = []

    def drop_history(self) -> None:
        """Simulate the deletion of history's file while no engine is running."""
        self.projected_position, self._finished, self.snapshots = 0, {}, []

    async def _iterate_snapshots_newest_first(self) -> AsyncIterator[StoredSnapshot]:
        for snapshot in reversed(self.snapshots):
            yield snapshot

"""The engine's storage in a data directory or a PostgreSQL database."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from ...events.database import CorruptDatabaseError
from ...events.log import FencedError, StoreError, read_verified_commits
from ...events.log_reader import read_commit_hash
from ...events.records import Commit, CorruptLogError, Head
from ...events.sql_log import SqlLog
from ...migrations import schema
from ...projections.history.snapshots import load_state
from ...projections.recovery import replay_log
from ...projections.state.cluster import Cluster
from ..common.gc_tuning import suspend_gc
from .corruption import describe_torn_tail, explain_corruption, read_checked_revision
from .history_lookup import HistoryLookup
from .history_manager import CORRUPTION_ERRORS, POLL_INTERVAL
from .incarnation import generate_incarnation
from .leader_election import LeaderElection
from .location import Location
from .locks import InUseError, StoreLock
from .projector_process import ProjectorProcess
from .protocol import Finished
from .query_store import QueryStore
from .query_worker_pool import QueryWorkerPool
from .rewind import RewindDetector
from .schema_version import NewerFormatError, migrate_schema, read_log_revision

logger = logging.getLogger("clew.log")

# Recovery keeps unprojected work in memory, so it waits until history lags by no more events.
_MAX_HISTORY_LAG = 500_000
# Seconds that a query waits for history.
_QUERY_TIMEOUT = 30.0
# Seconds that one call of `recover` waits for the database to confirm a commit in doubt.
_CONFIRMATION_TIMEOUT = 1.0
_STANDBY_POLL_INTERVAL = 0.1


class SqlStorage:
    """The `Storage` of a running service. Create it with `open_storage`."""

    def __init__(
        self, location: Location, incarnation: str | None = None, data: Path | None = None
    ) -> None:
        """`data` is the service's directory, which has the watermark of a PostgreSQL log."""
        self.location = location
        self.log = SqlLog(location.log, location.get_high_watermark())
        self.projected_position = 0
        # Warnings for the operator from the checks at startup.
        self.startup_warnings: list[str] = []
        self.projector = ProjectorProcess(location, self._on_history_progress)
        self.store = QueryStore(
            location,
            history_manager=self.projector,
            worker_pool=QueryWorkerPool(location),
            timeout=_QUERY_TIMEOUT,
        )
        self.lock = StoreLock(location, "serve")
        self._lookup = HistoryLookup(self.store)
        self._rewind_detector = RewindDetector(data) if data and not location.directory else None
        if not location.directory:
            self.store.log.get_head_limit = lambda: self.log.confirmed_head
        self._confirmation: asyncio.Task[Head] | None = None
        self._has_committed = False
        # Whether the recovered log lacks a commit that this service had seen in it.
        self.is_rewound = False
        self._new_incarnation = incarnation or generate_incarnation()
        self._copied_at: int | None = None
        self.election: LeaderElection | None = None
        # The state and commit hash that a standby has replayed to. The next recovery resumes there.
        self._standby_state: tuple[Cluster, bytes] | None = None

    async def check_and_migrate(self) -> None:
        """Check the existing log before any write, then create or upgrade its schema."""
        log = self.location.log
        if isinstance(log, Path) and (torn_tail := describe_torn_tail(log)):
            self.startup_warnings.append(torn_tail)
        revision = await read_checked_revision(self.log, self.location)
        watermark_file = self.location.get_high_watermark()
        if (
            revision
            and watermark_file
            and not watermark_file.read()
            and (await self.log.read_head()).position
        ):
            self.startup_warnings.append(
                f"{watermark_file.path} is missing or unreadable, so truncation cannot be detected"
            )
        for warning in self.startup_warnings:
            logger.warning(warning)
        if revision is None:
            await migrate_schema(self.log.writer, "log")
        # An earlier release may still be the leader on PostgreSQL, so `wait_for_leadership`
        # upgrades that.
        elif self.location.directory:
            await self._upgrade_format()

    async def _has_current_format(self) -> bool:
        return await read_log_revision(self.log.reader) == schema.REVISIONS[-1]

    async def _upgrade_format(self) -> None:
        if await self._has_current_format():
            return
        # An upgrade rebuilds history from every commit, so a corrupt log must keep its format.
        try:
            async for commit in read_verified_commits(self.log):
                commit.decode_records()
        except (CorruptDatabaseError, CorruptLogError) as error:
            raise await explain_corruption(error, self.log, self.location) from None
        logger.warning("upgrading %s to storage format %d", self.location, schema.FORMAT)
        await migrate_schema(self.log.writer, "log")

    async def wait_for_leadership(self, on_standby: Callable[[], object]) -> None:
        """Replay the log as a standby until elected. Call `on_standby` if there is a wait."""
        if self.location.directory:
            return
        election = self.election = LeaderElection(self.location)
        while not election.is_decided:
            await asyncio.sleep(POLL_INTERVAL)
        if not election.has_lease():
            on_standby()
        while not await self._try_to_lead(election):
            await asyncio.sleep(_STANDBY_POLL_INTERVAL)
        await self._upgrade_format()

    async def _try_to_lead(self, election: LeaderElection) -> bool:
        """Return whether this service is the leader. If not, replay the new commits."""
        try:
            if election.has_lease():
                await read_log_revision(self.log.reader)
                # The last leader may have left a commit that a synchronous replica lacks.
                await self.log.confirm_head()
                return election.has_lease()
            if self._standby_state or await self._has_current_format():
                cluster, head = await self.recover_state()
                self._standby_state = (cluster, head.hash)
        except NewerFormatError:
            raise
        except StoreError as error:
            # The election reports an unreachable database.
            if election.has_lease():
                logger.error("the log cannot be taken over: %s", error)
                await asyncio.sleep(1)
        return False

    def has_lease(self) -> bool:
        """Return whether this service may respond: it is the leader, and no commit is in doubt."""
        return self._is_leader() and not self.log.is_in_doubt

    def _is_leader(self) -> bool:
        return self.election is None or self.election.has_lease()

    @property
    def is_history_available(self) -> bool:
        return self._lookup.is_available

    async def recover_state(self) -> tuple[Cluster, Head]:
        if self.log.is_in_doubt:
            await self._confirm_head()
        try:
            with suspend_gc():
                return await self._recover_state()
        except (CorruptDatabaseError, CorruptLogError) as error:
            await self.store.close()
            raise await explain_corruption(error, self.log, self.location) from None

    async def _confirm_head(self) -> None:
        """Raise `StoreError` until a failed append is known to be either durable or absent."""
        # A task, because cancelling the statement would cancel the wait for the replica.
        task = self._confirmation = self._confirmation or asyncio.create_task(
            self.log.confirm_head()
        )
        await asyncio.wait([task], timeout=_CONFIRMATION_TIMEOUT)
        if not task.done():
            raise StoreError(f"{self.location}: waiting for the last commit to be replicated")
        self._confirmation = None
        task.result()

    async def _recover_state(self) -> tuple[Cluster, Head]:
        detector = self._rewind_detector
        if detector and self._has_committed and await detector.is_watermark_missing(self.log):
            # `clew serve` then opens the log again, as it does after losing an election.
            raise FencedError("the database was rewound")
        head = await self.log.read_head()
        self._copied_at = await self.log.read_copied_position()
        standby_state, self._standby_state = self._standby_state, None
        if (
            standby_state
            and await read_commit_hash(self.log, standby_state[0].position) != standby_state[1]
        ):
            standby_state = None
        if standby_state:
            self._on_history_progress(await self.store.read_projected_position())
        cluster, hash = standby_state or await self._load_snapshot(head.position)
        hash = await replay_log(self.log, cluster, hash, self.projected_position)
        cluster.prune_finished(self.projected_position)
        head = await self.log.read_head()
        self.store.live_cluster = cluster
        if detector:
            await detector.check_log(self.log, cluster, hash)
            # A copy or an empty log starts a new incarnation anyway, and has not advanced.
            self.is_rewound = detector.is_rewound and cluster.position not in (0, self._copied_at)
        return cluster, Head(head.epoch, cluster.position, hash)

    async def _load_snapshot(self, position: int) -> tuple[Cluster, bytes]:
        database = self.store.history.database
        try:
            projected_position = await self._wait_for_bounded_lag(position)
            snapshot = await load_state(self.log, database, projected_position)
        except CORRUPTION_ERRORS:
            await self.projector.rebuild_history()
            projected_position = await self._wait_for_bounded_lag(position)
            snapshot = await load_state(self.log, database, projected_position)
        await self._lookup.close_connection()
        self.projected_position = projected_position
        return snapshot

    async def _wait_for_bounded_lag(self, position: int) -> int:
        """Wait until history is within `_MAX_HISTORY_LAG` of `position`; return its progress."""
        while (
            position - (projected_position := await self.store.read_projected_position())
            > _MAX_HISTORY_LAG
        ):
            logger.warning(
                "waiting for history, at position %d of %d", projected_position, position
            )
            # Only the leader projects history.
            await (self.projector.advance_history() if self._is_leader() else asyncio.sleep(1))
        return projected_position

    def select_incarnation(self, cluster: Cluster) -> str:
        if cluster.incarnation and cluster.position != self._copied_at and not self.is_rewound:
            return cluster.incarnation
        return self._new_incarnation

    async def find_finished(self, keys: Sequence[str]) -> dict[str, Finished]:
        return (
            await self._lookup.find_finished(keys, self.projected_position)
            if self.projected_position
            else {}
        )

    def on_commit(self, commit: Commit) -> None:
        self._has_committed = True
        if self._rewind_detector and self.store.live_cluster:
            self._rewind_detector.record_commit(self.store.live_cluster, commit.last, commit.hash)
        self.projector.notify_commit()

    def _on_history_progress(self, position: int) -> None:
        self.projected_position = max(self.projected_position, position)

    async def close(self, catch_up: bool = False) -> None:
        """Close after the engine has stopped. With `catch_up`, first project the whole log."""
        try:
            if catch_up:
                self.store.timeout = None
                await self.store.wait_for_history((await self.log.read_head()).position)
        finally:
            if self.election:
                await self.election.close()
            if self._confirmation:
                self._confirmation.cancel()
                await asyncio.gather(self._confirmation, return_exceptions=True)
            await self._lookup.close()
            await self.store.close()
            await self.projector.close()
            await self.log.close()
            await self.lock.release()


async def open_storage(
    data: Path | None, database: str | None = None, *, incarnation: str | None = None
) -> SqlStorage:
    """Open or create a log for writing. `incarnation` is used if the log needs a new one."""
    storage = SqlStorage(Location.from_options(data, database), incarnation, data and Path(data))
    try:
        # Several services may open one PostgreSQL database: see `wait_for_leadership`.
        if storage.location.directory and not await storage.lock.try_acquire():
            raise InUseError(f"another service is already using {storage.location}")
        await storage.check_and_migrate()
    except BaseException:
        await storage.close()
        raise
    return storage

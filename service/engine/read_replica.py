"""A read replica, which replays the commits that another service appends to the log."""

import asyncio
import logging
from contextlib import suppress

from ...events.event_types import TokenCreated
from ...events.log import StoreError, read_verified_commits
from ...events.records import Head
from ...projections.reducers.dispatch import apply_record
from ...projections.state.cluster import Cluster
from ..scheduling.scheduler import Scheduler
from ..storage.query_store import QueryStore
from ..wire.admission_limits import Limits
from .clock import SystemClock
from .commands.tokens import hash_secret
from .state_reader import READ_ONLY_MESSAGE, StateReader

logger = logging.getLogger("clew.engine")

_POLL_SECONDS = 0.2


class ReadReplica(StateReader):
    """Serves reads and rejects writes. Call `load_state`, then `run` until `close`."""

    def __init__(self, store: QueryStore, limits: Limits) -> None:
        super().__init__(SystemClock(), limits, READ_ONLY_MESSAGE)
        self._store = store
        self._cached_scheduler: tuple[int, Scheduler] | None = None
        self._closed = asyncio.Event()

    @property
    def storage(self) -> QueryStore:
        return self._store

    async def load_state(self, user: str, secret: str) -> None:
        """Load the state at the log's head, and add an in-memory admin token for `user`.

        The extra token, with `secret`, is needed because the log may have no usable token.
        """
        self.head = await self._store.read_head()
        cluster: Cluster = await self._store.load_state_at(self.head.position)
        if await self._store.log.read_copied_position() == self.head.position:
            # The log is a backup, whose tokens may have been revoked since it was taken.
            cluster.tokens.clear()
        hash = hash_secret(secret)
        cluster.tokens[hash] = TokenCreated("read-only", hash, user, "admin")
        self.cluster = cluster
        self._store.live_cluster = cluster
        self._is_state_valid = True

    @property
    def scheduler(self) -> Scheduler:
        """A scheduler for the current position, rebuilt on demand: nothing updates its indexes."""
        cluster = self.cluster
        if self._cached_scheduler is None or self._cached_scheduler[0] != cluster.position:
            self._cached_scheduler = (cluster.position, Scheduler(cluster, cluster.last_event_at))
        return self._cached_scheduler[1]

    def close(self) -> None:
        self._closed.set()

    async def run(self) -> None:
        try:
            while not self._closed.is_set():
                try:
                    await self._replay_new_commits()
                except StoreError as error:
                    logger.error("the log cannot be read: %s", error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closed.wait(), _POLL_SECONDS)
        finally:
            self._is_stopped = True
            self._notify_readers()

    async def _replay_new_commits(self) -> None:
        cluster = self.cluster
        async for commit in read_verified_commits(
            self._store.log, self.head.position, self.head.hash
        ):
            records = commit.decode_records()
            for record in records:
                apply_record(cluster, record)
            # Every query first advances history to the head, so finished workloads can be pruned
            # now.
            cluster.prune_finished(commit.last)
            self.head = Head(self.head.epoch, commit.last, commit.hash)
            for listener in self.commit_listeners:
                listener(records, 0.0)
            self._notify_readers()

"""Recovers the state: loads the latest valid snapshot, then replays the later events."""

import logging
from collections.abc import AsyncIterator

from ..events.log import LogReader, read_verified_commits
from ..events.log_reader import read_commit_hash
from ..events.records import GENESIS_HASH
from .reducers.dispatch import apply_record
from .snapshot import InvalidSnapshotError, decode_snapshot
from .state.cluster import Cluster

logger = logging.getLogger("clew.history")

# (position, hash, encoded state), where the position and hash are those of the last commit
# included.
StoredSnapshot = tuple[int, bytes, bytes]


async def load_latest_valid_snapshot(
    log: LogReader, snapshots: AsyncIterator[StoredSnapshot]
) -> tuple[Cluster, bytes]:
    """Return the first of `snapshots` that decodes and matches `log`, with its commit hash.

    `snapshots` must be ordered newest first. If none is valid, return the empty state.
    """
    async for position, hash, body in snapshots:
        try:
            if await read_commit_hash(log, position) != hash:
                raise InvalidSnapshotError("its commit hash is not in the log")
            cluster = decode_snapshot(body)
            if cluster.position != position:
                raise InvalidSnapshotError(f"its state is at position {cluster.position}")
        except InvalidSnapshotError as error:
            logger.warning("the snapshot at position %d is ignored: %s", position, error)
        else:
            return cluster, hash
    return Cluster(), GENESIS_HASH


async def replay_log(
    log: LogReader, cluster: Cluster, hash: bytes, projected_position: int
) -> bytes:
    """Replay the commits after `cluster.position` into `cluster`, and return the last hash.

    `hash` is that of the commit that ends at `cluster.position`. Workloads that finished at or
    before `projected_position` are pruned, because history already has them.
    """
    async for commit in read_verified_commits(log, cluster.position, hash):
        for record in commit.decode_records():
            apply_record(cluster, record)
        cluster.prune_finished(projected_position)
        hash = commit.hash
    return hash

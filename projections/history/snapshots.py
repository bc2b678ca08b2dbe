"""Loads the state snapshots that are stored in history."""

from collections.abc import AsyncIterator

from sqlalchemy import bindparam, select

from ...events.database import Database
from ...events.log import LogReader
from ..recovery import StoredSnapshot, load_latest_valid_snapshot
from ..state.cluster import Cluster
from .tables import snapshots
from .usage_intervals import UsageRecorder

_LATEST_SNAPSHOT = (
    select(snapshots.c.position, snapshots.c.hash, snapshots.c.body)
    .where(snapshots.c.position <= bindparam("position"))
    .order_by(snapshots.c.position.desc())
    .limit(bindparam("one", 1))
)
_SPLIT_POINTS = select(snapshots.c.cuts).where(snapshots.c.position == bindparam("position"))


async def load_state(log: LogReader, database: Database, position: int) -> tuple[Cluster, bytes]:
    """Return the newest valid snapshot at or before `position`, and the hash of its commit."""
    return await load_latest_valid_snapshot(log, _read_snapshots_newest_first(database, position))


async def load_usage_recorder(
    log: LogReader, database: Database, position: int
) -> tuple[UsageRecorder, bytes]:
    """Like `load_state`, but return a recorder with the snapshot's state and split points."""
    cluster, hash = await load_state(log, database, position)
    rows = (
        await database.fetch_rows(_SPLIT_POINTS, position=cluster.position)
        if cluster.position
        else ()
    )
    return UsageRecorder(cluster, rows[0][0] if rows else None), hash


async def _read_snapshots_newest_first(
    database: Database, position: int
) -> AsyncIterator[StoredSnapshot]:
    while position > 0 and (rows := await database.fetch_rows(_LATEST_SNAPSHOT, position=position)):
        yield rows[0][0], rows[0][1], rows[0][2]
        position = rows[0][0] - 1

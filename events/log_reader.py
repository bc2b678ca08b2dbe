"""Reads the log from any position, whereas `read_verified_commits` needs a known hash."""

from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from .event_types import BatchEvent
from .log import LogReader, read_verified_commits
from .records import GENESIS_HASH, Environment, Head, Record

_PER_CONTAINER_FIELDS = ("containers", "nodes", "devices", "runtimes", "delays")


class Manifest(Struct, frozen=True):
    """A consistent view of everything that a backup of the log needs besides the commits."""

    head: Head
    environments: list[Environment]
    # The position up to which commits are archived.
    archived: int = 0


class UnboundedLogReader:
    """A reader that ignores an untrusted head row.

    `read_verified_commits` then yields every stored commit, and raises after the last one.
    """

    def __init__(self, log: LogReader) -> None:
        self.read_commits = log.read_commits

    async def read_head(self) -> Head:
        return Head(position=2**63 - 1)


async def read_commit_hash(log: LogReader, position: int) -> bytes | None:
    """Return the hash of the commit that ends at `position`, or None if no commit ends there."""
    if position == 0:
        return GENESIS_HASH
    commits = await log.read_commits(position - 1, 1)
    return commits[0].hash if commits and commits[0].last == position else None


async def read_records(
    log: LogReader, after: int = 0, until: int | None = None
) -> AsyncIterator[Record]:
    """Yield the records between `after` and `until`, both exclusive.

    A batch event that spans either bound is sliced.
    """
    if after >= (await log.read_head()).position:
        return
    prefetched = await log.read_commits(after, 1)
    start = min(prefetched[0].first - 1, after) if prefetched else after
    async for commit in read_verified_commits(
        log, start, await read_commit_hash(log, start) or b"", prefetched
    ):
        for record in commit.decode_records(after, until):
            last = record.last_position
            if last > after:
                if until is not None and max(record.position, after + 1) >= until:
                    return
                yield slice_record(record, after + 1, last if until is None else until - 1)
        if until is not None and commit.last + 1 >= until:
            return


def slice_record(record: Record, first: int, last: int) -> Record:
    """Return the part of `record` from position `first` to position `last`, both inclusive."""
    event, start = record.event, max(first - record.position, 0)
    if not isinstance(event, BatchEvent) or (not start and last >= record.last_position):
        return record
    span = slice(start, last - record.position + 1)
    sliced_fields: dict[str, Any] = {
        name: getattr(event, name)[span] for name in _PER_CONTAINER_FIELDS if hasattr(event, name)
    }
    idempotency_record = record.idempotency_record if last >= record.last_position else None
    return Record(
        record.position + start,
        record.at,
        record.cause,
        replace(event, **sliced_fields),
        idempotency_record,
    )

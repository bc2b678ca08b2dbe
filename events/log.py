"""The protocols of the append-only event log, and a reader that verifies its hash chain."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from .records import GENESIS_HASH, Commit, CorruptLogError, Environment, Head, compute_chain_hash


class StoreError(Exception):
    """The store failed. If `append` raises this, the commit may or may not be durable."""


class FencedError(StoreError):
    """Another writer has acquired a later epoch, so this one can no longer append."""


class LogReader(Protocol):
    """Read access to the log."""

    async def read_head(self) -> Head: ...

    async def read_commits(self, after: int, limit: int) -> list[Commit]:
        """Return up to `limit` commits in order, from the one that contains `after + 1`."""
        ...


class Log(LogReader, Protocol):
    """Read and append access to the log. The epoch fences all writers but the latest."""

    async def acquire_epoch(self) -> Head:
        """Increment the epoch, which fences every earlier writer, and return the new head."""
        ...

    async def append(
        self,
        head: Head,
        commit: Commit,
        environments: Sequence[Environment] = (),
        ended_applications: Sequence[str] = (),
    ) -> None:
        """Append `commit` and return once it is synced to disk.

        Raise `FencedError` unless the log's head equals `head`. In the same transaction, store
        `environments` and then delete those that belong to `ended_applications`.
        """
        ...

    async def read_environments(self, keys: Sequence[str]) -> dict[str, dict[str, str]]: ...


async def read_verified_commits(
    log: LogReader,
    after: int = 0,
    previous_hash: bytes = GENESIS_HASH,
    prefetched: Sequence[Commit] = (),
) -> AsyncIterator[Commit]:
    """Yield each commit after position `after`, and verify its position and chain hash.

    `previous_hash` is the hash of the commit that ends at `after`. `prefetched` holds the first
    commits, if the caller has already read them. Raise `CorruptLogError` on a gap or a mismatch.
    """
    # The batch size starts small: many readers need only a few commits, and each may be megabytes
    # long.
    head, limit = await log.read_head(), 1
    while after < head.position:
        commits, prefetched = (
            prefetched or await log.read_commits(after, limit := min(4 * limit, 1024)),
            (),
        )
        if not commits:
            raise CorruptLogError(
                after + 1, f"the commits end here, but the head is at {head.position}"
            )
        for commit in commits:
            if commit.first != after + 1:
                raise CorruptLogError(after + 1, f"the next commit starts at {commit.first}")
            if compute_chain_hash(previous_hash, commit.body) != commit.hash:
                raise CorruptLogError(commit.first, "the commit does not match its hash")
            after, previous_hash = commit.last, commit.hash
            if after == head.position and previous_hash != head.hash:
                raise CorruptLogError(commit.first, "the commit's hash differs from the head's")
            yield commit

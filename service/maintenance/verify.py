"""Checks the log's hash chain, replays it from the start, and compares history with the replay."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import pairwise

from msgspec import Struct

from ...events.database import CorruptDatabaseError, Database
from ...events.event_types import ClockStepped
from ...events.log import StoreError, read_verified_commits
from ...events.records import GENESIS_HASH, Commit, CorruptLogError, Record
from ...projections.history.verifier import (
    HistoryMismatchError,
    HistoryVerifier,
    LogRange,
    split_log,
)
from ...projections.invariants import find_violations
from ...projections.reducers.dispatch import apply_record
from ...projections.state.cluster import Cluster
from ..common.gc_tuning import GcProfile, use_gc_profile
from ..storage.corruption import find_last_valid_position
from ..storage.history_manager import get_file_id
from ..storage.location import HIGH_WATERMARK_FILE
from ..storage.query_store import QueryStore
from ..storage.query_worker_pool import QueryWorkerPool
from ..wire.maintenance import VerificationFault, VerificationReport

# The minimum number of events between invariant checks. It grows with the live state.
_EVENTS_PER_INVARIANT_CHECK = 250_000
# A shorter range does not justify a process, and each process holds the whole live state.
_MIN_EVENTS_PER_RANGE = 200_000
_MAX_RANGES = 8


def replay_commit(cluster: Cluster, commit: Commit, apply_record: Callable[[Record], None]) -> None:
    """Apply `commit` through `apply_record`. Raise unless it validly follows `cluster`."""
    for record in commit.decode_records():
        if record.position != cluster.position + 1:
            raise CorruptLogError(
                cluster.position + 1, f"the record's position is {record.position}"
            )
        step_offset = record.event.offset if isinstance(record.event, ClockStepped) else 0
        if record.at < cluster.last_event_at + step_offset:
            raise CorruptLogError(
                record.position, "the timestamp precedes that of the previous event"
            )
        try:
            apply_record(record)
        except Exception as error:
            problem = f"the event cannot be applied to the preceding state ({error!r})"
            raise CorruptLogError(record.position, problem) from None
    if (cluster.position, cluster.last_event_at) != (commit.last, commit.at):
        raise CorruptLogError(
            commit.first, "the commit's last position or time differs from its events"
        )
    cluster.prune_finished(commit.last)


class _RangeResult(Struct):
    """The result of verifying one range of the log."""

    faults: list[VerificationFault] = []
    # The position and the hash of the last valid commit.
    position: int = 0
    hash: bytes = GENESIS_HASH
    has_known_head: bool = False
    # The commit hashes at the range's first snapshot and, once verified, at its last.
    start_hash: bytes = GENESIS_HASH
    end_hash: bytes | None = None
    snapshot_count: int = 0
    history_position: int = 0


class _RangeVerifier:
    """Replays one range of the log, and collects the faults of the log and of history."""

    def __init__(self, store: QueryStore, log_range: LogRange, known_head: bytes | None) -> None:
        self.result = _RangeResult()
        self._store = store
        self._range = log_range
        self._cluster = Cluster()
        self._known_head = known_head
        # Read before the log, so that a concurrent append cannot put the watermark beyond the head.
        watermark_file = store.location.get_high_watermark()
        self._watermark = watermark_file and watermark_file.read()

    async def run(self, history_verifier: HistoryVerifier | None) -> None:
        try:
            await self._replay_range(history_verifier)
        except CorruptLogError as error:
            self.result.faults.append(VerificationFault(error.position, "log", error.problem))
        except CorruptDatabaseError as error:
            self.result.faults.append(
                VerificationFault(
                    await find_last_valid_position(self._store.log) + 1, "log", str(error)
                )
            )

    async def _replay_range(self, history_verifier: HistoryVerifier | None) -> None:
        result, log_range = self.result, self._range
        if history_verifier:
            self._cluster, result.start_hash = history_verifier.cluster, history_verifier.start_hash
        cluster = self._cluster
        result.position, result.hash = cluster.position, result.start_hash
        next_check, only_apply = (
            cluster.position + _EVENTS_PER_INVARIANT_CHECK,
            partial(apply_record, cluster),
        )
        async for commit in read_verified_commits(self._store.log, result.position, result.hash):
            replay_commit(
                cluster, commit, history_verifier.apply_record if history_verifier else only_apply
            )
            if (
                self._watermark
                and self._watermark[0] == commit.last
                and self._watermark[1] != commit.hash
            ):
                raise CorruptLogError(
                    commit.first, f"{HIGH_WATERMARK_FILE} has a different hash for this commit"
                )
            if commit.last >= next_check:
                self._check_invariants()
                next_check = commit.last + max(
                    _EVENTS_PER_INVARIANT_CHECK, 20 * len(cluster.containers)
                )
            result.position, result.hash = commit.last, commit.hash
            if commit.hash == self._known_head:
                result.has_known_head = True
            if history_verifier and history_verifier.is_due(commit):
                if not await self._compare_history(history_verifier, commit):
                    history_verifier = None
                if log_range.is_passed(commit.last) or (result.faults and log_range != LogRange()):
                    self._check_invariants()
                    return
        self._check_invariants()
        await self._check_end()
        if history_verifier and history_verifier.position > result.position:
            message = f"its position {history_verifier.position} is beyond the end of the log"
            result.faults.append(VerificationFault(result.position + 1, "history", message))

    async def _compare_history(self, history_verifier: HistoryVerifier, commit: Commit) -> bool:
        """Compare history up to `commit`, and return whether the comparison should continue."""
        try:
            await history_verifier.check_commit(commit)
        except HistoryMismatchError as error:
            self.result.faults.append(VerificationFault(error.position, "history", str(error)))
            return False
        if commit.last == self._range.until:
            self.result.end_hash = commit.hash
        return commit.last < history_verifier.position

    def _check_invariants(self) -> None:
        if errors := find_violations(self._cluster):
            raise CorruptLogError(self._cluster.position, f"invariant violated: {errors[0]}")

    async def _check_end(self) -> None:
        position, log = self.result.position, self._store.log
        end, later_commits = position + 1, await log.read_commits(position, 1)
        head = (await log.read_head()).position
        if head < (later_commits[0].last if later_commits else position):
            raise CorruptLogError(head + 1, f"the log has commits after its head position {head}")
        if self._watermark and self._watermark[0] >= end:
            problem = (
                f"the log ends here, but {HIGH_WATERMARK_FILE} shows that it had reached"
                f" position {self._watermark[0]}"
            )
            raise CorruptLogError(end, problem)


async def _verify_range(
    store: QueryStore, log_range: LogRange, known_head: bytes | None, with_history: bool
) -> _RangeResult:
    range_verifier, history_verifier = _RangeVerifier(store, log_range, known_head), None
    async with AsyncExitStack() as stack:
        stack.enter_context(use_gc_profile(GcProfile.REPLAY))
        if with_history and get_file_id(store.location.history) is not None:
            database = Database(store.location.history, "read")
            stack.push_async_callback(database.close)
            try:
                verifier_context = HistoryVerifier.open(store.log, database, log_range)
                history_verifier = await stack.enter_async_context(verifier_context)
            except HistoryMismatchError as error:
                range_verifier.result.faults.append(
                    VerificationFault(error.position, "history", str(error))
                )
        await range_verifier.run(
            history_verifier if history_verifier and history_verifier.position else None
        )
    if history_verifier:
        range_verifier.result.snapshot_count, range_verifier.result.history_position = (
            history_verifier.snapshot_count,
            history_verifier.verified_position,
        )
    return range_verifier.result


async def _verify_in_parallel(
    store: QueryStore, known_head: bytes | None
) -> list[_RangeResult] | None:
    """Verify a long log in parallel ranges. Return None unless all of them are valid.

    Each range starts from a snapshot, which the replay of the previous range verifies.
    """
    with suppress(StoreError, CorruptLogError):
        length = (await store.log.read_head()).position
        count = min(os.cpu_count() or 1, _MAX_RANGES, length // _MIN_EVENTS_PER_RANGE)
        if count < 2 or not await store.read_projected_position():
            return None
        ranges = await split_log(store.history.database, length, count)
        if len(ranges) < 2:
            return None
        pool = QueryWorkerPool(store.location, len(ranges))
        try:
            tasks = (
                pool.run(None, _verify_range, log_range, known_head, True) for log_range in ranges
            )
            results = await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            await pool.close()
        valid_results = [
            result for result in results if isinstance(result, _RangeResult) and not result.faults
        ]
        is_contiguous = all(
            previous.end_hash == following.start_hash
            for previous, following in pairwise(valid_results)
        )
        if is_contiguous and len(valid_results) == len(ranges):
            return valid_results
    return None


async def _run_verification(
    store: QueryStore, known_head: bytes | None, with_history: bool
) -> VerificationReport:
    # Only a sequential replay can determine the first fault, so it follows any parallel failure.
    async with store.parallel_job_lock:
        results = await _verify_in_parallel(store, known_head) if with_history else None
    results = results or [
        await store.run_in_worker(None, _verify_range, LogRange(), known_head, with_history)
    ]
    last = results[-1]
    # Log faults come first, because they also cause history mismatches.
    faults = sorted(last.faults, key=lambda fault: (fault.part != "log", fault.position))
    is_log_valid = not any(fault.part == "log" for fault in faults)
    if (
        is_log_valid
        and known_head not in (None, GENESIS_HASH)
        and not any(result.has_known_head for result in results)
    ):
        problem = "no commit has the expected head hash: the log was rewritten or truncated"
        faults.insert(0, VerificationFault(last.position + 1, "log", problem))
    return VerificationReport(
        ok=not faults,
        position=last.position,
        head=last.hash.hex(),
        first_bad_position=faults[0].position if faults else None,
        faults=faults,
        snapshots=sum(result.snapshot_count for result in results),
        history=last.history_position,
    )


async def verify_store(
    store: QueryStore, known_head: bytes | None = None, rebuild: bool = False
) -> VerificationReport:
    """Verify the log and history. The hash chain must include `known_head`, if it is given.

    `rebuild` rebuilds history first, unless the log is corrupt: history may then have the only copy
    of some events.
    """
    result = await _run_verification(store, known_head, not rebuild)
    if not (rebuild and result.ok):
        return result
    await store.history_manager.rebuild_history()
    while await store.read_projected_position() < result.position:
        await store.history_manager.advance_history()
    return await _run_verification(store, known_head, True)

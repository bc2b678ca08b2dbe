"""Copies the valid prefix of a corrupt log, without modifying the original."""

from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from ...events.database import CorruptDatabaseError
from ...events.log import StoreError, read_verified_commits
from ...events.records import Commit, CorruptLogError, Environment
from ...events.sql_log import SqlLogReader
from ...projections.reducers.dispatch import apply_record
from ...projections.state.cluster import Cluster
from ..storage.corruption import open_tolerant_reader
from ..storage.location import Location
from ..storage.schema_version import read_log_revision
from ..wire.maintenance import CopyResult
from .backup import create_log_copy, parse_location
from .restore import open_without_changes
from .verify import replay_commit


class _ValidPrefix:
    """Reads commits for as long as their hash chain is valid and they can be replayed."""

    def __init__(self) -> None:
        self.error: CorruptLogError | None = None
        self._cluster = Cluster()

    async def read_commits(self, log: SqlLogReader) -> AsyncIterator[Commit]:
        cluster = self._cluster
        try:
            async for commit in read_verified_commits(await open_tolerant_reader(log)):
                replay_commit(cluster, commit, lambda record: apply_record(cluster, record))
                yield commit
        except CorruptLogError as error:
            self.error = error

    def select_live_environments(self, environments: list[Environment]) -> list[Environment]:
        """Return the `environments` of live containers. Others would never be erased."""
        launches = (container.request.launch for container in self._cluster.containers.values())
        keys = {launch.environment for launch in launches if launch}
        return [environment for environment in environments if environment.key in keys]


async def salvage_log(source: Location, target: Path | str) -> CopyResult:
    """Copy the valid prefix of `source` to `target`, and report how many events are lost."""
    destination = parse_location(target)
    if isinstance(source.log, Path) and not source.log.exists():
        raise StoreError(f"there is no log in {source}")
    async with create_log_copy(destination) as copy:
        async with open_without_changes(source, destination) as log:
            with suppress(CorruptDatabaseError):
                if not await read_log_revision(log.reader):
                    raise StoreError(f"there is no log in {source}")
            prefix, environments, archived, head_position = _ValidPrefix(), [], 0, None
            await open_tolerant_reader(log)
            with suppress(StoreError, CorruptLogError, ValueError):
                archived = await log.read_archived_position()
                manifest = await log.read_manifest()
                environments, head_position = manifest.environments, manifest.head.position
            await copy.add_commits(prefix.read_commits(log), 2**62, archived)
        if not copy.head.position:
            raise StoreError(f"nothing can be salvaged: {prefix.error}")
        result = await copy.finish_copy(prefix.select_live_environments(environments))
    if watermark := (watermark_file := source.get_high_watermark()) and watermark_file.read():
        head_position = max(head_position or 0, watermark[0])
    if head_position is None or head_position > result.position:
        lost = (
            f"{head_position - result.position} events are lost"
            if head_position
            else "its head row is unreadable"
        )
        result.damage = f"the log is damaged at position {result.position + 1}; {lost}"
    return result

"""Detects a PostgreSQL log that was rewound, by a restore or a failover to a lagging replica."""

import logging
from contextlib import suppress
from pathlib import Path

from ...events.high_watermark import HighWatermark
from ...events.log import LogReader
from ...events.log_reader import read_commit_hash
from ...projections.state.cluster import Cluster
from ..common.paths import write_private_file

logger = logging.getLogger("clew.log")

DATABASE_WATERMARK_FILE = "database.mark"
INCARNATIONS_FILE = "database.incarnations"


class RewindDetector:
    """Stores a high watermark, the latest commit that this service saw, outside the database.

    The watermark of a stopped service may predate a rewind that another service has already
    handled. The log's incarnation is then missing from the list stored beside the watermark.
    """

    def __init__(self, data_directory: Path) -> None:
        self.is_rewound = False
        self._watermark_file = HighWatermark(data_directory / DATABASE_WATERMARK_FILE)
        self._watermark = self._watermark_file.read()
        self._incarnations_path = data_directory / INCARNATIONS_FILE
        self._incarnations: set[str] = set()
        with suppress(FileNotFoundError):
            self._incarnations.update(self._incarnations_path.read_text(errors="replace").split())

    async def is_watermark_missing(self, log: LogReader) -> bool:
        """Return whether `log` lacks the commit at the watermark."""
        if not self._watermark:
            return False
        position, commit_hash = self._watermark
        return await read_commit_hash(log, position) != commit_hash

    async def check_log(self, log: LogReader, cluster: Cluster, head_hash: bytes) -> None:
        """Set `is_rewound` for `log`, whose state is `cluster`, or else advance the watermark."""
        is_handled = self._incarnations and cluster.incarnation not in {"", *self._incarnations}
        if is_handled or not await self.is_watermark_missing(log):
            self.record_commit(cluster, cluster.position, head_hash)
        elif not self.is_rewound:
            assert self._watermark
            self.is_rewound = True
            logger.warning(
                "the database was rewound or replaced: its log ends at position %d and lacks the"
                " commit at position %d that %s records",
                cluster.position,
                self._watermark[0],
                self._watermark_file.path,
            )

    def record_commit(self, cluster: Cluster, position: int, commit_hash: bytes) -> None:
        """Advance the watermark to a durable commit of the log whose state is `cluster`."""
        self.is_rewound = False
        if not position or self._watermark == (position, commit_hash):
            return
        self._watermark = (position, commit_hash)
        if cluster.incarnation not in self._incarnations:
            self._incarnations = {cluster.incarnation, *cluster.past_incarnations}
            # Writing the watermark below reports a directory that is not writable.
            with suppress(OSError):
                write_private_file(
                    self._incarnations_path, "\n".join(sorted(self._incarnations)) + "\n"
                )
        self._watermark_file.write(position, commit_hash)

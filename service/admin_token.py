"""Issues the operator's admin token for a new log, and for a paused one."""

import asyncio
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..events import event_types
from ..events.records import Record
from ..projections.state.cluster import Cluster
from .common.paths import get_operator_name, write_private_file
from .engine.commands.tokens import IssueAdminToken, authenticate_token, generate_secret
from .engine.engine import OPERATOR, Engine
from .wire.errors import ClewError, InvalidError

logger = logging.getLogger("clew.service")

_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class AdminTokenSource:
    """The source of the secret: `CLEW_ADMIN_TOKEN` if it is set, otherwise the file at `path`."""

    path: Path
    configured_secret: str | None = None

    def is_needed(self, cluster: Cluster) -> bool:
        """Return whether the log has no tokens, or is paused and rejects the operator's token."""
        if cluster.paused_at is None:
            return not cluster.tokens
        with suppress(OSError, ValueError, ClewError):
            secret = self.configured_secret or self.path.read_text().strip()
            return not authenticate_token(cluster, secret, cluster.last_event_at).is_admin
        return True

    def create_command(self) -> IssueAdminToken:
        return IssueAdminToken(get_operator_name(), self.create_secret())

    def create_secret(self) -> str:
        if self.configured_secret:
            if not re.fullmatch(r"[!-~]{1,4096}", self.configured_secret):
                raise InvalidError("CLEW_ADMIN_TOKEN: expected printable ASCII with no spaces")
            return self.configured_secret
        # The file is written before the commit. After a crash between the two, the next start
        # generates a new secret.
        secret = generate_secret()
        try:
            write_private_file(self.path, secret + "\n")
        except OSError as error:
            problem = f"{self.path} cannot be written ({error.strerror})"
            raise InvalidError(f"{problem}: give a token in CLEW_ADMIN_TOKEN instead") from None
        return secret


async def issue_token_on_pause(engine: Engine, source: AdminTokenSource) -> None:
    """Until cancelled, issue an admin token whenever an agent's report pauses the service."""
    has_paused = asyncio.Event()

    def handle_commit(records: list[Record], _: float) -> None:
        if engine.cluster.paused_at is not None and any(
            type(record.event) is event_types.ServicePaused for record in records
        ):
            has_paused.set()

    engine.commit_listeners.append(handle_commit)
    while await has_paused.wait():
        has_paused.clear()
        logger.error(
            "an agent reported a commit that is missing from this log: paused until `clew resume`"
        )
        while source.is_needed(engine.cluster):
            try:
                await engine.enqueue_command(source.create_command(), OPERATOR)
            except ClewError as error:
                logger.error("no admin token could be issued: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

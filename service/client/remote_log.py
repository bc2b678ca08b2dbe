"""Reads a service's log over HTTP, which requires an admin token."""

from msgspec.msgpack import decode

from ...events.log_reader import Manifest
from ...events.records import Commit, Head
from .session import Session, build_path


class RemoteLog:
    """A log reader for a running service, used as the source of a backup or a replay."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._manifest: Manifest | None = None

    async def read_manifest(self) -> Manifest:
        """Return the manifest, which is fetched once and then cached."""
        if self._manifest is None:
            body = await self._session.fetch_body("GET", build_path("log", "manifest"))
            self._manifest = decode(body, type=Manifest)
        return self._manifest

    async def read_head(self) -> Head:
        return (await self.read_manifest()).head

    async def read_commits(self, after: int, limit: int) -> list[Commit]:
        body = await self._session.fetch_body("GET", build_path("log", "commits"), {"after": after})
        return decode(body, type=list[Commit])[:limit]

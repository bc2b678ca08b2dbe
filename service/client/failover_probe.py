"""Probes `/healthz` to choose among several addresses."""

from collections.abc import Sequence

import msgspec

from ..wire.responses import HealthStatus
from .transport import Transport, TransportError


class FailoverProbe:
    """Finds which of `urls` is the leader, and detects a failover during a pending request."""

    def __init__(self, urls: Sequence[str], transport: Transport) -> None:
        """`transport` should have a short timeout."""
        self.transport = transport
        self._urls = urls

    async def check_failover(self, unresponsive_url: str) -> None:
        """Raise `TransportError` if `unresponsive_url` is down and another URL is the leader."""
        # Two addresses may be the same service.
        leader_url = await self.find_unpaused_url(excluded_url=unresponsive_url)
        if leader_url and not await self.get_health(unresponsive_url):
            raise TransportError(f"it does not respond, and {leader_url} is the leader")

    async def find_unpaused_url(self, excluded_url: str) -> str | None:
        for url in self._urls:
            if url != excluded_url and (health := await self.get_health(url)) and not health.paused:
                return url
        return None

    async def get_health(self, url: str) -> HealthStatus | None:
        """Return the health of the service at `url`, or None unless it is the leader."""
        try:
            async with self.transport.open("GET", url, "/healthz", {}, None) as response:
                body = await response.read()
                return (
                    msgspec.json.decode(body, type=HealthStatus) if response.status == 200 else None
                )
        except (TransportError, msgspec.DecodeError):
            return None

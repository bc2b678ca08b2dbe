"""`Client` and `AsyncClient`, which inherit the same methods from `_BaseClient`."""

from pathlib import Path
from typing import Self

from .credentials import Addresses, find_login
from .failover_probe import FailoverProbe
from .method_descriptors import AsyncMode, BlockingMode, run_blocking
from .methods.audit import AuditMethods
from .methods.cluster import ClusterMethods, NodeMethods, TokenMethods
from .methods.container_logs import OutputMethods
from .methods.maintenance import MaintenanceMethods
from .methods.workloads import ApplicationMethods, ContainerMethods, EventMethods
from .session import Session
from .transport import PROBE_INTERVAL, BlockingTransport, Transport


class _BaseClient(
    ClusterMethods,
    NodeMethods,
    TokenMethods,
    ApplicationMethods,
    ContainerMethods,
    EventMethods,
    OutputMethods,
    AuditMethods,
    MaintenanceMethods,
):
    """Combines the method groups, and creates the session that they use."""

    _failover_probe: FailoverProbe | None = None

    def __init__(
        self,
        url: Addresses | None = None,
        token: str | None = None,
        *,
        ca: str | Path | None = None,
        retry_for: float = 30,
        timeout: float = 60,
    ) -> None:
        """Create a client. An omitted `url`, `token` or `ca` is resolved as for the command line.

        A call is retried for `retry_for` seconds while the service is unavailable or busy. One
        attempt fails after `timeout` seconds without receiving data.
        """
        login = find_login(url, token, ca)
        if len(login.urls) > 1:
            self._failover_probe = FailoverProbe(
                login.urls, self._create_transport(login.ca, PROBE_INTERVAL)
            )
        self.session = Session(
            login, self._create_transport(login.ca, timeout), retry_for, self._failover_probe
        )

    @property
    def position(self) -> int:
        """The log position of the latest response."""
        return self.session.position

    def _create_transport(self, ca: str | None, timeout: float) -> Transport:
        raise NotImplementedError

    async def _close(self) -> None:
        await self.session.transport.close()
        if self._failover_probe:
            await self._failover_probe.transport.close()


class Client(_BaseClient, BlockingMode):
    """The blocking client. Threads may share one."""

    def _create_transport(self, ca: str | None, timeout: float) -> Transport:
        failover_probe = self._failover_probe
        return BlockingTransport(
            ca,
            timeout,
            failover_probe and (lambda url: run_blocking(failover_probe.check_failover(url))),
        )

    def close(self) -> None:
        run_blocking(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient, AsyncMode):
    """The client for asyncio. Tasks may share one."""

    def _create_transport(self, ca: str | None, timeout: float) -> Transport:
        # Imported lazily: importing aiohttp takes longer than the time budget of a CLI command.
        from .async_transport import AsyncTransport

        return AsyncTransport(
            ca, timeout, self._failover_probe and self._failover_probe.check_failover
        )

    async def close(self) -> None:
        await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

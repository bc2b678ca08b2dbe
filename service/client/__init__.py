"""The typed client: `from clew.service.client import Client, AsyncClient`.

`clients` assembles both from the groups in `methods`. Each method is written once, as a coroutine,
and `method_descriptors` adapts it to the blocking client. Methods call `session`, which handles
retries, pagination and failover (with `failover_probe`) over `transport` or `async_transport`.
`credentials` resolves the URLs and the token, and `remote_log` reads the service's log for backups
and replays.
"""

from ..wire.errors import (
    BusyError,
    ClewError,
    ConflictError,
    ForbiddenError,
    GoneError,
    InvalidError,
    NotFoundError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from ..wire.requests import AdoptionSpec, ApplicationSpec, NodeSpec, RequestSpec, Submission
from ..wire.responses import ApplicationInfo, ClusterInfo, ContainerInfo, NodeInfo, QueueInfo
from .clients import AsyncClient, Client

__all__ = [
    "AdoptionSpec",
    "ApplicationInfo",
    "ApplicationSpec",
    "AsyncClient",
    "BusyError",
    "ClewError",
    "Client",
    "ClusterInfo",
    "ConflictError",
    "ContainerInfo",
    "ForbiddenError",
    "GoneError",
    "InvalidError",
    "NodeInfo",
    "NodeSpec",
    "NotFoundError",
    "QueueInfo",
    "RequestSpec",
    "Submission",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
]

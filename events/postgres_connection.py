"""Opens an asyncpg connection with libpq's parameters, which asyncpg implements only in part."""

import random
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from .log import StoreError
from .postgres_url import PostgresUrl, format_endpoint

_DEFAULT_CONNECT_TIMEOUT = 5
_COMMAND_TIMEOUT = 30

# TCP socket options by parameter. A platform may lack some; libpq ignores those too.
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
# asyncpg would send these to the server as settings. They are handled here, or have no effect.
_CLIENT_PARAMETERS = (
    *_TCP_OPTIONS,
    *("keepalives", "connect_timeout", "load_balance_hosts", "target_session_attrs"),
    *("channel_binding", "fallback_application_name", "client_encoding"),
    *("gssencmode", "gssdelegation", "sslcertmode", "sslcompression", "sslsni"),
)


async def connect_postgres(url: PostgresUrl, *, cancel_on_timeout: bool) -> Any:
    """Connect to the first suitable host of `url`. Each host has its own `connect_timeout`."""
    import asyncpg

    timeout = int(url.parameters.get("connect_timeout", _DEFAULT_CONNECT_TIMEOUT))
    query = urlencode(_get_driver_parameters(url.parameters))
    failures: dict[str, str] = {}
    for endpoint, session_attribute in _list_attempts(url):
        try:
            connection = await asyncpg.connect(
                f"postgresql://{endpoint}?{query}",
                target_session_attrs=session_attribute,
                timeout=timeout if timeout > 0 else None,  # pyright: ignore[reportArgumentType]
                command_timeout=_COMMAND_TIMEOUT if cancel_on_timeout else None,
            )
        except TimeoutError:
            failures[endpoint] = f"no connection within connect_timeout={timeout} s"
        except (
            OSError,
            asyncpg.CannotConnectNowError,
            asyncpg.ConnectionDoesNotExistError,
            asyncpg.TargetServerAttributeNotMatched,
        ) as error:
            failures[endpoint] = str(error)
        else:
            # asyncpg has no public accessor for its socket.
            _set_tcp_options(connection._transport.get_extra_info("socket"), url.parameters)
            return connection
    problem = "; ".join(
        f"{endpoint}: {failure}" if len(failures) > 1 else failure
        for endpoint, failure in failures.items()
    )
    if url.parameters.get("channel_binding") == "require":
        problem += " (channel_binding=require is enforced as sslmode=verify-full)"
    raise StoreError(f"{url}: {problem}")


def _list_attempts(url: PostgresUrl) -> list[tuple[str, str | None]]:
    """Return (endpoint, target_session_attrs) pairs in the order in which they are tried."""
    endpoints = [format_endpoint(host, port) for host, port in url.endpoints]
    if url.parameters.get("load_balance_hosts") == "random":
        random.shuffle(endpoints)
    # With libpq's default, `any`, connections to several hosts could end up on a replica.
    attribute = url.parameters.get(
        "target_session_attrs", "primary" if len(endpoints) > 1 else None
    )
    attributes = ("standby", "any") if attribute == "prefer-standby" else (attribute,)
    return [(endpoint, attribute) for attribute in attributes for endpoint in endpoints]


def _get_driver_parameters(parameters: Mapping[str, str]) -> dict[str, str]:
    result = {name: value for name, value in parameters.items() if name not in _CLIENT_PARAMETERS}
    result.setdefault("application_name", parameters.get("fallback_application_name", "clew"))
    if parameters.get("channel_binding") == "require":
        # asyncpg lacks SCRAM channel binding. Verifying the certificate prevents the same attack.
        result["sslmode"] = "verify-full"
        result.setdefault("sslrootcert", "system")
    if result.get("sslrootcert") == "system":
        paths = ssl.get_default_verify_paths()
        result["sslrootcert"] = paths.cafile or paths.openssl_cafile
        result.setdefault("sslmode", "verify-full")
    return result


def _set_tcp_options(connection_socket: socket.socket, parameters: Mapping[str, str]) -> None:
    if connection_socket.family == socket.AF_UNIX:
        return
    use_keepalives = int(parameters.get("keepalives", 1)) != 0
    connection_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, use_keepalives)
    for name, option in _TCP_OPTIONS.items():
        if (value := int(parameters.get(name, 0))) > 0:
            with suppress(AttributeError):
                connection_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

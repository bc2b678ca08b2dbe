"""Parses a PostgreSQL connection URL as libpq does."""

import re
from urllib.parse import quote, unquote

from msgspec import Struct

from .log import StoreError

_HOST = r"(?:\[[^\]/@]+\]|[^\[\]:,/?@]*)(?::\d*)?"
_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://"
    # Lazy, because a query parameter may contain "@" and a password may contain "/" or "?".
    r"(?:(?P<user>[^:/@]*)(?::(?P<password>[^@]*))?@)??"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)"
    r"(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?"
)
_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::(\d*))?")

_INTEGER_PARAMETERS = (
    *("connect_timeout", "tcp_user_timeout"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
)
_ENUM_PARAMETERS = {
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable", "random"),
    "sslcertmode": ("allow",),
}
# Each restricts which server is trusted, so ignoring it would weaken the connection.
_UNSUPPORTED_PARAMETERS = ("require_auth", "requirepeer", "sslcrldir")


class PostgresUrl(Struct, frozen=True):
    # (host, port) pairs, in the order in which they are tried. An empty string is the default.
    endpoints: tuple[tuple[str, str], ...]
    # All other connection parameters, by libpq's names.
    parameters: dict[str, str]

    def __str__(self) -> str:
        """Return the URL without its password or its query, which may contain a secret."""
        user = self.parameters.get("user")
        hosts = ",".join(format_endpoint(host, port) for host, port in self.endpoints)
        credentials = f"{user}@" if user else ""
        return f"postgresql://{credentials}{hosts}/{self.parameters.get('dbname', '')}"

    __repr__ = __str__


def format_endpoint(host: str, port: str) -> str:
    """Return `host` and `port` as they appear in a URL."""
    host = f"[{host}]" if ":" in host else quote(host, safe="")
    return f"{host}:{port}" if port else host


def parse_postgres_url(text: str) -> PostgresUrl:
    """Raise `StoreError`, naming the parameter, unless `text` is a usable URL."""
    match = _URL.fullmatch(text)
    if not match:
        raise StoreError("the database URL must have the form postgresql://USER@HOST:PORT/NAME")
    hosts, ports = zip(*map(_split_endpoint, match["hosts"].split(",")), strict=True)
    parameters = {"host": ",".join(hosts), "port": ",".join(ports)}
    for name in ("user", "password", "dbname"):
        if match[name]:
            parameters[name] = unquote(match[name])
    for pair in filter(None, (match["query"] or "").split("&")):
        name, separator, value = map(unquote, pair.partition("="))
        if not separator:
            raise StoreError("the database URL has a query parameter with no '='")
        _validate_parameter(name, value)
        parameters[name] = value
    host = parameters.pop("host")
    return PostgresUrl(
        _pair_endpoints(parameters.pop("hostaddr", "") or host, parameters.pop("port")), parameters
    )


def _split_endpoint(text: str) -> tuple[str, str]:
    match = _HOST_AND_PORT.fullmatch(text)
    assert match
    return unquote(match[1]), match[2] or ""


def _pair_endpoints(host_list: str, port_list: str) -> tuple[tuple[str, str], ...]:
    hosts, ports = host_list.split(","), port_list.split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise StoreError(f"the database URL has {len(ports)} ports for {len(hosts)} hosts")
    for port in filter(None, ports):
        if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16):
            raise StoreError(f"the database URL has port={port!r}: expected 1 to 65535")
    return tuple(zip(hosts, ports, strict=True))


def _validate_parameter(name: str, value: str) -> None:
    if name in _INTEGER_PARAMETERS and not re.fullmatch(r"-?[0-9]{1,9}", value):
        raise StoreError(f"the database URL has {name}={value!r}: expected an integer")
    if value not in _ENUM_PARAMETERS.get(name, (value,)):
        supported = ", ".join(_ENUM_PARAMETERS[name])
        raise StoreError(f"the database URL has {name}={value!r}: the driver supports {supported}")
    if name in _UNSUPPORTED_PARAMETERS:
        raise StoreError(
            f"the database URL has {name}, which the driver does not support:"
            " use sslmode=verify-full to authenticate the server"
        )

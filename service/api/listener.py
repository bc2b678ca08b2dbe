"""The listening socket. A non-loopback address requires TLS or `--behind-proxy`."""

import ipaddress
import os
import re
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from ..wire.errors import InvalidError, UnavailableError

BACKLOG = 4096


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    tls: ssl.SSLContext | None
    # The URL for a client on this machine.
    url: str


def open_listener(
    address: str, certificate: Path | None, key: Path | None, behind_proxy: bool
) -> Listener:
    """Bind `address`, which is HOST:PORT. IPv4 is preferred if HOST has both kinds of address."""
    host, _, port = address.rpartition(":")
    if not (host and re.fullmatch("[0-9]{1,5}", port) and int(port) <= 65535):
        raise InvalidError(f"--listen: expected HOST:PORT, such as 127.0.0.1:7420, got {address!r}")
    tls = _create_tls_context(certificate, key) if certificate else None
    try:
        address_infos = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidError(f"--listen: cannot find the address of {host}: {error}") from None
    family, *_, socket_address = min(address_infos, key=lambda entry: entry[0] != socket.AF_INET)
    ip = ipaddress.ip_address(socket_address[0])
    if not (ip.is_loopback or tls or behind_proxy):
        raise InvalidError(
            f"--listen: {host} is not loopback, so tokens would be sent unencrypted: "
            "give --tls-cert and --tls-key, or --behind-proxy if a proxy provides TLS"
        )
    try:
        server_socket = socket.create_server(socket_address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise UnavailableError(f"cannot listen on {address}: {cause}") from None
    if ip.is_unspecified:
        host = socket.gethostname() if tls else "127.0.0.1" if ip.version == 4 else "[::1]"
    return Listener(
        server_socket,
        tls,
        f"{'https' if tls else 'http'}://{host}:{server_socket.getsockname()[1]}",
    )


def _create_tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without `password`, OpenSSL would block on a prompt for an encrypted key.
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise InvalidError(
            f"--tls-cert {certificate} and --tls-key {key} are not a PEM certificate and its "
            "unencrypted key"
        ) from None
    except OSError as error:
        raise InvalidError(f"cannot read {certificate} or {key}: {error.strerror}") from None
    return context

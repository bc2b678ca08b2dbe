"""A non-loopback address requires TLS or a proxy. A stub makes every test bind to loopback."""

import socket

import pytest

from clew.service.api.listener import open_listener
from clew.service.wire.errors import InvalidError


@pytest.fixture
def requested_hosts(monkeypatch):
    addresses = []
    with socket.create_server(("127.0.0.1", 0)) as loopback_socket:

        def create_server(address, **_):
            addresses.append(address[0])
            return loopback_socket

        monkeypatch.setattr(socket, "create_server", create_server)
        yield addresses


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1"])
def test_non_loopback_address_requires_tls_or_proxy(requested_hosts, host):
    with pytest.raises(InvalidError, match="give --tls-cert and --tls-key, or --behind-proxy"):
        open_listener(f"{host}:7420", None, None, behind_proxy=False)
    assert requested_hosts == []

    open_listener(f"{host}:7420", None, None, behind_proxy=True)
    assert requested_hosts == [host.strip("[]")]


@pytest.mark.parametrize("host", ["127.0.0.2", "[::1]", "localhost"])
def test_loopback_address_requires_no_tls_or_proxy(requested_hosts, host):
    assert open_listener(f"{host}:0", None, None, behind_proxy=False).url.startswith(
        f"http://{host}:"
    )


@pytest.mark.parametrize(
    "address", ["7420", "localhost:", "localhost:65536", "[::1]:0000000099999"]
)
def test_address_requires_host_and_port(requested_hosts, address):
    with pytest.raises(InvalidError, match="expected HOST:PORT"):
        open_listener(address, None, None, behind_proxy=False)

"""`KubeClient` against a mock server on loopback, including malformed responses."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from clew.service.kubernetes.credentials import CredentialProvider
from clew.service.kubernetes.kube_client import KubeClient, KubernetesError
from clew.service.kubernetes.kubeconfig import KubeconfigCluster, KubeconfigUser
from clew.service.wire.errors import InvalidError

OK = b"HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\nok"
OK_THEN_CLOSE = OK.replace(b"Content", b"Connection: close\r\nContent")
CHUNKED = b"HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\n\r\n"


@asynccontextmanager
async def serve_responses(*responses, proxied=False):
    """Yield a client, and the request lines per connection. The server closes after `responses`."""
    remaining, connections = list(responses), []

    async def start_service(reader, writer):
        connections.append(lines := [])
        try:
            while remaining and not reader.at_eof():
                lines.append((await reader.readuntil(b"{}")).splitlines()[0].decode())
                writer.write(remaining.pop(0))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(start_service, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        cluster = KubeconfigCluster(f"{url}/base/", proxy_url=url if proxied else None)
        async with KubeClient(CredentialProvider(cluster, KubeconfigUser())) as kube_client:
            yield kube_client, connections


async def test_connection_is_reused_until_the_server_closes_it():
    responses = (OK, CHUNKED, b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK_THEN_CLOSE, OK)
    async with serve_responses(*responses) as (kube_client, connections):
        assert [await kube_client.send_request("POST", "/x", {}) for _ in responses] == [b"ok"] * 4
    assert connections == [["POST /base/x HTTP/1.1"] * 3, ["POST /base/x HTTP/1.1"]]


@pytest.mark.parametrize("response", [b"", OK[:-1], b"SSH-2.0\r\n"])
async def test_malformed_response_leaves_the_outcome_unknown(response):
    async with serve_responses(response) as (kube_client, _):
        with pytest.raises(KubernetesError, match="cannot reach") as failure:
            await kube_client.send_request("POST", "/x", {})
    assert failure.value.is_outcome_unknown


async def test_throttled_post_is_retried():
    async with serve_responses(OK.replace(b"201", b"429"), OK) as (kube_client, _):
        assert await kube_client.send_request("POST", "/x", {}) == b"ok"


async def test_request_goes_through_proxy_url():
    async with serve_responses(OK, proxied=True) as (kube_client, connections):
        await kube_client.send_request("POST", "/x", {})
    assert connections == [[f"POST {kube_client.server}/x HTTP/1.1"]]


@pytest.mark.parametrize("server", ["host", "https://[::1", "https://h:99999", "https://a:b@h"])
def test_invalid_server_url_is_rejected(server):
    with pytest.raises(InvalidError, match="not an address"):
        CredentialProvider(KubeconfigCluster(server), KubeconfigUser())

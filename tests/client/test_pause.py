"""A paused service, as the clients, `/healthz` and the metrics show it."""

import socket

import pytest

from clew.service.client import AsyncClient, Client, UnavailableError
from tests.support.service import ServiceProcess


@pytest.fixture(scope="module")
def user_token(shared_service):
    return shared_service.create_token("ann")


@pytest.fixture(scope="module")
def paused_service(shared_service, user_token):
    """A restored copy of `shared_service`, which keeps running beside it."""
    shared_service.create_client().submit(
        {"id": "waiting", "requests": [{"resources": {"cpu": 1}}]}
    )
    with ServiceProcess(
        shared_service.directory / "copy", data=shared_service.create_backup()
    ) as service:
        yield service


def test_health_and_cluster_report_the_pause(shared_service, paused_service):
    for service, is_paused in ((shared_service, False), (paused_service, True)):
        assert service.send_request("GET", "/healthz", token="").json["paused"] is is_paused
        cluster = service.create_client().cluster()
        assert (cluster.paused, cluster.paused_at is not None) == (is_paused, is_paused)


def test_suspended_token_scrapes_only_the_public_gauges(paused_service, user_token):
    lines = (
        paused_service.send_request("GET", "/metrics", token=user_token).body.decode().splitlines()
    )
    samples = [line for line in lines if not line.startswith("#")]
    assert samples == ["clew_leader 1.0", "clew_paused 1.0"]
    assert paused_service.send_request("GET", "/metrics", token="unknown").status == 401
    assert b"clew_applications 1.0" in paused_service.send_request("GET", "/metrics").body


def test_client_warns_once_and_then_raises_the_pause(paused_service, user_token, caplog):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        urls = [paused_service.url, f"http://127.0.0.1:{closed_socket.getsockname()[1]}"]
        with (
            Client(urls, user_token, retry_for=0.3) as client,
            pytest.raises(UnavailableError) as raised,
        ):
            client.cluster()

    assert raised.value.code == "paused"
    assert paused_service.url in raised.value.detail
    assert ["clew resume" in message for message in caplog.messages] == [True]


async def test_clients_prefer_the_unpaused_address(shared_service, paused_service, user_token):
    urls = [paused_service.url, shared_service.url]
    # The admin's token works on both services.
    for token in (shared_service.token, user_token):
        with Client(urls, token, retry_for=0) as client:
            assert not client.cluster().paused
        async with AsyncClient(urls, token, retry_for=0) as async_client:
            assert not (await async_client.cluster()).paused


async def test_resume_returns_what_was_reviewed(
    shared_service, paused_service, user_token, start_service
):
    service = start_service(data=shared_service.create_backup())
    review = service.create_client().resume_review()
    assert [application.id for application in review.applications] == ["waiting"]
    assert "ann" in [token.user for token in review.tokens]

    async with service.create_async_client() as admin:
        assert await admin.resume() == review

    assert not service.create_client(user_token).cluster().paused

"""Both clients against a real service, and through a proxy that drops responses."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from time import monotonic

import psutil
import pytest

from clew.service.client import (
    ApplicationSpec,
    Client,
    ConflictError,
    ForbiddenError,
    InvalidError,
    NodeSpec,
    NotFoundError,
    RequestSpec,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from tests.support.service import wait_until

PENDING_APPLICATION = {"requests": [{"resources": {"cpu": 1}, "node": "absent"}]}


@contextmanager
def connect_through_proxy(service, *faults):
    """Yield a client that uses a proxy to `service`, and the arrival times of its requests.

    Each of `faults` applies to one request: "lost" forwards it and drops the response, and an HTTP
    status is returned without forwarding it.
    """
    faults, arrival_times = list(faults), []

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            arrival_times.append(monotonic())
            fault = faults.pop(0) if faults else None
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if isinstance(fault, int):
                status, body = fault, b""
            else:
                reply = service.send_request(
                    self.command, self.path, body, headers=dict(self.headers)
                )
                status, body = reply.status, reply.body
            if fault != "lost":
                self.send_response_only(status)
                self.send_header("Retry-After", "1" if status == 429 else "0")
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = do_DELETE = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with Client(f"http://127.0.0.1:{server.server_port}", service.token) as client:
                yield client, arrival_times
        finally:
            server.shutdown()


@pytest.fixture
def closed_address():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def test_blocking_client_accepts_specs_and_returns_typed_replies(shared_service):
    client = shared_service.create_client()
    client.register_node(NodeSpec("typed", {"cpu": 2}))
    spec = ApplicationSpec(requests=[RequestSpec({"cpu": "500m"}, node="typed")])
    assert client.dry_run(spec).would_start

    submitted = client.submit(spec)
    [id] = submitted.containers
    wait_until(lambda: client.container(id).node)
    client.start(id)
    assert client.node("typed").allocated == {"cpu": 0.5}
    client.release([id], exit_code=0)

    assert client.application(submitted.id).state == "succeeded"
    assert [*client.events(application=submitted.id)][-1]["position"] == client.position


async def test_async_client_has_the_same_methods_and_reconnects_after_a_restart(shared_service):
    async with shared_service.create_async_client() as client:
        first, types = (
            await client.submit(PENDING_APPLICATION),
            ("application.submitted", "application.ended"),
        )
        async with aclosing(client.follow(after=client.position, type=types)) as events:
            await client.cancel(first.id)
            assert (await anext(events))["state"] == "cancelled"
            shared_service.kill_and_restart()
            second = await client.submit(PENDING_APPLICATION)
            assert (await anext(events))["application"] == second.id

        assert [c.id async for c in client.containers(application=second.id)] == second.containers
        with pytest.raises(NotFoundError, match="no node a-node"):
            await client.node("a-node")
        with pytest.raises(TooLargeError, match="32 MiB"):
            await client.apply_config(b" " * (2**25 + 1))


def test_lists_paginate_automatically(shared_service):
    client = shared_service.create_client()
    submission = client.submit({"requests": [{"resources": {"cpu": 64}, "count": 2100}]})

    assert [c.id for c in client.containers(application=submission.id)] == submission.containers
    assert [
        c.id for c in client.containers(application=submission.id, limit=1001)
    ] == submission.containers[:1001]
    client.cancel(submission.id)


def test_error_responses_raise_typed_errors(shared_service):
    client = shared_service.create_client()
    client.submit(PENDING_APPLICATION | {"id": "taken"})
    for error, detail, action in (
        (InvalidError, "colour: unknown field", lambda: client.submit({"colour": "red"})),
        (InvalidError, "id: expected", lambda: client.node("a/../b?c")),
        (InvalidError, "printable ASCII", lambda: client.submit(PENDING_APPLICATION, key="a\nb")),
        (ConflictError, "another body", lambda: client.submit({"id": "taken"})),
        (TooLargeError, "32 MiB", lambda: client.apply_config(b" " * (2**25 + 1))),
        (UnauthorizedError, "not known", shared_service.create_client("wrong").whoami),
        (
            ForbiddenError,
            "admin",
            shared_service.create_client(shared_service.create_token("u")).create_token,
        ),
    ):
        with pytest.raises(error, match=detail):
            action()


def test_write_is_idempotent_when_its_response_is_lost(shared_service):
    with connect_through_proxy(shared_service, "lost", 502, "lost") as (client, arrival_times):
        submitted = client.submit(PENDING_APPLICATION | {"user": "unlucky"})

        assert len(arrival_times) == 4
        assert [app.id for app in client.applications(user="unlucky")] == [submitted.id]


def test_a_token_whose_secret_is_lost_is_replaced(shared_service):
    with connect_through_proxy(shared_service, "lost") as (client, _):
        issued = client.create_token("twice")

        assert [token.id for token in client.tokens() if token.user == "twice"] == [issued.id]
    assert shared_service.create_client(issued.token).whoami().user == "twice"


def test_retry_after_header_delays_the_retry(shared_service):
    with connect_through_proxy(shared_service, 429) as (client, arrival_times):
        client.cluster()

    [(rejected_at, retried_at)] = pairwise(arrival_times)
    assert retried_at - rejected_at >= 1


def test_client_fails_over_or_raises_unavailable(shared_service, closed_address):
    with Client(
        f"{closed_address}, {shared_service.url}/", "clew_test-admin", retry_for=0
    ) as failover_client:
        assert failover_client.whoami().role == "admin"
    with (
        Client(closed_address, "any", retry_for=0.05) as client,
        pytest.raises(UnavailableError, match=f"cannot reach {closed_address}"),
    ):
        client.cluster()


def test_submit_all_accepts_a_generator(shared_service):
    assert (
        len(shared_service.create_client().submit_all(PENDING_APPLICATION for _ in range(3))) == 3
    )


def test_string_argument_is_one_group_name(shared_service):
    issued = shared_service.create_client().create_token("member", groups="staff")

    assert shared_service.create_client(issued.token).whoami().groups == ("staff",)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_does_not_reuse_inherited_connections(shared_service):
    def count_connections():
        return len(psutil.Process().net_connections())

    client = shared_service.create_client()
    client.whoami()
    if not (child := os.fork()):
        opened = 0
        try:
            inherited = count_connections()
            client.whoami()
            opened = count_connections() - inherited
        finally:
            os._exit(opened)

    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_threads_share_a_client(shared_service):
    client = shared_service.create_client()
    ids = [f"thread-{number}" for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        assert [
            *threads.map(lambda id: client.submit(PENDING_APPLICATION | {"id": id}).id, ids)
        ] == ids

"""Each limit accepts its value, rejects one more, and does not let one user block the others."""

import gzip
import json
import select
import socket
from contextlib import ExitStack

import pytest

from clew.service.wire.quantities import MAX_AMOUNT
from tests.robustness.fuzz_fixtures import ACCOUNT, QUEUES, generate_read_requests
from tests.support.service import TIMEOUT, ServiceProcess, wait_until

LIMITS = {
    "body_bytes": 200_000,
    "body_values": 3000,
    "config_bytes": 3000,
    "queues": 20,
    "queue_depth": 5,
    "containers_per_call": 100,
    "live_text_bytes": 50_000,
    "resource_names": 8,
    "labels": 10,
    "gang_shapes": 4,
    "devices": 16,
    "streams": 6,
}
DRY_RUN, CONFIG = "POST /v1/applications?dry_run=true", "PUT /v1/config?dry_run=true"
NODES = "POST /v1/nodes"


@pytest.fixture(scope="module")
def limited_service(tmp_path_factory):
    limits = ",".join(f"{name}={value}" for name, value in LIMITS.items())
    with ServiceProcess(tmp_path_factory.mktemp("service"), "--limit", limits) as service:
        yield service


def build_submission(**request):
    return {"requests": [{"resources": {"cpu": 1}, **request}]}


def build_mapping(count, value="v"):
    return {f"k{number}": value for number in range(count)}


def build_key_list(count):
    return [{"key": key} for key in build_mapping(count)]


def build_queue_file(*queues):
    return {"partitions": [{"queues": queues}]}


def build_nested_queues(depth):
    return {"name": "q", "queues": [build_nested_queues(depth - 1)] if depth > 1 else []}


def build_gang(requirement_count):
    return {
        "requests": [{"resources": {"cpu": n + 1}, "gang": "g"} for n in range(requirement_count)]
    }


# The limit's name, a route, and a function that builds a body of a given size.
BOUNDARY_CASES = {
    "spaces": ("body_bytes", DRY_RUN, b"[]".ljust),
    "values": ("body_values", DRY_RUN, lambda n: build_submission(command=["x"] * (n - 5))),
    "comments": ("config_bytes", CONFIG, lambda n: QUEUES.encode().ljust(n, b"#")),
    "queues": (
        "queues",
        CONFIG,
        lambda n: build_queue_file(*({"name": key} for key in build_mapping(n))),
    ),
    "levels": ("queue_depth", CONFIG, lambda n: build_queue_file(build_nested_queues(n))),
    "a count": ("containers_per_call", DRY_RUN, lambda n: build_submission(count=n)),
    "applications": ("containers_per_call", DRY_RUN, lambda n: [{}] * n),
    "requests": (
        "containers_per_call",
        DRY_RUN,
        lambda n: {"requests": build_submission()["requests"] * n},
    ),
    "resources of a queue": (
        "resource_names",
        CONFIG,
        lambda n: build_queue_file({"name": "q", "resources": {"max": build_mapping(n, 1)}}),
    ),
    "tags": ("labels", DRY_RUN, lambda n: {"tags": build_mapping(n)}),
    "ports": ("labels", DRY_RUN, lambda n: build_submission(ports=list(range(1, n + 1)))),
    "requests with ports": ("labels", DRY_RUN, lambda n: [build_submission(ports=[80])] * n),
    "selectors": ("labels", DRY_RUN, lambda n: build_submission(node_selector=build_mapping(n))),
    "affinities": (
        "labels",
        DRY_RUN,
        lambda n: build_submission(node_affinity=[build_key_list(n)]),
    ),
    "tolerations": ("labels", DRY_RUN, lambda n: build_submission(tolerations=build_key_list(n))),
    "labels": ("labels", NODES, lambda n: {"id": "a", "capacity": {}, "labels": build_mapping(n)}),
    "taints": ("labels", NODES, lambda n: {"id": "b", "capacity": {}, "taints": build_key_list(n)}),
    "groups": (
        "labels",
        "POST /v1/tokens",
        lambda n: {"user": "u", "groups": list(build_mapping(n))},
    ),
    "shapes": ("gang_shapes", DRY_RUN, build_gang),
    "GPUs": ("devices", NODES, lambda n: {"id": "c", "capacity": {"gpu": n}}),
}


@pytest.mark.parametrize(("name", "route", "body"), BOUNDARY_CASES.values(), ids=BOUNDARY_CASES)
def test_limit_accepts_its_value_and_rejects_one_more(limited_service, name, route, body):
    limit, token = LIMITS[name], limited_service.create_token("alice") if route == DRY_RUN else None

    accepted, rejected = (
        limited_service.send_request(*route.split(), body(n), token=token)
        for n in (limit, limit + 1)
    )

    assert accepted.status == 200, accepted.body
    assert rejected.status in (413, 422)
    assert "limit" in rejected.json["detail"]
    assert str(limit) in rejected.json["detail"]


def test_commas_and_brackets_in_text_are_not_values(limited_service):
    command = ['\\",[{' * 2000, "\\", "," * 4000]

    assert (
        limited_service.send_request(*DRY_RUN.split(), build_submission(command=command)).status
        == 200
    )


def test_too_many_ids_are_rejected_before_validation(limited_service):
    response = limited_service.send_request(
        "POST", "/v1/containers/release", {"ids": ["not an id"] * 101}
    )

    assert (response.status, response.json["detail"]) == (
        413,
        "the body: the limit is 100 items per request",
    )


@pytest.mark.parametrize("route", ["POST /v1/tickets/redeem", "GET /healthz"])
def test_unauthenticated_body_has_small_limit(limited_service, route):
    compressed = gzip.compress(json.dumps({"ticket": "x"}).ljust(100_000).encode())

    response = limited_service.send_request(
        *route.split(), compressed, token="", headers={"Content-Encoding": "gzip"}
    )

    assert response.status == 413


def open_request(stack, service, token, line, length=0, body=b""):
    """Send a request whose connection stays open until `stack` is closed."""
    connection = socket.create_connection(("127.0.0.1", service.port), TIMEOUT)
    head = (
        f"{line} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}"
    )
    stack.enter_context(connection).sendall(f"{head}\r\n\r\n".encode() + body)
    return connection


def test_incomplete_bodies_are_limited_per_user(limited_service):
    alice, bob, max_bytes = (
        limited_service.create_token("alice"),
        limited_service.create_token("bob"),
        LIMITS["body_bytes"],
    )

    def get_status(token, size=max_bytes):
        return limited_service.send_request(*DRY_RUN.split(), b"[]".ljust(size), token=token).status

    with ExitStack() as stack:
        stalled = [
            open_request(stack, limited_service, alice, DRY_RUN, max_bytes, b" " * (max_bytes - 1))
            for _ in range(4)
        ]
        readable, _, _ = select.select(stalled, [], [], TIMEOUT)
        assert readable[0].recv(12).endswith(b"429")
        assert (get_status(bob), get_status(alice, 1000)) == (200, 200)
    wait_until(lambda: get_status(alice) == 200)
    assert [get_status(alice) for _ in range(4)] == [200] * 4


def test_streams_are_limited_per_user(limited_service):
    alice, bob = limited_service.create_token("alice"), limited_service.create_token("bob")

    with ExitStack() as stack:
        streams = [
            open_request(stack, limited_service, alice, "GET /v1/events/stream") for _ in range(6)
        ]
        statuses = sorted(stream.recv(12)[9:] for stream in streams)
        assert statuses == [b"200"] * 3 + [b"429"] * 3
        assert (
            limited_service.send_request("GET", "/v1/events/stream?limit=1", token=bob).status
            == 200
        )


LONG_TEXT = "x" * 4000
LARGE_SUBMISSIONS = {
    "a command": build_submission(count=10, command=[LONG_TEXT]),
    "a selector": build_submission(count=10, node_selector={"k": [LONG_TEXT]}),
    "an affinity": build_submission(
        count=10, node_affinity=[[{"key": "k", "values": [LONG_TEXT]}]]
    ),
    "a toleration": build_submission(count=10, tolerations=[{"key": LONG_TEXT}]),
    "tags": {"tags": build_mapping(5, LONG_TEXT), "keep_open": True},
}


@pytest.mark.parametrize("body", LARGE_SUBMISSIONS.values(), ids=LARGE_SUBMISSIONS)
def test_one_users_live_text_is_bounded(limited_service, body, request):
    user, other = (
        limited_service.create_token(request.node.name),
        limited_service.create_token("modest"),
    )

    def submit_application(token=user):
        return limited_service.send_request("POST", "/v1/applications", body, token=token)

    first, second, third = submit_application(), submit_application(), submit_application()
    assert (first.status, second.status, third.status) == (200, 200, 429)
    assert "50000 bytes" in third.json["detail"]
    assert limited_service.send_request(*DRY_RUN.split(), body, token=other).status == 200
    limited_service.create_client().cancel(first.json["id"])
    assert (submit_application().status, submit_application().status) == (200, 429)


def test_text_is_counted_in_later_requests_and_after_a_restart(start_service):
    service = start_service("--limit", "live_text_bytes=50k")
    alice = service.create_token("alice")
    service.create_client(alice).submit(
        {"id": "a", "tags": build_mapping(5, LONG_TEXT), **LARGE_SUBMISSIONS["a command"]}
    )

    def add_request(**request):
        body = {"resources": {"cpu": 1}, "command": ["x"], **request}
        return service.send_request("POST", "/v1/applications/a/requests", body, token=alice).status

    assert add_request(count=30, env={"A": LONG_TEXT}) == 413
    service.kill_and_restart()
    assert [
        add_request(count=5, command=[LONG_TEXT]),
        add_request(count=5, command=[LONG_TEXT]),
        add_request(),
    ] == [200, 429, 200]


@pytest.fixture(scope="module")
def large_service(tmp_path_factory):
    with ServiceProcess(tmp_path_factory.mktemp("service"), "--limit", "queues=300") as service:
        yield service


def test_oversized_command_is_rejected_for_admin_too(large_service):
    def get_status(variables):
        body = build_submission(command=["x"], env=build_mapping(variables, "v" * 100_000))
        return large_service.send_request(*DRY_RUN.split(), body).status

    assert (get_status(20), get_status(21)) == (200, 413)


def test_dynamic_queues_are_limited_per_user(large_service):
    large_service.create_client().apply_config(QUEUES)
    alice, bob = large_service.create_token("alice"), large_service.create_token("bob")

    def create_queues(token, numbers):
        body = [{"queue": f"root.homes.q{n}", "keep_open": True} for n in numbers]
        return large_service.send_request("POST", "/v1/applications", body, token=token).status

    assert [
        create_queues(alice, range(150)),
        create_queues(alice, [150]),
        create_queues(alice, [0]),
    ] == [200, 429, 200]
    assert create_queues(bob, [150]) == 200


def test_totals_of_the_largest_amounts_can_be_read(service):
    """The sum of 2,048 such amounts overflows 64 bits."""
    admin, largest = service.create_client(), {"cpu": MAX_AMOUNT, "memory": MAX_AMOUNT}
    admin.apply_config(QUEUES)
    admin.register_nodes([{"id": id, "capacity": largest} for id in build_mapping(2100)])
    for queue, gang in (("default", None), ("default", "g"), ("lab", None)):
        admin.submit(
            {
                "user": ACCOUNT,
                "queue": queue,
                **build_submission(resources=largest, count=2100, gang=gang),
            }
        )
    wait_until(lambda: admin.cluster().containers["allocated"] == 2100)

    assert admin.cluster().pending["cpu"] == 4200 * MAX_AMOUNT
    for method, target, body in generate_read_requests(service):
        assert service.send_request(method, target, body).status < 500, target

"""Invalid input gets a problem document that names its cause, and appends no event."""

import gzip
import socket

import pytest

from tests.support.service import ServiceProcess


@pytest.fixture(scope="module")
def limited_service(tmp_path_factory):
    limits = "body_bytes=64Ki,config_bytes=2k,live_containers=50"
    with ServiceProcess(tmp_path_factory.mktemp("service"), "--limit", limits) as service:
        yield service


def build_submission(**request):
    return {"requests": [{"resources": {"cpu": 1}, **request}]}


SUBMIT, NODES, CONFIG = "POST /v1/applications", "POST /v1/nodes", "PUT /v1/config"
CASES = {
    "malformed JSON": (SUBMIT, b'{\n"id": }', 422, "line 2, column 7"),
    "no body": (SUBMIT, b"", 422, "not JSON"),
    "not UTF-8": (SUBMIT, b'{"name": "\xff"}', 422, "not JSON"),
    "a lone surrogate": (SUBMIT, b'{"name": "\\ud800"}', 422, "not JSON"),
    "deep nesting": (SUBMIT, b"[" * 30_000, 422, "not JSON"),
    "not a number": (SUBMIT, b'{"lease": NaN}', 422, "lease: the number nan is out of range"),
    "not an object": (SUBMIT, b"7", 422, "the body: expected an object or an array"),
    "an unknown field": (SUBMIT, {"qeue": "a"}, 422, "qeue: unknown field (did you mean queue?)"),
    "one further in": (
        SUBMIT,
        [{}, build_submission(cuont=2)],
        422,
        "[1].requests[0].cuont: unknown",
    ),
    "a missing field": (NODES, {"id": "n"}, 422, "capacity: this field is required"),
    "a bad id": (SUBMIT, {"id": "a b"}, 422, "id: expected 1 to 253 letters, digits and ._:@-"),
    "dots alone": (NODES, {"id": "..", "capacity": {}}, 422, "id: expected 1 to 253"),
    "a control in a name": (SUBMIT, {"queue": "a\n"}, 422, "queue: expected one line"),
    "a bad key": (SUBMIT, {"tags": {"ok": "", "\0": ""}}, 422, "tags: bad key: expected one line"),
    "a NUL in a value": (SUBMIT, {"tags": {"k": "\0"}}, 422, "tags.k: expected text with no NUL"),
    "a wrong type in a map": (
        SUBMIT,
        build_submission(resources={"cpu": 1, "gpu": True}),
        422,
        "requests[0].resources.gpu: expected a number or text, got true or false",
    ),
    "a negative amount": (
        SUBMIT,
        build_submission(resources={"cpu": -1}),
        422,
        "resources.cpu: '-1' is neg",
    ),
    "a huge amount": (NODES, {"id": "n", "capacity": {"cpu": 1e30}}, 422, "capacity.cpu"),
    "a huge integer": (NODES, {"id": "n", "capacity": {"cpu": 10**400}}, 422, "capacity.cpu"),
    "a count of none": (
        SUBMIT,
        build_submission(count=0),
        422,
        "count: expected a whole number of at least 1",
    ),
    "a bad choice": (
        "POST /v1/tokens",
        {"role": "god"},
        422,
        "role: 'god' is not one of user, aud",
    ),
    "too many at once": (SUBMIT, build_submission(count=200_001), 413, "200000 containers"),
    "too many live": (SUBMIT, build_submission(count=51), 429, "50 live containers"),
    "too many tags": (SUBMIT, {"tags": dict.fromkeys(range(257), "")}, 413, "tags: the limit"),
    "an oversized body": (SUBMIT, b" " * (2**16 + 1), 413, "65536 bytes"),
    "malformed YAML": (CONFIG, b"partitions:\n  - [\n", 422, "line 3"),
    "an unknown YAML key": (CONFIG, b"partitions:\n  - nmae: x\n", 422, "line 2"),
    "an oversized queue file": (CONFIG, b"#" * 2001, 413, "2000 bytes"),
    "a field where none is taken": ("POST /v1/nodes/n/drain", {"now": 1}, 422, "now: unknown"),
    "an unknown parameter": ("GET /v1/containers?sate=x", None, 422, "did you mean state?"),
    "one where none is taken": ("GET /v1/cluster?at=3", None, 422, "'at' is not a query"),
    "a mistyped dry run": (SUBMIT + "?dryrun=true", {}, 422, "did you mean dry_run?"),
    "a bad switch": (SUBMIT + "?dry_run=maybe", {}, 422, "dry_run: expected true or false"),
    "a limit too high": ("GET /v1/nodes?limit=10001", None, 422, "limit: expected a whole number"),
    "a repeated parameter": (
        "GET /v1/nodes?limit=1&limit=2",
        None,
        422,
        "limit: it is given twice",
    ),
    "a bad state": ("GET /v1/containers?state=gone", None, 422, "state: 'gone' is not one of"),
    "a bad cursor": ("GET /v1/containers?cursor=x", None, 422, "cursor"),
    "a bad time": (
        "GET /v1/events?since=01/02/2026",
        None,
        422,
        "since: '01/02/2026' is ambiguous",
    ),
    "a bad event type": ("GET /v1/events?type=node.lots", None, 422, "did you mean node.lost?"),
    "a bad device": ("PUT /v1/nodes/n/devices/x", {"healthy": True}, 422, "index: expected"),
    "bytes in a path": ("GET /v1/containers/%ff%00", None, 422, "id: expected"),
    "an unknown id": ("GET /v1/applications/nobody", None, 404, "no application nobody"),
    "an unknown route": ("GET /v1/nothing", None, 404, "/v1/nothing"),
    "a wrong method": ("PATCH /v1/nodes", None, 405, "allows GET, POST"),
}


@pytest.mark.parametrize(("route", "body", "status", "detail"), CASES.values(), ids=CASES)
def test_invalid_request_gets_problem_document_and_appends_nothing(
    limited_service, route, body, status, detail
):
    before = limited_service.send_request("GET", "/healthz").json["position"]

    response = limited_service.send_request(*route.split(), body)

    assert (response.status, response.json["status"]) == (status, status), response.body
    assert detail in response.json["detail"]
    assert response.headers["Content-Type"] == "application/problem+json"
    assert ("Retry-After" in response.headers) == (status == 429)
    assert int(response.headers["Clew-Position"]) == response.json["position"] == before
    assert limited_service.send_request("GET", "/v1/cluster").json["position"] == before


def test_body_limit_applies_after_decompression(limited_service):
    def send(body):
        return limited_service.send_request(
            "POST", "/v1/nodes", body, headers={"Content-Encoding": "gzip"}
        ).status

    assert send(gzip.compress(b"[]".ljust(2**16))) == 200
    assert send(gzip.compress(b"[]".ljust(2**16 + 1))) == 413
    assert send(b"not gzip") in (400, 422)


def test_array_with_too_many_items_is_rejected(service):
    response = service.send_request("POST", "/v1/applications", [{}] * 200_001)

    assert (response.status, "200000 items" in response.json["detail"]) == (413, True)


def test_byte_order_mark_is_ignored(limited_service):
    assert limited_service.send_request("POST", "/v1/nodes", b"\xef\xbb\xbf[]").status == 200


@pytest.mark.parametrize("head", [b"nonsense", b"GET /" + b"x" * 70_000 + b" HTTP/1.1"], ids=len)
def test_malformed_http_gets_problem_document(limited_service, head):
    with socket.create_connection(("127.0.0.1", limited_service.port)) as connection:
        connection.sendall(head + b"\r\n\r\n")
        response = connection.recv(2**16)

    assert b" 400 " in response
    assert b"application/problem+json" in response
    assert b"Clew-Position" in response
    assert "Traceback" not in limited_service.stderr

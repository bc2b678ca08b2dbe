"""Every problem document has a stable `code`, which the clients expose."""

import re
from pathlib import Path
from typing import get_args

import pytest

from clew.service.client import NotFoundError
from clew.service.wire.errors import ErrorCode

SUBMIT = "POST /v1/applications"
CASES = {
    "invalid": (SUBMIT, {"unknown": 1}, 422),
    "not_found": ("GET /v1/absent", None, 404),
    "method_not_allowed": ("DELETE /v1/cluster", None, 405),
    "conflict": ("POST /v1/applications/open/renew", None, 409),
    "gone": ("GET /v1/events/stream?after=other:1", None, 410),
    "placement_rejected": (SUBMIT, {"queue": "root.absent", "require_queue": True}, 422),
    "not_yet_created": ("GET /v1/applications/open/explain?at=1", None, 404),
    "id_in_use": (SUBMIT, {"id": "open", "name": "other"}, 409),
    "application_ended": ("POST /v1/applications/ended/requests", {"resources": {"cpu": 1}}, 409),
}


@pytest.fixture(scope="module")
def client(shared_service):
    client = shared_service.create_client()
    client.submit_all([{"id": id, "keep_open": True} for id in ("open", "ended")])
    client.cancel("ended")
    return client


@pytest.mark.parametrize("code", CASES)
def test_problem_document_has_the_code_of_its_case(shared_service, client, code):
    route, body, status = CASES[code]
    response = shared_service.send_request(*route.split(), body)
    assert (response.status, response.json["code"]) == (status, code), response.json


def test_reused_idempotency_key_has_its_own_code(shared_service):
    for user in ("ann", "bob"):
        headers = {"Idempotency-Key": "key"}
        response = shared_service.send_request(
            "POST", "/v1/tokens", {"user": user}, headers=headers
        )
    assert response.json["code"] == "idempotency_key_reused"


def test_explain_distinguishes_unknown_id_from_id_created_later(client):
    for id, code in (("open", "not_yet_created"), ("absent", "not_found")):
        with pytest.raises(NotFoundError) as raised:
            client.explain(id, at=1)
        assert raised.value.code == code


def test_every_code_is_documented():
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert set(get_args(ErrorCode)) - set(re.findall(r"`(\w+)`", manual)) == set()

"""Authorization of every route for every kind of token."""

import json
import re
from itertools import count

import pytest

from clew.service.api.app import ROUTES
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from tests.support.service import wait_until

INVALID = {"none", "made up", "expired", "revoked"}
ADMIN = {"admin"}
# The container under test belongs to "owner", and runs on "node".
OWNER, NODE = {"owner", "admin"}, {"node", "admin"}
WRITERS = OWNER | {"other user"}
READERS = WRITERS | {"auditor"}
VALID = READERS | {"node", "other node"}

ONE_CPU = {"resources": {"cpu": 1}}
IDS = {"ids": ["{container}"]}
# For every route: the allowed kinds of token, and a valid body or query.
ACCESS = {
    "GET /healthz": (VALID | INVALID, None),
    "GET /openapi.json": (VALID, None),
    "GET /metrics": (READERS, None),
    "GET /v1/whoami": (VALID, None),
    "POST /v1/tickets": (READERS, None),
    "POST /v1/tickets/redeem": (VALID | INVALID, {"ticket": "used"}),
    "POST /v1/tokens": (ADMIN, {"user": "carol"}),
    "GET /v1/tokens": (ADMIN, None),
    "DELETE /v1/tokens/{id}": (ADMIN, None),
    "GET /v1/cluster": (READERS, None),
    "GET /v1/resume": (ADMIN, None),
    "POST /v1/resume": (ADMIN, None),
    "GET /v1/config": (READERS, None),
    "PUT /v1/config": (ADMIN, BUILT_IN_QUEUE_FILE.encode()),
    "GET /v1/config/history": (READERS, None),
    "GET /v1/queues": (READERS, None),
    "GET /v1/queues/{path}": (READERS, None),
    "POST /v1/nodes": (NODE, {"id": "{node}", "capacity": {"cpu": 2}}),
    "GET /v1/nodes": (READERS, None),
    "GET /v1/nodes/{id}": (READERS | NODE, None),
    "DELETE /v1/nodes/{id}": (ADMIN, None),
    "POST /v1/nodes/{id}/drain": (NODE, None),
    "POST /v1/nodes/{id}/undrain": (ADMIN, None),
    "POST /v1/nodes/{id}/heartbeat": (NODE, None),
    "GET /v1/nodes/{id}/connection": (NODE, None),
    "PUT /v1/nodes/{id}/devices/{index}": (NODE, {"healthy": False}),
    "GET /v1/nodes/{id}/devices/{index}/holders": (READERS, None),
    "PUT /v1/nodes/{id}/foreign/{key}": (NODE, ONE_CPU),
    "DELETE /v1/nodes/{id}/foreign/{key}": (NODE, None),
    "POST /v1/foreign": (ADMIN, {"node": "{node}", "key": "k", "holds": ONE_CPU}),
    "POST /v1/applications": (WRITERS, {}),
    "GET /v1/applications": (READERS, None),
    "GET /v1/applications/{id}": (READERS, None),
    "DELETE /v1/applications/{id}": (OWNER, None),
    "POST /v1/applications/{id}/requests": (OWNER, {"resources": {"cpu": 99}}),
    "POST /v1/applications/{id}/move": (OWNER, {"queue": "root.default"}),
    "POST /v1/applications/{id}/renew": (OWNER, None),
    "GET /v1/applications/{id}/wait": (READERS, "timeout=0"),
    "GET /v1/applications/{id}/explain": (READERS, None),
    "GET /v1/containers": (READERS | NODE, "node={node}"),
    "GET /v1/containers/{id}": (READERS | NODE, None),
    "DELETE /v1/containers/{id}": (OWNER, None),
    "GET /v1/containers/{id}/explain": (READERS, None),
    "GET /v1/containers/{id}/logs": (OWNER, None),
    "POST /v1/containers/logs": (OWNER, {"offsets": {"{container}": 0}}),
    "POST /v1/containers/start": (OWNER | NODE, IDS),
    "POST /v1/containers/release": (OWNER | NODE, IDS),
    "POST /v1/containers/refuse": (NODE, IDS),
    "POST /v1/containers/recheck": (ADMIN, IDS),
    "POST /v1/containers/adopt": (
        ADMIN,
        {"id": "adopted", "application": "{application}", "node": "{node}", **ONE_CPU},
    ),
    "GET /v1/events": (READERS, "limit=1"),
    "GET /v1/events/stream": (READERS, "limit=1"),
    "GET /v1/export/{kind}": (READERS, "until=2"),
    "GET /v1/state": (READERS, None),
    "GET /v1/state/diff": (READERS, None),
    "GET /v1/explain": (READERS, "user=alice"),
    "POST /v1/explain": (WRITERS, {}),
    "GET /v1/history/applications": (READERS, None),
    "GET /v1/history/containers": (READERS, None),
    "GET /v1/usage": (READERS, None),
    "GET /v1/timeline": (READERS, None),
    "POST /v1/log/verify": ({"auditor", "admin"}, None),
    "GET /v1/log/manifest": (ADMIN, None),
    "GET /v1/log/commits": (ADMIN, None),
    "POST /v1/log/archive": (ADMIN, None),
}
# These need a valid ticket or a WebSocket, so an authorized plain request still fails.
EXPECTED_ERROR_STATUSES = {"POST /v1/tickets/redeem": 404, "GET /v1/nodes/{id}/connection": 422}
_node_numbers = count()


@pytest.fixture(scope="module")
def tokens(shared_service):
    admin, create_token = shared_service.create_client(), shared_service.create_token
    expired, revoked = (
        create_token("root", role="admin", expires="1ms"),
        admin.create_token("root", role="admin"),
    )
    admin.revoke_token(revoked.id)
    return {
        "none": "",
        "made up": "clew_made-up",
        "expired": expired,
        "revoked": revoked.token,
        "admin": shared_service.token,
        "owner": create_token("alice", groups=["lab"]),
        "other user": create_token("bob", groups=["lab"]),
        # These have the owner's name, which must not give them the owner's permissions.
        "auditor": create_token("alice", role="auditor"),
        "other node": create_token(role="node", node="alice"),
    }


@pytest.fixture
def route_values(shared_service, tokens):
    """Register a node, create its token, and allocate a container of the owner on it."""
    admin, node = shared_service.create_client(), f"node-{next(_node_numbers)}"
    admin.register_node({"id": node, "capacity": {"cpu": 1, "gpu": 1}})
    application = {"lease": "1h", "requests": [{**ONE_CPU, "node": node}]}
    submitted = shared_service.create_client(tokens["owner"]).submit(application)
    wait_until(lambda: admin.container(submitted.containers[0]).node)
    token = admin.create_token(role="node", node=node)
    return {
        "node": node,
        "application": submitted.id,
        "container": submitted.containers[0],
        "token": token.id,
        "secret": token.token,
    }


def test_access_table_lists_every_route():
    assert ACCESS.keys() == {f"{route.method} {route.path}" for route in ROUTES}


@pytest.mark.parametrize("route", ACCESS)
def test_route_accepts_only_allowed_tokens(shared_service, tokens, route_values, route):
    (method, path), (allowed, request_data) = route.split(), ACCESS[route]
    subject = path.removeprefix("/v1/").partition("s/")[0]
    target = path.format(id=route_values.get(subject), path="root", index=0, key="k", kind="events")
    if isinstance(request_data, str):
        target, request_data = f"{target}?{request_data.format(**route_values)}", None
    elif isinstance(request_data, dict):
        request_data = re.sub(
            r"{(\w+)}", lambda name: route_values[name[1]], json.dumps(request_data)
        ).encode()

    def send_request(kind):
        return shared_service.send_request(
            method, target, request_data, token=tokens.get(kind, route_values["secret"])
        )

    before = shared_service.send_request("GET", "/healthz").json["position"]
    for kind in sorted((VALID | INVALID) - allowed):
        response = send_request(kind)
        expected = (401, "Bearer") if kind in INVALID else (403, None)
        assert (response.status, response.headers["WWW-Authenticate"]) == expected, kind
        assert response.json["position"] == before
    # The admin is last, because that request may delete the object that the others need.
    for kind in sorted(allowed, reverse=True):
        assert (response := send_request(kind)).status == EXPECTED_ERROR_STATUSES.get(route, 200), (
            kind,
            response.body,
        )


@pytest.mark.parametrize(
    ("kind", "method", "target", "body"),
    [
        ("other user", "POST", "/v1/applications", {"user": "alice"}),
        ("other user", "POST", "/v1/applications", {"groups": ["operators"]}),
        ("other user", "POST", "/v1/applications", {"force": True}),
        ("other user", "POST", "/v1/applications", {"tags": {"application.create.force": "true"}}),
        ("other user", "POST", "/v1/applications?dry_run=true", {"user": "alice"}),
        ("other user", "POST", "/v1/explain", {"force": True}),
        ("other node", "GET", "/v1/containers", None),
        ("other node", "POST", "/v1/nodes", [{"id": id, "capacity": {}} for id in ("alice", "n")]),
        ("auditor", "POST", "/v1/log/verify?rebuild=true", None),
    ],
)
def test_admin_only_input_is_forbidden_to_other_roles(
    shared_service, tokens, kind, method, target, body
):
    assert shared_service.send_request(method, target, body, token=tokens[kind]).status == 403


def test_application_gets_user_and_groups_of_the_token(shared_service, route_values):
    application = shared_service.create_client().application(route_values["application"])

    assert (application.user, application.groups) == ("alice", ("lab",))

"""Every numeric field of every request body rejects an out-of-range value, and names the field."""

import json

import pytest

RESOURCES = {"resources": {"cpu": 1}}
VALID_BODIES = {
    "/v1/nodes": {"id": "n2", "capacity": {"memory": 1}, "heartbeat_timeout": 1},
    "/v1/tokens": {"user": "ann", "expires": 1},
    "/v1/foreign": [{"node": "n1", "key": "k", "holds": {**RESOURCES, "ports": [1]}}],
    "/v1/applications": {
        "priority": 1,
        "lease": 1,
        "requests": [
            {
                "resources": {"memory": 1, "gpu": 1},
                "ports": [1],
                **dict.fromkeys(("count", "priority", "retries", "max_runtime", "gang_timeout"), 1),
                "gang": "g",
                "command": ["true"],
                "umask": 1,
                "rlimits": {"stack": 1},
            }
        ],
    },
    "/v1/containers/release": {"ids": ["c"], "exit_code": 1},
    "/v1/containers/adopt": {
        "id": "c",
        "application": "a",
        "node": "n1",
        **RESOURCES,
        "priority": 1,
        "devices": [1],
    },
}


def generate_mutations(value, field=""):
    """Yield the path of each number in `value`, and a copy with a placeholder at that path."""
    if isinstance(value, dict):
        for key, item in value.items():
            for path, mutated in generate_mutations(item, f"{field}.{key}"):
                yield path, value | {key: mutated}
    elif isinstance(value, list):
        for path, mutated in generate_mutations(value[0], f"{field}[0]"):
            yield path, [mutated]
    elif isinstance(value, int):
        yield field.removeprefix("."), "PLACEHOLDER"


@pytest.fixture(scope="module")
def populated_service(shared_service):
    shared_service.send_request("POST", "/v1/nodes", {"id": "n1", "capacity": {"cpu": 4, "gpu": 2}})
    shared_service.send_request("POST", "/v1/applications", {"id": "a", "requests": [RESOURCES]})
    return shared_service


@pytest.mark.parametrize(
    "literal", [str(10**30), str(-(10**30)), "1e30", "-1e30", '"NaN"', "1e999", "NaN", "-Infinity"]
)
def test_out_of_range_number_gets_422_naming_the_field(populated_service, literal):
    failures = []
    for route, valid_body in VALID_BODIES.items():
        for field, body in generate_mutations(valid_body):
            data = json.dumps(body).replace('"PLACEHOLDER"', literal).encode()
            response = populated_service.send_request(
                "POST", route, data, headers={"Idempotency-Key": "k"}
            )
            if response.status != 422 or field.removeprefix("[0].") not in response.json["detail"]:
                failures.append((route, field, response.status, response.json.get("detail")))
    assert failures == []


@pytest.mark.parametrize("literal", [str(10**30), "-1", "1e999", "nan"])
@pytest.mark.parametrize(
    "target",
    [
        "/v1/events?after",
        "/v1/events?last",
        "/v1/events?since",
        "/v1/nodes?limit",
        "/v1/state?at",
        "/v1/state?offset",
        "/v1/usage?until",
    ],
)
def test_out_of_range_query_parameter_gets_422_naming_it(populated_service, target, literal):
    response = populated_service.send_request("GET", f"{target}={literal}")
    assert (response.status, response.json["detail"].partition(":")[0]) == (
        422,
        target.split("?")[1],
    )

"""Requests generated from the OpenAPI document get responses that conform to it."""

import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from clew.service.api.app import ROUTES
from tests.robustness.fuzz_fixtures import EFFORT, populate_service
from tests.support.service import TIMEOUT, run_clew

CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
APPLICATIONS = ["running", "waiting", "ended"]
CONTAINERS = [f"{id}-1" for id in APPLICATIONS]
NODES = ["n1", "n2"]
QUEUES = ["root", "root.default", "lab", "root.homes.new"]
POINTS_IN_TIME = ["0", "9", "1s", "2h", "99999999", "0001-01-01", "9999-12-31T23:59:59Z"]
DURATIONS = [0.001, "1s", "36500d"]
AMOUNTS = [{"cpu": 1}, {"cpu": "1m", "gpu": 0.5}, {"gpu": 2}, {"cpu": 2**53, "memory": 2**53}]
# Random text is no valid id or value, so it would never get past input validation.
VALID_VALUES = {
    **dict.fromkeys(("at", "base", "since", "until"), POINTS_IN_TIME),
    **dict.fromkeys(("queue", "path"), QUEUES),
    **dict.fromkeys(("resources", "capacity"), AMOUNTS),
    **dict.fromkeys(("lease", "max_runtime", "gang_timeout", "heartbeat_timeout"), DURATIONS),
    "application": APPLICATIONS,
    "container": CONTAINERS,
    "ids": [[id] for id in CONTAINERS],
    "offsets": [{id: 0} for id in CONTAINERS],
    "node": NODES,
    "user": ["alice", "bob"],
    "partition": ["default"],
    "cursor": ["0", "1", "5"],
    "after": [0, 5],
    "count": [1, 3, 5000],
    "wait": [0],
    "follow": [False],
    "index": [0, 1],
    "type": [["container.*"], ["node.registered"]],
    "by": [["user"], ["queue", "label:zone", "tag:k"], ["group", "node", "application"]],
    "tag": [["k=v"]],
    "timezone": ["UTC", "Pacific/Kiritimati", "America/Adak"],
    "expires": DURATIONS,
}
REQUIRED = {"id", "ids", "capacity", "resources", "requests", "key", "healthy", "offsets"}
IDS = {"applications": APPLICATIONS, "containers": CONTAINERS, "nodes": NODES}
# Without these parameters, the routes block until an event occurs.
NON_BLOCKING_QUERIES = {"stream": {"until": "20"}, "wait": {"timeout": 0}}


def substitute_valid_values(value, random, *, keep_probability, valid_values=VALID_VALUES):
    """Give most known fields a valid value, and keep optional ones with `keep_probability`."""
    if isinstance(value, list):
        return [
            substitute_valid_values(item, random, keep_probability=keep_probability)
            for item in value
        ]
    if not isinstance(value, dict):
        return value
    return {
        key: random.choice(valid_values[key])
        if key in valid_values and random.random() < 0.9
        else substitute_valid_values(item, random, keep_probability=keep_probability)
        for key, item in value.items()
        if key in REQUIRED or random.random() < keep_probability
    }


def fuzz_route(service, operation):
    *_, subject = operation.path.split("/")[:3]
    path_values = VALID_VALUES | {"id": IDS.get(subject, ["0"])}
    fixed = NON_BLOCKING_QUERIES.get(operation.path.rpartition("/")[2], {})
    # Requests that violate the schema cost ten times as much to generate.
    modes = list(GenerationMode) if EFFORT > 1 else [GenerationMode.POSITIVE]

    @settings(max_examples=4 * EFFORT, phases=[Phase.generate])
    @given(st.one_of(map(operation.as_strategy, modes)), st.randoms(use_true_random=True))
    def check_case(case, random):
        keep_probability = random.choice([0.3, 0.6, 1])
        case.path_parameters = substitute_valid_values(
            case.path_parameters, random, keep_probability=1, valid_values=path_values
        )
        case.query = (
            substitute_valid_values(case.query, random, keep_probability=keep_probability) | fixed
        )
        case.body = substitute_valid_values(case.body, random, keep_probability=keep_probability)
        headers = {"Authorization": f"Bearer {service.token}"}
        response = case.call(service.url, headers=headers, timeout=TIMEOUT)
        case.validate_response(response, checks=CHECKS)

    check_case()


def test_every_route_conforms_to_openapi_and_log_stays_valid(service):
    populate_service(service)
    document = schemathesis.openapi.from_dict(service.send_request("GET", "/openapi.json").json)

    # Reads run after the writes and before the deletes, so that they see the written objects.
    for method in ("POST", "PUT", "GET", "DELETE"):
        for route in ROUTES:
            if route.method == method:
                fuzz_route(service, document[route.path][method])

    service.kill()
    result = run_clew("verify", "--data", service.data, home=service.directory)
    assert result.returncode == 0, result.stdout + result.stderr
    assert service.start().send_request("GET", "/v1/cluster").status == 200
    assert "Traceback" not in service.stderr

"""No route shows one user's commands, environment or output to another, or a token to anyone."""

import pytest

from tests.robustness.fuzz_fixtures import ACCOUNT, QUEUES, generate_read_requests
from tests.support.agent import (
    AgentProcess,
    make_shell_request,
    read_output,
    run_to_completion,
    submit_requests,
    wait_for_state,
)
from tests.support.service import wait_until

OWNER_ONLY_SECRETS = {
    b"private-program",
    b"private-argument",
    b"private-folder",
    b"private-output",
    b"private-message",
}
NEVER_SERVED_SECRETS = {b"private-variable", b"private-value"}


@pytest.fixture
def workload_tokens(service):
    """Create the owner's containers (unstartable, ended, running, pending), and yield tokens."""
    service.create_client().apply_config(QUEUES)
    tokens = {
        "owner": service.create_token(ACCOUNT),
        "admin of the queue": service.create_token("bob"),
        "auditor": service.create_token(ACCOUNT, role="auditor"),
        "node": service.create_token(role="node", node="n1"),
    }
    owner = service.create_client(tokens["owner"])
    (directory := service.directory / "private-folder").mkdir()
    private_fields = {"cwd": str(directory), "env": {"private-variable": "private-value"}}
    script = "echo private-argument | sed s/argument/output/"
    agent = AgentProcess(service, "n1", "--resources", "cpu=4")
    try:
        agent.start()
        run_to_completion(
            owner,
            make_shell_request("", command=["private-program"], retries=1, **private_fields),
            queue="lab",
        )
        run_to_completion(
            owner, make_shell_request(f"{script}; exit 3", **private_fields), queue="lab"
        )
        requests = (
            make_shell_request(f"{script}; sleep 300", **private_fields),
            make_shell_request(script, node="absent", **private_fields),
        )
        running, _ = submit_requests(owner, *requests, queue="lab", id="live").containers
        wait_for_state(owner, running, "running")
        wait_until(lambda: read_output(owner, running))
        pending_ids = submit_requests(
            owner, make_shell_request(script, node="absent"), queue="lab"
        ).containers
        owner.release(pending_ids, message="private-message")
        yield tokens
    finally:
        agent.close()


def find_exposed_secrets(service, tokens, kind, requests):
    secrets = (
        OWNER_ONLY_SECRETS
        | NEVER_SERVED_SECRETS
        | {token.encode() for token in tokens.values()}
        | {b'"hash"'}
    )
    exposed = {}
    for method, target, body in requests:
        response = service.send_request(method, target, body, token=tokens[kind])
        assert response.status != 500, target
        exposed |= {secret: target for secret in secrets if secret in response.body}
    return exposed


def test_private_fields_are_served_only_to_owner_and_admin(service, workload_tokens):
    tokens, others = workload_tokens, workload_tokens.keys() - {"owner"}
    reads = list(generate_read_requests(service))
    # A write's response describes the changed workload or the error, so it could leak too.
    writes = [
        ("POST", "/v1/applications", {"id": "live"}),
        (
            "POST",
            "/v1/explain",
            {"queue": "lab", "requests": [make_shell_request("true", count=9)]},
        ),
        ("POST", "/v1/applications/live/move", {"queue": "root.lab"}),
        *(("DELETE", f"/v1/containers/{c.id}", None) for c in service.create_client().containers()),
    ]

    assert find_exposed_secrets(service, tokens, "owner", reads).keys() == OWNER_ONLY_SECRETS
    for kind in sorted(others):
        assert find_exposed_secrets(service, tokens, kind, reads) == {}, kind
    for kind in sorted(others):
        assert find_exposed_secrets(service, tokens, kind, writes) == {}, kind

    # After the restart, finished workloads are served from history instead of memory.
    wait_until(lambda: not list(service.create_client().containers()))
    reads = [
        read
        for read in generate_read_requests(service.kill_and_restart())
        if "/logs" not in read[1]
    ]
    assert find_exposed_secrets(service, tokens, "admin of the queue", reads) == {}
    admin_reads = [read for read in reads if not read[1].startswith("/v1/log/")]
    exposed = find_exposed_secrets(service, tokens | {"admin": service.token}, "admin", admin_reads)
    assert exposed.keys() == OWNER_ONLY_SECRETS - {b"private-output"}
    assert "private-" not in service.stderr

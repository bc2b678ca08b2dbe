"""The main behavior of each route, over HTTP. The tests share a service, but not their nodes."""

import pytest

from tests.support.service import wait_until

QUEUES = b"""\
partitions:
  - name: default
    queues:
      - name: root
        queues:
          - {name: default, submitacl: "*"}
          - name: team
            resources: {guaranteed: {cpu: 2}, max: {cpu: 4, gpu: 0}}
            queues: [{name: a}, {name: b}]
"""


@pytest.fixture(scope="module")
def request_ok(shared_service):
    def send_request(method, target, body=None, **options):
        response = shared_service.send_request(method, target, body, **options)
        assert response.status == 200, response.body
        assert response.json["position"] == int(response.headers["Clew-Position"])
        return response.json

    send_request("PUT", "/v1/config", QUEUES)
    return send_request


def build_application(id, node, cpu=1, count=1, **fields):
    request = {"resources": {"cpu": cpu}, "count": count, "node": node}
    return {"id": id, "requests": [request], **fields}


def wait_for_state(request_ok, container, state):
    def get_if_in_state():
        info = request_ok("GET", f"/v1/containers/{container}")
        return info["state"] == state and info

    return wait_until(get_if_in_state)


def test_ended_container_is_readable_after_restart(request_ok, shared_service):
    node = request_ok(
        "POST", "/v1/nodes", {"id": "life", "capacity": {"vcore": "2500m", "memory": "1Ki"}}
    )
    assert (node["state"], node["capacity"]) == ("active", {"cpu": 2.5, "memory": 1024})

    submitted = request_ok("POST", "/v1/applications", build_application("lives", "life", 0.5))
    assert (submitted["queue"], submitted["state"]) == ("root.default", "pending")
    [id] = submitted["containers"]
    assert wait_for_state(request_ok, id, "allocated")["node"] == "life"
    assert request_ok("GET", "/v1/nodes/life")["available"] == {"cpu": 2, "memory": 1024}

    request_ok("POST", "/v1/containers/start", {"ids": [id]})
    ended = request_ok("POST", "/v1/containers/release", {"ids": [id], "exit_code": 3})
    assert request_ok("POST", "/v1/containers/release", {"ids": [id], "exit_code": 0}) == ended

    # This search waits for history. After the restart, only history has the container.
    request_ok("GET", "/v1/events?application=lives")
    shared_service.kill_and_restart()
    info = request_ok("GET", f"/v1/containers/{id}")
    assert (info["state"], info["reason"], info["exit_code"]) == ("released", "failed", 3)
    assert request_ok("GET", "/v1/applications/lives")["state"] == "failed"
    assert request_ok("GET", "/v1/containers?application=lives")["items"] == []
    resubmitted = request_ok("POST", "/v1/applications", build_application("lives", "life", 0.5))
    assert resubmitted["containers"] == [id]
    assert (
        shared_service.send_request(
            "POST", "/v1/applications", build_application("lives", "life", 2)
        ).status
        == 409
    )


def test_array_body_gets_array_response_and_is_atomic(request_ok, shared_service):
    nodes = [{"id": f"kind-{n}", "capacity": {"cpu": 1}} for n in range(2)]
    assert [node["id"] for node in request_ok("POST", "/v1/nodes", nodes)["items"]] == [
        "kind-0",
        "kind-1",
    ]
    assert (
        len(
            request_ok(
                "POST", "/v1/applications", [build_application("k", "kind-0", keep_open=True)]
            )["items"]
        )
        == 1
    )
    assert request_ok("POST", "/v1/applications", [])["items"] == []
    request = {"resources": {"cpu": 9}, "count": 2, "node": "kind-1"}
    assert len(request_ok("POST", "/v1/applications/k/requests", request)["containers"]) == 2
    assert len(request_ok("POST", "/v1/applications/k/requests", [request] * 3)["items"]) == 3

    mixed = [build_application("valid", "kind-0"), build_application("bad", "kind-0", cpu=-1)]
    assert shared_service.send_request("POST", "/v1/applications", mixed).status == 422
    assert shared_service.send_request("GET", "/v1/applications/valid").status == 404
    assert request_ok("DELETE", "/v1/applications/k")["state"] == "cancelled"


def test_idempotency_key_is_per_user_and_survives_crash(request_ok, shared_service):
    body, key = build_application(None, "nowhere"), {"Idempotency-Key": "once"}
    first = request_ok("POST", "/v1/applications", body, headers=key)
    shared_service.kill_and_restart()

    assert request_ok("POST", "/v1/applications", body, headers=key)["id"] == first["id"]
    other = shared_service.create_token("other")
    assert (
        request_ok("POST", "/v1/applications", body, headers=key, token=other)["id"] != first["id"]
    )
    conflict = shared_service.send_request(
        "POST", "/v1/applications", build_application(None, "x"), headers=key
    )
    assert (conflict.status, "Idempotency-Key" in conflict.json["detail"]) == (409, True)


def test_queue_quotas_and_totals_and_application_move(request_ok):
    request_ok("POST", "/v1/nodes", {"id": "roomy", "capacity": {"cpu": 8}})
    ids = request_ok(
        "POST", "/v1/applications", build_application("mover", "roomy", 3, 2, queue="root.team.a")
    )
    first, second = ids["containers"]
    wait_for_state(request_ok, first, "allocated")

    team = request_ok("GET", "/v1/queues/root.team")
    assert (team["guaranteed"], team["max"]) == ({"cpu": 2}, {"cpu": 4, "gpu": 0})
    assert (team["allocated"], team["pending"]) == ({"cpu": 3}, {"cpu": 3})
    assert request_ok("GET", "/v1/queues/root.default")["max"] is None
    assert request_ok("GET", f"/v1/containers/{second}")["waiting"]["code"] == "queue_max"
    assert [c["id"] for c in request_ok("GET", "/v1/containers?queue=root.team")["items"]] == [
        first,
        second,
    ]
    assert request_ok("GET", "/v1/applications?queue=root.team.b")["items"] == []

    assert (
        request_ok("POST", "/v1/applications/mover/move", {"queue": "default"})["queue"]
        == "root.default"
    )
    assert wait_for_state(request_ok, second, "allocated")["queue"] == "root.default"


def test_dry_runs_append_nothing(request_ok, shared_service):
    before = request_ok("POST", "/v1/nodes", {"id": "dry", "capacity": {"cpu": 1}})["position"]

    dry_run = request_ok(
        "POST", "/v1/applications?dry_run=true", build_application("dry-run", "dry", count=2)
    )
    effect = request_ok("PUT", "/v1/config?dry_run=true", QUEUES.replace(b"name: b", b"name: c"))

    assert (dry_run["would_start"], dry_run["requests"][0]["nodes"]) == (False, ["dry"])
    assert (effect["added"], effect["removed"]) == (["root.team.c"], ["root.team.b"])
    assert shared_service.send_request("GET", "/v1/config").body == QUEUES
    matching = f"/v1/events?after={before}&type=application.*,config.*"
    assert request_ok("GET", matching)["items"] == []


def test_node_drain_foreign_allocation_and_removal(request_ok):
    request_ok("POST", "/v1/nodes", {"id": "busy", "capacity": {"cpu": 4}})
    node = request_ok(
        "PUT", "/v1/nodes/busy/foreign/ns%2Fpod", {"resources": {"cpu": 3}, "static": True}
    )
    assert (node["occupied"], node["available"]) == ({"cpu": 3}, {"cpu": 1})
    assert node["foreign"][0]["key"] == "ns/pod"
    assert request_ok("POST", "/v1/nodes/busy/drain")["state"] == "draining"
    assert [node["id"] for node in request_ok("GET", "/v1/nodes?state=draining")["items"]] == [
        "busy"
    ]
    assert request_ok("GET", "/v1/cluster")["nodes"]["draining"] == 1
    assert request_ok("POST", "/v1/nodes/busy/undrain", {})["state"] == "active"

    request_ok("POST", "/v1/applications", {"id": "found", "queue": "root.gone", "force": True})
    running = {"id": "pod", "application": "found", "node": "busy", "resources": {"cpu": 9}}
    assert request_ok("POST", "/v1/containers/adopt", running)["id"] == "pod"
    assert request_ok("DELETE", "/v1/nodes/busy/foreign/ns%2Fpod")["allocated"] == {"cpu": 9}
    request_ok("POST", "/v1/nodes/busy/heartbeat")
    assert request_ok("DELETE", "/v1/nodes/busy")["state"] == "removed"
    assert request_ok("GET", "/v1/containers/pod")["state"] == "lost"


def test_container_reports_unhealthy_gpu_and_overdue_stop(request_ok):
    request_ok(
        "PUT", "/v1/config", QUEUES.replace(b'"*"}', b'"*", properties: {preemption.grace: 0s}}')
    )
    request_ok("POST", "/v1/nodes", {"id": "gpus", "capacity": {"gpu": 1}, "confirms": True})
    [id] = request_ok("POST", "/v1/applications", {"requests": [{"resources": {"gpu": 1}}]})[
        "containers"
    ]
    assert wait_for_state(request_ok, id, "allocated")["unhealthy_devices"] == []

    request_ok("PUT", "/v1/nodes/gpus/devices/0", {"healthy": False})
    assert request_ok("GET", f"/v1/containers/{id}")["unhealthy_devices"] == [0]
    assert request_ok("DELETE", f"/v1/containers/{id}")["state"] == "stopping"
    wait_until(lambda: request_ok("GET", f"/v1/containers/{id}")["overdue"])
    request_ok("PUT", "/v1/config", QUEUES)


def test_partition_filter_selects_one_partition(request_ok):
    request_ok(
        "PUT", "/v1/config", QUEUES + QUEUES.partition(b"\n")[2].replace(b"default", b"far", 1)
    )
    request_ok("POST", "/v1/nodes", {"id": "far", "capacity": {"cpu": 7}, "partition": "far"})
    [id] = request_ok(
        "POST", "/v1/applications", build_application("afar", "far", partition="far")
    )["containers"]
    wait_for_state(request_ok, id, "allocated")

    assert request_ok("GET", "/v1/cluster?partition=far")["capacity"] == {"cpu": 7}
    assert request_ok("GET", "/v1/queues/root?partition=far")["allocated"] == {"cpu": 1}
    for kind, expected_id in (("nodes", "far"), ("applications", "afar"), ("containers", id)):
        assert [item["id"] for item in request_ok("GET", f"/v1/{kind}?partition=far")["items"]] == [
            expected_id
        ]
    request_ok("DELETE", "/v1/applications/afar")
    request_ok("DELETE", "/v1/nodes/far")
    request_ok("PUT", "/v1/config", QUEUES)


def test_renew_extends_lease_deadline(request_ok):
    request_ok("POST", "/v1/applications", {"id": "leased", "lease": "1h", "keep_open": True})
    before = request_ok("GET", "/v1/applications/leased")["lease_deadline"]
    assert request_ok("POST", "/v1/applications/leased/renew")["lease_deadline"] > before


@pytest.mark.parametrize("filters", ["", "&state=pending", "&queue=root", "&application={}"])
def test_cursor_is_stable_under_concurrent_changes(request_ok, filters):
    ids = request_ok("POST", "/v1/applications", build_application(None, "absent", count=9))
    application, ids = ids["id"], ids["containers"]
    listed, cursor = [], ""
    while cursor is not None:
        page = request_ok("GET", f"/v1/containers?limit=2{filters.format(application)}{cursor}")
        assert len(page["items"]) == 2 or not page["next"]
        matching = [item["id"] for item in page["items"] if item["application"] == application]
        if matching and not listed:
            request_ok("POST", "/v1/containers/release", {"ids": [*matching, ids.pop(5)]})
            added = request_ok(
                "POST",
                f"/v1/applications/{application}/requests",
                build_application(0, "x")["requests"],
            )
            ids += added["items"][0]["containers"]
        listed += matching
        cursor = page["next"] and f"&cursor={page['next']}"
    request_ok("DELETE", f"/v1/applications/{application}")

    assert listed == ids


def test_filter_finds_matches_at_end_of_long_list(request_ok):
    large_application = build_application("haystack", "absent", count=25_000, user="hay")
    large_ids = request_ok("POST", "/v1/applications", large_application)["containers"]
    small_ids = request_ok(
        "POST", "/v1/applications", build_application("needle", "absent", user="needle")
    )["containers"]

    page = request_ok("GET", "/v1/containers?user=needle")
    assert ([item["id"] for item in page["items"]], page["next"]) == (small_ids, None)
    assert len(request_ok("GET", "/v1/containers")["items"]) == 1000
    # These two responses are large enough to be encoded in slices and sent in chunks.
    page = request_ok("GET", "/v1/containers?user=hay&limit=2500")
    assert [item["id"] for item in page["items"]] == large_ids[:2500]
    next_page = request_ok("GET", f"/v1/containers?user=hay&limit=1&cursor={page['next']}")
    assert next_page["items"][0]["id"] == large_ids[2500]
    state = request_ok("GET", "/v1/state?parts=containers&user=hay&limit=3000")
    assert [item["id"] for item in state["containers"]] == large_ids[:3000]
    request_ok("DELETE", "/v1/applications/haystack")


def test_queues_page_with_parents_first(request_ok):
    first = request_ok("GET", "/v1/queues?limit=2")
    next_page = request_ok("GET", f"/v1/queues?cursor={first['next']}")
    paths = [q["path"] for q in first["items"] + next_page["items"] if "@" not in q["path"]]
    assert paths == ["root", "root.default", "root.team", "root.team.a", "root.team.b"]


def test_openapi_document_defines_every_referenced_schema(shared_service):
    response = shared_service.send_request("GET", "/openapi.json")
    document = response.json
    referenced = {
        part.partition(b'"')[0].decode() for part in response.body.split(b"/schemas/")[1:]
    }

    assert referenced <= document["components"]["schemas"].keys()
    assert "Clew-Position" in response.headers
    assert "requests" in document["components"]["schemas"]["ApplicationSpec"]["properties"]
    parameters = document["paths"]["/v1/containers"]["get"]["parameters"]
    assert {"limit", "cursor", "state"} <= {parameter["name"] for parameter in parameters}

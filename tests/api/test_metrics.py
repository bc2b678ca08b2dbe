"""The Prometheus metrics at /metrics."""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from clew.service.api.metrics import MAX_QUEUE_SERIES
from tests.support.service import wait_until
from tests.support.unavailable_nodes import add_unavailable_nodes

ROOT = Path(__file__).parents[2]


def scrape_metrics(service):
    """Return each sample's value, keyed by its name and its label values in label name order."""
    response = service.send_request("GET", "/metrics")
    assert response.status == 200, response.body
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(response.body.decode())
        for sample in family.samples
    }


def apply_queues(client, *queues, **partition):
    root = {"name": "root", "submitacl": "*", "queues": queues}
    client.apply_config(json.dumps({"partitions": [{"queues": [root], **partition}]}))


def test_metrics_reflect_workload_before_and_after_restart(service):
    client = service.create_client()
    apply_queues(client, {"name": "a", "resources": {"guaranteed": {"cpu": 2}, "max": {"cpu": 5}}})
    request = {"resources": {"cpu": 1}, "count": 3}
    client.submit({"id": "job", "queue": "a", "requests": [request]})
    client.request("job", {**request, "count": 4})
    client.register_node({"id": "n", "capacity": {"cpu": 8, "licence": 1}})
    wait_until(lambda: client.cluster().containers["allocated"] == 5)
    state = {
        ("clew_leader",): 1,
        ("clew_writable",): 1,
        ("clew_nodes", "active"): 1,
        ("clew_cluster_capacity", "default", "cpu"): 8,
        ("clew_queue_allocated", "default", "root", "cpu"): 5,
        ("clew_queue_allocated", "default", "root.a", "licence"): 0,
        ("clew_queue_pending", "default", "root.a", "cpu"): 2,
        ("clew_queue_guaranteed", "default", "root.a", "cpu"): 2,
        ("clew_queue_max", "default", "root.a", "cpu"): 5,
    }
    counts = {
        ("clew_events_total", "container.requested"): 7,
        ("clew_decisions_total", "allocate"): 5,
        ("clew_wait_seconds_count", "default", "root.a"): 5,
        ("clew_wait_seconds_bucket", "+Inf", "default", "root.a"): 5,
    }

    samples = scrape_metrics(service)
    assert {key: samples.get(key) for key in state | counts} == state | counts
    assert samples["clew_wait_seconds_sum", "default", "root.a"] > 0
    assert samples[("clew_commit_seconds_count",)] >= 5
    assert all(name.startswith("clew_") for name, *_ in samples)
    wait_until(lambda: scrape_metrics(service)[("clew_projection_lag_events",)] == 0)

    for page in ("examples/alerts.yaml", "docs/monitoring.md"):
        documented = set(re.findall(r"clew_\w+\b(?!\*)", (ROOT / page).read_text()))
        served = {name for name, *_ in samples}
        assert {name for name in documented if not {name, f"{name}_sum"} & served} == set(), page

    samples = scrape_metrics(service.kill_and_restart())
    assert {key: samples.get(key) for key in state} == state
    assert samples[("clew_recovery_seconds",)] > 0


def test_queue_label_cardinality_is_bounded(service):
    client = service.create_client()
    configured_queues = [{"name": f"q{number}"} for number in range(MAX_QUEUE_SERIES + 20)]
    apply_queues(client, *configured_queues, placementrules=[{"name": "provided", "create": True}])
    client.register_node({"id": "n", "capacity": {"cpu": 1000}})
    queues = ["root.made-up", *(f"root.q{number}" for number in range(100))]
    client.submit_all([{"queue": item, "requests": [{"resources": {"cpu": 1}}]} for item in queues])
    wait_until(lambda: client.cluster().containers["allocated"] == len(queues))

    samples = scrape_metrics(service)

    waits = [count for key, count in samples.items() if key[0] == "clew_wait_seconds_count"]
    assert len(waits) <= 51
    assert sum(waits) == samples["clew_queue_allocated", "default", "root", "cpu"] == len(queues)
    assert sum(key[0] == "clew_queue_applications" for key in samples) == MAX_QUEUE_SERIES
    assert samples[("clew_queues_omitted",)] == 22
    assert "made-up" not in str(samples)


def test_standby_and_read_only_service_report_leader_zero(start_service, postgres):
    database = postgres.create_database()
    leader = start_service("--database", database)
    standby = start_service("--database", database)
    reader = start_service("--database", database, "--read-only")
    wait_until(lambda: standby.send_request("GET", "/metrics").status == 200)

    assert [scrape_metrics(item)[("clew_leader",)] for item in (leader, standby, reader)] == [
        1,
        0,
        0,
    ]
    assert ("clew_applications",) not in scrape_metrics(standby)
    assert standby.send_request("GET", "/metrics", token="clew_made-up").status == 401


def test_disconnected_and_failing_nodes_are_listed_and_counted(service):
    client = service.create_client()
    client.register_node({"id": "plain", "capacity": {"cpu": 1}})
    add_unavailable_nodes(service)

    samples, cluster = scrape_metrics(service), client.cluster()

    assert [(node.id, node.connected, node.problem) for node in client.nodes()] == [
        ("plain", True, None),
        ("away", False, None),
        ("full", True, "disk full"),
    ]
    assert [node.id for node in client.nodes(connected=False)] == ["away"]
    assert (cluster.disconnected_nodes, cluster.problem_nodes) == (1, 1)
    assert (samples["clew_nodes_disconnected",], samples["clew_nodes_with_problem",]) == (1, 1)

"""`clew kubernetes` against a real API server, with the role in rbac.yaml."""

import json
import signal
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from clew.service.kubernetes.credentials import find_credentials
from clew.service.kubernetes.informer import Informer
from clew.service.kubernetes.kube_client import KubeClient, KubernetesError
from clew.service.kubernetes.objects import KubeNode
from tests.kubernetes.cluster_fixture import ClusterFixture, ControllerProcess
from tests.kubernetes.control_plane import PROGRAMS, ControlPlane
from tests.support.programs import require_program
from tests.support.service import ServiceProcess, wait_until

YUNIKORN = "yunikorn.apache.org/"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
QUEUES = """
partitions:
  - name: default
    placementrules: [{name: provided}]
    queues:
      - name: root
        properties: {preemption.delay: 0s, preemption.interval: 200ms}
        queues:
          - {name: default, submitacl: "*"}
          - {name: small, submitacl: "*", resources: {max: {cpu: 2}}}
          - {name: guaranteed, submitacl: "*", resources: {guaranteed: {cpu: 2}}}
          - {name: private, submitacl: "alice system:serviceaccounts:trusted"}
"""
_namespace_numbers = count(1)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    for program in PROGRAMS:
        require_program(program)
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as control_plane:
        yield control_plane


@pytest.fixture(scope="module")
def processes(control_plane):
    with ServiceProcess(control_plane.directory / "clew") as service:
        kubeconfig = control_plane.write_kubeconfig(
            "controller", token=control_plane.create_controller_token()
        )
        controller = ControllerProcess(
            control_plane.directory, service.url, service.token, kubeconfig
        )
        yield service, controller
        if controller.is_running:
            controller.stop()


@pytest.fixture
def cluster(control_plane, processes):
    service, controller = processes
    cluster = ClusterFixture(control_plane, service, controller, f"test-{next(_namespace_numbers)}")
    cluster.clew.apply_config(QUEUES)
    if not controller.is_running:
        controller.start()
    yield cluster
    if not controller.is_running:
        controller.start()
    cluster.tear_down()
    assert "Traceback" not in controller.errors
    assert "answered 403" not in controller.errors


def build_gang_metadata(size, application="job"):
    groups = json.dumps([{"name": "workers", "minMember": size}])
    annotations = {f"{YUNIKORN}task-group-name": "workers", f"{YUNIKORN}task-groups": groups}
    return {"labels": {f"{YUNIKORN}app-id": application}, "annotations": annotations}


def build_node_selector(*terms):
    return {"nodeSelectorTerms": list(terms)}


def build_label_term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def test_pod_is_bound_started_and_released(cluster):
    cluster.create_node("a")
    cluster.create_pod("first", labels={"applicationId": "etl"})
    assert cluster.wait_for_binding("first") == "a"
    cluster.create_pod("second", "1500m", labels={"applicationId": "etl"})
    cluster.wait_for_binding("second")
    cluster.set_status("first", phase="Running")
    first, second = (
        cluster.wait_for_container("first", "running"),
        cluster.wait_for_container("second"),
    )
    assert (first.master, second.master) == (True, False)
    assert first.application == second.application
    assert second.resources == {"cpu": 1.5, "memory": 64 * 2**20, "pods": 1}
    wait_until(lambda: cluster.get_event_reasons("first") == ["Scheduled"])

    cluster.set_status("first", phase="Succeeded")
    assert cluster.wait_for_end(first).reason == "completed"
    assert cluster.clew.container(second.id).state == "allocated"
    terminated_status = {"name": "main", "state": {"terminated": {"exitCode": 7}}}
    cluster.set_status("second", phase="Failed", containerStatuses=[terminated_status])
    assert cluster.wait_for_end(second).exit_code == 7
    assert cluster.clew.application(first.application).state == "failed"

    cluster.create_pod("resubmitted", labels={"applicationId": "etl"})
    resubmitted = cluster.wait_for_container("resubmitted", "allocated")
    assert resubmitted.master
    assert resubmitted.application != first.application
    cluster.delete_pod("resubmitted")
    assert cluster.wait_for_end(resubmitted).reason == "cancelled"


def test_pod_over_quota_stays_pending_with_quota_exceeded(cluster):
    cluster.create_node("a", 8)
    for name in "xyz":
        cluster.create_pod(name, labels={"queue": "root.small"})

    assert (
        cluster.wait_for_condition("z", "queue root.small uses cpu 2")["reason"] == "QuotaExceeded"
    )
    wait_until(lambda: cluster.get_event_reasons("z") == ["FailedScheduling"])
    cluster.delete_pod("x")
    assert cluster.wait_for_binding("z") == "a"


def test_gang_is_bound_all_or_nothing(cluster):
    cluster.create_node("a", 2)
    cluster.create_pod("w1", **build_gang_metadata(3))
    cluster.create_pod("w2", **build_gang_metadata(3))
    cluster.wait_for_condition("w2", "has 2 of the 3 pods")
    cluster.create_pod("w3", **build_gang_metadata(3))
    cluster.create_pod("w4", **build_gang_metadata(3))
    assert cluster.wait_for_condition("w1", "3 members of gang")["reason"] == "Unschedulable"

    # Two would fit, but a gang that loses members must not start without them.
    cluster.delete_pod("w4")
    cluster.delete_pod("w3")
    cluster.wait_for_condition("w1", "has 2 of the 3 pods")
    cluster.create_pod("w5", **build_gang_metadata(3))
    cluster.create_pod("w6", **build_gang_metadata(3))
    cluster.wait_for_container("w5", "pending")
    assert cluster.get_bindings() == {}

    cluster.create_node("b", 2)
    wait_until(lambda: len(cluster.get_bindings()) == 4)
    assert {name for name, c in cluster.get_containers().items() if c.gang} == {"w1", "w2", "w5"}


def test_preemption_evicts_within_disruption_budgets(cluster):
    cluster.create_node("a", 3)
    for name in ("master", "plain", "guarded"):
        cluster.create_pod(name, labels={"role": name})
        cluster.wait_for_binding(name)
        cluster.set_status(name, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
    budgets = f"/apis/policy/v1/namespaces/{cluster.namespace}/poddisruptionbudgets"
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"role": "guarded"}}}
    cluster.control_plane.send_request(
        "POST", budgets, {"metadata": {"name": "one"}, "spec": budget}
    )
    status = {"observedGeneration": 1, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1}
    cluster.control_plane.send_request("PATCH", f"{budgets}/one/status", {"status": status})
    victim = cluster.wait_for_container("plain", "running")

    cluster.create_pod("preemptor", labels={"queue": "root.guaranteed"})

    assert wait_until(cluster.get_terminating_pods) == {"plain"}
    spared = [event["container"] for event in cluster.clew.events(type="container.spared")]
    assert spared == [cluster.wait_for_container("guarded").id]
    assert 1 <= cluster.get_pod("plain")["metadata"]["deletionGracePeriodSeconds"] <= 15
    cluster.wait_for_condition("preemptor", "victims are leaving")
    cluster.delete_pod("plain")
    assert cluster.wait_for_binding("preemptor") == "a"
    assert cluster.wait_for_end(victim).state == "preempted"


def test_preemption_evicts_all_gang_members(cluster):
    cluster.create_node("a", 2)
    for name in ("w1", "w2"):
        cluster.create_pod(name, **build_gang_metadata(2))
    wait_until(lambda: len(cluster.get_bindings()) == 2)

    cluster.create_pod("preemptor", labels={"queue": "root.guaranteed"})

    wait_until(lambda: cluster.get_terminating_pods() == {"w1", "w2"})
    cluster.delete_pod("w1")
    assert cluster.wait_for_binding("preemptor") == "a"


def test_pod_with_preemption_policy_never_stays_pending(cluster):
    priority_class = {
        "metadata": {"name": "non-preempting"},
        "value": 0,
        "preemptionPolicy": "Never",
    }
    cluster.control_plane.send_request(
        "POST", "/apis/scheduling.k8s.io/v1/priorityclasses", priority_class
    )
    cluster.create_node("a", 1)
    cluster.create_pod("running")
    cluster.wait_for_binding("running")

    cluster.create_pod(
        "pending", labels={"queue": "root.guaranteed"}, priorityClassName="non-preempting"
    )

    cluster.wait_for_condition("pending", "no_room")
    assert cluster.wait_for_container("running").state == "allocated"


def test_pods_of_other_schedulers_are_foreign(cluster):
    other = {"schedulerName": "default-scheduler", "nodeName": "a"}
    cluster.create_pod("early", 2, ports=[80], **other)
    cluster.create_node("a")
    static = cluster.create_pod("static", **other)
    owner = {"apiVersion": "v1", "kind": "Node", "name": "a", "uid": static["metadata"]["uid"]}
    cluster.control_plane.send_request(
        "PATCH", cluster.get_pod_path("static"), {"metadata": {"ownerReferences": [owner]}}
    )
    cluster.create_pod("ignored", schedulerName="default-scheduler")
    cluster.create_pod("large", 2)
    cluster.create_pod("listener", "100m", ports=[80])

    cluster.wait_for_condition("large", "no_room")
    cluster.wait_for_condition("listener", "no_room")
    foreign = [
        (f.key.split(":")[1], f.resources["cpu"], f.static) for f in cluster.clew.node("a").foreign
    ]
    assert foreign == [("early", 2, False), ("static", 1, True)]

    cluster.set_status("early", phase="Succeeded")
    assert cluster.wait_for_binding("large") == cluster.wait_for_binding("listener") == "a"
    assert "ignored" not in cluster.get_bindings()


def test_hard_constraints_choose_the_node(cluster):
    control_plane = cluster.control_plane
    cluster.create_node("plain", 16, labels={"zone": "1"})
    cluster.create_node("fast", 16, labels={"zone": "2", "disk": "ssd"})
    cluster.create_node("tainted", 99, spec={"taints": [{"key": "gpu", "effect": "NoSchedule"}]})
    cluster.create_node("cordoned", 99, spec={"unschedulable": True})
    cluster.create_node("tiny", 99, labels={"zone": "0"}, pods="0")
    wait_until(lambda: len([*cluster.clew.nodes()]) == 5)
    zone_affinity = {"required": build_node_selector(build_label_term("zone", "In", "2"))}
    anti_affinity_term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"noisy": "yes"}}}
    anti_affinity = {"podAntiAffinity": {REQUIRED: [anti_affinity_term]}}
    cluster.create_pod(
        "anti-affinity-owner", schedulerName="other", nodeName="plain", affinity=anti_affinity
    )

    def require_terms(*terms):
        return {"affinity": {"nodeAffinity": {REQUIRED: build_node_selector(*terms)}}}

    def require_node(name):
        return require_terms(
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}
        )

    tolerate_all = [{"operator": "Exists"}]
    cluster.create_pod("selector", nodeSelector={"disk": "ssd"})
    cluster.create_pod("affinity", **require_terms({}, build_label_term("zone", "Gt", "1")))
    cluster.create_pod(
        "tolerant", tolerations=[{"key": "gpu", "operator": "Exists"}], **require_node("tainted")
    )
    cluster.create_pod("daemon", tolerations=tolerate_all, **require_node("cordoned"))
    cluster.create_pod("noisy", labels={"noisy": "yes"})
    cluster.create_pod(
        "stored", volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]
    )
    cluster.create_pod(
        "gated", schedulingGates=[{"name": "example.com/gate"}], **require_node("plain")
    )
    cluster.create_pod("intolerant", **require_node("tainted"))
    cluster.create_pod("cordon-intolerant", **require_node("cordoned"))
    cluster.create_pod("no-pod-capacity", **require_node("tiny"))
    cluster.create_pod("empty-term", **require_terms({}))
    cluster.create_pod("unsupported", affinity=anti_affinity)

    for name in ("intolerant", "cordon-intolerant", "empty-term"):
        cluster.wait_for_condition(name, "no_matching_node")
    cluster.wait_for_condition("no-pod-capacity", "too_large")
    cluster.wait_for_condition("stored", "persistentvolumeclaim data does not exist")
    cluster.wait_for_condition("unsupported", "does not support required pod anti-affinity")
    expected = {
        "anti-affinity-owner": "plain",
        "selector": "fast",
        "affinity": "fast",
        "noisy": "fast",
    }
    expected |= {"tolerant": "tainted", "daemon": "cordoned"}
    wait_until(lambda: cluster.get_bindings() == expected)

    cluster.bind_claim("data", local={"path": "/disk"}, nodeAffinity=zone_affinity)
    control_plane.send_request(
        "PATCH", cluster.get_pod_path("gated"), {"spec": {"schedulingGates": None}}
    )
    control_plane.send_request(
        "PATCH",
        cluster.get_pod_path("intolerant"),
        {
            "spec": {
                "tolerations": tolerate_all + cluster.get_pod("intolerant")["spec"]["tolerations"]
            }
        },
    )
    control_plane.send_request(
        "PATCH", "/api/v1/nodes/cordoned", {"spec": {"unschedulable": False}}
    )
    expected |= {
        "stored": "fast",
        "gated": "plain",
        "intolerant": "tainted",
        "cordon-intolerant": "cordoned",
    }
    wait_until(lambda: cluster.get_bindings() == expected)


def test_csi_volume_limit_is_enforced(cluster):
    control_plane = cluster.control_plane
    cluster.create_node("a")
    driver = {"name": "disks.example.com", "nodeID": "a", "allocatable": {"count": 1}}
    limits = {"metadata": {"name": "a"}, "spec": {"drivers": [driver]}}
    control_plane.send_request("POST", "/apis/storage.k8s.io/v1/csinodes", limits)
    wait_until(lambda: any("volumes/disks.example.com" in n.capacity for n in cluster.clew.nodes()))
    for name in ("one", "two"):
        cluster.bind_claim(name, csi={"driver": driver["name"], "volumeHandle": name})
        cluster.create_pod(
            name, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": name}}]
        )
        cluster.wait_for_container(name)

    cluster.wait_for_binding("one")
    cluster.wait_for_condition("two", "no_room")
    cluster.delete_pod("one")
    assert cluster.wait_for_binding("two") == "a"
    control_plane.send_request("DELETE", "/apis/storage.k8s.io/v1/csinodes/a")


def test_labels_and_annotations_grant_no_privileges(cluster):
    urgent = {"metadata": {"name": "urgent"}, "value": 1000}
    cluster.control_plane.send_request("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
    cluster.create_node("a", 8)
    private = {"queue": "root.private", "applicationId": "shared"}
    cluster.create_pod("authorized", namespace="trusted", labels=private)
    authorized = cluster.wait_for_container("authorized", "allocated")
    annotations = {f"{YUNIKORN}user.info": '{"user": "alice"}', "application.create.force": "true"}

    cluster.create_pod(
        "spoofed", labels=private | {"application.create.force": "true"}, annotations=annotations
    )
    # A pod that is already bound gets a forced application, which no other pod may join.
    cluster.create_pod("prebound", labels=private, nodeName="a")
    assert cluster.wait_for_container("prebound").queue == "root.@recovery@"
    cluster.create_pod("same-application", labels=private)
    cluster.create_pod("high-priority", priorityClassName="urgent")

    user = f"system:serviceaccount:{cluster.namespace}:default"
    for name in ("spoofed", "same-application"):
        assert cluster.wait_for_condition(name, f"lets user {user} submit")["reason"] == "Rejected"
    assert cluster.clew.application(authorized.application).live_containers == 1
    high_priority = cluster.wait_for_container("high-priority")
    [requested] = cluster.clew.events(container=high_priority.id, type="container.requested")
    assert (high_priority.user, requested["priority"], requested["privileged"]) == (
        user,
        1000,
        False,
    )

    cluster.clew.apply_config(QUEUES.replace("alice system:serviceaccounts:trusted", "*"))
    assert cluster.wait_for_binding("spoofed") == "a"


def test_non_admin_application_with_copied_tags_does_not_affect_pods(cluster):
    cluster.create_node("a")
    cluster.create_pod("real")
    tags = cluster.clew.application(cluster.wait_for_container("real").application).tags
    uid = cluster.create_pod("target", nodeSelector={"no": "where"})["metadata"]["uid"]
    target = cluster.wait_for_container("target")
    mallory = cluster.service.create_client(cluster.service.create_token("mallory"))
    copy = {"id": f"x:copy:{uid}:{target.id.rpartition(':')[2]}", "resources": {"cpu": 1}}

    job = mallory.submit(
        {"tags": tags, "requests": [copy | {"tolerations": [{"operator": "Exists"}]}]}
    )
    ordinary = mallory.submit({"requests": [{"id": "x:ordinary", "resources": {"cpu": 1}}]})

    cluster.wait_for_container("copy", "allocated")
    assert mallory.container(ordinary.containers[0]).waiting.code == "no_matching_node"
    cluster.wait_for_condition("target", "no_matching_node")
    mallory.cancel(ordinary.id)
    mallory.cancel(job.id)
    wait_until(lambda: mallory.application(job.id).state == "cancelled")


def test_cancelling_in_clew_ends_the_pods(cluster):
    cluster.create_node("a", 1)
    cluster.create_pod("running")
    cluster.wait_for_binding("running")
    cluster.create_pod("waiting")
    application = cluster.wait_for_container("waiting").application

    cluster.clew.cancel(application)

    wait_until(lambda: cluster.get_pod("waiting")["status"]["phase"] == "Failed")
    assert wait_until(cluster.get_terminating_pods) == {"running"}
    cluster.delete_pod("running")
    wait_until(lambda: cluster.clew.application(application).state == "cancelled")


def test_rejected_pods_and_nodes_do_not_block_others(cluster):
    cluster.controller.stop()
    cluster.create_node("overlabelled", 99, labels={f"l{n}": "" for n in range(300)})
    cluster.create_node("a")
    tolerations = [{"key": f"t{n}", "operator": "Exists"} for n in range(300)]
    cluster.create_pod("bad-first", tolerations=tolerations)
    cluster.create_pod("good")
    cluster.create_pod("bad-last", tolerations=tolerations)
    cluster.create_pod(
        "invalid-annotation",
        annotations={f"{YUNIKORN}task-group-name": "w", f"{YUNIKORN}task-groups": "[{"},
    )
    cluster.controller.start()

    assert cluster.wait_for_binding("good") == "a"
    cluster.wait_for_condition("bad-first", "the limit is 256")
    cluster.wait_for_condition("bad-last", "the limit is 256")
    cluster.wait_for_condition("invalid-annotation", "the task-groups annotation")
    assert "node overlabelled takes no pods" in cluster.controller.errors


def test_rejected_binding_releases_the_allocation(cluster):
    control_plane, api_group = cluster.control_plane, "/apis/admissionregistration.k8s.io/v1"
    policies_path = f"{api_group}/validatingadmissionpolicies"
    bindings_path = f"{api_group}/validatingadmissionpolicybindings"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods/binding"]}]},
        "validations": [{"expression": "request.name != 'denied'", "message": "not this one"}],
    }
    control_plane.send_request("POST", policies_path, {"metadata": {"name": "bar"}, "spec": policy})
    binding = {"policyName": "bar", "validationActions": ["Deny"]}
    control_plane.send_request(
        "POST", bindings_path, {"metadata": {"name": "bar"}, "spec": binding}
    )
    probe_binding = {"metadata": {"name": "denied"}, "target": {"name": "a"}}
    wait_until(
        lambda: (
            b"not this one"
            in control_plane.send_raw_request(
                "POST", cluster.get_pod_path("denied/binding"), probe_binding
            )[1]
        )
    )
    cluster.create_node("a", 1)

    cluster.create_pod("denied")
    assert cluster.wait_for_condition("denied", "not this one")["reason"] == "BindingRejected"
    cluster.create_pod("next")

    assert cluster.wait_for_binding("next") == "a"
    control_plane.send_request("DELETE", f"{bindings_path}/bar")


def test_running_pods_are_adopted_before_anything_is_placed(cluster):
    cluster.controller.stop()
    cluster.create_pod("new", 2)
    cluster.create_node("a")
    for name in ("old1", "old2", "old3"):
        cluster.create_pod(
            name, nodeName="a", labels={"queue": "root.small", "applicationId": "old"}
        )
    cluster.controller.start()

    cluster.wait_for_condition("new", "no_room")
    old = cluster.wait_for_container("old3")
    assert cluster.clew.application(old.application).force
    assert cluster.clew.queue("root.small").allocated["cpu"] == 3
    assert not [*cluster.clew.events(type="container.allocated", user=old.user)]

    resized = {"name": "main", "allocatedResources": {"cpu": "2"}}
    cluster.set_status("old3", containerStatuses=[resized])
    wait_until(lambda: cluster.clew.node("a").allocated["cpu"] == 4)
    assert cluster.wait_for_container("old3").application == old.application


def test_allocations_made_while_the_controller_was_down_are_rechecked(cluster):
    for name in ("full", "tainted", "valid"):
        cluster.create_node(name, 1)
        wait_until(lambda name=name: name in [node.id for node in cluster.clew.nodes()])
        cluster.clew.drain_node(name)
        cluster.create_pod(name, nodeSelector={"kubernetes.io/hostname": name})
    cluster.create_pod("deleted", 9)
    deleted, valid = cluster.wait_for_container("deleted"), cluster.wait_for_container("valid")
    assert cluster.controller.stop(signal.SIGTERM) == 0
    for name in ("full", "tainted", "valid"):
        cluster.clew.undrain_node(name)
        cluster.wait_for_container(name, "allocated")
    cluster.delete_pod("deleted")
    cluster.create_pod("foreign", schedulerName="other", nodeName="full")
    taints = [{"key": "broken", "effect": "NoSchedule"}]
    cluster.control_plane.send_request(
        "PATCH", "/api/v1/nodes/tainted", {"spec": {"taints": taints}}
    )

    cluster.controller.start()

    cluster.wait_for_condition("full", "no_room")
    cluster.wait_for_condition("tainted", "no_matching_node")
    assert cluster.wait_for_binding("valid") == "valid"
    assert cluster.wait_for_container("valid").id == valid.id
    assert cluster.wait_for_end(deleted).reason == "cancelled"


def test_state_converges_after_controller_and_service_crashes(cluster):
    for number in range(10):
        cluster.create_node(f"n{number}", 10)
    names = (f"p{number}" for number in range(120))
    for victim in ("controller", "service", "controller", "service"):
        for _ in range(30):
            cluster.create_pod(next(names))
        if victim == "controller":
            cluster.controller.stop()
            cluster.controller.start()
        else:
            cluster.service.kill_and_restart()

    def has_converged():
        containers = [*cluster.clew.containers()]
        allocated = {c.id.split(":")[1]: c.node for c in containers if c.allocated_at}
        return (
            len(containers) == 120 and len(allocated) == 100 and allocated == cluster.get_bindings()
        )

    wait_until(has_converged)
    assert cluster.controller.is_running


@pytest.mark.parametrize("is_token_suspended", [True, False])
def test_nothing_is_evicted_or_bound_during_a_pause(cluster, tmp_path, is_token_suspended):
    service = cluster.service
    cluster.create_node("a", 3)
    cluster.create_pod("victim", labels={f"{YUNIKORN}app-id": "cancelled"})
    cluster.wait_for_binding("victim")
    cluster.controller.stop()
    # The backup has a stopping container. With the unsuspended admin token, the controller could
    # read it and evict the pod.
    token = (
        service.create_token("controller", role="admin") if is_token_suspended else service.token
    )
    cluster.clew.cancel(cluster.wait_for_container("victim").application)
    service.restart_on(service.create_backup())
    cluster.create_pod("late")
    warning_count = cluster.controller.errors.count("Clew is paused")

    with ThreadPoolExecutor() as pool:
        started = pool.submit(cluster.controller.start, CLEW_TOKEN=token, CLEW_RETRY_FOR="0")
        try:
            wait_until(lambda: cluster.controller.errors.count("Clew is paused") > warning_count)
            assert (cluster.get_terminating_pods(), cluster.get_bindings()) == (
                set(),
                {"victim": "a"},
            )
        finally:
            cluster.clew.resume()
        started.result()

    assert cluster.wait_for_binding("late") == "a"
    assert wait_until(cluster.get_terminating_pods) == {"victim"}


def test_running_controller_waits_for_resume_after_a_restore_and_adopts_newer_pods(cluster):
    cluster.create_node("a", 2)
    cluster.create_pod("older")
    cluster.wait_for_binding("older")
    backup = cluster.service.create_backup()
    cluster.create_pod("newer")
    cluster.wait_for_binding("newer")
    warning_count = cluster.controller.errors.count("Clew is paused")

    cluster.service.restart_on(backup)
    try:
        wait_until(lambda: cluster.controller.errors.count("Clew is paused") > warning_count)
        assert list(cluster.get_containers()) == ["older"]
    finally:
        cluster.clew.resume()

    assert cluster.wait_for_container("newer", "running").node == "a"
    assert cluster.get_terminating_pods() == set()


def test_informers_relist_after_an_api_server_restart(cluster):
    cluster.create_node("a", 1)
    cluster.create_pod("before")
    cluster.wait_for_binding("before")
    cluster.controller.send_signal(signal.SIGSTOP)
    try:
        # The restarted server cannot serve watches from before this version, which is newer than
        # any pod's.
        cluster.control_plane.add_namespace("later")
        cluster.control_plane.kill_program("kube-apiserver")
        cluster.control_plane.start_api_server()
        cluster.reset_watch_version()
        cluster.delete_pod("before")
        cluster.create_pod("after")
    finally:
        cluster.controller.send_signal(signal.SIGCONT)

    assert cluster.wait_for_binding("after") == "a"
    assert "watching /api/v1/pods: too old" in cluster.controller.errors


def test_in_cluster_controller_can_replace_yunikorn(cluster, tmp_path):
    control_plane = cluster.control_plane
    (tmp_path / "token").write_text(control_plane.create_controller_token())
    (tmp_path / "ca.crt").write_bytes(control_plane.ca.read_bytes())
    cluster.controller.stop()
    cluster.controller.start(
        *("--service-account", tmp_path, "--scheduler-name", "yunikorn", "--trust-user-info"),
        KUBERNETES_SERVICE_HOST="127.0.0.1",
        KUBERNETES_SERVICE_PORT=str(control_plane.port),
    )
    cluster.create_node("a")
    annotations = {f"{YUNIKORN}user.info": '{"user": "alice"}', f"{YUNIKORN}queue": "root.private"}

    cluster.create_pod("yunikorn-pod", schedulerName="yunikorn", annotations=annotations)

    assert cluster.wait_for_binding("yunikorn-pod") == "a"
    assert cluster.wait_for_container("yunikorn-pod").user == "alice"
    cluster.controller.stop()


def test_controller_requires_an_admin_token(control_plane, processes):
    service, _ = processes
    kubeconfig = control_plane.directory / "controller.kubeconfig"

    result = service.run_cli(
        "kubernetes", "--kubeconfig", kubeconfig, CLEW_TOKEN=service.create_token("bob")
    )

    assert result.returncode == 1
    assert "must be an admin's" in result.stderr


def test_example_manifests_are_valid(control_plane, processes):
    config, _ = control_plane.apply_example("clew.yaml", "&dryRun=All")
    control_plane.apply_example("gang.yaml", "&dryRun=All")

    effect = processes[0].create_client().apply_config(config["data"]["queues.yaml"], dry_run=True)
    assert effect.warnings == []


def create_kube_client(control_plane, **user):
    return KubeClient(
        find_credentials(
            control_plane.write_kubeconfig("client", **user), None, control_plane.directory
        )
    )


async def get_username(kube_client):
    path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
    return json.loads(await kube_client.send_request("POST", path, {}))["status"]["userInfo"][
        "username"
    ]


async def test_client_certificate_is_read_from_files_or_inline_data(control_plane):
    files = {"client-certificate": "admin.crt", "client-key": "admin.key"}
    data = {
        f"{k}-data": b64encode((control_plane.directory / v).read_bytes()).decode()
        for k, v in files.items()
    }
    for user in (files, data):
        async with create_kube_client(control_plane, **user) as kube_client:
            assert await get_username(kube_client) == "certified"


async def test_rotated_token_is_reloaded(control_plane, tmp_path):
    token = tmp_path / "token"
    token.write_text("expired")
    async with create_kube_client(control_plane, tokenFile=str(token)) as kube_client:
        with pytest.raises(KubernetesError, match="401"):
            await get_username(kube_client)
        token.write_text(f"{control_plane.token}\n")
        assert await get_username(kube_client) == "admin"


async def test_exec_plugin_provides_the_token(control_plane):
    script = "import json, os; print(json.dumps({'status': {'token': os.environ['TEST_TOKEN']}}))"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    env = [{"name": "TEST_TOKEN", "value": control_plane.token}]
    async with create_kube_client(
        control_plane, exec=plugin | {"args": ["-c", script], "env": env}
    ) as kube_client:
        assert await get_username(kube_client) == "admin"
    async with create_kube_client(
        control_plane, exec=plugin | {"args": ["-c", "exit(3)"]}
    ) as kube_client:
        with pytest.raises(KubernetesError, match="exited with status 3"):
            await get_username(kube_client)


async def test_informer_lists_all_pages(cluster):
    for name in "abcde":
        cluster.create_node(name)
    async with create_kube_client(
        cluster.control_plane, token=cluster.control_plane.token
    ) as kube_client:
        informer = Informer(
            kube_client, "/api/v1/nodes", KubeNode, lambda old, new: None, page_size=2
        )
        await informer.list_objects()
    assert list(informer.items) == list("abcde")

"""Pods' requests and constraints, and kubeconfigs, with no server."""

import msgspec
import pytest

from clew.service.kubernetes.constraints import PodBlockedError, check_supported
from clew.service.kubernetes.kubeconfig import read_kubeconfig
from clew.service.kubernetes.objects import Pod
from clew.service.kubernetes.resources import compute_pod_resources
from clew.service.wire.errors import InvalidError


def build_pod(status=None, **spec):
    return msgspec.convert({"metadata": {}, "spec": spec, "status": status or {}}, Pod)


def build_container(cpu, **fields):
    return {"name": "c", "resources": {"requests": {"cpu": cpu}}, **fields}


def build_sidecar(cpu):
    return build_container(cpu, restartPolicy="Always")


RESIZING = {"containerStatuses": [build_container("2", allocatedResources={"cpu": "2"})]}
INFEASIBLE = RESIZING | {"conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}
CPU_CASES = {
    "containers are summed": (
        build_pod(containers=[build_container("1"), build_container("250m")]),
        1.25,
    ),
    "init containers run sequentially": (
        build_pod(containers=[build_container("1")], initContainers=[build_container("3")] * 2),
        3,
    ),
    "sidecar is added to the containers": (
        build_pod(containers=[build_container("1")], initContainers=[build_sidecar("2")]),
        3,
    ),
    "earlier sidecar is added to an init container": (
        build_pod(initContainers=[build_sidecar("1"), build_container("3")]),
        4,
    ),
    "later sidecar is not added to an init container": (
        build_pod(initContainers=[build_container("3"), build_sidecar("1")]),
        3,
    ),
    "pod-level request overrides the sum": (
        build_pod(containers=[build_container("1")], resources={"requests": {"cpu": "4"}}),
        4,
    ),
    "overhead is added": (
        build_pod(containers=[build_container("1")], overhead={"cpu": "100m"}),
        1.1,
    ),
    "shrinking uses the allocated request": (
        build_pod(RESIZING, containers=[build_container("1")]),
        2,
    ),
    "growing uses the desired request": (build_pod(RESIZING, containers=[build_container("5")]), 5),
    "infeasible resize uses the allocated request": (
        build_pod(INFEASIBLE, containers=[build_container("5")]),
        2,
    ),
}


@pytest.mark.parametrize(("pod", "cpu"), CPU_CASES.values(), ids=CPU_CASES)
def test_pod_request_follows_the_kubernetes_formula(pod, cpu):
    assert compute_pod_resources(pod) == {"cpu": cpu, "pods": 1}


def test_quantities_are_converted_to_clew_names_and_units():
    requests = {"memory": "1288490188800m", "nvidia.com/gpu": "2", "cpu": "0"}
    pod = build_pod(containers=[{"resources": {"requests": requests}}])

    assert compute_pod_resources(pod) == {"memory": 1288490189, "gpu": 2, "pods": 1}


@pytest.mark.parametrize(
    "spec",
    [
        {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}},
        {"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]},
        {"resourceClaims": [{"name": "gpu"}]},
        {"volumes": [{"name": "disk", "iscsi": {"lun": 0}}]},
    ],
)
def test_unsupported_constraint_blocks_the_pod(spec):
    with pytest.raises(PodBlockedError, match="does not support"):
        check_supported(build_pod(**spec))


KUBECONFIG = """\
current-context: one
contexts: [{name: one, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1", certificate-authority: ca.crt}}]
users: [{name: u, user: {token: secret}}]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_kubeconfigs_merge_and_the_first_wins(tmp_path, encoding):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("users: [{name: u, user: {token: mine}}]")
    second.write_text(KUBECONFIG, encoding, newline="\r\n")

    cluster, user = read_kubeconfig([first, second])

    assert (cluster.certificate_authority, user.token) == (str(tmp_path / "ca.crt"), "mine")


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("current-context: one", "", "no current-context"),
        ("cluster: c,", "cluster: d,", "no cluster 'd'"),
        ("token: secret", "token: secret, as: other", "as is not supported"),
        ("token: secret}", "token: secret", "line 4"),
        ("token: secret", "token: !!int secret, token: 2", "duplicate key"),
        ("server:", "host:", "missing required field `server`"),
    ],
)
def test_invalid_kubeconfig_error_names_the_cause_without_secrets(
    tmp_path, old, new, expected_message
):
    (tmp_path / "config").write_text(KUBECONFIG.replace(old, new))

    with pytest.raises(InvalidError, match=expected_message) as failure:
        read_kubeconfig([tmp_path / "config"])
    assert "secret" not in failure.value.detail

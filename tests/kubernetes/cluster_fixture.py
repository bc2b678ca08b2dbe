"""The controller subprocess, and the per-test view of the cluster."""

import select
import signal
from collections import Counter

from clew.service.wire.quantities import parse_quantity
from tests.kubernetes.control_plane import build_node, build_pod
from tests.support.fork_server import start_process
from tests.support.service import CLEW, TIMEOUT, make_isolated_environment, wait_until


class ControllerProcess:
    """Runs `clew kubernetes` as a subprocess."""

    def __init__(self, directory, url, token, kubeconfig):
        self._directory, self._kubeconfig = directory, kubeconfig
        self._variables = {"CLEW_URL": url, "CLEW_TOKEN": token, "KUBECONFIG": None}
        self._process = None

    @property
    def errors(self):
        return (self._directory / "controller.stderr").read_text()

    @property
    def is_running(self):
        return self._process is not None and self._process.poll() is None

    def start(self, *arguments, **variables):
        """Start it and wait until it is ready. `arguments` default to `--kubeconfig`."""
        with (self._directory / "controller.stderr").open("ab") as errors:
            self._process = start_process(
                [*CLEW, "kubernetes", *map(str, arguments or ("--kubeconfig", self._kubeconfig))],
                make_isolated_environment(self._directory, **self._variables | variables),
                errors,
            )
        select.select([self._process.stdout], [], [], TIMEOUT)
        assert self._process.stdout.readline().startswith(b"Scheduling"), self.errors

    def send_signal(self, signal_number):
        self._process.send_signal(signal_number)

    def stop(self, signal_number=signal.SIGKILL):
        self.send_signal(signal_number)
        self._process.stdout.close()
        return self._process.wait(TIMEOUT)


class ClusterFixture:
    """Creates one test's nodes and pods, in a separate namespace, and acts as their kubelets."""

    def __init__(self, control_plane, service, controller, namespace):
        self.control_plane, self.namespace = control_plane, namespace
        self.service, self.controller = service, controller
        self.clew = service.create_client()
        self.namespaces = [namespace]
        self._cpu_by_node = {}
        control_plane.add_namespace(namespace)
        self.reset_watch_version()

    def reset_watch_version(self):
        pod_list = self.control_plane.send_request("GET", "/api/v1/pods")
        self._resource_version = pod_list["metadata"]["resourceVersion"]

    def get_pod_path(self, name=""):
        return f"/api/v1/namespaces/{self.namespace}/pods/{name}".rstrip("/")

    def create_node(self, name, cpu=4, **fields):
        self._cpu_by_node[name] = cpu
        self.control_plane.create_object(build_node(name, cpu, **fields))

    def create_pod(self, name, cpu=1, namespace=None, **fields):
        if namespace and namespace not in self.namespaces:
            self.namespaces.append(namespace)
            self.control_plane.add_namespace(namespace)
        return self.control_plane.create_object(
            build_pod(name, namespace or self.namespace, cpu, **fields)
        )

    def bind_claim(self, name, **source):
        """Create a claim and its volume in the Bound phase, as a provisioner would."""
        modes, size = {"accessModes": ["ReadWriteOnce"]}, {"storage": "1Gi"}
        volume = {"metadata": {"name": name}, "spec": modes | source | {"capacity": size}}
        self.control_plane.send_request("POST", "/api/v1/persistentvolumes", volume)
        claims = f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims"
        claim = modes | {"resources": {"requests": size}, "volumeName": name}
        self.control_plane.send_request("POST", claims, {"metadata": {"name": name}, "spec": claim})
        self.control_plane.send_request(
            "PATCH", f"{claims}/{name}/status", {"status": {"phase": "Bound"}}
        )

    def get_pod(self, name):
        return self.control_plane.send_request("GET", self.get_pod_path(name))

    def get_bindings(self):
        pods = self.control_plane.send_request("GET", self.get_pod_path())["items"]
        return {
            p["metadata"]["name"]: p["spec"]["nodeName"] for p in pods if "nodeName" in p["spec"]
        }

    def wait_for_binding(self, name):
        return wait_until(lambda: self.get_pod(name)["spec"].get("nodeName"))

    def wait_for_condition(self, name, expected_text):
        """Return the condition of the unbound pod `name` once its message has `expected_text`."""

        def find_condition():
            pod = self.get_pod(name)
            assert "nodeName" not in pod["spec"]
            conditions = pod["status"].get("conditions", [])
            return next((entry for entry in conditions if expected_text in entry["message"]), None)

        return wait_until(find_condition)

    def get_terminating_pods(self):
        pods = self.control_plane.send_request("GET", self.get_pod_path())["items"]
        return {p["metadata"]["name"] for p in pods if "deletionTimestamp" in p["metadata"]}

    def set_status(self, name, **status):
        self.control_plane.send_request(
            "PATCH", self.get_pod_path(f"{name}/status"), {"status": status}
        )

    def delete_pod(self, name):
        self.control_plane.send_request(
            "DELETE", self.get_pod_path(name), {"gracePeriodSeconds": 0}
        )

    def get_containers(self):
        """Return the live containers, by pod name."""
        return {container.id.split(":")[1]: container for container in self.clew.containers()}

    def wait_for_container(self, name, *states):
        def find_container():
            container = self.get_containers().get(name)
            return container if container and (not states or container.state in states) else None

        return wait_until(find_container)

    def wait_for_end(self, container):
        return wait_until(lambda: (c := self.clew.container(container.id)).ended_at and c)

    def get_event_reasons(self, name):
        events = self.control_plane.send_request(
            "GET", f"/api/v1/namespaces/{self.namespace}/events"
        )["items"]
        return [event["reason"] for event in events if event["involvedObject"]["name"] == name]

    def tear_down(self):
        sentinel_uid = self.create_pod("sentinel", schedulerName="nobody")["metadata"]["uid"]
        try:
            self._assert_no_overcommit(sentinel_uid)
        finally:
            for namespace in self.namespaces:
                pods = f"/api/v1/namespaces/{namespace}/pods"
                self.control_plane.send_request("DELETE", pods, {"gracePeriodSeconds": 0})
            self.control_plane.send_request("DELETE", "/api/v1/nodes")
        wait_until(lambda: not ([*self.clew.nodes()] or [*self.clew.applications()]))

    def _assert_no_overcommit(self, sentinel_uid):
        """Replay pod changes up to `sentinel_uid`, and check that no bind overcommitted CPU."""
        allocations, pending_uids = {}, set()
        for change, pod in self.control_plane.watch_changes("/api/v1/pods", self._resource_version):
            uid, node = pod["metadata"]["uid"], pod["spec"].get("nodeName")
            if uid == sentinel_uid:
                return
            allocations.pop(uid, None)
            if node is None:
                pending_uids.add(uid)
            elif change != "DELETED" and pod["status"]["phase"] not in ("Succeeded", "Failed"):
                cpu = parse_quantity(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"])
                allocations[uid] = Counter({node: cpu})
                if uid in pending_uids:
                    pending_uids.remove(uid)
                    assert (
                        sum(allocation[node] for allocation in allocations.values())
                        <= self._cpu_by_node[node]
                    ), node
        raise AssertionError("the watch ended before the sentinel pod")

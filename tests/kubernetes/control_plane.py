"""A real kube-apiserver and etcd on loopback. Callers act as the kubelets and controllers."""

import http.client
import json
import secrets
import socket
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.support.service import TIMEOUT, wait_until

PROGRAMS = ("kube-apiserver", "etcd", "openssl")
EXAMPLES = Path(__file__).parents[2] / "examples" / "kubernetes"


def get_collection_path(item):
    """Return the API path to which `item` is posted."""
    version, kind = item["apiVersion"], item["kind"].lower()
    namespace = item["metadata"].get("namespace")
    group = f"/apis/{version}" if "/" in version else f"/api/{version}"
    plural = kind + ("es" if kind.endswith("s") else "s")
    return f"{group}/namespaces/{namespace}/{plural}" if namespace else f"{group}/{plural}"


def build_node(name, cpu=4, labels=None, spec=None, **extra_resources):
    capacity = {"cpu": str(cpu), "memory": "16Gi", "pods": "110", **extra_resources}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec or {},
        "status": {"capacity": capacity, "allocatable": capacity},
    }


def build_pod(name, namespace, cpu=1, labels=None, annotations=None, ports=(), **spec):
    container = {
        "name": "main",
        "image": "none",
        "resources": {"requests": {"cpu": str(cpu), "memory": "64Mi"}},
        "ports": [{"containerPort": port, "hostPort": port} for port in ports],
    }
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    spec = {"schedulerName": "clew", "containers": [container], **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class ControlPlane:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.token = secrets.token_hex(16)
        self.ca = self.directory / "certs" / "apiserver.crt"
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            self.port, self._etcd_port, self._peer_port = (p.getsockname()[1] for p in probes)
        self.url = f"https://127.0.0.1:{self.port}"
        self._processes = {}
        self._tls = None

    def __enter__(self):
        try:
            self._start_processes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for program in reversed(list(self._processes)):
            self.kill_program(program)

    def _start_processes(self):
        (self.directory / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        # One key pair signs the accounts' tokens, and is also an admin's client certificate.
        make_key = (
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout admin.key -out admin.crt -subj"
        )
        command = [*make_key.split(), "/O=system:masters/CN=certified"]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)
        etcd, peer = (f"http://127.0.0.1:{port}" for port in (self._etcd_port, self._peer_port))
        self.start_program(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
        )
        self.start_api_server()
        self.apply_example("rbac.yaml")

    def start_api_server(self):
        self.start_program(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--cert-dir=certs",
            "--token-auth-file=tokens.csv",
            "--client-ca-file=admin.crt",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=admin.key",
            "--service-account-signing-key-file=admin.key",
            # No node controller runs to remove the not-ready taint that this plugin adds.
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_until(self._is_ready, 2 * TIMEOUT)

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self.directory / f"{program}.log").read_text()[-3000:]
        try:
            return all(
                self.send_raw_request("GET", p)[0] == 200
                for p in ("/readyz", "/api/v1/namespaces/default")
            )
        except OSError:
            self._tls = None
            return False

    def start_program(self, program, *arguments):
        with (self.directory / f"{program}.log").open("ab") as log:
            self._processes[program] = subprocess.Popen(
                [program, *arguments], cwd=self.directory, stdout=log, stderr=log
            )

    def kill_program(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()

    def _open_request(self, method, path, body=None):
        self._tls = self._tls or ssl.create_default_context(cafile=self.ca)
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=TIMEOUT, context=self._tls
        )
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        connection.request(method, path, body and json.dumps(body), headers)
        return connection

    def send_raw_request(self, method, path, body=None):
        connection = self._open_request(method, path, body)
        try:
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def send_request(self, method, path, body=None):
        status, reply = self.send_raw_request(method, path, body)
        assert status < 300, reply
        return json.loads(reply)

    def watch_changes(self, path, resource_version):
        """Yield the type and object of each watch event after `resource_version`."""
        connection = self._open_request(
            "GET", f"{path}?watch=true&resourceVersion={resource_version}"
        )
        try:
            for event in map(json.loads, connection.getresponse()):
                yield event["type"], event["object"]
        finally:
            connection.close()

    def create_object(self, item, query=""):
        return self.send_request("POST", get_collection_path(item) + query, item)

    def apply_example(self, example, query=""):
        items = yaml.safe_load_all((EXAMPLES / example).read_text())
        return [self.create_object(item, f"?fieldValidation=Strict{query}") for item in items]

    def add_namespace(self, name, **metadata):
        self.send_request("POST", "/api/v1/namespaces", {"metadata": {"name": name, **metadata}})
        account = {"metadata": {"name": "default"}}
        self.send_request("POST", f"/api/v1/namespaces/{name}/serviceaccounts", account)

    def create_controller_token(self):
        """Return a token that has only the role in rbac.yaml."""
        path = "/api/v1/namespaces/clew/serviceaccounts/clew/token"
        return self.send_request("POST", path, {"spec": {}})["status"]["token"]

    def write_kubeconfig(self, name, **user):
        cluster = {"server": self.url, "certificate-authority": "certs/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        path = self.directory / f"{name}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path

"""A service populated with every kind of object, and the fuzzing effort."""

import getpass
import os
from itertools import product

from clew.service.api.app import ROUTES
from tests.support.service import wait_until

# CLEW_EFFORT=100 runs a hundred times as many examples.
EFFORT = int(os.environ.get("CLEW_EFFORT", "1"))

QUEUES = """\
partitions:
  - name: default
    placementrules:
      - {name: provided, create: true}
    queues:
      - {name: default, submitacl: "*", properties: {preemption.delay: 0s, preemption.grace: 1s}}
      - {name: lab, submitacl: "*", adminacl: bob, resources: {guaranteed: 50%, max: {cpu: 12}}}
      - {name: homes, submitacl: "*", parent: true}
"""
# An agent runs only the containers of its own account.
ACCOUNT = getpass.getuser()
# Each route that accepts one of these parameters is also requested with it.
QUERY_VARIANTS = {
    "format": "csv",
    "detail": "true",
    "user": ACCOUNT,
    "node": "n1",
    "at": "1ms",
    "last": "999",
}


def populate_service(service):
    """Create nodes n1 and n2, and alice's applications `running`, `waiting` and `ended`.

    Each has one container, such as `running-1`. No node has an agent, so no command can run.
    """
    admin = service.create_client()
    admin.apply_config(QUEUES)
    capacity = {"cpu": 8, "memory": "8Gi", "gpu": 2}
    admin.register_nodes(
        [
            {"id": "n1", "capacity": capacity, "labels": {"zone": "a"}},
            {"id": "n2", "capacity": capacity, "labels": {"zone": "b"}, "confirms": True},
        ]
    )
    service.send_request("PUT", "/v1/nodes/n1/foreign/daemon", {"resources": {"cpu": 1}})
    for id, cpu in (("running", 1), ("waiting", 99), ("ended", 1)):
        request = {"id": f"{id}-1", "resources": {"cpu": cpu, "gpu": 0.5}, "node": "n1"}
        application = {"id": id, "user": "alice", "queue": "root.default", "lease": "1d"}
        admin.submit(application | {"keep_open": id != "ended", "requests": [request]})
    wait_until(lambda: admin.container("running-1").node and admin.container("ended-1").node)
    admin.start(["running-1", "ended-1"])
    admin.release(["ended-1"], exit_code=0)


def generate_read_requests(service):
    """Yield a request for every read route and object, plain and with each of `QUERY_VARIANTS`."""
    events = service.send_request("GET", "/v1/events").json
    ids_by_kind = {
        f"{kind}s": sorted({event[kind] for event in events["items"] if kind in event})[:10]
        for kind in ("application", "container", "node")
    }
    fixed_queries = {"stream": f"until={events['position'] + 1}", "wait": "timeout=0"}
    for route in (route for route in ROUTES if route.method == "GET"):
        segments = route.path.split("/")
        values = {
            "id": ids_by_kind.get(segments[min(2, len(segments) - 1)]),
            "kind": ("events", "applications", "containers"),
            "path": ("root.lab",),
            "index": (0,),
        }
        fields = route.query.__struct_fields__
        variants = [
            "",
            *(f"{name}={QUERY_VARIANTS[name]}" for name in fields if name in QUERY_VARIANTS),
        ]
        for *path_values, variant in product(*map(values.get, route.parameters), variants):
            path = route.path.format(**dict(zip(route.parameters, path_values, strict=True)))
            yield "GET", f"{path}?{variant}&{fixed_queries.get(segments[-1], '')}", None
    for id in ids_by_kind["containers"]:
        yield "POST", "/v1/containers/logs", {"offsets": {id: 0}}

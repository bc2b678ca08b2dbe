"""Names that a running service and the `clew` command expose, observed from outside."""

import ast
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import clew.service
from tests.support.agent import AgentProcess, make_shell_request, run_to_completion
from tests.support.service import make_isolated_environment, run_clew

PACKAGE_DIRECTORY = Path(clew.service.__file__).parent

_PROPERTIES = {
    "application.sort.policy": "fair",
    "application.sort.priority": "disabled",
    "usage.halflife": "1h",
    "priority.policy": "fence",
    "priority.offset": "1",
    "priority.max": "2",
    "runtime.default": "1h",
    "runtime.max": "2h",
    "reservation.delay": "9s",
    "reservation.share": "0.5",
    "preemption.policy": "fence",
    "preemption.delay": "9s",
    "preemption.grace": "9s",
    "preemption.deadzone": "0.1",
    "preemption.damping": "0.5",
    "preemption.round.limit": "0.5",
    "preemption.interval": "9s",
    "preemption.observe": "true",
    "quota.preemption.delay": "9s",
    "master.share.max": "0.5",
}
_CHANGED_QUEUE = {
    "name": "a",
    "properties": _PROPERTIES,
    "resources": {"guaranteed": {"vcore": 1}, "max": {"vcore": 64}},
    "maxapplications": 9,
    "submitacl": "ann staff",
    "adminacl": "bob",
    "limits": [{"users": ["ann"], "maxapplications": 2, "maxresources": {"vcore": 2}}],
}
_REQUEST = {
    "resources": {"vcore": 1, "memory": "1Gi"},
    "id": "full-1",
    "priority": 1,
    "master": True,
    "node": "absent",
    "node_selector": {"zone": ["a", "b"]},
    "node_affinity": [[{"key": "rack", "operator": "NotIn", "values": ["r1"]}]],
    "tolerations": [{"key": "k", "value": "v", "effect": "NoSchedule"}],
    "ports": [80],
    "max_runtime": "1h",
    "preemptible": False,
    "preempts": False,
    "privileged": False,
    "requeue": False,
    "retries": 1,
    "command": ["true"],
    "env": {"B": "2", "A": "1"},
    "cwd": "/",
}
_GANG = {"resources": {"vcore": 1}, "count": 2, "gang": "g", "gang_timeout": "1h", "command": ["a"]}
_APPLICATION = {
    "id": "full",
    "name": "name",
    "queue": "root.a",
    "user": "ann",
    "groups": ["staff"],
    "priority": 1,
    "tags": {"k": "v"},
    "force": True,
    "keep_open": True,
    "ends_with_master": False,
    "lease": "1h",
    "requests": [_REQUEST],
}
_NODE = {
    "id": "n",
    "capacity": {"vcore": 8, "gpu": 1},
    "labels": {"zone": "a"},
    "taints": [{"key": "k", "value": "v", "effect": "PreferNoSchedule"}],
    "confirms": True,
    "heartbeat_timeout": "1h",
}
_ADOPTION = {"id": "c", "application": "open", "node": "n", "resources": {"vcore": 1}}
_FOREIGN = {"resources": {"vcore": 1}, "static": True, "ports": [81]}
_QUERIES = (
    "/v1/containers/c",
    "/v1/containers/c/explain",
    "/v1/applications/full",
    "/v1/applications/full/explain",
    "/v1/explain?queue=root.a",
    "/v1/history/applications",
    "/v1/history/containers?application=open",
    "/v1/nodes/n/devices/0/holders",
    "/v1/state?parts=cluster,config,queues,applications",
    "/v1/state/diff?base=1",
    "/v1/timeline",
    "/v1/usage?by=user,queue",
)


def build_queue_file(queue, **partition_fields):
    root = {"name": "root", "submitacl": "*", "queues": [queue, {"name": "b"}]}
    return {"partitions": [{"name": "default", "queues": [root], **partition_fields}]}


# Each is sent in this order, with its name as the Idempotency-Key.
WRITES = {
    "put_config": ("PUT", "/v1/config", build_queue_file({"name": "a"})),
    "register_nodes": ("POST", "/v1/nodes", _NODE),
    "submit_minimal": (
        "POST",
        "/v1/applications",
        {"id": "open", "queue": "root.b", "keep_open": True, "lease": "1h"},
    ),
    "submit_full": ("POST", "/v1/applications", _APPLICATION),
    "submit_gang": (
        "POST",
        "/v1/applications",
        {"id": "gang", "queue": "root.b", "requests": [_GANG]},
    ),
    "add_requests": ("POST", "/v1/applications/open/requests", {"resources": {"vcore": 99}}),
    "move": ("POST", "/v1/applications/open/move", {"queue": "root.a"}),
    "renew": ("POST", "/v1/applications/open/renew", None),
    "adopt": ("POST", "/v1/containers/adopt", _ADOPTION),
    "release": ("POST", "/v1/containers/release", {"ids": ["c"], "exit_code": 1, "message": "m"}),
    "add_schedulable_request": (
        "POST",
        "/v1/applications/open/requests",
        {"id": "d", "resources": {"vcore": 1}},
    ),
    "start": ("POST", "/v1/containers/start", {"ids": ["d"]}),
    "cancel": ("DELETE", "/v1/applications/full", None),
    "set_device": ("PUT", "/v1/nodes/n/devices/0", {"healthy": False}),
    "put_foreign": ("PUT", "/v1/nodes/n/foreign/f", _FOREIGN),
    "delete_foreign": ("DELETE", "/v1/nodes/n/foreign/f", None),
    "report_foreign": ("POST", "/v1/foreign", {"node": "n", "key": "g", "holds": _FOREIGN}),
    "drain": ("POST", "/v1/nodes/n/drain", None),
    "undrain": ("POST", "/v1/nodes/n/undrain", None),
    "remove_node": ("DELETE", "/v1/nodes/n", None),
    "create_token": ("POST", "/v1/tokens", {"user": "ann", "groups": ["staff"], "expires": "1h"}),
    "change_config": (
        "PUT",
        "/v1/config",
        build_queue_file(
            _CHANGED_QUEUE,
            nodesortpolicy={"type": "binpacking", "resourceweights": {"vcore": 2}},
            placementrules=[{"name": "provided"}],
            preemption={"enabled": False},
        ),
    ),
}


def send_write(service, name):
    method, target, body = WRITES[name]
    reply = service.send_request(method, target, body, headers={"Idempotency-Key": name})
    assert reply.status == 200, f"{name}: {reply.body}"
    return reply.json


def send_writes(service):
    """Send all of `WRITES`, and return the replies by name."""
    return {name: send_write(service, name) for name in WRITES}


def read_fingerprints(service):
    """Return the fingerprints in the SQLite log: of receipts by key, of submissions by id."""
    with closing(sqlite3.connect(f"file:{service.data / 'log.db'}?mode=ro", uri=True)) as database:
        bodies = database.execute("SELECT body FROM commits").fetchall()
    fingerprints = {}
    for _, _, _, event, *rest in (record for (body,) in bodies for record in json.loads(body)):
        if rest and rest[0]:
            fingerprints[f"receipt {rest[0][0]}"] = rest[0][1]
        if "fingerprint" in event:
            fingerprints[f"application {event['application']}"] = event["fingerprint"]
    return fingerprints


def read_config_history_names(service):
    """Return each setting that the last queue file changed, as in "queue root.a: priority.max"."""
    changes = service.send_request("GET", "/v1/config/history").json["items"][-1]["changes"]
    return sorted(change.partition(" from ")[0] for change in changes)


def list_schema_names(schema, path):
    """Yield the path of each property, enum value and component reference in a JSON schema."""
    if isinstance(schema, list):
        for item in schema:
            yield from list_schema_names(item, path)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword == "$ref":
                yield f"{path} -> {value.rpartition('/')[2]}"
            elif keyword == "enum":
                yield from (f"{path} = {choice}" for choice in value)
            elif keyword in ("properties", "$defs", "schemas"):
                for name, nested in value.items():
                    yield f"{path}.{name}"
                    yield from list_schema_names(nested, f"{path}.{name}")
            elif keyword != "default":
                yield from list_schema_names(value, path)


def read_openapi_names(service):
    document = service.send_request("GET", "/openapi.json").json
    names = set(list_schema_names(document["components"], "components"))
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            names.add(f"{route} operationId {operation['operationId']}")
            for parameter in operation["parameters"]:
                name = f"{route} {parameter['in']} {parameter['name']}"
                names.update([name], list_schema_names(parameter, name))
            names.update(list_schema_names(operation.get("requestBody"), f"{route} request"))
            names.update(list_schema_names(operation["responses"]["200"], f"{route} response"))
    return sorted(names)


def read_limit_names(home):
    """Return the names that the error for an unknown `--limit` lists."""
    arguments = ("--data", home / "unused", "--listen", "127.0.0.1:0", "--limit", "unknown=1")
    result = run_clew("serve", *arguments, home=home)
    return sorted(re.findall(r"\w+", re.search(r"(\w+,\s+){5,}\w+", result.stderr)[0]))


def read_string_constants():
    """Return every string literal in the service's source."""
    return {
        node.value
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def read_scenario_keys(home):
    """Return the keys of a scenario and of its steps, from the published JSON Schema."""
    schema = json.loads(run_clew("scenario", "--schema", home=home).stdout)
    return sorted({key for type in schema["$defs"].values() for key in type.get("properties", ())})


def read_file_names(service):
    """Run a job on an agent, and return the files of both data directories."""
    agent = AgentProcess(service, "files", "--resources", "cpu=1")
    with closing(agent):
        agent.start()
        run_to_completion(
            service.create_client(), make_shell_request("echo output", id="job"), queue="root.b"
        )
        return sorted(
            f"{owner}/{path.relative_to(directory)}"
            for owner, directory in (("service", service.data), ("agent", agent.data))
            for path in directory.rglob("*")
            if not path.name.endswith(("-wal", "-shm"))
        )


# Runs `clew COMMAND --help` for each argument, in one process.
_HELP_SCRIPT = """
import contextlib, runpy, sys
for command in sys.argv[1:]:
    print(f"=== {command}", flush=True)
    sys.argv = ["clew", *command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("clew.service.cli", run_name="__main__")
"""


def read_command_options(commands, home):
    """Return each long option of `commands`, as in "node add --label"."""
    arguments = [sys.executable, "-c", _HELP_SCRIPT, *commands]
    output = subprocess.check_output(arguments, env=make_isolated_environment(home), text=True)
    sections = (section.split("\n", 1) for section in output.split("=== ")[1:])
    return sorted(
        f"{command} {option}"
        for command, text in sections
        for option in re.findall(r"(?m)^  (?:-\w, )?(--[a-z-]+)", text)
    )


def list_field_paths(value, path):
    """Yield the path of each field of a JSON value that is not null."""
    if isinstance(value, list):
        for item in value:
            yield from list_field_paths(item, path)
    elif isinstance(value, dict):
        for name, nested in value.items():
            if nested is not None:
                yield f"{path}.{name}"
                yield from list_field_paths(nested, f"{path}.{name}")


def read_reply_fields(service):
    fields = set()
    for target in _QUERIES:
        reply = service.send_request("GET", target)
        assert reply.status == 200, f"{target}: {reply.body}"
        fields.update(list_field_paths(reply.json, f"{target} "))
    return sorted(fields)


def read_metric_names(service):
    text = service.send_request("GET", "/metrics").body.decode()
    return sorted({re.sub(r'=".*?"', "", name) for name in re.findall(r"(?m)^clew_\S+", text)})

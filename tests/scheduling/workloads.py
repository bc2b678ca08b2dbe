"""Random queue files and commands that mix every scheduling feature."""

import json

from clew.events import event_types
from clew.events.specs import AGENT_DISCONNECTED_TAINT, Taint, Toleration
from clew.service.engine.commands import applications, containers, nodes
from clew.service.engine.commands.submit import DryRunSubmit, SubmitApplications
from clew.service.engine.commands.transaction import Caller, Command
from clew.service.wire.requests import (
    AdoptionSpec,
    ApplicationSpec,
    ForeignSpec,
    NodeSpec,
    ReleaseSpec,
    RequestSpec,
)
from tests.scheduling.scheduler_harness import ADMIN, create_config_command

LEAVES = ["root.a", "root.p.b", "root.p.c", "root.d", "root.made.e"]
USERS = [Caller("ann", groups=("dev",)), Caller("bob", groups=("dev",)), Caller("cy"), ADMIN]
NODES = [f"n{number}" for number in range(5)]
COMMAND_KINDS = ["submit"] * 12 + ["request"] * 4 + ["end"] * 10 + ["node"] * 2 + ["restore"]


class EmitEvents(Command[None]):
    """Emit events as the recovery and agent commands do, without their preconditions."""

    events: list

    def run(self, tx):
        for event in self.events:
            tx.emit(event)


def emit_events(*events):
    return EmitEvents(list(events))


def _sample_options(random, probability, **settings):
    """Return each of `settings` with `probability`, at one of its values."""
    return {
        name.replace("__", "."): random.choice(values)
        for name, values in settings.items()
        if random.random() < probability
    }


def _build_leaf(random, name):
    properties = _sample_options(
        random,
        0.12,
        priority__offset=[-1, 1],
        priority__policy=["fence"],
        priority__max=[1],
        preemption__policy=["fence", "disabled"],
        preemption__deadzone=[0.2],
        preemption__damping=[0.5],
        preemption__observe=[True],
        master__share__max=[0.2],
        user__share__min=[25],
        user__share__factor=[1.5],
        application__sort__priority=["disabled"],
    )
    properties["application.sort.policy"] = random.choice(
        ["fifo", "fair", "fair-share", "short-first"]
    )
    resources = _sample_options(
        random, 0.6, guaranteed=[{"cpu": 2}, {"cpu": 4}, {"cpu": 3, "gpu": 1}]
    )
    resources |= _sample_options(random, 0.3, max=[{"cpu": 5}, {"cpu": 9}, {"gpu": 2}])
    limits = [
        [{"users": ["*"], "maxresources": {"cpu": 4}}],
        [{"groups": ["dev"], "maxresources": {"cpu": 5}, "maxapplications": 2}],
    ]
    extras = _sample_options(random, 0.15, weight=[2], maxapplications=[2, 3], limits=limits)
    return {"name": name, "properties": properties, "resources": resources, **extras}


def build_queue_file(random):
    parent = {"name": "p", "queues": [_build_leaf(random, "b"), _build_leaf(random, "c")]}
    parent |= _sample_options(
        random, 0.4, resources=[{"max": {"cpu": 10}}, {"max": {"cpu": "50%"}}]
    )
    properties = {
        "reservation.delay": random.choice(["0s", "2s"]),
        "reservation.share": random.choice([0.25, 1]),
        "preemption.delay": random.choice(["0s", "5s"]),
        "preemption.grace": random.choice(["0s", "4s"]),
        "quota.preemption.delay": "6s",
        "starvation.timeout": random.choice(["4s", "12s", "none"]),
        "backfill.delay": random.choice(["0s", "6s"]),
        "backfill.runtime": random.choice(["0s", "10s", "1h"]),
        "retry.avoid.timeout": random.choice(["5s", "30m"]),
    }
    queues = [
        _build_leaf(random, "a"),
        parent,
        *[_build_leaf(random, "d")] * (random.random() < 0.8),
    ]
    partition = {
        "name": "default",
        "placementrules": [{"name": "provided", "create": True}],
        "preemption": {"quotapreemptionenabled": random.random() < 0.5},
        "queues": [{"name": "root", "submitacl": "*", "properties": properties, "queues": queues}],
        **_sample_options(random, 0.4, nodesortpolicy=[{"type": "fair"}, {"type": "binpacking"}]),
    }
    return json.dumps({"partitions": [partition]})


def build_single_queue_file(random):
    """Return the built-in policy with short delays, and sometimes with limits."""
    properties = {
        "application.sort.policy": "fair-share",
        "preemption.delay": random.choice(["0s", "4s"]),
        "preemption.grace": "2s",
        "starvation.timeout": random.choice(["3s", "10s"]),
        "backfill.delay": "4s",
        "backfill.runtime": "10s",
        "retry.avoid.timeout": random.choice(["5s", "30m"]),
    }
    limits = _sample_options(
        random,
        0.25,
        resources=[{"max": {"cpu": 7}}],
        limits=[[{"users": ["*"], "maxresources": {"cpu": 5}}]],
    )
    queue = {"name": "default", "submitacl": "*", "properties": properties, **limits}
    return json.dumps({"partitions": [{"queues": [queue]}]})


def build_node(random, id):
    capacity = {"cpu": random.choice([4, 6, 8]), "memory": 64, "gpu": random.choice([0, 0, 2])}
    rare = _sample_options(
        random, 0.15, confirms=[True], taints=[(Taint("spot"),), (AGENT_DISCONNECTED_TAINT,)]
    )
    return NodeSpec(id, capacity, {"zone": random.choice("xy")}, **rare)


def _build_resources(random):
    resources = {"cpu": random.choice([0.5, 1, 1, 2, 3, 4, 6])}
    return resources | _sample_options(random, 0.25, memory=[8, 40], gpu=[0.3, 0.6, 1, 2])


def _build_request(random):
    common = _sample_options(random, 0.4, count=[2, 3, 6], max_runtime=[3, 10, 40])
    rare = _sample_options(
        random,
        0.12,
        priority=[-1, 1, 2],
        master=[True],
        gang=["g", "g", "h"],
        node_selector=[{"zone": "x"}],
        tolerations=[(Toleration("spot", "Exists"),)],
        ports=[(80,)],
        preemptible=[False],
        requeue=[False],
        retries=[1],
    )
    rare |= _sample_options(random, 0.04, node=NODES)
    if "gang" in rare:
        rare |= _sample_options(random, 0.3, gang_timeout=[20])
    return RequestSpec(_build_resources(random), **common, **rare)


def _build_application(random):
    options = _sample_options(random, 0.1, keep_open=[True], lease=[25], ends_with_master=[False])
    requests = [_build_request(random) for _ in range(random.choice([1, 1, 2, 3]))]
    return ApplicationSpec(queue=random.choice(LEAVES), requests=requests, **options)


def _build_resize(random, container):
    if container is None:
        return containers.AdoptContainers([])
    request = container.request
    resources = _build_resources(random) | {"gpu": request.requirement.resources.get("gpu", 0)}
    spec = AdoptionSpec(container.id, request.application.id, container.node.id, resources)
    return containers.AdoptContainers([spec])


def build_command(random, cluster):
    """Return a command and its caller. Some are refused, which is part of the workload."""
    user, node_id = random.choice(USERS), random.choice(NODES)
    application = random.choice([*cluster.applications] or ["none"])
    holding = [id for id, container in cluster.containers.items() if container.allocated_at] or [
        "none"
    ]
    container_ids = random.sample(holding, min(len(holding), random.choice([1, 1, 3])))
    adopted = f"old-{cluster.container_sequence}"
    choices = [
        (30, lambda: (SubmitApplications([_build_application(random)]), user)),
        (3, lambda: (DryRunSubmit([_build_application(random)]), user)),
        (5, lambda: applications.AddRequests(application, [_build_request(random)])),
        (
            22,
            lambda: containers.ReleaseContainers(
                ReleaseSpec(container_ids, random.choice([None, 0, 0, 1]))
            ),
        ),
        (3, lambda: containers.StartContainers(container_ids)),
        (1, lambda: containers.RefusePreemption(holding)),
        (3, lambda: applications.CancelWorkload(application)),
        (3, lambda: applications.CancelWorkload(random.choice([*cluster.containers] or ["none"]))),
        (2, lambda: applications.MoveApplication(application, random.choice(LEAVES))),
        (1, lambda: applications.RenewLease(application)),
        (
            2,
            lambda: containers.AdoptContainers(
                [AdoptionSpec(adopted, application, node_id, _build_resources(random))]
            ),
        ),
        (6, lambda: _build_resize(random, cluster.containers.get(container_ids[0]))),
        (4, lambda: nodes.RegisterNodes([build_node(random, node_id)])),
        (1, lambda: nodes.DrainNode(node_id)),
        (3, lambda: nodes.UndrainNode(node_id)),
        (1, lambda: nodes.RemoveNode(node_id)),
        (1, lambda: nodes.SetDeviceHealth(node_id, 0, random.random() < 0.5)),
        (2, lambda: nodes.PutForeign(node_id, "other", ForeignSpec(_build_resources(random)))),
        (2, lambda: nodes.DeleteForeign(node_id, "other")),
        (2, lambda: create_config_command(build_queue_file(random))),
    ]
    [(_, build_choice)] = random.choices(choices, [weight for weight, _ in choices])
    result = build_choice()
    return result if isinstance(result, tuple) else (result, ADMIN)


def _build_retried_request(random):
    options = _sample_options(random, 0.35, max_runtime=[3, 10, 40], priority=[1, 2])
    if random.random() < 0.4:
        on_member_failure = random.choice(["continue", "continue", "stop_gang"])
        options |= {"gang": "g", "count": 2, "on_member_failure": on_member_failure}
    return RequestSpec(_build_resources(random), retries=2, **options)


def _build_restore_events(random, cluster):
    """Return what a restore emits: an allocation that no pass made, or the undoing of one."""
    candidates = [c for c in cluster.containers.values() if not c.request.requirement.gpu]
    container = random.choice(candidates or [None])
    events = []
    if container and container.state == "allocated":
        fields = (container.request.application.id, [container.id], [container.node.id])
        events.append(event_types.ContainerDeallocated(*fields))
    elif container and container.allocated_at is None and cluster.nodes:
        fields = (
            container.request.application.id,
            [container.id],
            [random.choice([*cluster.nodes])],
        )
        events.append(event_types.ContainerAllocated(*fields))
    is_running = cluster.paused_at is None
    return emit_events(event_types.ServicePaused(), *events) if is_running else emit_events(*events)


def build_single_queue_command(random, cluster, *, only_masters):
    """Return a command and its caller, for failures, restores and masters that fill the nodes."""
    if cluster.paused_at is not None and random.random() < 0.4:
        return emit_events(event_types.ServiceResumed()), ADMIN
    kind = "restore" if cluster.paused_at else random.choice(COMMAND_KINDS)
    allocated = [c for c in cluster.containers.values() if c.allocated_at]
    if kind == "submit":
        master = RequestSpec({"cpu": random.choice([1, 2, 3])}, master=True)
        request = master if only_masters else _build_retried_request(random)
        return SubmitApplications([ApplicationSpec(requests=[request])]), random.choice(USERS)
    if kind == "request" and cluster.applications:
        application = random.choice([*cluster.applications][:4])
        return applications.AddRequests(application, [_build_retried_request(random)]), ADMIN
    if kind == "end" and (workers := [c.id for c in allocated if not c.request.master]):
        exit_code = 0 if only_masters else random.choice([0, 1, 1])
        return containers.ReleaseContainers(ReleaseSpec([random.choice(workers)], exit_code)), ADMIN
    if kind == "restore":
        return _build_restore_events(random, cluster), ADMIN
    node_id = random.choice(NODES[:3])
    changes = [nodes.RegisterNodes([build_node(random, node_id)]), nodes.RemoveNode(node_id)]
    return random.choices(changes, [4, 1])[0], ADMIN


def build_initial_nodes(random):
    return nodes.RegisterNodes([build_node(random, id) for id in NODES[: random.choice([1, 3, 4])]])

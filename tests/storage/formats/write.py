"""Writes the sample of a new format: python -m tests.storage.formats.write

A released format's sample is never written again, so this refuses to replace one.
"""

import asyncio
import json
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from clew.events import event_types
from clew.events.records import Cause, Environment, IdempotencyRecord
from clew.events.specs import (
    AgentInfo,
    Constraints,
    LaunchSpec,
    Requirement,
    SchedulingOptions,
    Taint,
    Toleration,
)
from clew.events.units import SECOND
from clew.projections import snapshot
from clew.service.config.queue_file import parse_queue_file
from clew.service.maintenance.archive import archive_commits
from tests.storage.backends import StorageBackend
from tests.storage.sample_workload import START, SampleWorkload

SAMPLE_DIRECTORY = Path(__file__).parent
# The samples' names for renamed fields of structs that the log stores as arrays.
_SAMPLE_FIELD_NAMES = {"idempotency_record": "receipt", "response": "reply"}
QUEUE_FILE = """
partitions:
  - name: default
    nodesortpolicy: {type: binpacking, resourceweights: {cpu: 1, memory: 2}}
    placementrules:
      - name: provided
      - {name: user, create: true, parent: {name: fixed, value: root.own}, filter: {groups: [lab]}}
    queues:
      - name: root
        adminacl: ann ops
        properties: {application.sort.policy: fair-share, preemption.grace: 1m}
        queues:
          - {name: a, submitacl: "*", weight: 2, resources: {guaranteed: 40%, max: {cpu: 64}}}
          - name: b
            maxapplications: 9
            limits: [{users: ["*"], maxresources: {gpu: 2}, maxapplications: 3}]
          - {name: own, parent: true, childtemplate: {resources: {max: {cpu: 2}}}}
  - {name: other, queues: [{name: root, queues: [{name: c, state: stopped}]}]}
"""
ENVIRONMENT = Environment("w1", "train", {"MODE": "café"})
LATER = START + 86400 * SECOND
ADMIN, ANN, NODE = Cause("user", "admin"), Cause("user", "ann"), Cause("node", "gpus")


def generate_all_events():
    """Yield commits as (cause, *events). Some entities of each kind are live at the end."""
    config = parse_queue_file(QUEUE_FILE).config
    template = config.partitions[0].root.children[2].template
    yield ADMIN, event_types.ConfigChanged(QUEUE_FILE, config, from_file=True)
    yield ADMIN, event_types.TokenCreated("t2", "ab" * 32, "gpus", "node", ("ops",), "gpus", LATER)
    yield ADMIN, event_types.TokenRevoked("t1")
    for name in ("ann", "bob"):
        yield (
            ANN,
            event_types.QueueCreated(
                "default", f"root.own.{name}", type(template)(name, max=template.max)
            ),
        )
    yield ANN, event_types.QueueRemoved("default", "root.own.bob")
    for queue in ("root.a", "root.b"):
        yield ADMIN, event_types.QueueExceeded("default", queue, LATER)
    yield ADMIN, event_types.QueueRestored("default", "root.b")
    yield from _generate_node_events()
    yield from _generate_workload_events()
    yield from _generate_recovery_events()


def _generate_node_events():
    capacity = {"cpu": 15.5, "memory": 2**36, "gpu": 4, "example.com/fpga": 1}
    taints, agent = (Taint("gpu", "yes"),), AgentInfo("ann", "host", "cgroup", "seat", "journal")
    yield (
        NODE,
        event_types.NodeRegistered("gpus", capacity, "default", {"z": "1"}, taints, True, 300.0),
    )
    # Only a container that was lost on a node that confirms can be corrected.
    yield NODE, event_types.NodeRegistered("n0", {"cpu": 10**6}, confirms=True)
    yield NODE, event_types.NodeRegistered("far", {"cpu": 1}, "other", agent=agent)
    yield ADMIN, event_types.NodeDrained("n1", "new disks"), event_types.NodeDrained("n2")
    yield (
        ADMIN,
        event_types.NodeUndrained("n2"),
        event_types.NodeLost("n3"),
        event_types.NodeRemoved("n4"),
    )
    yield NODE, event_types.DeviceChanged("gpus", 3, False)
    yield NODE, event_types.ForeignAdded("gpus", "dns", {"gpu": 0.25}, True, (2,), (53,))
    yield (
        NODE,
        event_types.ForeignAdded("n0", "old", {"cpu": 1}),
        event_types.ForeignAdded("n0", "x", {}),
    )
    yield (
        NODE,
        event_types.ForeignResized("n0", "old", {"cpu": 2}),
        event_types.ForeignRemoved("n0", "x"),
    )


def _generate_workload_events():
    zone = Requirement("z", "In", ("1", "2"))
    tolerated = (Toleration("gpu", "Equal", "yes", "NoSchedule"), Toleration(operator="Exists"))
    constraints = Constraints(
        "gpus", (zone,), ((Requirement("y", "DoesNotExist"),),), tolerated, True
    )
    options = SchedulingOptions(
        3, True, "ring", 60.0, constraints, (), 3600.0, False, False, 2, False
    )
    train = ("train", "root.b", "ann", "print", "c-life1-1", "default", "naïve <b>\n", ("lab",))
    pair, cpu = ("train", ["w1", "w2"], ["gpus", "gpus"]), {"cpu": 1}
    yield (
        ANN,
        event_types.ApplicationSubmitted(*train, 5, {"team": "red"}, True, True, True, False, 60.0),
    )
    launch = LaunchSpec(("python", "train.py"), "/srv", ENVIRONMENT.key)
    yield ANN, event_types.ContainerRequested(*pair[:2], {"gpu": 0.5}, False, options, launch)
    yield (
        ANN,
        event_types.ContainerReserved(*pair),
        event_types.ContainerUnreserved(*pair, by="other"),
    )
    yield (
        ANN,
        event_types.ContainerAllocated(*pair, [(0,), (1,)]),
        event_types.ContainerStarted(*pair),
    )
    yield (
        ANN,
        event_types.ApplicationMoved("train", "root.a"),
        event_types.ApplicationRenewed("train"),
    )
    yield ANN, event_types.ApplicationRejected("bob", "no rule places it", "odd", "other", "root.c")
    yield (
        ANN,
        event_types.ContainerRequested("train", ["m"], cpu, True, SchedulingOptions(ports=(80,))),
    )
    yield ANN, event_types.ContainerRequested("train", ["late"], {"cpu": 99})
    yield ANN, event_types.RequestWaiting("train", "late", "queue_max")
    yield ANN, event_types.ContainerReserved("train", ["m"], ["n0"], taker=True)

    def make_batch_fields(id):
        return "batch", [id], ["n0"]

    yield ADMIN, event_types.ApplicationSubmitted("batch", "root.b", "bob")
    for id in ("b1", "b2", "b3", "b4", "b5", "b6", "b7"):
        yield ADMIN, event_types.ContainerAdopted(*make_batch_fields(id), resources=cpu)
    yield (
        ADMIN,
        event_types.ContainerResized(*make_batch_fields("b1"), resources={"cpu": 2}, previous=cpu),
    )
    preemption_details = (
        "m",
        ("cpu",),
        event_types.QueueUsageDetails("root.b", cpu),
        event_types.QueueUsageDetails("root.a", {}, cpu, cpu),
    )
    yield ADMIN, event_types.PreemptionObserved(*make_batch_fields("b1"), *preemption_details)
    for id in ("b2", "b3", "b4"):
        yield (
            ADMIN,
            event_types.ContainerPreempting(
                *make_batch_fields(id), *preemption_details, deadline=LATER
            ),
        )
    yield NODE, event_types.ContainerSpared(*make_batch_fields("b2"), refused_until=LATER)
    retry = event_types.ContainerRequested(
        "batch", ["b3.2"], cpu, attempt=2, retried=1, replaces="b3"
    )
    yield NODE, event_types.ContainerPreempted(*make_batch_fields("b3"), "m", 143), retry
    yield (
        ADMIN,
        event_types.ContainerStopping(*make_batch_fields("b5"), reason="expired", deadline=LATER),
    )
    yield (
        NODE,
        event_types.ContainerReleased(
            *make_batch_fields("b6"), reason="failed", exit_code=3, message="oops"
        ),
    )
    yield NODE, event_types.ContainerLost(*make_batch_fields("b7"), "heartbeat timeout")
    yield ADMIN, event_types.ApplicationStopping("batch", "cancelled")
    yield ANN, event_types.ApplicationSubmitted("empty", "root.a", "ann")
    yield ANN, event_types.ApplicationEnded("empty", "succeeded")


def _generate_recovery_events():
    batch = ("tail-end", ["d1"], ["n0"])
    yield ANN, event_types.ApplicationSubmitted("tail-end", "root.a", "ann")
    yield (
        ANN,
        event_types.ContainerRequested(*batch[:2], {"cpu": 1}),
        event_types.ContainerAllocated(*batch),
    )
    yield ADMIN, event_types.ServicePaused("life0"), event_types.ContainerDeallocated(*batch)
    yield ADMIN, event_types.ServiceResumed()
    yield ADMIN, event_types.ClockStepped(SECOND)
    measured = {"runtimes": [SECOND], "delays": [2 * SECOND]}
    corrected = event_types.ContainerCorrected(
        "batch", ["b7"], ["n0"], reason="completed", **measured
    )
    yield NODE, corrected, event_types.ApplicationCorrected("batch", 1, 1)


def to_explicit_json(value, template=None, *, positional=False):
    """Return `value` as JSON, with the defaults that the log leaves out.

    With a `template` from an earlier release, the fields that structs have gained are omitted.
    With `positional`, a struct that is stored as an array becomes one.
    """

    def convert_item(item, key):
        with suppress(LookupError, TypeError):
            key_template = template[key]
            return to_explicit_json(item, key_template, positional=positional)
        return to_explicit_json(item, positional=positional)

    if isinstance(value, Struct):
        config = value.__struct_config__
        if positional and config.array_like:
            value = astuple(value)[: len(template) if template else None]
        else:
            named = {"type": config.tag} if config.tag else {}
            names = [_SAMPLE_FIELD_NAMES.get(name, name) for name in value.__struct_encode_fields__]
            named |= dict(zip(names, astuple(value), strict=True))
            value = {name: item for name, item in named.items() if name in (template or named)}
    if isinstance(value, dict):
        return {key: convert_item(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_item(item, index) for index, item in enumerate(value)]
    return value


def state_to_explicit_json(cluster, template=None):
    """Return the state that `digest` hashes. Unlike the hash, it can be compared across formats."""
    return to_explicit_json(snapshot._to_scheduling_row(cluster), template, positional=True)


async def write_sample(backend):
    workload = SampleWorkload()
    for cause, *events in generate_all_events():
        workload.now += SECOND
        for event in events:
            workload.emit(event, cause)
        workload.commit()
    await backend.write_workload(workload)
    await backend.project_history(cost_per_snapshot=1)
    # The tail after the last snapshot.
    idempotency_record = IdempotencyRecord("3/ann/key", "print", {"containers": ["tail"]})
    workload.emit(
        event_types.ContainerRequested("train", ["tail"], {"memory": 1}), ANN, idempotency_record
    )
    workload.commit()
    async with backend.open_storage() as storage:
        await storage.log.append(await storage.log.read_head(), workload.commits[-1], [ENVIRONMENT])
        await archive_commits(storage.log, workload.cluster.position // 2)
    await backend.project_history()
    return {
        "state": state_to_explicit_json(workload.cluster),
        "head": workload.commits[-1].hash.hex(),
        "records": to_explicit_json(workload.get_records()),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        expected = asyncio.run(write_sample(StorageBackend(Path(name))))
        with zipfile.ZipFile(
            SAMPLE_DIRECTORY / f"{event_types.STORAGE_FORMAT}.zip", "x", zipfile.ZIP_DEFLATED
        ) as sample:
            for file in ("log.db", "history.db", "head.mark"):
                sample.write(Path(name, file), file)
    records = ",\n".join(map(json.dumps, expected.pop("records")))
    text = f'{json.dumps(expected)[:-1]}, "records": [\n{records}\n]}}\n'
    (SAMPLE_DIRECTORY / f"{event_types.STORAGE_FORMAT}.json").write_text(text)

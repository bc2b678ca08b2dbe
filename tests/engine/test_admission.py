"""Admission control: default memory, required queues, GPU indexes and atomic validation."""

import contextlib

import pytest

from clew.service.engine.commands.containers import AdoptContainers
from clew.service.engine.commands.nodes import ReportForeign
from clew.service.engine.commands.transaction import Caller
from clew.service.wire.errors import InvalidError, TooLargeError
from clew.service.wire.requests import AdoptionSpec, ForeignReport, ForeignSpec
from tests.engine.harness import EngineHarness

MEBIBYTE = 2**20
QUEUE_FILE = """
partitions:
  - name: default
    placementrules: [{name: provided}, {name: fixed, value: root.open}]
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: open}
          - {name: small, resources: {max: {memory: 200Mi}}}
          - {name: large, resources: {max: {memory: 50%}}}
          - name: personal
            limits:
              - {users: [alice], maxresources: {memory: 100Mi}}
              - {groups: [students], maxresources: {memory: 150Mi}}
"""


@pytest.fixture
async def harness():
    harness = await EngineHarness().start(QUEUE_FILE)
    await harness.connect_agent(cpu=4, memory="1Gi", gpu=2)
    return harness


@pytest.mark.parametrize(
    ("queue", "caller", "mebibytes"),
    [
        ("open", Caller("alice"), 0),
        ("large", Caller("alice"), 256),
        ("small", Caller("alice"), 200),
        ("personal", Caller("alice"), 100),
        ("personal", Caller("bob", groups=("students",)), 150),
        ("personal", Caller("bob"), 0),
    ],
)
async def test_command_under_a_memory_limit_gets_default_memory(harness, queue, caller, mebibytes):
    [id] = await harness.submit_job("job", application={"queue": queue}, caller=caller)

    resources = harness.cluster.containers[id].request.requirement.resources
    assert resources.get("memory", 0) == mebibytes * MEBIBYTE


async def test_unlimited_memory_is_rejected_under_a_memory_limit(harness):
    resources = {"cpu": 1, "memory": 0}
    await harness.submit_job("open", resources=resources)
    with pytest.raises(InvalidError, match=r"requests\[0\]\.resources\.memory: 0"):
        await harness.submit_job("job", application={"queue": "small"}, resources=resources)


@pytest.mark.parametrize("queue", ["small", "root.small", "SMALL"])
async def test_require_queue_accepts_any_spelling_of_the_queue(harness, queue):
    await harness.submit_job("job", application={"queue": queue, "require_queue": True})
    assert harness.cluster.applications["job"].queue.path == "root.small"


async def test_require_queue_disables_the_placement_fallback(harness):
    await harness.submit_job("lenient", application={"queue": "typo"})
    assert harness.cluster.applications["lenient"].queue.path == "root.open"
    with pytest.raises(InvalidError, match=r"there is no queue root\.typo"):
        await harness.submit_job("job", application={"queue": "typo", "require_queue": True})


@pytest.mark.parametrize(("resources", "devices"), [({"cpu": 1}, (0,)), ({"gpu": 2}, (0,))])
async def test_adopted_devices_must_match_the_gpu_amount(harness, resources, devices):
    await harness.submit_job("job")
    with pytest.raises(InvalidError, match="devices: 1 given"):
        await harness.send_command(
            AdoptContainers([AdoptionSpec("c", "job", "n1", resources, devices=devices)])
        )


@pytest.mark.parametrize(("names_per_report", "expected_keys"), [(25, ["a", "b"]), (35, [])])
async def test_foreign_reports_are_applied_atomically(harness, names_per_report, expected_keys):
    reports = [
        ForeignReport("n1", key, ForeignSpec({f"{key}{n}": 1 for n in range(names_per_report)}))
        for key in "ab"
    ]
    with contextlib.nullcontext() if expected_keys else pytest.raises(TooLargeError):
        await harness.send_command(ReportForeign(reports))
    assert list(harness.cluster.nodes["n1"].foreign) == expected_keys

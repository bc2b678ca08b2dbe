"""Requests share validated options and resources only where their inputs are equal."""

import msgspec
import pytest

from clew.events.specs import DEFAULT_OPTIONS
from clew.projections import snapshot
from clew.service.engine.commands.submit import SubmitApplications
from clew.service.engine.commands.transaction import Caller, Transaction
from clew.service.scheduling.user_usage import FREE_TEXT_BYTES
from clew.service.wire.admission_limits import Limits
from clew.service.wire.errors import InvalidError
from clew.service.wire.quantities import parse_resources
from clew.service.wire.requests import ApplicationSpec
from tests.scheduling.scheduler_harness import ADMIN, SchedulerHarness

QUEUE_FILE = """
partitions:
  - queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: open}
          - {name: default-runtime, properties: {runtime.default: 1m}}
          - {name: max-runtime, properties: {runtime.max: 2m}}
"""
ALICE = Caller("alice")
SELECTOR = {"zone": "a"}


@pytest.fixture
def harness():
    return SchedulerHarness(QUEUE_FILE)


def build_application(queue="open", priority=0, **request_fields):
    request = {"resources": {"cpu": 1}} | request_fields
    fields = {"queue": f"root.{queue}", "priority": priority, "requests": [request]}
    return msgspec.convert(fields, ApplicationSpec)


def submit_requests(harness, *specs, caller=ALICE):
    """Submit `specs` in one call, and return the request of each."""
    submissions = harness.run(SubmitApplications(list(specs)), caller)
    return [harness.cluster.containers[item.containers[0]].request for item in submissions]


def test_equal_options_share_one_instance_across_calls(harness):
    [first] = submit_requests(harness, build_application(node_selector=SELECTOR))
    second, plain = submit_requests(
        harness,
        build_application(node_selector=SELECTOR, resources={"cpu": 2}, count=3),
        build_application(),
    )

    assert second.options is first.options
    assert plain.options is DEFAULT_OPTIONS


def test_equal_options_share_one_instance_after_loading_a_snapshot(harness):
    submit_requests(harness, *(build_application(priority=n) for n in (1, 1, 2)))

    loaded = snapshot.decode_snapshot(snapshot.encode_snapshot(harness.cluster))

    first, second, _ = (container.request for container in loaded.containers.values())
    assert second.options is first.options
    assert snapshot.compute_digest(loaded) == snapshot.compute_digest(harness.cluster)


def test_equal_requests_take_the_priority_of_their_own_application(harness):
    requests = submit_requests(harness, *(build_application(priority=n) for n in (1, 2)))

    assert [request.options.priority for request in requests] == [1, 2]


def test_equal_requests_take_the_runtime_of_their_own_queue(harness):
    queues = ("open", "default-runtime", "max-runtime")

    requests = submit_requests(harness, *map(build_application, queues))

    assert [request.options.max_runtime for request in requests] == [None, 60, 120]


def test_user_does_not_inherit_the_privilege_of_an_equal_admin_request(harness):
    [admin_request] = submit_requests(harness, build_application(priority=5), caller=ADMIN)
    [user_request] = submit_requests(harness, build_application(priority=5))

    assert (admin_request.options.privileged, user_request.options.privileged) == (True, False)


def test_command_is_charged_as_text_after_a_short_one_with_equal_options(harness):
    short, long = submit_requests(
        harness,
        build_application(command=["true"]),
        build_application(command=["x" * 2 * FREE_TEXT_BYTES], count=2),
    )

    assert short.options == long.options
    assert harness.core.scheduler.user_usage.text_bytes["alice"] > 2 * FREE_TEXT_BYTES


def test_long_selector_is_charged_as_text_for_every_request(harness):
    spec = build_application(node_selector={"zone": [f"{n:0100}" for n in range(30)]})
    text_bytes = harness.core.scheduler.user_usage.text_bytes

    submit_requests(harness, spec)
    first_charge = text_bytes["alice"]
    submit_requests(harness, spec, spec)

    assert text_bytes["alice"] == 3 * first_charge > 0


def test_cached_resources_distinguish_zeros_and_booleans():
    assert parse_resources({"cpu": 1, "gpu": 0}, "resources") == {"cpu": 1}
    assert parse_resources({"cpu": 1, "gpu": 0}, "limit", keep_zeros=True) == {"cpu": 1, "gpu": 0}
    with pytest.raises(InvalidError, match=r"capacity\.cpu: 'True' is not a quantity"):
        parse_resources({"cpu": True, "gpu": 0}, "capacity")


def test_submission_yields_for_each_application_before_its_first_event(harness):
    core, position = harness.core, harness.cluster.position
    tx = Transaction(core.scheduler, core.heartbeat_monitor, Limits(), ALICE, {})
    command = SubmitApplications([build_application()] * 3)

    positions = [harness.cluster.position for _ in command.run_in_slices(tx)]

    assert positions == [position] * 3
    assert len(harness.cluster.applications) == 3

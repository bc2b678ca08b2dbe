"""State and indexes do not grow with work that has ended, or that was never submitted."""

import gc

from clew.projections.state.queues import Account
from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from clew.service.engine.commands.applications import CancelWorkload
from clew.service.engine.commands.nodes import RegisterNodes
from clew.service.engine.commands.submit import DryRunSubmit, SubmitApplications
from clew.service.engine.commands.transaction import Caller
from clew.service.wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from tests.scheduling.scheduler_harness import SchedulerHarness

DYNAMIC_QUEUES = """
partitions:
  - placementrules: [{name: provided, create: true}]
    queues:
      - name: root
        submitacl: "*"
        limits: [{users: ["*"], maxresources: {cpu: 3}}]
        childtemplate: {resources: {max: {cpu: 2}}, properties: {master.share.max: 0.5}}
        queues: [{name: default}]
"""
DAY = 86400


def test_dry_runs_retain_no_queue_or_account():
    harness = SchedulerHarness(DYNAMIC_QUEUES)
    harness.run(RegisterNodes([NodeSpec("n1", {"cpu": 4})]))
    requests = [RequestSpec({"cpu": 1}, master=True), RequestSpec({"cpu": 1}, count=3)]

    for index in range(50):
        spec = ApplicationSpec(queue=f"root.team{index}", requests=requests)
        [dry_run] = harness.run(DryRunSubmit([spec]), Caller(f"user{index}"))
        assert dry_run.requests[1].reason.code == "queue_max"

    gc.collect()
    partition = harness.cluster.partitions["default"]
    accounts = (item for item in gc.get_objects() if isinstance(item, Account))
    names = [account.name for account in accounts if account.queue.partition is partition]
    assert sorted(names) == ["root", "root.default"]


def test_usage_is_dropped_once_it_has_decayed():
    harness = SchedulerHarness(BUILT_IN_QUEUE_FILE)
    harness.run(RegisterNodes([NodeSpec("n1", {"cpu": 2})]))
    requests = [RequestSpec({"cpu": 1})]
    harness.run(SubmitApplications([ApplicationSpec(requests=requests)]), Caller("service"))

    for index in range(100):
        harness.run(
            SubmitApplications([ApplicationSpec(id=f"job{index}", requests=requests)]),
            Caller(f"u{index}"),
        )
        harness.advance_time(60)
        harness.run(CancelWorkload(f"job{index}"))
        harness.advance_time(30 * DAY)

    usage = harness.cluster.partitions["default"].queues["root.default"].usage
    assert {"service", "u96", "u97", "u98", "u99"} <= usage.keys()
    assert len(usage) < 10

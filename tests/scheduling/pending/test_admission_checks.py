"""Which admission checks apply to a unit, when they block it, and what wakes it."""

import pytest

from clew.events.pending_reason import PendingReason
from clew.service.engine.commands.containers import ReleaseContainers
from clew.service.scheduling.pending.admission_checks import (
    ApplicationLimitCheck,
    QuotaSizeCheck,
    UserShareCheck,
)
from clew.service.scheduling.pending.quota_rule import QUOTA_RULES
from clew.service.wire.requests import ReleaseSpec
from tests.scheduling.rule_support import create_harness, get_index, submit_containers

MAX_CPU = {"name": "a", "resources": {"max": {"cpu": 2}}}
MAX_APPLICATIONS = {"name": "a", "maxapplications": 1}
USER_SHARE = {"name": "a", "properties": {"user.share.min": "0.5"}}


def evaluate_checks(harness, container):
    """Return whether each check of a pending `container` blocks it, by the check's type."""
    index = get_index(harness)
    unit = index.get_unit(container)
    checks = index.quotas.get_admission_checks(unit.quotas, container.request.application.queue)
    return {type(check): check.blocks_unit(unit) for check in checks}


def test_unit_without_limits_has_no_checks():
    harness = create_harness(MAX_CPU)
    [container] = submit_containers(harness, cpu=8)
    assert evaluate_checks(harness, container) == {}


@pytest.mark.parametrize(("cpu", "is_blocked"), [(2, False), (3, True)])
def test_size_check_ignores_current_usage(cpu, is_blocked):
    harness = create_harness(MAX_CPU)
    submit_containers(harness, "a", cpu=2)
    [container] = submit_containers(harness, "a", cpu=cpu)
    assert evaluate_checks(harness, container) == {QuotaSizeCheck: is_blocked}


def test_application_limit_blocks_only_unstarted_applications():
    harness = create_harness(MAX_APPLICATIONS)
    _, started = submit_containers(harness, "a", cpu=3, count=2)
    [unstarted] = submit_containers(harness, "a")
    assert not evaluate_checks(harness, started)[ApplicationLimitCheck]
    assert evaluate_checks(harness, unstarted)[ApplicationLimitCheck]


def test_only_an_application_limit_adds_the_start_to_the_cache_key():
    harness = create_harness(MAX_APPLICATIONS, MAX_CPU | {"name": "b"})
    requests = [submit_containers(harness, queue, cpu=8)[0].request for queue in ("a", "b")]
    assert list(map(get_index(harness).quotas.has_application_limit, requests)) == [True, False]


def test_user_share_blocks_only_the_user_who_holds_it():
    harness = create_harness(USER_SHARE)
    *_, holder = submit_containers(harness, "a", count=5)
    [other] = submit_containers(harness, "a", user="bob")
    assert evaluate_checks(harness, holder)[UserShareCheck]
    assert not evaluate_checks(harness, other)[UserShareCheck]


def test_headroom_is_lacking_until_a_container_ends():
    harness = create_harness(MAX_CPU)
    first, _, third = submit_containers(harness, "a", count=3)
    unit = get_index(harness).get_unit(third)
    assert unit.quotas[0].get_lacking_mask(unit, harness.now) == unit.requirement.mask
    harness.run(ReleaseContainers(ReleaseSpec([first.id])))
    assert third.state == "allocated"


def test_quota_reasons_are_those_of_the_rules_and_the_application_limit():
    expected = {rule.reason for rule in QUOTA_RULES.values()} | {ApplicationLimitCheck.reason}
    assert {reason for reason in PendingReason if reason.is_quota} == expected

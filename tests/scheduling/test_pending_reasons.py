"""The structured reason of each kind of blocker, and the text that the engine makes of it."""

from clew.events.pending_reason import PendingReason
from clew.service.engine.reason_formatting import format_explanation
from clew.service.scheduling.reason_details import (
    ApplicationLimitReached,
    GangBlocked,
    OwnReservation,
    QuotaExceeded,
    QuotaOwner,
    ReservedFit,
)
from tests.scheduling.rule_support import create_harness, submit_containers

QUEUE_OWNER = QuotaOwner("root.a", "queue", "root.a")


def explain_submission(harness, queue="default", **options):
    container = submit_containers(harness, queue, **options)[-1]
    return harness.core.scheduler.explain_container(container)


def test_request_larger_than_a_quota_never_starts():
    harness = create_harness({"name": "a", "resources": {"max": {"cpu": 2}}})
    explanation = explain_submission(harness, "a", cpu=3)
    assert (explanation.code, explanation.never) == (PendingReason.QUEUE_MAX, True)
    assert explanation.details == QuotaExceeded(
        QUEUE_OWNER, {"cpu": 3}, {"cpu": 2}, {"cpu": 0}, exceeds_limit=True
    )
    assert "queue root.a is limited to" in format_explanation(explanation).summary


def test_exhausted_quota_reports_its_usage():
    harness = create_harness({"name": "a", "resources": {"max": {"cpu": 2}}})
    explanation = explain_submission(harness, "a", count=3)
    assert (explanation.never, explanation.details.used) == (False, {"cpu": 2})


def test_application_limit_reports_the_running_count():
    harness = create_harness({"name": "a", "maxapplications": 1})
    submit_containers(harness, "a")
    assert explain_submission(harness, "a").details == ApplicationLimitReached(QUEUE_OWNER, 1, 1)


def test_oversized_request_names_the_largest_node():
    explanation = explain_submission(create_harness(node_cpus=(2, 4, 3)), cpu=8)
    assert (explanation.never, explanation.details.largest_node) == (True, "n1")


def test_mismatch_counts_the_excluded_nodes():
    explanation = explain_submission(create_harness(node_cpus=(2, 4)), node_selector={"zone": "a"})
    assert explanation.details.excluded_counts == {"node_selector": 2}
    assert (
        format_explanation(explanation).summary
        == "no node matches it (2 without the labels zone=a)"
    )


def test_gang_reports_how_many_members_fit():
    harness = create_harness()
    submit_containers(harness, cpu=2)
    assert explain_submission(harness, gang="g", count=3).details == GangBlocked("g", 3, 2)


def test_reservation_is_reported_to_its_holder_and_to_the_unit_that_it_blocks():
    harness = create_harness()
    submit_containers(harness, cpu=2)
    [holder] = submit_containers(harness, cpu=4)
    harness.advance_time(5)

    own, other = harness.core.scheduler.explain_container(holder), explain_submission(harness)

    assert own.reservation == OwnReservation(["n0"], is_preemptor=False)
    assert format_explanation(own).summary.endswith("; it has reserved n0")
    assert other.code is PendingReason.RESERVED_FOR_OTHER
    assert other.details.reserved_fit == ReservedFit("n0", holder.id, 0)
    assert format_explanation(other).summary.endswith(f"on n0 is reserved for {holder.id}")

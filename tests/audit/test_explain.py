"""Explanations of pending, preempted and finished work."""

import pytest

from clew.service.engine.commands.applications import AddRequests, MoveApplication
from clew.service.wire.errors import InvalidError, NotFoundError
from clew.service.wire.requests import RequestSpec
from tests.audit.audit_fixtures import HOUR, AuditLogBuilder, build_request, build_two_queue_config
from tests.scheduling.scheduler_harness import create_config_command


def get_step_texts(explanation):
    return [step.text for step in explanation.story]


def test_pending_reasons_remain_available_after_cancellation(tmp_path):
    builder = AuditLogBuilder(build_two_queue_config(batch="max: {cpu: 4}", delay="1h"))
    builder.register_node("n1", {"kind": "x"}, cpu=4)
    builder.submit_application("filler", build_request(4), queue="batch")
    builder.register_node("n2", {"kind": "y"}, cpu=4)
    builder.submit_application("a1", build_request(1, id="j1"), queue="batch")
    builder.submit_application(
        "a2", build_request(1, id="j2", node_selector={"kind": "x"}), queue="prod"
    )
    builder.submit_application("a3", build_request(64, id="j3"), queue="prod")
    builder.submit_application(
        "a4", build_request(1, id="j4", node_selector={"kind": "z"}), queue="prod"
    )
    builder.advance_time(1)
    pending_time = builder.timestamp
    builder.advance_time(60)
    for application in ("a1", "a2", "a3", "a4"):
        builder.cancel_application(application)
    expected = {
        "j1": ("queue_max", False, {"limit": {"cpu": 4}, "used": {"cpu": 4}}),
        "j2": ("no_room", False, {"nodes": 2, "matching": 1, "lacking": {"cpu": 1}}),
        "j3": ("too_large", True, {"largest": {"cpu": 4}}),
        "j4": ("no_matching_node", True, {"ruled_out": {"node_selector": 2}}),
    }

    with builder.open_offline_client(tmp_path) as client:
        for id, (code, never, details) in expected.items():
            waiting, cancelled = client.explain(id, pending_time), client.explain(id)
            assert (waiting.state, cancelled.state) == ("pending", "released")
            assert ("can never start" if never else "cannot start yet") in waiting.summary
            for reason in (waiting.reason, cancelled.reason, client.explain(f"a{id[1]}").reason):
                assert (reason.code, reason.never) == (code, never)
                assert details.items() <= reason.figures.items()


@pytest.fixture(scope="module")
def preemption_client(tmp_path_factory):
    """A succeeds. B's worker is preempted for H, runs again, and fails."""
    builder = AuditLogBuilder(build_two_queue_config("{cpu: 2}"))
    builder.register_node("n1", cpu=4)
    builder.submit_application("A", build_request(1, id="a"), queue="batch")
    builder.submit_application(
        "B",
        build_request(2, id="b"),
        build_request(1, id="b-master", master=True),
        queue="batch",
        user="bob",
    )
    builder.advance_time(600)
    builder.submit_application("H", build_request(2, id="h"), queue="prod", user="hal")
    builder.advance_time(HOUR)
    builder.release_containers("h")
    builder.advance_time(60)
    builder.release_containers(builder.get_live_container_ids("B")[-1], exit_code=2)
    builder.release_containers("a", "b-master")
    builder.execute_or_raise(create_config_command(build_two_queue_config("{cpu: 3}", delay="10s")))
    builder.advance_time(30 * 24 * HOUR)
    builder.restart_service()
    with builder.open_offline_client(tmp_path_factory.mktemp("preemption")) as client:
        yield client


def test_victim_explanation_names_preemptor_rule_and_victim_order(preemption_client):
    explanation = preemption_client.explain("b", detail=True)

    assert (explanation.state, explanation.reason.code) == ("preempted", "preempted")
    assert explanation.reason.figures["by"] == "h"
    assert explanation.reason.figures["giver"] == {"queue": "root.batch", "used": {"cpu": 4}}
    assert get_step_texts(explanation) == [
        "bob submitted B to root.batch.",
        "It requested cpu 2.",
        "It was allocated on n1 immediately: the least allocated of the feasible nodes. "
        "Of 1 node, 1 had enough free resources; n1 had cpu 3 free of cpu 4.",
        "It was selected for preemption, with a grace period of 15s. The preemptor, h (hal's "
        "application H), lacked cpu: root.prod used only cpu 0 of its guaranteed cpu 2, while "
        "root.batch used cpu 4 with no guarantee (rule preemption). Of 3 victim candidates in "
        "root.batch, b ranked first: its application was newer than that of a.",
        "It was preempted on n1 after 10m 45s, to free resources for h (hal's application H).",
        "c-test-5 was queued as attempt 2, replacing b, for cpu 2.",
    ]


def test_preemptor_timeline_names_its_victims(preemption_client):
    steps = get_step_texts(preemption_client.explain("h"))
    assert steps[2] == "It waited 45s, because no matching node had enough free resources."
    assert steps[4].startswith("b of application B was selected for preemption")
    assert steps[6] == "It was allocated on n1 after 45s: using its reservation."


def test_preemptor_explanation_gives_eligibility_and_expected_start_times(preemption_client):
    def get_last_clause(time):
        return preemption_client.explain("h", f"2027-01-15 {time}").summary.rpartition("; ")[2]

    assert get_last_clause("08:10:10") == "it is within a guarantee, so it may preempt in 20s."
    assert get_last_clause("08:10:40").endswith("should start by 2027-01-15T08:10:45Z, in 5s.")


def test_outcomes_and_attempts_are_available_a_month_later(preemption_client):
    explanation = preemption_client.explain("B")

    assert (preemption_client.explain("A").state, explanation.state) == ("succeeded", "succeeded")
    assert [
        (a.id, a.attempt, a.node, a.state, a.by, a.exit_code) for a in explanation.attempts
    ] == [
        ("b", 1, "n1", "preempted", "h", None),
        ("b-master", 1, "n1", "released", None, 0),
        ("c-test-5", 2, "n1", "released", None, 2),
    ]
    assert "c-test-5 failed on n1 after 1m, with exit code 2." in explanation.summary
    failure = next(event for event in explanation.events if event.get("reason") == "failed")
    containers = preemption_client.state(failure["position"] - 1, node="n1").containers
    assert [container.id for container in containers] == ["a", "b-master", "c-test-5"]


def test_starvation_report_lists_waits_competitors_and_config_changes(preemption_client):
    prod = preemption_client.starvation(queue="prod", since=0)
    bob = preemption_client.starvation(user="bob", since=0)

    assert (prod.waiting_seconds, prod.below_guarantee_seconds) == (45, 45)
    assert (prod.container_seconds, prod.contested) == ({"no_room": 45}, "cpu")
    assert [(r.user, r.resource_seconds) for r in prod.rivals] == [
        ("bob", {"cpu": 135}),
        ("ann", {"cpu": 45}),
    ]
    assert prod.config_changes[-1].changes == [
        "queue root: preemption.delay from 30 to 10",
        "queue root.prod: guaranteed from cpu 2 to cpu 3",
    ]
    assert (bob.waiting_seconds, bob.below_guarantee_seconds) == (HOUR - 45, 0)
    assert "  1 container by hal in root.prod, after 0.36 cpu-hours of work" in bob.lines
    assert preemption_client.starvation(queue="prod").summary.startswith(
        "No request of root.prod waited"
    )


def test_dry_run_at_a_past_position(preemption_client):
    job = {"queue": "batch", "requests": [build_request(2)]}
    full_cluster_position = preemption_client.explain("h").story[0].position

    assert preemption_client.explain_submission(job).lines == ["1 container would start on n1."]
    assert preemption_client.explain_submission(job, full_cluster_position).reason.code == "no_room"


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        (lambda c: c.explain("nope"), NotFoundError, "no application or container nope"),
        (lambda c: c.explain("h", 3), NotFoundError, "did not exist by then"),
        (lambda c: c.explain("h", "soonish"), InvalidError, "at: 'soonish' is not"),
        (lambda c: c.state(10**6), InvalidError, "the log ends at position"),
        (lambda c: c.starvation(queue="prdo"), NotFoundError, "no queue root.prdo"),
        (lambda c: c.starvation(user="nobody"), NotFoundError, "no user nobody"),
        (lambda c: c.usage("colour"), InvalidError, "by: 'colour' is not"),
        (lambda c: c.usage(timezone="../etc"), InvalidError, "is not a time zone"),
        (lambda c: c.usage(since="2030-01", until="2029-01"), InvalidError, "before `since`"),
        (lambda c: [*c.gpu_holders("n1", 0)], NotFoundError, "at most 0 GPUs"),
        (lambda c: c.cancel("A"), InvalidError, "needs a running service"),
    ],
)
def test_invalid_query_is_rejected_with_its_cause(preemption_client, query, error, message):
    with pytest.raises(error, match=message):
        query(preemption_client)


def test_reservation_explanation_gives_owner_and_expected_start(tmp_path):
    builder = AuditLogBuilder()
    builder.register_node("n1", cpu=4)
    builder.submit_application("running", build_request(3, max_runtime="1h"))
    builder.submit_application("wide", build_request(4, id="w"), user="bob")
    builder.advance_time(600)
    builder.submit_application("small", build_request(1, id="s"), user="bob")

    with builder.open_offline_client(tmp_path) as client:
        assert client.explain("w").summary.endswith(
            "it has reserved n1, and should start by 2027-01-15T09:00:00Z, in 50m."
        )
        assert "is reserved for w (bob's application wide)" in client.explain("s").summary


def test_pending_reason_of_a_reserved_request_tracks_its_blocker(tmp_path):
    builder = AuditLogBuilder(build_two_queue_config(batch="max: {cpu: 4}"))
    builder.register_node("n1", cpu=4)
    builder.submit_application("first", build_request(4), queue="batch")
    builder.submit_application("second", build_request(4, id="waiter"), queue="batch")
    builder.advance_time(100)
    builder.execute_or_raise(MoveApplication("first", "root.prod"))
    builder.advance_time(200)
    builder.cancel_application("first")

    with builder.open_offline_client(tmp_path) as client:
        assert [text for text in get_step_texts(client.explain("waiter")) if "waited" in text] == [
            "It waited 1m 40s, because its queue was at its maximum.",
            "It waited 3m 20s, because no matching node had enough free resources.",
        ]


def test_timeline_of_a_large_application_is_bounded(tmp_path):
    builder = AuditLogBuilder()
    builder.register_node("n1", cpu=4)
    for id in builder.submit_application("sweep", build_request(1, count=400)):
        builder.advance_time(2)
        builder.release_containers(id)

    with builder.open_offline_client(tmp_path) as client:
        explanation = client.explain("sweep", detail=True)

    assert explanation.summary.endswith("Containers: 400 completed.")
    assert len(explanation.story) < 15
    assert len(explanation.events) == 1000


def test_timeline_of_a_repeatedly_preempted_application_is_bounded(tmp_path):
    builder = AuditLogBuilder(build_two_queue_config())
    builder.register_node("n1", cpu=4)
    builder.submit_application("unlucky", build_request(4), queue="batch")
    for number in range(15):
        (preemptor,) = builder.submit_application(
            f"urgent-{number}", build_request(4), queue="prod"
        )
        builder.advance_time(60)
        builder.release_containers(preemptor)

    with builder.open_offline_client(tmp_path) as client:
        explanation = client.explain("unlucky")

    assert len(explanation.attempts) == 16
    assert len(explanation.story) < 20
    assert any(
        text.startswith("15 containers were preempted on n1")
        for text in get_step_texts(explanation)
    )


def test_a_rejected_submission_is_explained(tmp_path):
    builder = AuditLogBuilder()
    with pytest.raises(InvalidError):
        builder.submit_application("lost", build_request(1), queue="nowhere")

    with builder.open_offline_client(tmp_path) as client:
        explanation = client.explain("lost")

    assert explanation.state == "rejected"
    assert "nowhere" in explanation.summary


def test_a_master_that_was_preempted_to_resolve_a_deadlock_is_explained(tmp_path):
    builder = AuditLogBuilder()
    builder.register_node("n1", cpu=2)
    builder.submit_application("older", build_request(cpu=1, master=True))
    [master] = builder.submit_application("newer", build_request(cpu=1, master=True))
    for application in ("older", "newer"):
        builder.execute_or_raise(AddRequests(application, [RequestSpec({"cpu": 1})]))
    builder.advance_time(HOUR)

    with builder.open_offline_client(tmp_path) as client:
        explanation = client.explain(master, detail=True)

    assert explanation.reason.figures["rule"] == "master-deadlock"
    assert "only masters of newer applications were using it" in explanation.summary
    assert "guarantee" not in str(explanation.story)

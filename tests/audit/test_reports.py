"""Usage reports, GPU allocations, state diffs and exports."""

import csv
import io
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from clew.events.units import to_instant
from clew.service.engine.commands.nodes import DeleteForeign, PutForeign, RemoveNode
from clew.service.wire.requests import ForeignSpec
from clew.service.wire.time_parsing import parse_point_in_time
from tests.audit.audit_fixtures import HOUR, AuditLogBuilder, build_request, build_two_queue_config


def get_gpu_hours(rows):
    return [
        (
            row.period,
            row.resource_seconds.get("gpu", 0) / HOUR,
            row.preempted_resource_seconds.get("gpu", 0) / HOUR,
        )
        for row in rows
    ]


@pytest.fixture(scope="module")
def month_end_client(tmp_path_factory):
    """J runs across a month's end, is preempted for half an hour, and runs again."""
    builder = AuditLogBuilder(build_two_queue_config("{gpu: 2}", delay="0s", grace="0s"))
    builder.register_node("n1", {"model": "a100"}, cpu=8, gpu=2)
    builder.advance_to_timestamp("2027-01-31T23:00:00Z")
    builder.submit_application(
        "J", build_request(gpu=2, id="j"), queue="batch", name="=1+1", tags={"team": "@vision"}
    )
    builder.advance_to_timestamp("2027-02-01T00:30:00Z")
    builder.submit_application(
        "H", build_request(gpu=2, id="h"), queue="prod", user="hal", groups=("ops", "dev")
    )
    builder.advance_to_timestamp("2027-02-01T01:00:00Z")
    builder.release_containers("h")
    builder.advance_time(HOUR)
    builder.restart_service()
    builder.advance_time(HOUR)
    builder.release_containers(*builder.get_live_container_ids("J"))
    builder.execute_or_raise(PutForeign("n1", "guest", ForeignSpec({"gpu": 2})))
    builder.advance_time(HOUR)
    builder.execute_or_raise(DeleteForeign("n1", "guest"))
    builder.execute_or_raise(RemoveNode("n1"))
    with builder.open_offline_client(tmp_path_factory.mktemp("bill")) as client:
        yield client


def test_every_attempt_is_billed_and_split_at_the_months_end(month_end_client):
    report = month_end_client.usage("application", application="J", period="month")

    assert get_gpu_hours(report.items) == [("2027-01", 2, 2), ("2027-02", 5, 1)]
    assert get_gpu_hours([report.total]) == [(None, 7, 3)]
    assert (report.total.attempts, report.total.waits.max) == (2, HOUR / 2)


def test_months_and_bare_dates_follow_the_time_zone(month_end_client):
    def get_billed_hours(zone, **options):
        return get_gpu_hours(
            month_end_client.usage(application="J", timezone=zone, **options).items
        )

    assert get_billed_hours("Europe/Oslo", period="month") == [("2027-02", 7, 3)]
    assert get_billed_hours("Atlantic/Azores", period="month") == [
        ("2027-01", 3, 3),
        ("2027-02", 4, 0),
    ]
    assert get_billed_hours("Atlantic/Azores", since="2027-02") == [(None, 4, 0)]


def test_usage_is_grouped_by_group_tag_and_label(month_end_client):
    report = month_end_client.usage(["group", "tag:team", "label:model"])

    assert [([*row.key.values()], row.resource_seconds) for row in report.items] == [
        (["ops", None, "a100"], {"gpu": HOUR}),
        ([None, "@vision", "a100"], {"gpu": 7 * HOUR}),
    ]


def test_days_have_23_and_25_hours_at_daylight_saving_transitions(tmp_path):
    builder = AuditLogBuilder()
    builder.register_node("n1", cpu=16, gpu=8)
    builder.submit_application("big", build_request(1, 8), user="u1")
    builder.submit_application("small", build_request(1), user="u2")
    builder.advance_to_timestamp("2027-11-09T00:00:00Z")
    builder.restart_service()

    with builder.open_offline_client(tmp_path) as client:
        rows = client.usage("user", period="day", timezone="America/New_York").items

    hours = {(r.period, r.key["user"]): r.resource_seconds.get("gpu", 0) / HOUR for r in rows}
    assert [hours[day, "u1"] / 8 for day in ("2027-03-14", "2027-06-01", "2027-11-07")] == [
        23,
        24,
        25,
    ]
    assert hours["2027-06-01", "u2"] == 0


def test_gpu_allocations_at_a_time_and_over_a_range(month_end_client):
    def list_allocations(*at, **period):
        return [
            (h.id, h.user, h.until[11:16])
            for h in month_end_client.gpu_holders("n1", 1, *at, **period)
        ]

    all_allocations = [("j", "ann", "00:30"), ("h", "hal", "01:00"), ("c-test-3", "ann", "03:00")]
    all_allocations.append(("guest", None, "04:00"))
    assert list_allocations() == all_allocations
    assert list_allocations("2027-02-01 01:45+01:00") == all_allocations[1:2]
    assert (
        list_allocations(since="2027-02-01T00:45", until="2027-02-01T03:30") == all_allocations[1:]
    )
    assert list_allocations("2027-01-20") == []


def test_timeline_has_capacity_and_markers(month_end_client):
    timeline = month_end_client.timeline(
        since="2027-01-31T22:00", until="2027-02-01T04:00", buckets=6
    )

    assert timeline.capacity["gpu"] == [2] * 6
    assert timeline.allocated["gpu"] == [0, 2, 2, 2, 2, 0]
    assert timeline.pending["gpu"] == [0, 0, 1, 0, 0, 0]
    assert [(marker.kind, marker.at[11:16], marker.count) for marker in timeline.marks] == [
        ("preemption", "00:30", 1),
        ("restart", "02:00", 1),
    ]


def test_state_diff_includes_the_end_state_of_removed_containers(month_end_client):
    diff = month_end_client.state_diff(
        "2027-02-01", "2027-02-01T00:45", parts=["containers", "queues"]
    )
    changes = {change.id: change for change in diff.items}

    assert {id: change.change for id, change in changes.items()} == {
        **dict.fromkeys(("root", "root.batch", "root.prod"), "changed"),
        "j": "removed",
        "h": "added",
        "c-test-3": "added",
    }
    assert changes["j"].after == {"state": "preempted", "by": "h"}
    assert changes["root.prod"].after["allocated"] == {"gpu": 2}


def test_state_query_selects_parts_and_paginates(month_end_client):
    state = month_end_client.state(
        "2027-02-01T00:45", parts="cluster,containers", limit=1, offset=1
    )

    assert (state.nodes, state.digest, state.totals) == (None, None, {"containers": 2})
    assert [(item.id, item.waiting.code) for item in state.containers] == [("c-test-3", "no_room")]
    assert state.cluster.pending == {"gpu": 2}
    assert month_end_client.state("2001-01-01").nodes == []


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, ["J", "H"]),
        ({"user": "hal"}, ["H"]),
        ({"queue": "Batch", "state": "succeeded"}, ["J"]),
        ({"tags": {"team": "@vision"}}, ["J"]),
        ({"search": "1+"}, ["J"]),
        ({"since": "2027-02-01T01:00:01"}, ["J"]),
        ({"since": "2027-02-01T01:00", "until": "2027-02-01T03:00"}, ["H"]),
    ],
)
def test_finished_applications_are_searched(month_end_client, filters, expected):
    assert [item.id for item in month_end_client.finished_applications(**filters)] == expected


def test_exports_are_complete_and_escape_formulas(month_end_client):
    def parse_csv(text):
        return [*csv.DictReader(io.StringIO("".join(text)))]

    lines = "".join(month_end_client.export("events")).splitlines()

    assert [json.loads(line) for line in lines] == [*month_end_client.events()]
    assert len(parse_csv(month_end_client.export("events", "csv"))) == len(lines)
    assert [row["name"] for row in parse_csv(month_end_client.export("applications", "csv"))] == [
        "'=1+1",
        "",
    ]
    assert [
        row["id"]
        for row in parse_csv(month_end_client.export("containers", "csv", state="preempted"))
    ] == ["j"]
    usage_row = parse_csv(month_end_client.usage_csv("tag:team"))[0]
    assert (usage_row["tag:team"], usage_row["gpu_hours"], usage_row["preempted_gpu_hours"]) == (
        "'@vision",
        "7.0",
        "3.0",
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2027-05", "2027-04-30T22:00"),
        ("2027-05-17 09:30", "2027-05-17T07:30"),
        ("2027-05-17t09:30z", "2027-05-17T09:30"),
        ("09:30", "2027-05-17T07:30"),
        ("23:30", "2027-05-16T21:30"),
        ("09:30:00Z", "2027-05-17T09:30"),
        ("2h", "2027-05-17T10:00"),
    ],
)
def test_time_formats_are_parsed(text, expected):
    now = to_instant(datetime(2027, 5, 17, 12, tzinfo=UTC))
    parsed = parse_point_in_time(text, "at", now, ZoneInfo("Europe/Oslo"))
    assert parsed == datetime.fromisoformat(expected).replace(tzinfo=UTC)

"""On random workloads, audit queries match the observed state or a reference computation."""

import asyncio
import math
from collections import Counter, defaultdict
from datetime import datetime
from fractions import Fraction
from itertools import pairwise
from random import Random
from zoneinfo import ZoneInfo

import pytest

from clew.events.database import Database
from clew.events.public_events import build_public_events
from clew.events.units import format_rfc3339, to_datetime, to_instant
from clew.projections.history.projector import HistoryProjector
from clew.projections.snapshot import compute_digest
from clew.service.audit.offline import OfflineClient
from clew.service.client.method_descriptors import run_blocking
from clew.service.engine import views
from clew.service.engine.reason_formatting import describe_container
from clew.service.storage.history_manager import HistoryWriter
from clew.service.storage.query_store import open_store
from tests.audit.audit_fixtures import AuditLogBuilder
from tests.scheduling import workloads
from tests.scheduling.scheduler_harness import ADMIN

CREATION_TYPES = ("container.requested", "container.adopted")
END_TYPES = ("container.released", "container.preempted", "container.lost")
OSLO = ZoneInfo("Europe/Oslo")


class RandomWorkloadLog(AuditLogBuilder):
    """A random log that spans Oslo's daylight saving transition and the end of that month."""

    def __init__(self, seed, commands=130):
        random = Random(seed)
        super().__init__(workloads.build_queue_file(random))
        self.advance_to_timestamp("2027-03-26T21:00:00Z")
        self.run(workloads.build_initial_nodes(random))
        self.observations = {}
        for _ in range(commands):
            self.run(*workloads.build_command(random, self.cluster))
            self.observations[self.cluster.position] = self._observe_state()
            self.advance_time(random.choice([0, 0, 0.25, 1, 3, 7, 40, 30_000.5]))
            if random.random() < 0.03:
                self.restart_service()
        self.events = [event for record in self.records for event in build_public_events(record)]
        for event in self.events:
            event["at"] = to_instant(datetime.fromisoformat(event["at"]))
        self.end = self.events[-1]["at"]

    def _observe_state(self):
        cluster = self.cluster
        cluster.resolve_quotas()
        queues = cluster.partitions["default"].queues
        waiting = [c for c in cluster.containers.values() if c.allocated_at is None]
        return {
            "digest": compute_digest(cluster),
            "nodes": [views.to_node_info(cluster, node) for node in cluster.nodes.values()],
            "queues": [views.to_queue_info(cluster, queues[path]) for path in sorted(queues)],
            "applications": [
                views.to_live_application_info(cluster, item)
                for item in cluster.applications.values()
            ],
            "containers": [
                views.to_live_container_info(item, ADMIN, cluster.last_event_at)
                for item in cluster.containers.values()
            ],
            "reasons": {c.id: describe_container(self.core.scheduler, c) for c in waiting[-1:]},
            "is_current": self.now == cluster.last_event_at,
        }

    def iter_container_intervals(self):
        """Yield each live container for each interval between events, from public events only."""
        apps, labels, live = {}, {}, {}
        for event, next_event in zip(self.events, [*self.events[1:], None], strict=True):
            kind, id = event["type"], event.get("container")
            if kind in ("application.submitted", "application.moved"):
                apps[event["application"]] = apps.get(event["application"], {}) | event
            elif kind == "node.registered":
                labels[event["node"]] = event["labels"]
            elif kind in CREATION_TYPES:
                live[id] = event
            elif kind == "container.allocated":
                live[id] = live[id] | {"node": event["node"]}
            elif kind == "container.resized":
                live[id] = live[id] | {"resources": event["resources"]}
            elif kind in END_TYPES:
                del live[id]
            if next_event and next_event["at"] > event["at"]:
                for item in live.values():
                    app, label = apps[item["application"]], labels.get(item.get("node"), {})
                    yield event["at"], next_event["at"], item, app, label


async def _rebuild_history_with_frequent_snapshots(data):
    async with open_store(data) as store:
        writer = HistoryWriter(store.location, store.log)
        await writer.reset_history()
        await writer.close()
        database = Database(store.location.history, "cache")
        projector = HistoryProjector(store.log, database, cost_per_snapshot=400)
        await projector.load_progress()
        await projector.catch_up()
        await database.close()


@pytest.fixture(scope="module", params=range(4))
def log_and_client(request, tmp_path_factory):
    log = RandomWorkloadLog(request.param)
    data = log.save_log(tmp_path_factory.mktemp("run") / "data")
    asyncio.run(_rebuild_history_with_frequent_snapshots(data))
    with OfflineClient(data) as client:
        yield log, client


def test_past_state_equals_the_observed_state(log_and_client):
    log, client = log_and_client
    for position in Random(0).sample([*log.observations], 40):
        observation, state = log.observations[position], client.state(position)
        for container in state.containers:
            container.waiting = None
        for part in ("digest", "nodes", "queues", "applications", "containers"):
            assert getattr(state, part) == observation[part], (position, part)


def test_past_pending_reason_equals_the_observed_reason(log_and_client):
    log, client = log_and_client
    cases = [
        (position, id, reason)
        for position, observation in log.observations.items()
        for id, reason in observation["reasons"].items()
        if reason and observation["is_current"]
    ]
    assert cases
    for position, id, reason in cases[::4]:
        explanation = client.explain(id, position).reason
        assert (explanation.code, explanation.never) == (reason.code, reason.never)
        assert {name: explanation.figures[name] for name in reason.figures} == reason.figures


def test_explain_works_at_positions_inside_a_command(log_and_client):
    log, client = log_and_client
    events = [event for event in log.events if "container" in event]
    for event in sorted(Random(0).sample(events, 12), key=lambda event: event["position"]):
        id, application, at = event["container"], event["application"], event["position"]
        explanation = client.explain(id, at, detail=True)
        assert explanation.events[-1]["position"] == at
        live = {c.id: c.state for c in client.state(at, parts="containers").containers}
        attempts = client.explain(application, at).attempts
        assert explanation.attempts == [attempt for attempt in attempts if attempt.id == id]
        assert all(
            live.get(item.id) == (None if item.ended_at else item.state) for item in attempts
        )


def _list_local_days(since, until):
    first = to_datetime(since).astimezone(OSLO).toordinal()
    last = to_datetime(until).astimezone(OSLO).toordinal()
    days = [datetime.fromordinal(day).replace(tzinfo=OSLO) for day in range(first, last + 2)]
    return [(a.date().isoformat(), *map(to_instant, (a, b))) for a, b in pairwise(days)]


@pytest.mark.parametrize("period", ["day", "month"])
def test_usage_equals_a_reference_sum_over_events(log_and_client, period):
    log, client = log_and_client
    since, until = log.events[60]["at"] + 123, log.end - 5_000_000
    preempted = {e["container"] for e in log.events if e["type"] == "container.preempted"}
    days = _list_local_days(since, until)
    sums = defaultdict(Counter)
    for start, end, container, app, labels in log.iter_container_intervals():
        if "node" not in container:
            continue
        for day, period_start, period_end in days:
            microseconds = min(end, period_end, until) - max(start, period_start, since)
            group = next(iter(app["groups"]), None)
            key = (
                day[: 10 if period == "day" else 7],
                app["user"],
                group,
                app["queue"],
                labels["zone"],
            )
            if microseconds <= 0:
                continue
            for name, amount in container["resources"].items():
                seconds = Fraction(str(amount)) * microseconds / 10**6
                sums[key, False][name] += seconds
                if container["container"] in preempted:
                    sums[key, True][name] += seconds

    report = client.usage(
        "user,group,queue,label:zone",
        since=format_rfc3339(since),
        until=format_rfc3339(until),
        period=period,
        timezone="Europe/Oslo",
    )

    assert sums
    assert {
        ((row.period, *row.key.values()), is_preempted): seconds
        for row in report.items
        for is_preempted, seconds in enumerate(
            (row.resource_seconds, row.preempted_resource_seconds)
        )
        if seconds
    } == {key: {name: float(n) for name, n in total.items()} for key, total in sums.items()}


def test_wait_percentiles_include_every_attempt(log_and_client):
    log, client = log_and_client
    request_times = {e["container"]: e["at"] for e in log.events if e["type"] in CREATION_TYPES}
    allocations = [
        e for e in log.events if e["type"] in ("container.allocated", "container.adopted")
    ]
    waits = sorted((e["at"] - request_times[e["container"]]) / 1e6 for e in allocations)

    (row,) = client.usage().items

    assert row.attempts == len(waits)
    assert (row.waits.p50, row.waits.p90, row.waits.max) == tuple(
        waits[math.ceil(len(waits) * percent / 100) - 1] for percent in (50, 90, 100)
    )
    assert client.usage("application").total.waits == row.waits


def test_timeline_and_starvation_equal_reference_sums(log_and_client):
    log, client = log_and_client
    since, width = log.events[60]["at"], (log.end - log.events[60]["at"]) // 7
    period = {"since": format_rfc3339(since), "until": format_rfc3339(since + 7 * width)}
    means = {"allocated": [0.0] * 7, "pending": [0.0] * 7}
    waited, waiting = 0, {}
    for start, end, container, app, _ in log.iter_container_intervals():
        for bucket in range(7):
            period_start = since + bucket * width
            microseconds = max(0, min(end, period_start + width) - max(start, period_start))
            series = "allocated" if "node" in container else "pending"
            means[series][bucket] += container["resources"]["cpu"] * microseconds / width
            if series == "pending" and app["queue"].startswith("root.p."):
                waited += microseconds
                waiting[start, bucket] = microseconds

    timeline = client.timeline(buckets=7, **period)
    report = client.starvation(queue="p", **period)

    assert timeline.allocated["cpu"] == pytest.approx(means["allocated"], abs=1e-3)
    assert timeline.pending["cpu"] == pytest.approx(means["pending"], abs=1e-3)
    assert sum(report.container_seconds.values()) == pytest.approx(waited / 1e6)
    assert report.waiting_seconds == sum(waiting.values()) / 1e6


def test_pagination_lists_every_finished_attempt_once(log_and_client):
    log, client = log_and_client
    ended = [event["container"] for event in reversed(log.events) if event["type"] in END_TYPES]
    assert [container.id for container in client.finished_containers()] == ended

    pages, cursor = [], None
    while not pages or cursor:
        reply = client.session.get(
            "/v1/history/containers", dict, {"search": "C-TEST-1", "limit": 4, "cursor": cursor}
        )
        page = run_blocking(reply)
        pages.append([item["id"] for item in page["items"]])
        cursor = page["next"]
    assert [id for page in pages for id in page] == [id for id in ended if "c-test-1" in id]

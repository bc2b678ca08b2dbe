"""Compares each history query with a linear scan of the events, on both backends."""

import random
from collections import Counter
from functools import partial

import pytest
import pytest_asyncio

from clew.events.log_reader import slice_record
from clew.events.units import SECOND
from clew.projections.history.filters import HistoryFilter
from clew.projections.history.inverted_index import SEGMENT_SIZE
from clew.projections.history.projector import HistoryProjector
from clew.projections.history.usage_intervals import NO_WAIT, PREEMPTED
from clew.projections.reducers.dispatch import apply_record
from clew.projections.snapshot import compute_digest, decode_snapshot, encode_snapshot
from clew.projections.state.cluster import Cluster
from clew.projections.state.workloads import Application, Container
from clew.projections.summaries import summarize_application, summarize_container
from clew.service.maintenance.verify import verify_store
from clew.service.storage import query_store as stores
from tests.storage.backends import StorageBackend
from tests.storage.sample_workload import NODES, START, USERS, SampleWorkload

pytestmark = pytest.mark.asyncio(loop_scope="module")


class ReferenceHistory:
    """A workload's public events, with the owner and queues of each."""

    def __init__(self, workload):
        self.workload, self.events, self.ownership = workload, workload.get_public_events(), []
        users, queues = {}, {}
        for event in self.events:
            application = event.get("application")
            before = queues.get(application)
            if event["type"] in ("application.submitted", "application.moved"):
                queues[application] = event["queue"]
                users.setdefault(application, event.get("user"))
            requester = event["cause"]["name"] if event["cause"]["kind"] == "user" else None
            user = users.get(application) or event.get("user") or requester
            self.ownership.append((user, {before, queues.get(application)} - {None}))

    def select_events(self, event_filter):
        fields = [n for n in ("application", "container", "node", "by") if getattr(event_filter, n)]
        prefixes = tuple(name.rstrip("*") for name in event_filter.types) or ""
        return [
            event
            for event, (user, queues) in zip(self.events, self.ownership, strict=True)
            if event["type"].startswith(prefixes)
            and event_filter.user in (None, user)
            and all(event.get(name) == getattr(event_filter, name) for name in fields)
            and (
                not event_filter.queue
                or any(f"{q}.".startswith(f"{event_filter.queue}.") for q in queues)
            )
            and event["position"] < (event_filter.until or 2**60)
        ]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["sqlite", "postgres"])
async def store_and_reference(request, tmp_path_factory):
    """A history that several projectors wrote in sequence, as after restarts."""
    url = (
        request.getfixturevalue("postgres").create_database() if request.param != "sqlite" else None
    )
    backend, workload = StorageBackend(tmp_path_factory.mktemp("data"), url), SampleWorkload()
    for steps in (3, 300, 1, 1000):
        workload.run_steps(steps)
        await backend.write_workload(workload)
        await backend.project_history()
    assert workload.cluster.position > SEGMENT_SIZE
    async with backend.open_store() as store:
        yield store, ReferenceHistory(workload)


async def read_all_pages(read_page, limit, *, full=True):
    items, cursor = [], None
    while True:
        page = await read_page(cursor, limit)
        items += page.items
        if (cursor := page.next) is None:
            return items
        assert len(page.items) == limit or not full


async def test_any_mix_of_filters_pages_through_exactly_the_matching_events(store_and_reference):
    store, reference = store_and_reference
    pick = random.Random(1)
    filters = [
        HistoryFilter(),
        HistoryFilter(until=70),
        HistoryFilter(container="no\0such"),
        HistoryFilter(user="admin"),
    ]
    filters += [
        HistoryFilter(queue="root.a."),
        HistoryFilter(container="c-other-7"),
        HistoryFilter(by="preemptor"),
    ]
    for _ in range(40):
        event = pick.choice(reference.events[20:])
        choices = {
            "types": pick.choice([(event["type"],), ("node.*", "request.waiting", event["type"])]),
            "application": event.get("application"),
            "container": event.get("container"),
            "node": event.get("node", pick.choice(NODES)),
            "queue": pick.choice(["root", "root.a", "root.a.x", "root.b"]),
            "user": pick.choice(USERS),
            "until": pick.randrange(1, len(reference.events)),
        }
        filters.append(
            HistoryFilter(**dict(pick.sample(list(choices.items()), pick.randint(1, 3))))
        )
    for event_filter in filters:
        expected = reference.select_events(event_filter)
        actual = await read_all_pages(
            lambda after, limit, event_filter=event_filter: store.query_events(
                event_filter, after or 0, limit
            ),
            len(expected) // 3 + 1,
        )
        assert actual == expected, event_filter


async def test_history_from_successive_projectors_equals_one_replay(store_and_reference):
    store, reference = store_and_reference
    actual = await verify_store(store)
    assert (actual.faults, actual.history) == ([], len(reference.events))


async def test_a_command_is_shown_only_to_its_owner(store_and_reference):
    store, _ = store_and_reference
    for event_filter in (HistoryFilter(), HistoryFilter(types=("container.requested",))):
        visible = {
            viewer: {
                event["launch"]["command"][1]
                for event in (await store.query_events(event_filter, 15_000, 3000, viewer)).items
                if "launch" in event
            }
            for viewer in (None, "ann", "")
        }
        assert visible == {
            None: {f"SECRET-OF-{u}" for u in USERS},
            "ann": {"SECRET-OF-ann"},
            "": set(),
        }


async def test_finished_work_is_found_by_id_and_by_search(store_and_reference):
    store, reference = store_and_reference
    cluster, ended = Cluster(), {}
    for record in reference.workload.get_records():
        apply_record(cluster, record)
        for id, finished in cluster.finished.items():
            if isinstance(finished, Container | Application):
                summarize = (
                    summarize_container if type(finished) is Container else summarize_application
                )
                ended[id] = summarize(finished)
        cluster.prune_finished(cluster.position)

    assert (
        await store.find_finished([*ended, *cluster.containers, *cluster.applications, "x"])
        == ended
    )

    newest_first = list(ended.values())[::-1]
    applications = [finished for finished in newest_first if hasattr(finished, "spec")]
    containers = [finished for finished in newest_first if not hasattr(finished, "spec")]
    searches = [
        (store.query_finished_applications, HistoryFilter(), applications),
        (
            store.query_finished_applications,
            HistoryFilter(state="failed", tags={"team": "blue"}, name="test\0\n"),
            [
                a
                for a in applications
                if (a.state, a.spec.tags.get("team"), a.spec.name) == ("failed", "blue", "test\0\n")
            ],
        ),
        (
            store.query_finished_containers,
            HistoryFilter(state="preempted", node="n1", queue="root.a"),
            [
                c
                for c in containers
                if (c.state, c.node, c.queue[:6]) == ("preempted", "n1", "root.a")
            ],
        ),
        (
            store.query_finished_containers,
            HistoryFilter(container=containers[9].id),
            [containers[9]],
        ),
    ]
    for search, event_filter, expected in searches:
        assert expected
        assert (
            await read_all_pages(lambda c, n, s=search, w=event_filter: s(w, c, n), 70) == expected
        )


async def test_an_idempotency_record_is_retained_for_a_day(store_and_reference):
    store, reference = store_and_reference
    idempotency_records = {
        r.idempotency_record.key: (r.at, r.idempotency_record)
        for r in reference.workload.get_records()
        if r.idempotency_record
    }
    expired_by = reference.workload.cluster.last_event_at - 24 * 3600 * SECOND

    actual, _ = await store.history.find_finished(list(idempotency_records))

    assert actual == {
        key: timed_record
        for key, timed_record in idempotency_records.items()
        if timed_record[0] > expired_by
    }
    assert 0 < len(actual) < len(idempotency_records)


async def test_state_at_any_position_is_that_of_a_replay(store_and_reference):
    store, reference = store_and_reference
    positions = {
        1,
        2,
        len(reference.events),
        *random.Random(2).sample(range(1, len(reference.events)), 12),
    }
    cluster = Cluster()
    assert compute_digest(await store.load_state_at(0)) == compute_digest(cluster)
    for record in reference.workload.get_records():
        for position in sorted(
            positions.intersection(range(record.position, record.last_position + 1))
        ):
            expected = decode_snapshot(encode_snapshot(cluster))
            apply_record(expected, slice_record(record, 0, position))
            state = await store.load_state_at(position)
            assert (state.position, compute_digest(state)) == (position, compute_digest(expected))
        apply_record(cluster, record)


async def test_position_lookup_returns_the_last_position_at_or_before_a_time(store_and_reference):
    store, reference = store_and_reference
    records = reference.workload.get_records()
    times = [r.at + shift for r in random.Random(3).sample(records, 10) for shift in (-1, 0)]
    for at in (-(10**30), START - 1, START, 10**30, *times):
        expected = max((record.last_position for record in records if record.at <= at), default=0)
        assert await store.find_position_at(at) == expected


async def test_a_container_has_the_pending_reasons_of_its_equivalence_class(store_and_reference):
    store, reference = store_and_reference
    watched = {e["container"] for e in reference.events[::60] if e["type"] == "container.requested"}
    cluster, expected = Cluster(), {id: [] for id in watched}
    for record in reference.workload.get_records():
        apply_record(cluster, record)
        for id in watched & cluster.containers.keys():
            container, previous_codes = cluster.containers[id], expected[id]
            code = (
                container.state == "pending" and container.request.equivalence_class.pending_reason
            )
            if code and not (previous_codes and previous_codes[-1] == code):
                previous_codes.append(code)

    assert {id: [r.code for r in await store.find_reason_changes(id)] for id in watched} == expected
    assert sum(len(codes) > 1 for codes in expected.values()) > 5


async def test_usage_intervals_sum_to_the_allocations_by_queue_and_label(store_and_reference):
    store, reference = store_and_reference
    cluster, clock = Cluster(), START
    preempted = {e["container"] for e in reference.events if e["type"] == "container.preempted"}
    expected = Counter()
    for record in reference.workload.get_records():
        if record.at > clock:
            for node in cluster.nodes.values():
                for id, container in node.containers.items():
                    application = container.request.application
                    dimensions = (application.queue.path, application.spec.tags.get("kind"))
                    cpu = container.request.requirement.resources["cpu"]
                    key = (*dimensions, node.spec.labels["model"], cpu, id in preempted)
                    expected[key] += record.at - clock
            clock = record.at
        apply_record(cluster, record)

    actual, waits = Counter(), 0
    async for intervals in store.read_intervals():
        named = [intervals.get_dimension(name) for name in ("queue", "tag:kind", "label:model")]
        columns = [intervals.get_column(name) for name in ("start", "end", "shape", "fate", "wait")]
        for row, (start, end, requirement, end_state, wait) in enumerate(
            zip(*columns, strict=True)
        ):
            dimensions = [values[codes[row]] for values, codes in named]
            actual[*dimensions, intervals.shapes[requirement]["cpu"], end_state == PREEMPTED] += (
                end - start
            )
            waits += wait != NO_WAIT

    assert (+actual, waits) == (+expected, cluster.container_sequence)


async def test_a_page_is_truncated_at_the_byte_limit_and_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_PAGE_BYTES", 3000)
    backend, workload = StorageBackend(tmp_path), SampleWorkload(steps=40)
    await backend.write_workload(workload)
    endings = ("container.released", "container.preempted")
    ended = [
        event["container"] for event in workload.get_public_events() if event["type"] in endings
    ]

    async with backend.open_store() as store:
        events = await read_all_pages(
            lambda at, _: store.query_events(after=at or 0), None, full=False
        )
        finished = await read_all_pages(
            partial(store.query_finished_containers, HistoryFilter()), 9999, full=False
        )
        assert len((await store.query_events()).items) < 100 < len(events)
        assert len((await store.query_finished_containers()).items) < len(ended)

    assert events == workload.get_public_events()
    assert [summary.id for summary in finished] == ended[::-1]


async def test_a_projector_resumes_from_stored_progress_after_a_concurrent_write(
    tmp_path, monkeypatch
):
    backend, workload = StorageBackend(tmp_path), SampleWorkload(steps=5)
    await backend.write_workload(workload)
    write_batch = HistoryProjector._write_batch

    async def write_after_another_projector(self):
        monkeypatch.undo()
        await backend.project_history()
        await write_batch(self)

    monkeypatch.setattr(HistoryProjector, "_write_batch", write_after_another_projector)
    async with backend.open_store() as store:
        await store.wait_for_history(workload.cluster.position)
        assert (await verify_store(store)).history == workload.cluster.position

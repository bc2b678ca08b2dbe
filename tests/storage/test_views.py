"""The SQL views, on SQLite and PostgreSQL."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from clew.events.log import StoreError
from clew.events.records import GENESIS_HASH, Commit, compute_chain_hash
from clew.events.units import SECOND
from clew.service.maintenance.archive import archive_commits
from tests.storage.sample_workload import START, SampleWorkload

WORKLOAD = SampleWorkload(steps=40)
DAY = 86400


def format_time(seconds):
    instant = datetime.fromtimestamp(START / SECOND, UTC) + timedelta(seconds=seconds)
    return instant.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def build_batch_event(name, containers, **fields):
    nodes = [fields.pop("node", "n1")] * len(containers)
    batch = {"application": "a", "containers": containers, "nodes": nodes}
    return {"type": f"container.{name}"} | batch | fields


async def write_stored_events(backend, timed_events):
    """Append each (seconds after START, event as stored) as a commit."""
    position, previous_hash = 0, GENESIS_HASH
    async with backend.open_storage() as storage:
        for seconds, event in timed_events:
            at = START + seconds * SECOND
            record = [position + 1, at, ["rule", "test"], event]
            body = json.dumps([record], separators=(",", ":")).encode()
            first, position = position + 1, position + len(event.get("containers", [None]))
            previous_hash = compute_chain_hash(previous_hash, body)
            commit = Commit(first, position, at, previous_hash, body)
            await storage.log.append(await storage.log.read_head(), commit)


@pytest.mark.parametrize("until", [WORKLOAD.commits[20].first, None], ids=["part", "all"])
async def test_views_fail_after_archiving_and_name_the_alternatives(backend, until):
    await backend.write_workload(WORKLOAD)
    async with backend.open_storage() as storage:
        archive_end = (await archive_commits(storage.log, until)).archived

    for query in (
        "SELECT count(*) FROM attempts",
        "SELECT * FROM attempts WHERE container = 'unknown'",
        "SELECT count(*) FROM events",
        "SELECT type FROM events WHERE position = 1 LIMIT 1",
    ):
        with pytest.raises(StoreError, match=f"clew events --json.*after position {archive_end}"):
            await backend.run_sql(query)

    rows = await backend.run_sql("SELECT position FROM unarchived_events ORDER BY position")
    assert [position for (position,) in rows] == [
        *range(archive_end + 1, WORKLOAD.cluster.position + 1)
    ]
    assert bool(await backend.run_sql("SELECT * FROM unarchived_attempts")) == bool(until)


async def test_times_are_corrected_by_later_clock_steps(backend):
    expiry = START + 2 * DAY * SECOND
    await write_stored_events(
        backend,
        [
            (0, {"type": "service.started", "boot_id": "private", "uptime": 5}),
            (DAY + 1, {"type": "token.created", "expires": expiry}),
            (DAY + 2, {"type": "token.created", "expires": expiry, "is_expiry_absolute": True}),
            (DAY + 3, build_batch_event("stopping", ["c"], deadline=expiry)),
            (4, {"type": "clock.stepped", "offset": -DAY * SECOND, "since": 2}),
            (15, {"type": "clock.stepped", "offset": 10 * SECOND}),
        ],
    )

    rows = await backend.run_sql("SELECT at, CAST(details AS TEXT) FROM events ORDER BY position")

    assert [at for at, _ in rows] == [format_time(seconds) for seconds in range(10, 16)]
    assert [json.loads(details) for _, details in rows[:4]] == [
        {},
        {"expires": format_time(DAY + 10)},
        {"expires": format_time(2 * DAY)},
        {"deadline": format_time(DAY + 10)},
    ]


async def test_attempts_have_measured_ends_and_corrected_outcomes(backend):
    containers = ["measured-1", "measured-2", "corrected", "still-lost", "moved", "pending"]
    measured = {"runtimes": [2 * SECOND, 1_500_000], "delays": [7 * SECOND, 0]}
    late = {"runtimes": [5 * SECOND], "delays": [24 * SECOND]}
    await write_stored_events(
        backend,
        [
            (0, {"type": "container.requested", "application": "a", "containers": containers}),
            (1, build_batch_event("allocated", containers)),
            (2, build_batch_event("deallocated", ["moved", "pending"])),
            (3, build_batch_event("allocated", ["moved"], node="n0")),
            (10, build_batch_event("released", containers[:2], reason="completed", **measured)),
            (20, build_batch_event("lost", ["corrected", "still-lost", "moved"], node="n0")),
            (
                30,
                build_batch_event("corrected", ["corrected"], reason="failed", exit_code=3, **late),
            ),
            (31, build_batch_event("corrected", ["still-lost"], **late)),
        ],
    )

    columns = "container, node, allocated_at, ended_at, runtime, final_state, ending"
    rows = await backend.run_sql(f"SELECT {columns} FROM attempts")

    completed, failed = {"reason": "completed"}, {"reason": "failed", "exit_code": 3}
    assert {row[0]: (*row[1:-1], json.loads(row[-1] or "null")) for row in rows} == {
        "measured-1": ("n1", format_time(1), format_time(3), 2.0, "released", completed),
        "measured-2": ("n1", format_time(1), format_time(10), 1.5, "released", completed),
        "corrected": ("n1", format_time(1), format_time(6), 5.0, "released", failed),
        "still-lost": ("n1", format_time(1), format_time(7), 5.0, "lost", {}),
        "moved": ("n0", format_time(3), format_time(20), None, "lost", {}),
        "pending": (None,) * 6,
    }

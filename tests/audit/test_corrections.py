"""Usage and history follow what nodes measured, also when the report is late or a correction."""

import asyncio

import pytest

from clew.events.units import SECOND, format_rfc3339
from clew.projections.reducers import corrections as apply_corrections
from clew.service.engine.commands.applications import MoveApplication
from clew.service.engine.commands.recovery import ResumeService
from clew.service.wire.agent_protocol import ContainerExit
from tests.audit.audit_fixtures import build_two_queue_config
from tests.audit.engine_audit import get_cpu_seconds, open_audit_client
from tests.engine.harness import EngineHarness
from tests.scheduling.scheduler_harness import START

GPU_JOB = {"resources": {"cpu": 1, "gpu": 1}}


@pytest.fixture(params=[1, 10**9], ids=["snapshots", "no snapshots"])
def open_client(request, tmp_path_factory):
    return lambda harness: open_audit_client(
        harness, tmp_path_factory.mktemp("audit") / "data", request.param
    )


def get_time(seconds):
    return format_rfc3339(START + seconds * SECOND)


def get_ids(items):
    return [item.id for item in items]


async def start_job(timeout=None, **fields):
    harness = await EngineHarness().start()
    await harness.connect_agent(cpu=4, gpu=4, timeout=timeout)
    ids = await harness.submit_job("job", **GPU_JOB, **fields)
    return harness, [await harness.start_container(id) for id in ids]


async def lose_job(**fields):
    """The node is lost at 10 s, and the clock stops at 60 s."""
    harness, works = await start_job(timeout=10, **fields)
    await harness.advance_clock(10)
    await harness.advance_clock(50)
    return harness, works


def test_a_job_that_ends_during_an_outage_is_billed_its_runtime(open_client):
    async def run_job():
        harness, [work] = await start_job()
        harness.clock.advance_by(25 * SECOND)
        await harness.start()
        await harness.connect_agent(
            cpu=4, gpu=4, ended=[(work, ContainerExit(work.id, 0, runtime=2, age=23))]
        )
        return harness

    with open_client(asyncio.run(run_job())) as client:
        assert get_cpu_seconds(client) == {"job": 2}
        assert get_cpu_seconds(client, since=get_time(1), until=get_time(10)) == {"job": 1}
        assert get_cpu_seconds(client, since=get_time(3)) == {}
        assert client.timeline(buckets=5).allocated["cpu"] == pytest.approx([0.4, 0, 0, 0, 0])
        [container] = client.finished_containers(until=get_time(3))
        assert (container.started_at, container.ended_at) == (get_time(0), get_time(2))
        assert not list(client.finished_containers(since=get_time(3)))
        assert [holder.until for holder in client.gpu_holders("n1", 0)] == [get_time(2)]
        assert not list(client.gpu_holders("n1", 0, at=get_time(10)))
        [event] = client.events(type="container.released")
        assert (event["runtime"], event["delay"]) == (2, 23)
        assert "after 2s (reported 23s later)" in client.explain(container.id).summary


def test_a_measured_attempt_is_split_only_where_it_ran(open_client):
    async def run_job():
        harness = await EngineHarness().start(build_two_queue_config())
        await harness.connect_agent()
        [id] = await harness.submit_job("job", application={"queue": "root.batch"})
        for queue in ("root.prod", "root.batch"):
            await harness.advance_clock(10)
            await harness.send_command(MoveApplication("job", queue))
        await harness.advance_clock(10)
        await harness.send_report(ContainerExit(id, 0, runtime=12, age=17))
        return harness

    with open_client(asyncio.run(run_job())) as client:
        rows = client.usage("queue").items
        billed = {row.key["queue"]: row.resource_seconds["cpu"] for row in rows}
        assert billed == {"root.batch": 9, "root.prod": 3}


def test_a_restored_log_does_not_bill_work_that_had_ended(open_client):
    async def restore_job():
        harness, [work] = await start_job()
        backup = harness.create_backup()
        harness.clock.advance_by(1000 * SECOND)
        await harness.restore_backup(backup)
        await harness.submit_job("waits", **GPU_JOB)
        await harness.connect_agent(
            cpu=4, gpu=4, ended=[(work, ContainerExit(work.id, 0, runtime=7, age=993))]
        )
        await harness.advance_clock(30)
        await harness.send_command(ResumeService())
        return harness

    with open_client(asyncio.run(restore_job())) as client:
        assert get_cpu_seconds(client)["job"] == 7
        events = client.events(type=["service.paused", "service.resumed"])
        assert [event["type"] for event in events] == ["service.paused", "service.resumed"]
        timeline_text = " ".join(step.text for step in client.explain("waits").story)
        assert "waited 30s, because the service was paused after a restore" in timeline_text
        assert "resumed the service" in timeline_text


def test_a_correction_replaces_the_loss_everywhere(open_client):
    harness, [work] = asyncio.run(lose_job(application={"tags": {"team": "a"}}))
    with open_client(harness) as client:
        assert get_cpu_seconds(client) == {"job": 10}
        assert get_ids(client.finished_containers(state="lost")) == [work.id]

    ended = [(work, ContainerExit(work.id, 0, runtime=40, age=20))]
    asyncio.run(harness.connect_agent(cpu=4, gpu=4, ended=ended))

    with open_client(harness) as client:
        assert get_cpu_seconds(client) == {"job": 40}
        assert client.usage("tag:team").items[0].key == {"tag:team": "a"}
        [container] = client.finished_containers()
        assert (container.state, container.reason) == ("released", "completed")
        assert container.ended_at == get_time(40)
        assert get_ids(client.finished_containers(state="completed", node="n1")) == [work.id]
        assert get_ids(client.finished_containers(until=get_time(41))) == [work.id]
        assert not list(client.finished_containers(state="lost"))
        assert [application.state for application in client.finished_applications()] == [
            "succeeded"
        ]
        assert get_ids(client.finished_applications(state="succeeded", tag="team=a")) == ["job"]
        assert not list(client.finished_applications(state="failed"))
        assert get_ids(client.gpu_holders("n1", 0, at=get_time(30))) == [work.id]
        corrections = client.events(type="*.corrected", user="admin", queue="default")
        assert [event["type"] for event in corrections] == [
            "container.corrected",
            "application.corrected",
        ]
        explanation = client.explain("job")
        assert (explanation.state, explanation.reason.code) == ("succeeded", "completed")
        assert "recorded as lost, but had completed on n1 after 40s" in explanation.summary
        assert explanation.attempts[0].runtime == 40
        assert client.explain("job", at=get_time(30)).state == "failed"
        assert client.starvation(queue="default").waiting_seconds == 0


def test_pages_are_full_although_corrected_entries_are_skipped(open_client):
    harness, works = asyncio.run(lose_job(count=4))
    ended = [(work, ContainerExit(work.id, 0, runtime=3, age=57)) for work in works[2:]]
    asyncio.run(harness.connect_agent(cpu=4, gpu=4, ended=ended))

    with open_client(harness) as client:
        assert get_ids(client.finished_containers(limit=3)) == get_ids(works[::-1])[:3]
        lost = client.finished_containers(state="lost", limit=1)
        assert get_ids(lost) == [works[1].id]
        assert get_cpu_seconds(client) == {"job": 2 * 3 + 2 * 10}


def test_a_loss_that_can_no_longer_be_corrected_stays_billed(open_client, monkeypatch):
    monkeypatch.setattr(apply_corrections, "_MAX_LOST_CONTAINERS", 2)

    async def lose_two_jobs():
        harness, _ = await lose_job(count=2)
        await harness.connect_agent(cpu=4, gpu=4, timeout=10)
        await harness.submit_job("later")
        await harness.advance_clock(10)
        return harness

    harness = asyncio.run(lose_two_jobs())

    assert harness.cluster.lost_workloads.container_counts == {"job": 1, "later": 1}
    with open_client(harness) as client:
        assert get_cpu_seconds(client) == {"job": 20, "later": 10}


async def test_a_corrected_summary_stays_until_history_holds_the_correction():
    harness, [work] = await lose_job()
    loss_position = harness.cluster.position
    await harness.connect_agent(
        cpu=4, gpu=4, ended=[(work, ContainerExit(work.id, 0, runtime=3, age=57))]
    )
    cluster = harness.cluster

    cluster.prune_finished(loss_position)
    assert (cluster.finished[work.id].state, cluster.finished["job"].state) == (
        "released",
        "succeeded",
    )

    cluster.prune_finished(cluster.position)
    assert not cluster.finished
    assert not cluster.lost_workloads.applications

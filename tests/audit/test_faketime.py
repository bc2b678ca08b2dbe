"""A real service with a wrong clock from libfaketime, on SQLite and PostgreSQL."""

import time
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.programs import require_program
from tests.support.service import ServiceProcess
from tests.support.service import wait_until as wait_until

DAY = 86400
YEAR = 365 * DAY


class FaketimeService(ServiceProcess):
    def set_clock_offset(self, seconds):
        """Set the faked offset. A running service reads it within a second."""
        staged = self.directory / "faketime.new"
        staged.write_text(f"{seconds:+d}")
        staged.replace(self.directory / "faketime")

    def restart_with_offset(self, seconds):
        self.kill()
        self.set_clock_offset(seconds)
        self.start()


@pytest.fixture
def faked_service(request, tmp_path):
    """A service that has not started."""
    store, faked_clocks = request.param
    require_program("faketime")
    [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    arguments = []
    if store == "postgres":
        arguments = ["--database", request.getfixturevalue("postgres").create_database()]
    service = FaketimeService(
        tmp_path,
        *arguments,
        LD_PRELOAD=str(library),
        FAKETIME_TIMESTAMP_FILE=str(tmp_path / "faketime"),
        FAKETIME_CACHE_DURATION="1",
        # With this workaround for some versions of glibc, threads spin while they wait.
        FAKETIME_FORCE_MONOTONIC_FIX="0",
        FAKETIME_DONT_FAKE_MONOTONIC="1" if faked_clocks == "wall clock" else "0",
    )
    yield service
    service.close()


def submit_job(client, id, **fields):
    client.submit({"id": id, "requests": [{"id": f"{id}-1", "resources": {"cpu": 1}, **fields}]})
    wait_until(lambda: client.container(f"{id}-1").state == "allocated")


def assert_timestamps_are_correct(service, started_at):
    """Check that every event time and usage total fits between `started_at` and now."""
    client = service.create_client()
    times = [datetime.fromisoformat(event["at"]).timestamp() for event in client.events()]
    billed = [row.resource_seconds["cpu"] for row in client.usage("application").items]
    assert times == sorted(times)
    # A step is measured to within the resolution of /proc/uptime and the threshold of a step.
    assert started_at - 5 < times[0] and times[-1] < time.time() + 5
    assert billed and all(0 < seconds < time.time() - started_at + 5 for seconds in billed)
    assert client.verify().ok


@pytest.mark.parametrize(
    "faked_service", [("sqlite", "wall clock"), ("postgres", "all clocks")], indirect=True, ids=str
)
def test_start_with_clock_a_year_ahead_is_corrected_after_restart(faked_service):
    service, started_at = faked_service, time.time()
    service.set_clock_offset(0)
    client = service.start().create_client()
    client.register_node({"id": "n1", "capacity": {"cpu": 4}})
    token = service.create_token("ann", expires="90d")
    submit_job(client, "before", max_runtime="12h")

    service.restart_with_offset(YEAR)
    submit_job(client, "ahead")
    service.restart_with_offset(0)
    submit_job(service.create_client(token), "after")

    assert client.container("before-1").state == "allocated"
    assert_timestamps_are_correct(service, started_at)
    steps = [event["offset"] for event in client.events(type="clock.stepped")]
    assert steps == pytest.approx([YEAR, -YEAR], abs=5)
    assert "the wall clock stepped forward by 36" in service.stderr


@pytest.mark.parametrize(
    ("faked_service", "initial_offset"),
    [
        (("sqlite", "all clocks"), -DAY),
        (("sqlite", "all clocks"), DAY),
        (("postgres", "wall clock"), -DAY),
    ],
    indirect=["faked_service"],
    ids=str,
)
def test_clock_correction_while_serving_expires_no_job(faked_service, initial_offset):
    service, started_at = faked_service, time.time()
    service.set_clock_offset(initial_offset)
    client = service.start().create_client()
    client.register_node({"id": "n1", "capacity": {"cpu": 4}, "heartbeat_timeout": "1h"})
    submit_job(client, "before", max_runtime="12h")
    keyed_submission = ("POST", "/v1/applications", {"requests": [{"resources": {"cpu": 1}}]})
    first_reply = service.send_request(*keyed_submission, headers={"Idempotency-Key": "k"})

    service.set_clock_offset(0)
    # Event loop timers stall when the monotonic clock is faked backwards. A read wakes the engine.
    wait_until(lambda: client.cluster() and list(client.events(type="clock.stepped")))
    submit_job(client, "after", max_runtime="12h")
    assert_timestamps_are_correct(service, started_at)
    service.kill_and_restart()

    assert {container.state for container in client.containers()} == {"allocated"}
    assert (
        service.send_request(*keyed_submission, headers={"Idempotency-Key": "k"}).json["id"]
        == (first_reply.json["id"])
    )
    assert len(list(client.containers())) == 3
    assert_timestamps_are_correct(service, started_at)
    assert len(list(client.events(type="clock.stepped"))) == 1

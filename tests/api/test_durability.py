"""Acknowledged writes survive a crash, a full disk and a shutdown."""

import random
import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from clew.service.client import UnavailableError
from tests.support.service import wait_until

KILL_COUNT = 20
TWO_CONTAINERS = {"requests": [{"resources": {"cpu": 1}, "count": 2}]}


class RecordingClient:
    """Generates load from several threads, and records every response and streamed event."""

    def __init__(self, service):
        self.client = service.create_client(retry_for=120)
        self.stop_requested = threading.Event()
        self.submitted, self.released, self.allocations, self.streamed = {}, set(), {}, []

    def run_writer(self, name):
        for number in range(2000):
            # Half are idempotent by their id, and half by an idempotency key.
            response = self.client.submit(
                TWO_CONTAINERS | {"id": f"{name}-{number}" if number % 2 else None}
            )
            self.submitted[response.id] = response.containers
            for container in self.client.containers(application=response.id):
                if container.state == "allocated":
                    self.allocations[container.id] = container.node
            self.client.release(response.containers[0])
            self.released.add(response.containers[0])
            if self.stop_requested.wait(0.002):
                return

    def follow_events(self):
        for event in self.client.follow():
            self.streamed.append(event)
            if event.get("application") == "the-end":
                return

    def wait_for_writes(self, write_count):
        target_count = len(self.submitted) + write_count
        wait_until(lambda: len(self.submitted) >= target_count)


def test_sigkill_loses_and_duplicates_no_acknowledged_or_observed_event(service):
    admin, recorder, rng = service.create_client(), RecordingClient(service), random.Random(1)
    admin.register_nodes([{"id": f"n{n}", "capacity": {"cpu": 1000}} for n in range(20)])
    with ThreadPoolExecutor(5) as threads:
        follower = threads.submit(recorder.follow_events)
        writers = [threads.submit(recorder.run_writer, name) for name in "abcd"]
        try:
            for _ in range(KILL_COUNT):
                recorder.wait_for_writes(rng.randint(2, 20))
                service.kill_and_restart()
        finally:
            recorder.stop_requested.set()
            admin.submit({"id": "the-end", "keep_open": True})
        for task in (follower, *writers):
            task.result()
    wait_until(lambda: not admin.cluster().pending)

    log = list(admin.events())

    def count_events(type, field):
        return Counter(event[field] for event in log if event["type"] == type)

    nodes = {e["container"]: e["node"] for e in log if e["type"] == "container.allocated"}
    containers = [id for ids in recorder.submitted.values() for id in ids]
    assert count_events("service.started", "type").total() == KILL_COUNT + 1
    assert recorder.streamed == log[: len(recorder.streamed)]
    assert count_events("application.submitted", "application") == Counter(
        [*recorder.submitted, "the-end"]
    )
    assert count_events("container.requested", "container") == Counter(set(containers))
    assert count_events("container.released", "container") == Counter(recorder.released)
    assert set(count_events("container.allocated", "container").values()) == {1}
    assert recorder.allocations
    assert recorder.allocations.items() <= nodes.items()
    live = {container.id: container.node for container in admin.containers()}
    assert live == {id: nodes[id] for id in set(containers) - recorder.released}
    assert admin.cluster().allocated == {"cpu": len(live)}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="requires Linux")
def test_full_disk_serves_reads_and_writes_resume_when_space_is_free(service):
    admin = service.create_client()
    admin.register_node({"id": "n", "capacity": {"cpu": 8}})
    accepted = admin.submit(TWO_CONTAINERS)
    wait_until(lambda: not admin.cluster().pending)
    events = list(admin.events(application=accepted.id))

    # Any write past the first 4096 bytes of a file now fails, as on a full disk.
    limits = resource.prlimit(service.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
    for _ in range(3):
        response = service.send_request(
            "POST", "/v1/applications", TWO_CONTAINERS | {"id": "refused"}
        )
        assert (response.status, response.headers["Retry-After"]) == (503, "1")
        assert "cannot be written" in response.json["detail"]
        assert [container.id for container in admin.containers()] == accepted.containers
        assert service.send_request("GET", "/v1/applications/refused").status == 404
        assert list(admin.events(application=accepted.id)) == events

    resource.prlimit(service.pid, resource.RLIMIT_FSIZE, limits)
    admin.submit(TWO_CONTAINERS | {"id": "later"})
    service.kill_and_restart()
    assert [application.id for application in admin.applications()] == [accepted.id, "later"]


def test_shutdown_under_load_persists_exactly_the_acknowledged_writes(service):
    client, acknowledged, numbers = service.create_client(retry_for=0), [], count()

    def write():
        with suppress(UnavailableError):
            for _ in range(5000):
                acknowledged.append(client.submit(TWO_CONTAINERS | {"id": f"a{next(numbers)}"}).id)

    with ThreadPoolExecutor(4) as threads:
        writers = [threads.submit(write) for _ in range(4)]
        wait_until(lambda: len(acknowledged) > 40)
        assert service.stop() == 0
        for writer in writers:
            writer.result()

    assert service.stderr == ""
    assert {application.id for application in service.start().create_client().applications()} == {
        *acknowledged
    }

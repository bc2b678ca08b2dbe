"""One user cannot hold all the query workers."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clew.service.api.query_slots import QuerySlots
from tests.support.service import wait_until


class QueryDriver:
    """Queries named like "a1", of user "a", that run until `finish` is called."""

    def __init__(self, slot_count):
        self.slots = QuerySlots(slot_count)
        self.started = []
        self.tasks = {}

    async def run_query(self, name):
        async with self.slots.acquire_slot(name[0]):
            self.started.append(name)
            await asyncio.Event().wait()

    async def submit_queries(self, *names):
        self.tasks |= {name: asyncio.create_task(self.run_query(name)) for name in names}
        await asyncio.sleep(0)

    async def finish_queries(self, *names):
        for name in names:
            self.tasks[name].cancel()
        await asyncio.wait([self.tasks[name] for name in names])
        await asyncio.sleep(0)


async def test_last_free_slot_is_reserved_for_user_without_a_slot():
    queries = QueryDriver(3)
    await queries.submit_queries("a1", "a2", "a3", "b1", "b2")
    assert queries.started == ["a1", "a2", "b1"]

    await queries.finish_queries("a1")
    await queries.submit_queries("c1")
    assert queries.started[3:] == ["c1"]


async def test_waiting_users_are_served_round_robin():
    queries = QueryDriver(1)
    await queries.submit_queries("a1", "a2", "a3", "b1", "b2")
    for _ in range(4):
        await queries.finish_queries(queries.started[-1])
    assert queries.started == ["a1", "a2", "b1", "a3", "b2"]


async def test_cancelled_waiters_leak_no_slot():
    queries = QueryDriver(1)
    await queries.submit_queries("a1", "b1", "c1", "d1")
    await queries.finish_queries("c1")
    # The slot of a1 is granted to b1 after b1 was cancelled, and before it has run again.
    await queries.finish_queries("a1", "b1")
    assert queries.started == ["a1", "d1"]


def list_worker_pids(service):
    pids = Path(f"/proc/{service.pid}/task/{service.pid}/children").read_text().split()
    return [int(pid) for pid in pids if b"worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def test_other_user_is_served_while_one_users_queries_are_blocked(service):
    ann, bob = service.create_token("ann"), service.create_token("bob")
    with ThreadPoolExecutor(6) as pool:
        targets = ["/v1/usage", "/v1/export/events", "/v1/timeline"] * 2
        responses = [
            pool.submit(service.send_request, "GET", target, token=ann) for target in targets
        ]
        wait_until(lambda: len(list_worker_pids(service)) >= 2)
        stopped_pids = list_worker_pids(service)
        try:
            for pid in stopped_pids:
                os.kill(pid, signal.SIGSTOP)
            assert service.send_request("GET", "/v1/usage", token=bob).status == 200
        finally:
            for pid in stopped_pids:
                os.kill(pid, signal.SIGCONT)
        assert len(stopped_pids) == 2
        assert [response.result().status for response in responses] == [200] * 6

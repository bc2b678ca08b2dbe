"""The pool of subprocesses that run history queries."""

import asyncio
import os
import sys

from clew.service.storage.location import Location
from clew.service.storage.query_worker_pool import QueryWorkerPool
from tests.storage.sample_workload import SampleWorkload


async def get_worker_pid(store, query_name):
    return os.getpid()


async def test_a_query_is_routed_to_the_worker_that_last_ran_it(
    tmp_path, monkeypatch, pytestconfig
):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    pool = QueryWorkerPool(Location.from_options(tmp_path))
    try:
        first_pid, second_pid = await asyncio.gather(
            *(pool.run(None, get_worker_pid, q) for q in "ab")
        )
        later = [await pool.run(None, get_worker_pid, query_name) for query_name in "abba"]
    finally:
        await pool.close()

    assert first_pid != second_pid
    assert later == [first_pid, second_pid, second_pid, first_pid]


def test_breaking_reference_cycles_releases_all_containers():
    cluster = SampleWorkload(steps=40).cluster
    containers = [*cluster.containers.values()]
    assert {"pending", "allocated"} <= {container.state for container in containers}

    cluster.break_reference_cycles()

    # The only references are the list's and the argument of `getrefcount`.
    assert set(map(sys.getrefcount, containers)) == {2}

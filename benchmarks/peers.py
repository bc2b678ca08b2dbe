"""Times `/bin/true` under HyperQueue or Dask, and prints the seconds of each run as JSON.

It is started in a network namespace of its own, since HyperQueue listens on every interface.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

PROGRAM = "/bin/true"
SLOTS = 16

# Runs `PROGRAM` the given number of times, and returns when all have exited.
RunJobs = Callable[[int], object]

_SET_FLAGS, _UP = 0x8914, 1


def time_runs(run_jobs: RunJobs, counts: list[int]) -> list[float]:
    """After a warm-up, return the seconds that `run_jobs` takes for each of `counts`."""
    run_jobs(SLOTS)
    seconds: list[float] = []
    for count in counts:
        # Let the node become idle before each run.
        time.sleep(0.02)
        started = time.perf_counter()
        run_jobs(count)
        seconds.append(time.perf_counter() - started)
    return seconds


@contextmanager
def start_hyperqueue() -> Iterator[RunJobs]:
    # Otherwise HyperQueue captures a backtrace for each failed `forget_job` call below.
    os.environ["RUST_LIB_BACKTRACE"] = "0"
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    with LocalCluster(os.path.abspath("server"), WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()

        def submit_job(count: int) -> Any:
            job = Job()
            for _ in range(count):
                job.program([PROGRAM], stdout=None, stderr=None)
            return client.submit(job)

        def run_jobs(count: int) -> None:
            # HyperQueue's own wait polls once per second, which would inflate its times.
            # `forget_job` succeeds as soon as the job has ended.
            id, deadline = submit_job(count).id, time.monotonic() + 60
            while time.monotonic() < deadline:
                with suppress(RuntimeError):
                    return client.connection.forget_job(id)
                time.sleep(0.0005 if count == 1 else 0.005)
            raise TimeoutError

        assert client.wait_for_jobs([submit_job(1)])
        yield run_jobs


@contextmanager
def start_dask() -> Iterator[RunJobs]:
    from distributed import Client, LocalCluster

    loopback = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    cluster = LocalCluster(n_workers=1, threads_per_worker=SLOTS, host="127.0.0.1", **loopback)
    with cluster, Client(cluster) as client:
        yield lambda count: client.gather(
            client.map(subprocess.check_call, [PROGRAM] * count, pure=False)
        )


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    with {"hyperqueue": start_hyperqueue, "dask": start_dask}[sys.argv[1]]() as peer:
        print(json.dumps(time_runs(peer, [int(count) for count in sys.argv[2:]])))

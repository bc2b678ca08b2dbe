"""/bin/true on 16 slots with every transition synced, against xargs, HyperQueue and Dask."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from statistics import median

from clew.service.client import ApplicationSpec, Client, RequestSpec

from . import peers
from .harness import TIMEOUT, print_metric, start_service
from .options import SMALL, get_clew_command
from .peers import PROGRAM, SLOTS, time_runs

_JOB_COUNT = 100 if SMALL else 1000
_ROUNDS, _SINGLE_JOB_RUNS = (1, 10) if SMALL else (5, 100)
_COUNTS = [_JOB_COUNT] * _ROUNDS + [1] * _SINGLE_JOB_RUNS
_RESOURCES = ("--resources", f"cpu={SLOTS}")


def _run_xargs(count: int) -> None:
    subprocess.run(("xargs", f"-P{SLOTS}", "-n1", PROGRAM), input=b"x\n" * count, check=True)


def _time_clew(client: Client) -> list[float]:
    def run_jobs(count: int) -> None:
        request = RequestSpec({"cpu": 1, "memory": "16Mi"}, count, command=(PROGRAM,))
        ended = client.wait(client.submit(ApplicationSpec(requests=[request])).id, TIMEOUT)
        assert ended.state == "succeeded", ended

    return time_runs(run_jobs, _COUNTS)


async def _time_with_local_node() -> list[float]:
    async with start_service(arguments=("--local-node", *_RESOURCES)) as running:
        with Client(running.process.url, running.process.token) as client:
            return _time_clew(client)


async def _time_with_agent() -> list[float]:
    async with start_service() as running:
        url, token = running.process.url, running.process.token
        data = running.process.data.with_name("node")
        command = (*get_clew_command(), "agent", "--data", data, *_RESOURCES)
        login = {"CLEW_URL": url, "CLEW_TOKEN": token}
        with subprocess.Popen(command, env=login, stdout=subprocess.DEVNULL) as agent:
            try:
                with Client(url, token) as client:
                    return _time_clew(client)
            finally:
                agent.terminate()


def _time_peer(name: str) -> list[float] | None:
    if not find_spec(name):
        print(f"{name} is not installed: it comes with the extra `bench`")
        return None
    private_network = ("unshare", "--map-root-user", "--net")
    command = (*private_network, sys.executable, "-P", peers.__file__, name, *map(str, _COUNTS))
    with tempfile.TemporaryDirectory(prefix="clew-bench-") as directory:
        completed = subprocess.run(
            command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT
        )
    if completed.returncode:
        print(f"{name} did not run: {completed.stderr.strip()[-300:]}")
        return None
    return json.loads(completed.stdout.splitlines()[-1])


async def main() -> None:
    peer_timings = {
        "xargs": time_runs(_run_xargs, _COUNTS),
        "HyperQueue": _time_peer("hyperqueue"),
        "Dask": _time_peer("dask"),
    }
    clew_timings = {
        "Clew, local node": await _time_with_local_node(),
        "Clew, agent": await _time_with_agent(),
    }
    measured = {name: seconds for name, seconds in (peer_timings | clew_timings).items() if seconds}
    rates = {name: _JOB_COUNT / median(seconds[:_ROUNDS]) for name, seconds in measured.items()}
    single_job_latencies = {
        name: 1000 * median(seconds[_ROUNDS:]) for name, seconds in measured.items()
    }

    def format_ratios(name: str, values: dict[str, float]) -> str:
        compared = (other for other in peer_timings if name in clew_timings and other in values)
        return ", ".join(f"{values[name] / values[other]:.2f} of {other}" for other in compared)

    for name, rate in rates.items():
        target = "0.8 of xargs" if name in clew_timings else ""
        print_metric(f"{_JOB_COUNT:,} jobs: {name}", rate, "/s", target, format_ratios(name, rates))
    for name, milliseconds in single_job_latencies.items():
        target = "0.5 of HQ" if name in clew_timings else ""
        print_metric(
            f"one job, idle: {name}",
            milliseconds,
            "ms",
            target,
            format_ratios(name, single_job_latencies),
        )

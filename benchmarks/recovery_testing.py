"""Throughput of `clew scenario`, random runs, `clew simulate` and `clew what-if`."""

import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from .harness import print_metric
from .options import SCALES, get_clew_command, get_seed

_EXAMPLES = Path(__file__).parents[1] / "examples"
_PROCESSORS = 1024
_LOAD = 0.85
_QUEUE_PER_USER = """
partitions:
  - placementrules: [{name: user, create: true}]
    queues: [{name: root, submitacl: "*"}]
"""


class _CommandRun(NamedTuple):
    """A command's JSON output, elapsed seconds and formatted resource usage."""

    result: dict[str, Any]
    seconds: float
    cost: str

    def print_rate(self, label: str, count: int, unit: str, target: str = "") -> None:
        print_metric(label, count / self.seconds, unit, target, self.cost)


def _run_clew(*arguments: object) -> _CommandRun:
    command = [*get_clew_command(), *map(str, arguments), "--json"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CLEW_")}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise RuntimeError(f"clew {arguments[0]} failed: {output.decode()}")
    cpu, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    cost = f"{seconds:.1f} s, {cpu:.1f} CPU s, peak {megabytes:,.0f} MB"
    return _CommandRun(json.loads(output), seconds, cost)


def _measure_examples(directory: Path, scale: int) -> None:
    for copy in range(scale):
        shutil.copytree(_EXAMPLES / "scenarios", directory / "examples" / str(copy))
    run = _run_clew("scenario", directory / "examples")
    run.print_rate(f"{run.result['passed']} example scenarios", run.result["runs"], "/s")
    run = _run_clew("scenario", directory / "examples", "--crash-everywhere")
    run.print_rate(f"  --crash-everywhere, {run.result['runs']:,} runs", run.result["runs"], "/s")


def _measure_large_scenarios(directory: Path, scale: int, generator: random.Random) -> None:
    def build_job(count: int, **options: object) -> dict[str, Any]:
        return {
            "requests": [{"resources": {"cpu": generator.randint(1, 4)}, "count": count, **options}]
        }

    def run_scenario(nodes: int, steps: list[object]) -> _CommandRun:
        specs = [{"id": f"n{number}", "capacity": {"cpu": 32}} for number in range(nodes)]
        (directory / "large.yaml").write_text(json.dumps({"nodes": specs, "steps": steps}))
        return _run_clew("scenario", directory / "large.yaml")

    cycle = [{"submit": build_job(4, max_runtime=60)}, {"advance": 30}] * 9 + [
        "snapshot",
        "restart",
    ]
    steps = len(cycle) * 50 * scale
    run = run_scenario(4, [{"repeat": {"times": 50 * scale, "steps": cycle}}])
    run.print_rate(f"one scenario of {steps:,} steps", steps, "/s")
    jobs = [build_job(10) for _ in range(200 * scale)]
    run = run_scenario(100 * scale, [{"submit": jobs}, "restart", "calm"])
    run.print_rate(f"one scenario of {len(jobs) * 10:,} containers", len(jobs) * 10, "/s")


def _measure_random_runs(scale: int) -> None:
    run = _run_clew("scenario", "--random", "--seed", get_seed(), "--runs", 100 * scale)
    label = f"{run.result['runs']:,} random runs, crash-and-recover cycles"
    run.print_rate(label, run.result["crashes"], "/s", "200 or more")


def _write_trace(path: Path, jobs: int, generator: random.Random) -> None:
    """Write an SWF trace of jobs with 1 to 256 processors, 1 minute to 4 hours, and many users."""
    with path.open("w") as file:
        print(f"; MaxProcs: {_PROCESSORS}", file=file)
        at = 0.0
        for number in range(1, jobs + 1):
            size, seconds = 2 ** generator.randrange(9), round(60 * 240 ** generator.random())
            limit, user = seconds * generator.randint(1, 4), generator.randrange(jobs // 50)
            fields = [number, round(at), -1, seconds, size, -1, -1, size, limit, -1, 1, user, 1]
            print(*fields, *[-1] * 5, file=file)
            at += generator.expovariate(_PROCESSORS * _LOAD / (size * seconds))


def _measure_replays(directory: Path, scale: int, generator: random.Random) -> None:
    jobs, trace, data = 5000 * scale, directory / "trace.swf", directory / "data"
    _write_trace(trace, jobs, generator)
    (directory / "users.yaml").write_text(_QUEUE_PER_USER)
    short_first = _EXAMPLES / "policies" / "short-first.yaml"
    commands = {
        f"simulate {jobs:,} jobs": ("simulate", trace, "--data", data),
        "  as gangs on 32 nodes": ("simulate", trace, "--node-cpus", 32),
        f"  with {20 * scale} crashes": ("simulate", trace, "--crashes", 20 * scale),
        "what-if, short jobs first": ("what-if", "--data", data, "--config", short_first),
        f"what-if, {jobs // 50:,} queues": (
            *("what-if", "--data", data),
            *("--config", directory / "users.yaml"),
        ),
    }
    for label, arguments in commands.items():
        _run_clew(*arguments).print_rate(label, jobs, "jobs/s")


async def main() -> None:
    for scale in SCALES:
        with tempfile.TemporaryDirectory(prefix="clew-bench-") as name:
            directory, generator = Path(name), random.Random(get_seed())
            _measure_examples(directory, scale)
            _measure_large_scenarios(directory, scale, generator)
            _measure_random_runs(scale)
            _measure_replays(directory, scale, generator)

"""Pods bound per second through a real API server: Clew, kube-scheduler and direct bindings."""

import asyncio
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from typing import NamedTuple

import psutil
import yaml

from benchmarks.harness import TIMEOUT, print_metric, start_service
from clew.service.kubernetes.binder import MAX_CONCURRENT_BINDS
from clew.service.kubernetes.credentials import find_credentials
from clew.service.kubernetes.informer import Informer
from clew.service.kubernetes.kube_client import KubeClient
from clew.service.kubernetes.objects import KubeObject
from tests.kubernetes.control_plane import (
    PROGRAMS,
    ControlPlane,
    build_node,
    build_pod,
    get_collection_path,
)

from .options import LARGE, SMALL, get_clew_command

NODE_COUNT = 50 if SMALL else 5000 if LARGE else 500
POD_COUNT = 10 * NODE_COUNT
_NAMESPACE = "bench"


class BindingResult(NamedTuple):
    """The binding rate and CPU milliseconds of one scheduler."""

    # From the first binding to the last.
    rate: float
    cpu: Counter[str]
    # From the scheduler's launch, including its startup and initial list requests.
    total_seconds: float
    total_cpu: Counter[str]


def _read_cpu_milliseconds() -> Counter[str]:
    """Return cumulative CPU time by role. The cores are shared, so the sum limits the rate."""
    current_process = psutil.Process()
    used = Counter[str]()
    for process in (current_process, *current_process.children(recursive=True)):
        arguments = process.cmdline()
        if process is current_process:
            name = "benchmark"
        elif not process.name().startswith("python"):
            name = process.name()
        elif process.ppid() != current_process.pid:
            name = "projector"
        else:
            name = "service" if "serve" in arguments else "controller"
        used[name] += round(1000 * sum(process.cpu_times()[:2]))
    return used


async def _post_all(api: KubeClient, posts: Iterable[tuple[str, object]]) -> None:
    """Send `posts` with the controller's client and at the controller's concurrency."""
    queue = iter(posts)

    async def post_sequentially() -> None:
        for path, body in queue:
            await api.send_request("POST", path, body)

    await asyncio.gather(*(post_sequentially() for _ in range(MAX_CONCURRENT_BINDS)))


@asynccontextmanager
async def _start_cluster() -> AsyncIterator[tuple[ControlPlane, KubeClient]]:
    """Yield a new control plane whose pods are all pending and all schedulable."""
    with (
        tempfile.TemporaryDirectory(prefix="clew-bench-") as directory,
        ControlPlane(directory) as plane,
    ):
        plane.add_namespace(_NAMESPACE)
        kubeconfig = plane.write_kubeconfig("admin", token=plane.token)
        async with KubeClient(find_credentials(kubeconfig, None, plane.directory)) as api:
            items = [build_node(f"n{number}", 16) for number in range(NODE_COUNT)]
            items += [build_pod(f"p{number}", _NAMESPACE) for number in range(POD_COUNT)]
            await _post_all(api, ((get_collection_path(item), item) for item in items))
            yield plane, api


async def _post_bindings(plane: ControlPlane, api: KubeClient, stack: AsyncExitStack) -> None:
    def build_binding(name: str, target: int) -> tuple[str, object]:
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": f"n{target}"}}
        return f"/api/v1/namespaces/{_NAMESPACE}/pods/{name}/binding", binding

    await _post_all(
        api, map(build_binding, (f"p{n}" for n in range(POD_COUNT)), cycle(range(NODE_COUNT)))
    )


async def _start_kube_scheduler(
    plane: ControlPlane, api: KubeClient, stack: AsyncExitStack
) -> None:
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "leaderElection": {"leaderElect": False},
        "clientConnection": {"kubeconfig": "admin.kubeconfig", "qps": 10_000, "burst": 10_000},
        "profiles": [{"schedulerName": "clew"}],
    }
    (plane.directory / "scheduler.yaml").write_text(yaml.safe_dump(config))
    plane.start_program("kube-scheduler", "--secure-port=0", "--config=scheduler.yaml")


async def _start_clew(plane: ControlPlane, api: KubeClient, stack: AsyncExitStack) -> None:
    clew = (await stack.enter_async_context(start_service())).process
    kubeconfig = plane.write_kubeconfig("controller", token=plane.create_controller_token())
    controller = await asyncio.create_subprocess_exec(
        *(*get_clew_command(), "kubernetes", "--kubeconfig", kubeconfig),
        env=os.environ | {"CLEW_URL": f"http://127.0.0.1:{clew.port}", "CLEW_TOKEN": clew.token},
        stdout=asyncio.subprocess.DEVNULL,
    )
    stack.push_async_callback(controller.wait)
    stack.callback(controller.kill)


_SCHEDULERS = {
    "bindings alone": _post_bindings,
    "kube-scheduler": _start_kube_scheduler,
    "Clew": _start_clew,
}


async def _measure_scheduler(name: str) -> BindingResult:
    """Time the scheduler `name` by watching pending pods. A bound pod leaves that watch."""
    # The time and the CPU used at the launch, the first binding and the last.
    samples: list[tuple[float, Counter[str]]] = []
    done = asyncio.Event()

    def record_sample() -> None:
        samples.append((time.perf_counter(), _read_cpu_milliseconds()))

    def handle_change(old: KubeObject | None, new: KubeObject | None) -> None:
        if new is None and len(informer.items) in (POD_COUNT - 1, 0):
            record_sample()
            if not informer.items:
                done.set()

    async with _start_cluster() as (plane, api), AsyncExitStack() as stack:
        informer = Informer(
            api, "/api/v1/pods?fieldSelector=spec.nodeName%3D", KubeObject, handle_change
        )
        await informer.list_objects()
        stack.callback(asyncio.create_task(informer.run()).cancel)
        record_sample()
        async with asyncio.timeout(TIMEOUT):
            await _SCHEDULERS[name](plane, api, stack)
            await done.wait()
    (launched, at_launch), (first, at_first), (last, at_last) = samples
    return BindingResult(
        (POD_COUNT - 1) / (last - first), at_last - at_first, last - launched, at_last - at_launch
    )


def _report_cpu(label: str, milliseconds: Counter[str]) -> None:
    parts = (f"{name} {used / 1000:.2f}" for name, used in milliseconds.most_common())
    print_metric(label, milliseconds.total() / 1000, "s", note=", ".join(parts))


async def main() -> None:
    if missing := [name for name in (*PROGRAMS, "kube-scheduler") if not shutil.which(name)]:
        sys.exit(f"not on PATH: {', '.join(missing)}")
    rates: list[float] = []
    for name in _SCHEDULERS:
        result = await _measure_scheduler(name)
        rates.append(result.rate)
        print_metric(f"{name}: {POD_COUNT:,} pods, {NODE_COUNT} nodes", result.rate, "/s")
        _report_cpu("  CPU from the first binding to the last", result.cpu)
        print_metric("  from its start to the last binding", result.total_seconds, "s")
        _report_cpu("  CPU from its start to the last binding", result.total_cpu)
    baseline, peer, clew = rates
    to_peer, to_baseline = clew / peer, clew / baseline
    print_metric("Clew to kube-scheduler", to_peer, "x", "2, or")
    print_metric("Clew to bindings alone", to_baseline, "x", "0.9")
    print("The target is", "met." if to_peer >= 2 or to_baseline >= 0.9 else "missed.")

"""Requests at and just over each limit, and small inputs that expand, under a memory limit."""

import gzip
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import orjson
import psutil

from clew.service.wire.admission_limits import Limits
from clew.service.wire.quantities import MAX_AMOUNT

from .harness import TIMEOUT, BenchmarkService, print_metric, start_service
from .options import LARGE, get_option

LIMITS = Limits()
MEMORY_CAP = 2 * 2**30
SUBMIT, CONFIG, NODES = "POST /v1/applications", "PUT /v1/config", "POST /v1/nodes"
DRY_RUN, RELEASE = f"{SUBMIT}?dry_run=true", "POST /v1/containers/release"
# These routes are read after an accepted request, because reads expand a `count` into items.
READS = ("cluster", "queues", "nodes", "applications", "containers", "events", "timeline", "usage")


class Probe(NamedTuple):
    """One request, and the response that is expected for it."""

    name: str
    route: str
    body: Callable[[], Any]
    # A substring of the expected error message, or None if the request must be accepted.
    expected_error: str | None = None
    # The number of times that it is sent before the request whose response is checked.
    repeats: int = 0


def build_application(**request: Any) -> dict[str, Any]:
    return {"requests": [{"resources": {"cpu": 1}, **request}]}


def build_largest_body(template: Any, item: bytes) -> bytes:
    """Return the largest allowed body, by repeating `item` in place of "…" in `template`."""
    text = orjson.dumps(template)
    count = (LIMITS.body_bytes - len(text)) // (len(item) + 1)
    return text.replace('"…"'.encode(), (item + b",") * (count - 1) + item)


def build_queue_file(count: int, depth: int = 1) -> bytes:
    """Return `count` queues in chains of `depth`, each with quotas, an ACL and a property."""
    lines = ["partitions:", "- name: default", "  queues:"]
    for number in range(count):
        indent = "  " * (number % depth + 1)
        if number % depth:
            lines.append(f"{indent}queues:")
        lines += [
            f"{indent}- name: q{number}",
            f"{indent}  submitacl: user{number}",
            f"{indent}  resources: {{guaranteed: {{cpu: 1}}, max: {{cpu: 8, memory: 4Gi}}}}",
            f"{indent}  properties: {{application.sort.policy: fair}}",
        ]
    return "\n".join(lines).encode()


def build_doubling_aliases() -> bytes:
    levels = (f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))
    return "\n".join(["a0: &a0 [x]", *levels]).encode()


def build_mapping(count: int, value: Any = "v") -> dict[str, Any]:
    return {f"k{number}": value for number in range(count)}


def build_distinct_requests(request: Callable[[int], dict[str, Any]], count: int) -> dict[str, Any]:
    return {"requests": [{"resources": {"cpu": 1}} | request(n) for n in range(count)]}


def generate_boundary_probes() -> Iterator[Probe]:
    size, max_containers, labels = LIMITS.body_bytes, LIMITS.containers_per_call, LIMITS.labels
    cases: list[tuple[str, int, str, Callable[[int], Any]]] = [
        ("bytes of body", size, SUBMIT, b"[]".ljust),
        ("the same, gzipped", size, SUBMIT, lambda n: gzip.compress(b"[]".ljust(n), 1)),
        (
            "values",
            LIMITS.body_values,
            SUBMIT,
            lambda n: build_application(node_selector={"k": [""] * (n - 6)}),
        ),
        ("containers by count", max_containers, SUBMIT, lambda n: build_application(count=n)),
        ("containers in a dry run", max_containers, DRY_RUN, lambda n: build_application(count=n)),
        (
            "members of a gang",
            max_containers,
            SUBMIT,
            lambda n: build_application(count=n, gang="g"),
        ),
        ("requests", max_containers, SUBMIT, partial(build_distinct_requests, lambda _: {})),
        ("applications", max_containers, SUBMIT, lambda n: [{}] * n),
        ("applications in a dry run", max_containers, DRY_RUN, lambda n: [build_application()] * n),
        ("bytes of queue file", LIMITS.config_bytes, CONFIG, build_queue_file(1).ljust),
        ("queues", LIMITS.queues, CONFIG, build_queue_file),
        ("levels of 5,000 queues", LIMITS.queue_depth, CONFIG, partial(build_queue_file, 5000)),
        ("tags on 1,000", labels, SUBMIT, lambda n: [{"tags": build_mapping(n)}] * 1000),
        (
            "ports of 200,000",
            labels,
            SUBMIT,
            lambda n: build_application(ports=[*range(1, n + 1)], count=max_containers),
        ),
        (
            "resource names",
            LIMITS.resource_names,
            NODES,
            lambda n: {
                "id": "n0",
                "capacity": {"cpu": 1, "memory": 1, "gpu": 1} | build_mapping(n - 3, 1),
            },
        ),
        (
            "GPUs on 1,000 nodes",
            LIMITS.devices,
            NODES,
            lambda n: [{"id": id, "capacity": {"gpu": n}} for id in build_mapping(1000)],
        ),
    ]
    for name, limit, route, body in cases:
        yield Probe(f"{name}: {limit:,}", route, partial(body, limit))
        yield Probe(f"{name}: one more", route, partial(body, limit + 1), str(limit))
    half = LIMITS.live_containers // 2
    full_call = partial(build_application, count=max_containers)
    yield Probe(
        f"one user's containers: {half:,}", SUBMIT, full_call, repeats=half // max_containers - 1
    )
    yield Probe("one user's containers: more", SUBMIT, full_call, str(half), half // max_containers)


def generate_expansion_probes() -> Iterator[Probe]:
    size, max_containers = LIMITS.body_bytes, LIMITS.containers_per_call
    yield Probe(
        "10 GiB, gzipped", SUBMIT, lambda: gzip.compress(b" " * 2**20) * 10 * 2**10, "limit"
    )
    yield Probe("nested arrays", SUBMIT, lambda: b"[" * size, "limit")
    yield Probe("a long number", SUBMIT, lambda: b'{"priority": 1'.ljust(size, b"0"), "number")
    yield Probe(
        "a long amount",
        SUBMIT,
        lambda: build_application(resources={"cpu": "1".ljust(size - 99)}),
        "limit",
    )
    yield Probe(
        "a count of two billion", SUBMIT, partial(build_application, count=2**31 - 1), "limit"
    )
    for name, route, template, item in (
        ("applications", SUBMIT, ["…"], b"{}"),
        ("arrays", SUBMIT, ["…"], b"[]"),
        ("requests", SUBMIT, {"requests": ["…"]}, b'{"resources":{}}'),
        ("groups", SUBMIT, {"groups": ["…"]}, b'"group-1"'),
        ("ports", SUBMIT, build_application(ports=["…"]), b"1"),
        ("tolerations", SUBMIT, build_application(tolerations=["…"]), b'{"key":"a-taint"}'),
        ("arguments", SUBMIT, build_application(command=["…"]), b'"argument"'),
        ("ids", RELEASE, {"ids": ["…"]}, b'"c-12345"'),
    ):
        yield Probe(
            f"a body full of {name}", route, partial(build_largest_body, template, item), "limit"
        )
    yield Probe("two million tags", SUBMIT, lambda: {"tags": build_mapping(2 * 10**6)}, "limit")
    yield Probe(
        "200,000 unknown ids",
        RELEASE,
        lambda: {"ids": list(build_mapping(max_containers))},
        "no container",
    )
    yield Probe("aliases that double", CONFIG, build_doubling_aliases, "limit")
    yield Probe("nested YAML", CONFIG, lambda: b"[" * LIMITS.config_bytes, "limit")
    for name, request in (
        ("command", {"command": ["x" * 100_000] * 10}),
        ("environment", {"command": ["x"], "env": build_mapping(10, "x" * 100_000)}),
        ("selector", {"node_selector": {"k": [f"{n:01000}" for n in range(1000)]}}),
    ):
        yield Probe(
            f"{name} of 1 MB: 60 times", SUBMIT, partial(build_application, count=60, **request)
        )
        yield Probe(
            f"{name} of 1 MB: 10,000 times",
            SUBMIT,
            partial(build_application, count=10**4, **request),
            "limit",
        )
    largest = dict.fromkeys(("cpu", "memory", "gpu"), MAX_AMOUNT)
    yield Probe(
        "the largest amounts, 200,000 times",
        SUBMIT,
        partial(build_application, count=max_containers, resources=largest),
    )
    yield Probe(
        "the largest nodes, 5,000 times",
        NODES,
        lambda: [{"id": id, "capacity": largest | {"gpu": 0}} for id in build_mapping(5000)],
    )
    for name, request in (
        ("size", lambda n: {"resources": {"cpu": 1, "memory": n + 1}}),
        ("ports", lambda n: {"ports": [1, n + 2]}),
        ("node", lambda n: {"node": f"n{n}"}),
        ("gang", lambda n: {"gang": f"g{n}", "count": 2}),
        ("priority", lambda n: {"priority": -n}),
        ("run time", lambda n: {"max_runtime": 3600 + n}),
    ):
        body = partial(build_distinct_requests, request, 50_000)
        yield Probe(f"50,000, each with its own {name}", SUBMIT, body)
        yield Probe(
            f"a dry run, each with its own {name}",
            DRY_RUN,
            body,
            "limit" if name == "ports" else None,
        )
    unsatisfiable = partial(
        build_distinct_requests, lambda n: {"node_selector": {"zone": f"z{n}"}}, 50_000
    )
    yield Probe("50,000, each with its own selector", SUBMIT, unsatisfiable)


def get_peak_megabytes(process: psutil.Process) -> float:
    """Return the highest peak RSS among the service and its child processes."""
    statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in (process, *process.children()))
    return max(int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", text)) / 1000


async def run_probe(probe: Probe, running: BenchmarkService) -> None:
    """Send `probe` and check the response. CPU time includes later reads and history projection."""
    process = psutil.Process(running.process.pid)
    for capped in (process, *process.children()):
        capped.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        # Resets the peak.
        Path(f"/proc/{capped.pid}/clear_refs").write_text("5")
    token = running.process.token
    if probe.route not in (CONFIG, NODES):
        token = (await running.send("POST", "/v1/tokens", {"user": "alice"}))["token"]
    body = body if isinstance(body := probe.body(), bytes) else orjson.dumps(body)
    encoding_headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f\x8b") else {}
    before = running.get_cpu_seconds()
    async with aiohttp.ClientSession(
        running.process.url,
        headers={"Authorization": f"Bearer {token}"},
        timeout=aiohttp.ClientTimeout(TIMEOUT),
    ) as session:
        for _ in range(probe.repeats + 1):
            reply = await session.request(
                *probe.route.split(), data=io.BytesIO(body), headers=encoding_headers
            )
            detail = orjson.loads(await reply.read()).get("detail", "").replace(",", "")
        if reply.ok != (probe.expected_error is None) or (probe.expected_error or "") not in detail:
            raise RuntimeError(f"{probe.name}: {reply.status} {detail}")
        if reply.ok:
            for name in READS:
                await (await session.get(f"/v1/{name}", raise_for_status=True)).read()
    note = f"{get_peak_megabytes(process):5,.0f} MB peak, status {reply.status}"
    print_metric(probe.name, running.get_cpu_seconds() - before, "CPU s", note=note)


async def run_probes(probes: list[Probe]) -> None:
    async with start_service() as running:
        nodes = [{"id": f"n{n}", "capacity": {"cpu": 16, "memory": "64Gi"}} for n in range(1000)]
        await running.send("POST", "/v1/nodes", nodes)
        for probe in probes:
            await run_probe(probe, running)


async def main() -> None:
    """Run the rejected probes on one service and, with `--large`, each other probe on its own."""
    probes = [
        probe
        for probe in (*generate_boundary_probes(), *generate_expansion_probes())
        if get_option("only", "") in probe.name
    ]
    rejected = [probe for probe in probes if probe.expected_error and not probe.repeats]
    await run_probes(rejected)
    for probe in probes:
        if LARGE and probe not in rejected:
            await run_probes([probe])

"""Generates a month of a busy cluster's log directly, which is much faster than scheduling."""

import asyncio
import json
import multiprocessing
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from random import Random

from msgspec import Struct

from clew.events import event_types
from clew.events.records import GENESIS_HASH, Cause, Commit, Record, encode_commit
from clew.events.units import SECOND, Resources
from clew.service.config.queue_file import parse_queue_file
from clew.service.maintenance.backup import create_log_copy
from clew.service.storage.location import Location
from clew.service.storage.query_store import QueryStore

LIVE_CONTAINERS, NODE_COUNT, USER_COUNT, QUEUE_COUNT = 10_000, 1000, 200, 20
MONTH = 30 * 86400 * SECOND
INCARNATION = "bench"

# The number of pending applications in the steady state.
_BACKLOG = 50
_CPU_SLOTS_PER_NODE = 12
_GPUS_PER_NODE = 8
_JOB_SIZES = (1,) * 12 + (2, 2, 4, 4, 8, 8, 16, 64)
_CPU_REQUIREMENTS = [
    {"cpu": cpu, "memory": gib << 30} for cpu in (0.5, 1, 2, 4) for gib in (1, 4, 8, 16)
]
_GPU_REQUIREMENT = {"cpu": 4, "gpu": 1, "memory": 16 << 30}
_ADMIN = Cause("user", "admin")
_RULES = {
    name: Cause("rule", name)
    for name in ("recovery", "fair", "waiting", "preemption", "requeue", "last-container")
}

_Slot = tuple[str, int]


class _Job(Struct):
    """A generated application, with its live containers and their slots."""

    id: str
    cause: Cause
    queue: str
    resources: Resources
    containers: list[str] = []
    slots: list[_Slot] = []


class LogGenerator:
    """Generates mostly small jobs, and sweeps that end in stages. Some wait, fail or are preempted.

    Each step is a separate commit, as on a cluster that is not saturated with requests.
    """

    def __init__(self, event_count: int, seed: int = 1) -> None:
        self._event_count, self._random = event_count, Random(seed)
        self._start = time.time_ns() // 1000 - MONTH - 3600 * SECOND
        self._position, self._at, self._hash = 0, self._start, GENESIS_HASH
        self._records: list[Record] = []
        self._jobs, self._serials, self._live = count(1), count(1), 0
        self._running: list[tuple[float, str, _Job]] = []
        self._pending: deque[_Job] = deque()
        # Free slots, keyed by whether the slot has a GPU.
        self._free: dict[bool, list[_Slot]] = {False: [], True: []}

    def _emit_event(self, event: event_types.Event, cause: Cause) -> None:
        record = Record(self._position + 1, self._at, cause, event)
        self._records.append(record)
        self._position = record.last_position

    def _encode_commit(self) -> Commit:
        commit, self._records = encode_commit(self._records, self._hash), []
        self._hash = commit.hash
        self._at = self._start + MONTH * self._position // self._event_count
        return commit

    def generate_commits(self) -> Iterator[Commit]:
        self._initialize_cluster()
        yield self._encode_commit()
        random = self._random.random
        while self._position < self._event_count:
            if self._live >= LIVE_CONTAINERS:
                self._finish_next_job()
                yield self._encode_commit()
                continue
            job = self._submit_job()
            if random() >= 0.2:
                yield from self._start_job(job)
                continue
            self._enqueue_job(job)
            yield self._encode_commit()
            while len(self._pending) > _BACKLOG:
                job = self._pending.popleft()
                if random() < 0.15:
                    yield from self._preempt_for(job)
                yield from self._start_job(job)

    def _start_job(self, job: _Job) -> Iterator[Commit]:
        self._allocate_job(job)
        yield self._encode_commit()
        nodes = [node for node, _ in job.slots]
        self._emit_event(event_types.ContainerStarted(job.id, job.containers, nodes), job.cause)
        yield self._encode_commit()

    def _initialize_cluster(self) -> None:
        guarantee = {"guaranteed": {"cpu": 1000}}
        leaves = [{"name": f"q{n}", "resources": guarantee} for n in range(QUEUE_COUNT)]
        root = {"name": "root", "submitacl": "*", "queues": leaves}
        text = json.dumps({"partitions": [{"name": "default", "queues": [root]}]})
        self._emit_event(event_types.ServiceStarted(INCARNATION, "0"), _RULES["recovery"])
        self._emit_event(event_types.ConfigChanged(text, parse_queue_file(text).config), _ADMIN)
        for number in range(NODE_COUNT):
            node, gpus = f"node-{number}", _GPUS_PER_NODE if number % 4 == 0 else 0
            capacity = {"cpu": 64, "gpu": gpus, "memory": 256 << 30}
            labels = {"model": ("a100", "h100")[number % 8 // 4]} if gpus else {}
            capacity = {name: amount for name, amount in capacity.items() if amount}
            self._emit_event(event_types.NodeRegistered(node, capacity, labels=labels), _ADMIN)
            for slot in range(_CPU_SLOTS_PER_NODE + gpus):
                self._free[slot < gpus].append((node, slot))
        for slots in self._free.values():
            self._random.shuffle(slots)

    def _submit_job(self) -> _Job:
        random = self._random
        number = int(USER_COUNT * random.random() ** 2)
        resources = _GPU_REQUIREMENT if random.random() < 0.08 else random.choice(_CPU_REQUIREMENTS)
        user, queue = f"user-{number}", f"root.q{number % QUEUE_COUNT}"
        job = _Job(f"app-{INCARNATION}-{next(self._jobs)}", Cause("user", user), queue, resources)
        submitted = event_types.ApplicationSubmitted(
            job.id,
            queue,
            user,
            name=f"job-{random.randrange(1000)}",
            groups=(f"team-{number % 12}",),
            tags={"project": f"p{random.randrange(40)}"},
        )
        self._emit_event(submitted, job.cause)
        job.containers = [self._next_container_id() for _ in range(random.choice(_JOB_SIZES))]
        self._emit_event(
            event_types.ContainerRequested(job.id, job.containers, resources), job.cause
        )
        self._live += len(job.containers)
        return job

    def _next_container_id(self) -> str:
        return f"c-{INCARNATION}-{next(self._serials)}"

    def _enqueue_job(self, job: _Job) -> None:
        self._emit_event(
            event_types.RequestWaiting(job.id, job.containers[0], "no_room"), _RULES["waiting"]
        )
        self._pending.append(job)

    def _allocate_job(self, job: _Job) -> None:
        has_gpu = "gpu" in job.resources
        job.slots = [self._free[has_gpu].pop() for _ in job.containers]
        nodes = [node for node, _ in job.slots]
        devices = [(slot,) for _, slot in job.slots] if has_gpu else []
        self._emit_event(
            event_types.ContainerAllocated(job.id, job.containers, nodes, devices), _RULES["fair"]
        )
        self._schedule_end(job, 30_000)

    def _schedule_end(self, job: _Job, event_count: int) -> None:
        due = self._position + event_count * self._random.lognormvariate(0, 1.2)
        heappush(self._running, (due, job.id, job))

    def _free_slots(self, job: _Job, count: int) -> tuple[str, list[str], list[str]]:
        removed, slots = job.containers[:count], job.slots[:count]
        job.containers, job.slots = job.containers[count:], job.slots[count:]
        self._free["gpu" in job.resources] += slots
        return job.id, removed, [node for node, _ in slots]

    def _finish_next_job(self) -> None:
        job, failed = heappop(self._running)[2], self._random.random() < 0.05
        batch = self._free_slots(job, self._random.choice((1, 4, 16, 64)))
        reason = "failed" if failed else "completed"
        self._emit_event(
            event_types.ContainerReleased(*batch, reason=reason, exit_code=int(failed)), job.cause
        )
        self._live -= len(batch[1])
        if job.containers:
            self._schedule_end(job, 300)
        else:
            outcome = "failed" if failed else "succeeded"
            self._emit_event(
                event_types.ApplicationEnded(job.id, outcome), _RULES["last-container"]
            )

    def _preempt_for(self, preemptor: _Job) -> Iterator[Commit]:
        job, by = heappop(self._running)[2], preemptor.containers[0]
        batch = self._free_slots(job, len(job.containers))
        victim_usage = event_types.QueueUsageDetails(job.queue, {"cpu": 1400}, {"cpu": 1000})
        preemptor_usage = event_types.QueueUsageDetails(
            preemptor.queue, {"cpu": 600}, {"cpu": 1000}
        )
        notice = event_types.ContainerPreempting(
            *batch, by, ("cpu",), victim_usage, preemptor_usage, deadline=self._at
        )
        self._emit_event(notice, _RULES["preemption"])
        yield self._encode_commit()
        self._emit_event(event_types.ContainerPreempted(*batch, by=by), _RULES["preemption"])
        for victim in batch[1]:
            job.containers.append(self._next_container_id())
            replacement = event_types.ContainerRequested(
                job.id, job.containers[-1:], job.resources, attempt=2, replaces=victim
            )
            self._emit_event(replacement, _RULES["requeue"])
        self._enqueue_job(job)


def _write_history(data: Path, event_count: int) -> None:
    async def project_history() -> None:
        store = QueryStore(Location.from_options(data))
        while await store.read_projected_position() < event_count:
            await asyncio.sleep(0.5)
            await store.history_manager.advance_history()
        await store.close()

    asyncio.run(project_history())


async def build_log(data: Path, event_count: int) -> None:
    """Write `event_count` events to a log in `data`, while a second process projects history."""

    async def iterate_commits() -> AsyncIterator[Commit]:
        for commit in LogGenerator(event_count).generate_commits():
            yield commit

    projector = multiprocessing.get_context("spawn").Process(
        target=_write_history, args=(data, event_count), daemon=True
    )
    async with create_log_copy(Location.from_options(data)) as copy:
        projector.start()
        await copy.add_commits(iterate_commits(), 2 * event_count, 0)
        await copy.finish_copy([])
    await asyncio.to_thread(projector.join)
    if projector.exitcode:
        raise RuntimeError(f"the history projector exited with status {projector.exitcode}")

"""A seeded random sequence of most event types, generated without a scheduler."""

import random

from clew.events import event_types
from clew.events.public_events import build_public_events
from clew.events.records import GENESIS_HASH, Cause, IdempotencyRecord, Record, encode_commit
from clew.events.specs import LaunchSpec, SchedulingOptions
from clew.events.units import SECOND
from clew.projections.reducers.dispatch import apply_record
from clew.projections.state.cluster import Cluster
from clew.projections.state.workloads import ALLOCATED_STATES
from clew.service.config.queue_file import parse_queue_file

START = 1_800_000_000 * SECOND
USERS = ("ann", "bob", "cy")
QUEUES = ("root.a.x", "root.a.y", "root.b")
NODES = tuple(f"n{number}" for number in range(8))
QUEUE_FILE = """
partitions:
  - name: default
    queues:
      - name: root
        queues:
          - {name: a, queues: [{name: x}, {name: y}]}
          - {name: b}
"""
RULE = Cause("rule", "test")


class SampleWorkload:
    def __init__(self, seed=1, steps=0):
        self.random = random.Random(seed)
        self.cluster = Cluster()
        self.now = START
        self.commits = []
        self._records = []
        self.emit(event_types.ServiceStarted(f"life{seed}", "1"))
        config = parse_queue_file(QUEUE_FILE).config
        self.emit(event_types.ConfigChanged(QUEUE_FILE, config), Cause("user", "admin"))
        self.emit(event_types.TokenCreated("t1", "SECRET-HASH", "ann", "user", expires=START + 1))
        for node in NODES:
            self.register_node(node)
        self.commit()
        self.run_steps(steps)

    def emit(self, event, cause=RULE, idempotency_record=None):
        record = Record(self.cluster.position + 1, self.now, cause, event, idempotency_record)
        apply_record(self.cluster, record)
        self._records.append(record)

    def commit(self):
        if self._records:
            previous = self.commits[-1].hash if self.commits else GENESIS_HASH
            self.commits.append(encode_commit(self._records, previous))
            self._records = []

    def run_steps(self, steps):
        actions = [self.submit_application] * 3 + [
            self.allocate_containers,
            self.end_containers,
        ] * 4
        actions += [
            self.record_pending_reason,
            self.record_pending_reason,
            self.move_application,
            self.register_node,
            self.start_containers,
        ]
        for _ in range(steps):
            self.now += self.random.choice((0, 1, 600 * SECOND))
            for action in self.random.choices(actions, k=3):
                action()
            self.commit()

    def get_records(self):
        return [record for commit in self.commits for record in commit.decode_records()]

    def get_public_events(self):
        return [
            event
            for record in self.get_records()
            for event in build_public_events(record, include_private=True)
        ]

    async def write_to_log(self, log):
        """Append the commits that `log` does not have yet."""
        head = await log.read_head()
        for commit in self.commits:
            if commit.first > head.position:
                await log.append(await log.read_head(), commit)

    def register_node(self, node=None):
        labels = {"model": self.random.choice(("a100", "h100"))}
        node = node or self.random.choice(NODES)
        self.emit(event_types.NodeRegistered(node, {"cpu": 10**6, "gpu": 4}, labels=labels))

    def submit_application(self, count=None, user=None, queue=None):
        pick, cluster = self.random.choice, self.cluster
        id, user = f"app-{cluster.application_sequence + 1}", user or pick(USERS)
        submitted = event_types.ApplicationSubmitted(
            id,
            queue or pick(QUEUES),
            user,
            "SECRET-PRINT",
            name=pick((None, "train", "test\0\n")),
            tags=pick(({}, {"team": "red"}, {"team": "blue", "kind": "x"})),
        )
        self.emit(submitted, Cause("user", user))
        first, prefix = cluster.container_sequence + 1, pick(("c-life-", "own.", "odd-9"))
        ids = [f"{prefix}{first + n}" for n in range(count or pick((1, 1, 1, 2, 5, 90)))]
        request = event_types.ContainerRequested(
            id,
            ids,
            {"cpu": 1 if count else pick((1, 0.5))},
            terms=SchedulingOptions(priority=3),
            launch=LaunchSpec(("echo", f"SECRET-OF-{user}"), environment=ids[0]),
        )
        self.emit(
            request, Cause("user", user), IdempotencyRecord(f"3/{user}/{id}", "SECRET-PRINT", [id])
        )
        return id, ids

    def _sample_containers(self, states):
        """Return a random application's id, and some of its containers that are in `states`."""
        live = list(self.cluster.applications.values())
        for application in self.random.sample(live, min(len(live), 5)):
            containers = [c for c in application.containers.values() if c.state in states]
            if containers:
                return application.id, containers[: self.random.choice((1, 3, 100))]
        return None, []

    def allocate_containers(self):
        application, containers = self._sample_containers(("pending",))
        if containers:
            nodes = self.random.choices(NODES, k=len(containers))
            devices = self.random.choice(([], [(0,), *[()] * (len(containers) - 1)]))
            self.emit(
                event_types.ContainerAllocated(
                    application, [c.id for c in containers], nodes, devices
                )
            )

    def start_containers(self):
        application, containers = self._sample_containers(("allocated",))
        if containers:
            self.emit(event_types.ContainerStarted(application, *_get_ids_and_nodes(containers)))

    def record_pending_reason(self):
        application, containers = self._sample_containers(("pending",))
        if containers:
            reason = self.random.choice(("no_room", "queue_max", "user_limit"))
            self.emit(event_types.RequestWaiting(application, containers[0].id, reason))

    def move_application(self):
        application, _ = self._sample_containers(("pending", *ALLOCATED_STATES))
        if application:
            self.emit(event_types.ApplicationMoved(application, self.random.choice(QUEUES)))

    def end_containers(self):
        application, containers = self._sample_containers(ALLOCATED_STATES)
        if not containers:
            return
        batch = (application, *_get_ids_and_nodes(containers))
        if self.random.random() < 0.2:
            self.emit(
                event_types.ContainerPreempting(*batch, by="preemptor", deadline=self.now + 1)
            )
            self.emit(event_types.ContainerPreempted(*batch, by="preemptor"))
        else:
            reason = self.random.choice(("completed", "failed"))
            self.emit(event_types.ContainerReleased(*batch, reason=reason, exit_code=0))
        if not self.cluster.applications[application].containers:
            outcome = self.random.choice(("succeeded", "failed"))
            self.emit(event_types.ApplicationEnded(application, outcome))


def _get_ids_and_nodes(containers):
    return [c.id for c in containers], [c.node.id for c in containers]

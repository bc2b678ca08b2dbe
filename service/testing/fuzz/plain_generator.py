"""Random steps for nodes without agents."""

from collections.abc import Callable
from random import Random
from typing import Any, ClassVar

from .queues import GROUPS, SECONDARY_PARTITION, USERS, QueueFileGenerator

Fields = dict[str, Any]
StepFactory = Callable[[], list[Fields]]

_STEP_GROUP_COUNT = 30
_COMMIT_PHASES = ("before-commit", "after-commit")
_LABEL_REQUIREMENTS = [
    {"key": "zone", "operator": "NotIn", "values": ["x"]},
    {"key": "rack", "operator": "Exists"},
    {"key": "rack", "operator": "DoesNotExist"},
    {"key": "rack", "operator": "Gt", "values": ["1"]},
    {"key": "rack", "operator": "Lt", "values": ["3"]},
]
_TOLERATIONS = [
    {"key": "special", "operator": "Exists"},
    {"key": "special", "value": "yes", "effect": "NoSchedule"},
    {"operator": "Exists"},
]


class PlainGenerator:
    """Generates the fields of one scenario. Each step factory returns a group of steps."""

    # The weight of each node count. Only the largest cluster spans more than one block of an index.
    node_counts: ClassVar = {1: 48, 2: 48, 3: 48, 4: 48, 12: 7, 140: 1}

    def __init__(self, seed: int) -> None:
        self.random = random = Random(seed)
        self.seed = seed
        # Swarm testing: each run disables about half of the features, so that the others interact
        # more often.
        self._features: dict[str, bool] = {}
        [count] = random.choices(list(self.node_counts), list(self.node_counts.values()))
        self.nodes = [f"n{number}" for number in range(1, count + 1)]
        self.scale = max(1, count // 8)
        self.secondary_nodes = ["s1"] if random.random() < 0.15 else []
        self.node_specs = [self.create_node_spec(id) for id in self.nodes]
        cpu_count = sum(spec["capacity"]["cpu"] for spec in self.node_specs)
        self.queue_files = QueueFileGenerator(
            random, cpu_count, has_secondary_partition=bool(self.secondary_nodes)
        )
        self.nodes += self.secondary_nodes
        self.node_specs += map(self.create_node_spec, self.secondary_nodes)
        self.applications: list[str] = []
        self.adoption_count = 0
        self.backups: list[str] = []

    def uses_feature(self, feature: str, probability: float = 1.0) -> bool:
        """Return True with `probability` if `feature` is enabled, which its first use decides.

        The feature of a step factory is its method name.
        """
        if feature not in self._features:
            self._features[feature] = self.random.random() < 0.5
        return self._features[feature] and self.random.random() < probability

    def choose_step_weights(self) -> dict[StepFactory, int]:
        common_weights: dict[StepFactory, int] = {
            self.generate_submit: 10,
            self.generate_release: 5,
            self.generate_advance: 6,
        }
        rare_factories: list[StepFactory] = [
            *(
                self.generate_request,
                self.generate_start,
                self.generate_cancel,
                self.generate_move,
                self.generate_renew,
                self.generate_adoption,
            ),
            *(
                self.generate_node_resize,
                self.generate_drain,
                self.generate_node_removal,
                self.generate_device_change,
                self.generate_foreign_allocation,
                self.generate_refuse_preemption,
            ),
            *(
                self.generate_config_change,
                self.generate_node_flap,
                self.generate_jump,
                self.generate_full_disk,
                self.generate_outage,
                self.generate_snapshot,
            ),
            *(self.generate_dry_run, self.generate_token, self.generate_master_deadlock),
        ]
        # A run with any of these is not compared with a crash-free rerun, so most runs have none.
        if self.random.random() < 0.25:
            rare_factories += [
                self.generate_service_stall,
                self.generate_clock_step,
                self.generate_restore,
            ]
        return common_weights | {
            factory: 1 for factory in rare_factories if self.uses_feature(factory.__name__)
        }

    def generate_scenario(self) -> Fields:
        config = self.queue_files.generate_file()
        weights = self.choose_step_weights()
        steps = self.generate_submit()
        for factory in self.random.choices(
            list(weights), list(weights.values()), k=_STEP_GROUP_COUNT
        ):
            steps += factory()
        return {
            "name": f"seed {self.seed}",
            "config": config,
            "nodes": self.node_specs,
            "small_commits": self.uses_feature("small commits"),
            "crash_rate": self.random.choice([0.2, 0.5, 1]),
            "allow_refusals": True,
            "steps": [*steps, "calm"],
        }

    def add_random_fault(self, step: Fields) -> list[Fields]:
        """Return `step`, often with a commit fault. The scenario's `crash_rate` adds more."""
        random = self.random
        sample, phase = random.random(), random.choice(_COMMIT_PHASES)
        commit_field = (
            {"commit": random.randint(2, 4)} if self.uses_feature("small commits", 0.5) else {}
        )
        if sample < 0.2:
            return [step | {"crash": phase, "retry": True} | commit_field]
        if sample < 0.3:
            return [step | {"fail": phase, "retry": True} | commit_field]
        if sample < 0.35:
            return [step | {"retry": True}]
        if sample < 0.42 and self.uses_feature("faults without a retry"):
            return [step | {random.choice(["crash", "fail"]): phase}, self.create_restart_step()]
        return [step]

    def create_node_spec(self, id: str) -> Fields:
        random = self.random
        spec: Fields = {"id": id, "capacity": {"cpu": random.choice([2, 4, 4, 6, 8])}}
        if self.uses_feature("memory"):
            spec["capacity"]["memory"] = random.choice([4, 8, 16])
        if self.uses_feature("gpus", 0.7):
            spec["capacity"]["gpu"] = random.choice([1, 2, 4])
        if self.uses_feature("labels"):
            spec["labels"] = {"zone": random.choice("xy")}
            if random.random() < 0.6:
                spec["labels"]["rack"] = random.choice(["1", "2", "3", "top"])
        if self.uses_feature("taints", 0.3):
            effect = random.choice(["NoSchedule", "NoSchedule", "PreferNoSchedule", "NoExecute"])
            spec["taints"] = [{"key": "special", "value": "yes", "effect": effect}]
        if id in self.secondary_nodes:
            spec["partition"] = SECONDARY_PARTITION
        if self.uses_feature("confirms", 0.5):
            spec["confirms"] = True
        if self.uses_feature(self.generate_node_flap.__name__):
            spec["heartbeat_timeout"] = 30
        return spec

    def choose_resources(self) -> Fields:
        random = self.random
        resources: Fields = {"cpu": random.choice([0.5, 1, 1, 1, 2, 2, 3, 4])}
        if self.uses_feature("memory", 0.6):
            resources["memory"] = random.choice([1, 2, 4])
        if self.uses_feature("gpus", 0.4):
            resources["gpu"] = random.choice([0.3, 0.5, 1, 1, 2])
        return resources

    def create_random_request(self) -> Fields:
        random = self.random
        options: dict[str, tuple[float, object]] = {
            "priority": (0.4, random.randint(-1, 3)),
            "master": (0.25, True),
            "gang": (0.4, random.choice("gh")),
            "node": (0.15, random.choice(self.nodes)),
            "node_selector": (0.3, {"zone": random.choice("xy")}),
            "node_affinity": (
                0.15,
                [[requirement] for requirement in random.sample(_LABEL_REQUIREMENTS, 2)],
            ),
            "tolerations": (0.5, [random.choice(_TOLERATIONS)]),
            "ports": (0.2, [random.choice([80, 443])]),
            "max_runtime": (0.6, random.choice([3, 10, 20, 60])),
            "preemptible": (0.3, False),
            "preempts": (0.1, False),
            "requeue": (0.3, False),
            "retries": (0.4, random.randint(1, 2)),
        }
        feature_by_option = {
            "node_selector": "labels",
            "node_affinity": "labels",
            "tolerations": "taints",
        }
        count = random.choice([1, 1, 2, 3, 5]) * random.choice([1, self.scale])
        request = self.create_request(self.choose_resources()) | {"count": count}
        for name, (probability, value) in options.items():
            if self.uses_feature(feature_by_option.get(name, name), probability):
                request[name] = value
        if "gang" in request and self.uses_feature("gang_timeout", 0.4):
            request["gang_timeout"] = 25
        if "gang" in request and self.uses_feature("on_member_failure", 0.6):
            request["on_member_failure"] = random.choice(["stop_gang", "continue"])
        return request

    def choose_application(self) -> str:
        """Return the id of a recent application, which is the most likely to be live."""
        return self.random.choice(self.applications[-6:])

    def create_application_spec(self) -> Fields:
        random = self.random
        spec: Fields = {"queue": random.choice(self.queue_files.leaf_paths)}
        spec["requests"] = [self.create_random_request() for _ in range(random.choice([1, 1, 2]))]
        options = {"keep_open": True, "ends_with_master": False, "lease": 45, "priority": 2}
        options |= {"tags": {"team": random.choice("xz")}, "require_queue": True}
        spec |= {name: value for name, value in options.items() if self.uses_feature(name, 0.25)}
        if self.secondary_nodes and random.random() < 0.3:
            spec["partition"] = SECONDARY_PARTITION
        return spec

    def choose_caller(self) -> Fields:
        """Return the `as` field of a step: an admin, a token's user, or a user with a group."""
        user = self.random.choice(USERS)
        if self.uses_feature("admins", 0.3):
            return {}
        if self.uses_feature(self.generate_token.__name__, 0.2):
            return {"as": user}
        return {"as": {"user": user, "groups": [self.random.choice(GROUPS)]}}

    def generate_submit(self) -> list[Fields]:
        specs: list[Fields] = []
        while not specs or self.uses_feature("batches", 0.15):
            self.applications.append(f"a{len(self.applications) + 1}")
            specs.append({"id": self.applications[-1]} | self.create_application_spec())
        if self.uses_feature("force", 0.1):
            return self.add_random_fault(
                {"submit": [s | {"queue": "root.gone", "force": True} for s in specs]}
            )
        return self.add_random_fault({"submit": specs} | self.choose_caller())

    def generate_master_deadlock(self) -> list[Fields]:
        """Submit masters that may fill the cluster, and then the workers that they wait for."""
        spec, steps, count = self.create_application_spec(), [], self.random.randint(2, 6)
        master = self.create_request({"cpu": 2}) | {"master": True}
        for _ in range(count):
            self.applications.append(f"a{len(self.applications) + 1}")
            steps.append({"submit": spec | {"id": self.applications[-1], "requests": [master]}})
        for id in self.applications[-count:]:
            workers = [self.create_request({"cpu": 2})]
            steps.append({"request": {"application": id, "requests": workers}})
        return [*steps, {"advance": 40}]

    def create_request(self, resources: Fields) -> Fields:
        return {"resources": resources}

    def generate_dry_run(self) -> list[Fields]:
        if self.random.random() < 0.2:
            return [{"config": self.queue_files.generate_file(), "dry_run": True}]
        return [{"submit": self.create_application_spec(), "dry_run": True} | self.choose_caller()]

    def generate_token(self) -> list[Fields]:
        user = self.random.choice(USERS)
        steps = self.add_random_fault({"token": {"user": user, "groups": ["dev"], "expires": 60}})
        steps += self.generate_submit()
        revocation = self.add_random_fault({"revoke": user})
        return steps + revocation if self.uses_feature("revoke") else steps

    def generate_request(self) -> list[Fields]:
        return self.add_random_fault(
            {
                "request": {
                    "application": self.choose_application(),
                    "requests": [self.create_random_request()],
                }
            }
        )

    def generate_release(self) -> list[Fields]:
        release = {"ids": [self.choose_application()], "count": self.random.choice([1, 2, 5])}
        release["exit_code"] = int(self.uses_feature("retries", 0.4))
        if self.uses_feature("confirms", 0.3):
            release["signalled"] = self.random.random() < 0.5
        if self.uses_feature(self.generate_cancel.__name__, 0.1):
            release["cancelled"] = True
        return self.add_random_fault({"release": release})

    def generate_start(self) -> list[Fields]:
        return self.add_random_fault({"start": self.choose_application()})

    def generate_cancel(self) -> list[Fields]:
        target = self.choose_application() + self.random.choice(["", "/1", "/2"])
        return self.add_random_fault(
            {"cancel": target} | (self.choose_caller() if self.uses_feature("owners") else {})
        )

    def generate_move(self) -> list[Fields]:
        queue = self.random.choice(self.queue_files.leaf_paths)
        step = {"move": {"application": self.choose_application(), "queue": queue}}
        return self.add_random_fault(
            step | (self.choose_caller() if self.uses_feature("owners") else {})
        )

    def generate_renew(self) -> list[Fields]:
        return self.add_random_fault({"renew": self.choose_application()})

    def generate_adoption(self) -> list[Fields]:
        self.adoption_count += 1
        spec: Fields = {"id": f"k{self.adoption_count}", "application": self.choose_application()}
        placement = {"node": self.random.choice(self.nodes), "resources": self.choose_resources()}
        spec |= placement | {"master": self.uses_feature("master", 0.3)}
        options = {"gang": "g", "priority": 2, "preemptible": False, "requeue": False}
        spec |= {name: value for name, value in options.items() if self.uses_feature(name, 0.2)}
        steps = self.add_random_fault({"adopt": spec})
        while self.uses_feature("resized containers", 0.6):
            resized = spec | {
                "resources": placement["resources"] | {"cpu": self.choose_resources()["cpu"]}
            }
            steps += self.generate_advance() + self.add_random_fault({"adopt": resized})
        return steps

    def generate_refuse_preemption(self) -> list[Fields]:
        return self.add_random_fault({"refuse_preemption": self.choose_application()})

    def generate_node_resize(self) -> list[Fields]:
        return self.add_random_fault(
            {"register": self.create_node_spec(self.random.choice(self.nodes))}
        )

    def generate_drain(self) -> list[Fields]:
        return self.add_random_fault(
            {self.random.choice(["drain", "undrain"]): self.random.choice(self.nodes)}
        )

    def generate_node_removal(self) -> list[Fields]:
        id = self.random.choice(self.nodes)
        return (
            self.add_random_fault({"remove": id})
            + self.generate_advance()
            + [{"register": self.create_node_spec(id)}]
        )

    def generate_device_change(self) -> list[Fields]:
        random = self.random
        identity = {"node": random.choice(self.nodes), "index": random.randrange(2)}
        return self.add_random_fault({"device": identity | {"healthy": random.random() < 0.4}})

    def generate_foreign_allocation(self) -> list[Fields]:
        random = self.random
        identity = {"node": random.choice(self.nodes), "key": random.choice("fg")}
        if random.random() < 0.3:
            return self.add_random_fault({"remove_foreign": identity})
        allocation = {"resources": self.choose_resources(), "static": random.random() < 0.5}
        allocation["ports"] = [80] if self.uses_feature("ports", 0.5) else []
        return self.add_random_fault({"foreign": identity | allocation})

    def generate_config_change(self) -> list[Fields]:
        return self.add_random_fault({"config": self.queue_files.generate_file()})

    def generate_advance(self) -> list[Fields]:
        return self.add_random_fault({"advance": self.random.choice([1, 2, 3, 6, 15, 40])})

    def generate_jump(self) -> list[Fields]:
        return [{"jump": self.random.choice([5, 100, 86400])}]

    def generate_node_flap(self) -> list[Fields]:
        """Stop a node's heartbeats, then reconnect it with all, some or none of its containers."""
        random, id = self.random, self.random.choice(self.nodes)
        running = [
            self.choose_application() + random.choice(["", "/1"])
            for _ in range(random.randrange(4))
        ]
        return_step = {"return": {"node": id, "running": running}}
        return [{"silence": id}, {"advance": random.choice([10, 35])}, return_step]

    def generate_full_disk(self) -> list[Fields]:
        write = self.random.choice(
            [self.generate_submit, self.generate_release, self.generate_advance]
        )()[0]
        write = {name: write[name] for name in write.keys() - {"crash", "fail", "commit"}}
        return [{"disk": "full"}, write, {"disk": "free"}]

    def generate_snapshot(self) -> list[Fields]:
        return [{"snapshot": True}]

    def generate_outage(self) -> list[Fields]:
        return [
            {"crash": self.random.choice(["now", "during-snapshot"])},
            self.create_restart_step(),
        ]

    def generate_service_stall(self) -> list[Fields]:
        return [{"stall": {"service": self.random.choice([3, 12, 40, 100])}}]

    def generate_clock_step(self) -> list[Fields]:
        random = self.random
        direction, opposite_direction = random.sample(["forward", "back"], 2)
        offset = random.choice([20, 3600, 86400, 365 * 86400])
        steps = [{"clock": {direction: offset}}]
        if random.random() < 0.5:
            steps = [{"crash": "now"}, *steps, self.create_restart_step()]
        if random.random() < 0.5:
            steps += [*self.generate_workload(), {"clock": {opposite_direction: offset}}]
        return steps

    def generate_workload(self) -> list[Fields]:
        factories = self.random.choices(
            [self.generate_submit, self.generate_advance], k=self.random.randint(1, 4)
        )
        return [step for factory in factories for step in factory()]

    def generate_restore(self) -> list[Fields]:
        steps = self.generate_log_replacement("restore")
        if self.random.random() < 0.3:
            steps += self.random.choice(
                [self.generate_advance, self.generate_cancel, self.generate_outage]
            )()
        return steps + self.add_random_fault({"resume": True})

    def generate_log_replacement(self, action: str) -> list[Fields]:
        """Return a backup step, steps whose events will be lost, and `restore` or `rewind`."""
        random = self.random
        self.backups.append(f"b{len(self.backups) + 1}")
        steps = [{"backup": self.backups[-1]}, *self.generate_lost_history()]
        name = (
            random.choice(self.backups)
            if self.uses_feature("old backups", 0.3)
            else self.backups[-1]
        )
        restore = {"backup": name, "after": random.choice([1, 1, 20, 400])}
        restore["snapshots"] = random.choice(["keep", "drop"])
        return [*steps, {action: restore}]

    def generate_lost_history(self) -> list[Fields]:
        return self.generate_workload()

    def create_restart_step(self) -> Fields:
        options = {"after": self.random.choice([3, 60, 3600]), "snapshots": "drop"}
        restart = {name: value for name, value in options.items() if self.random.random() < 0.4}
        if self.uses_feature("reboot", 0.3):
            restart["reboot"] = True
        if self.uses_feature(self.generate_config_change.__name__, 0.3):
            restart["config"] = self.queue_files.generate_file()
        return {"restart": restart}

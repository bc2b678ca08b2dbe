"""Generates valid random queue files."""

from random import Random
from typing import Any

USERS = ("ann", "bob", "cy")
GROUPS = ("dev", "ops")
SECONDARY_PARTITION = "side"

# Properties that are set on root or on a leaf.
_PROPERTIES: dict[str, list[str]] = {
    "application.sort.policy": ["fifo", "fair", "fair-share", "short-first"],
    "application.sort.priority": ["disabled"],
    "priority.max": ["5"],
    "reservation.delay": ["0s", "1s", "10s"],
    "reservation.share": ["0.5", "1"],
    "preemption.grace": ["0s", "2s", "20s"],
    "preemption.deadzone": ["0.2"],
    "preemption.damping": ["0.5"],
    "preemption.round.limit": ["0.2"],
    "preemption.observe": ["true", "false"],
    "preemption.interval": ["1s", "7s"],
    "runtime.default": ["40s"],
    "runtime.max": ["50s"],
    "usage.halflife": ["20s"],
    "starvation.timeout": ["5s"],
    "backfill.runtime": ["0s", "10s"],
    "master.share.max": ["0.3"],
    "user.share.min": ["50"],
    "user.share.factor": ["1"],
}
_CHILD_QUEUE_PROPERTIES: dict[str, list[str]] = {
    "preemption.policy": ["fence", "disabled"],
    "priority.policy": ["fence"],
    "priority.offset": ["-2", "3"],
}
# These rules precede the `provided` rule.
_PLACEMENT_RULES: list[dict[str, Any]] = [
    {"name": "tag", "value": "team", "parent": {"name": "fixed", "value": "made"}},
    {"name": "user", "parent": {"name": "fixed", "value": "made"}, "filter": {"users": ["^b"]}},
    {"name": "fixed", "value": "made.x", "filter": {"type": "deny", "groups": ["dev"]}},
]
_QUEUE_TREES: list[dict[str, Any]] = [
    {"a": {}},
    {"a": {}, "b": {}},
    {"a": {}, "b": {}, "c": {}},
    {"p": {"a": {}, "b": {}}, "c": {}},
    {"p": {"a": {}, "b": {}}, "q": {"c": {}, "d": {}}},
]


class QueueFileGenerator:
    """Generates files with different settings for one queue tree, sometimes omitting a queue."""

    def __init__(self, random: Random, cpu_count: int, *, has_secondary_partition: bool) -> None:
        self._random = random
        self._cpu_count = cpu_count
        self._has_secondary_partition = has_secondary_partition
        self._tree = random.choice(_QUEUE_TREES)
        # Files with few settings reach states that files with many never do.
        self._setting_probability = random.choice([0, 0.05, 0.1, 0.25])
        self._has_dynamic_queues = random.random() < 0.2
        # If set, maxima change often and quota preemption enforces them.
        self._has_quota_preemption = random.random() < 0.15
        self.leaf_paths = _list_leaf_paths(self._tree, "root")
        if self._has_dynamic_queues:
            self.leaf_paths += ["root.made.x", "root.made.y"]

    def _includes_setting(self, weight: float = 1) -> bool:
        return self._random.random() < self._setting_probability * weight

    def generate_file(self) -> dict[str, Any]:
        includes_secondary = self._has_secondary_partition and self._random.random() < 0.8
        secondary = (
            [self._generate_partition() | {"name": SECONDARY_PARTITION}]
            if includes_secondary
            else []
        )
        return {"partitions": [self._generate_partition(), *secondary]}

    def _generate_partition(self) -> dict[str, Any]:
        random = self._random
        # The default values of these delays are longer than most runs.
        delays = {
            "preemption.delay": random.choice(["0s", "1s", "5s"]),
            "backfill.delay": random.choice(["0s", "5s", "15m"]),
            "retry.avoid.timeout": random.choice(["5s", "30m"]),
        }
        queues = self._generate_children(self._tree, self._cpu_count, random.random() < 0.2)
        if self._has_dynamic_queues:
            template = {"resources": {"max": {"cpu": random.randint(2, 8)}}}
            queues.append({"name": "made", "parent": True, "childtemplate": template})
        acl = "ann dev" if self._includes_setting(0.5) else "*"
        root: dict[str, Any] = {"name": "root", "submitacl": acl, "queues": queues}
        root["properties"] = delays | self._choose_properties(_PROPERTIES)
        partition: dict[str, Any] = {"queues": [root]}
        if self._has_dynamic_queues:
            rules = [*random.sample(_PLACEMENT_RULES, random.randrange(3)), {"name": "provided"}]
            partition["placementrules"] = [rule | {"create": True} for rule in rules]
        if self._includes_setting(2):
            node_sort_policy = {"type": random.choice(["fair", "binpacking"])}
            weights = (
                {"resourceweights": {"cpu": 1, "memory": 3}} if self._includes_setting(3) else {}
            )
            partition["nodesortpolicy"] = node_sort_policy | weights
        if self._includes_setting(0.3):
            partition["preemption"] = {"enabled": False}
        elif self._has_quota_preemption:
            partition["preemption"] = {"quotapreemptionenabled": True}
            root["properties"]["quota.preemption.delay"] = random.choice(["1s", "10s"])
        return partition

    def _generate_children(
        self, tree: dict[str, Any], cpu_count: int, uses_percent: bool
    ) -> list[dict[str, Any]]:
        random, children = self._random, []
        names = [name for name in tree if not self._includes_setting(0.5)] or list(tree)
        split_points = sorted(random.randint(0, cpu_count) for _ in names[1:])
        for name, low, high in zip(
            names, [0, *split_points], [*split_points, cpu_count], strict=True
        ):
            guarantee = high - low
            queue: dict[str, Any] = {"name": name, "resources": {}}
            # Under a parent without a guarantee, a percentage would refer to the whole cluster.
            if guarantee and ((uses_percent and tree[name]) or random.random() < 0.9):
                share = f"{100 * guarantee // cpu_count}%"
                queue["resources"]["guaranteed"] = share if uses_percent else {"cpu": guarantee}
                if not (uses_percent or tree[name]) and self._includes_setting(2):
                    queue["resources"]["guaranteed"][random.choice(["memory", "gpu"])] = 2
            if tree[name]:
                queue["queues"] = self._generate_children(tree[name], guarantee, uses_percent)
            self._add_random_limits(queue, guarantee, uses_percent)
            children.append(queue)
        return children

    def _add_random_limits(self, queue: dict[str, Any], guarantee: int, uses_percent: bool) -> None:
        random, children = self._random, queue.get("queues", [])
        queue["properties"] = self._choose_properties(_CHILD_QUEUE_PROPERTIES)
        if self._includes_setting():
            queue["weight"] = random.choice([0.5, 3])
        if (self._has_quota_preemption or self._includes_setting(3)) and not uses_percent:
            child_maxima = [child["resources"].get("max", {}).get("cpu", 0) for child in children]
            amounts = [maximum for maximum in child_maxima if isinstance(maximum, int)]
            queue["resources"]["max"] = {"cpu": max([guarantee + random.randint(1, 4), *amounts])}
        elif not children and self._includes_setting():
            share = {"cpu": "100%" if guarantee else "50%"}
            queue["resources"]["max"] = random.choice([{"gpu": 2}, {"memory": 6}, share])
        if self._includes_setting(0.2):
            queue["state"] = "stopped"
        if children:
            if self._includes_setting():
                queue["limits"] = [{"users": ["cy"], "maxresources": {"memory": 4}}]
            return
        queue["properties"] |= self._choose_properties(_PROPERTIES, 0.5)
        if self._includes_setting():
            queue["maxapplications"] = random.randint(2, 3)
        if self._includes_setting(2):
            maximum = {"maxresources": {"cpu": random.randint(1, guarantee + 1)}}
            limit = random.choice([maximum, maximum, {"maxapplications": 1}])
            subject = random.choice([{"users": ["*"]}, {"users": ["ann"]}, {"groups": ["dev"]}])
            queue["limits"] = [subject | limit]
            if "groups" in subject and random.random() < 0.5:
                queue["limits"].append({"groups": ["*"]} | limit)

    def _choose_properties(
        self, choices: dict[str, list[str]], weight: float = 1
    ) -> dict[str, str]:
        choose = self._random.choice
        return {
            name: choose(values)
            for name, values in choices.items()
            if self._includes_setting(weight)
        }


def _list_leaf_paths(tree: dict[str, Any], path: str) -> list[str]:
    return [leaf for name in tree for leaf in _list_leaf_paths(tree[name], f"{path}.{name}")] or [
        path
    ]

"""Builds the queue tree that the YARN settings declare."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...wire.admission_limits import Limits
from ...wire.errors import InvalidError
from ..tree import parse_queue_name
from .settings import YarnSettings

LABELS_KEY = "accessible-node-labels"


@dataclass(frozen=True)
class YarnQueue:
    path: str
    children: "tuple[YarnQueue, ...]"
    # The accessible node labels. "*" means all labels.
    labels: frozenset[str]
    # Whether YARN auto-creates leaf queues under it, in legacy or in flexible mode.
    auto_creates_legacy: bool
    auto_creates_flexible: bool

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def auto_creates(self) -> bool:
        return self.auto_creates_legacy or self.auto_creates_flexible

    @property
    def is_leaf(self) -> bool:
        return not (self.children or self.auto_creates)

    def iter_subtree(self) -> "Iterator[YarnQueue]":
        yield self
        for child in self.children:
            yield from child.iter_subtree()

    def filter_by_label(self, label: str) -> "YarnQueue | None":
        """Return this subtree pruned to the queues that can access `label`, or None."""
        if self.labels.isdisjoint((label, "*")):
            return None
        children = tuple(filter(None, (child.filter_by_label(label) for child in self.children)))
        return (
            replace(self, children=children)
            if children or self.is_leaf or self.auto_creates
            else None
        )


def read_tree(settings: YarnSettings, limits: Limits) -> YarnQueue:
    def read_queue(path: str, inherited: frozenset[str]) -> YarnQueue:
        key = f"{path}.queues"
        names = settings.get_names(key)
        if names and path.count(".") >= limits.queue_depth:
            raise settings.build_error(
                key, f"nested too deeply: the limit is {limits.queue_depth} levels"
            )
        if len(names) > limits.queues:
            raise settings.build_error(key, f"too many queues: the limit is {limits.queues:,}")
        for name in names:
            try:
                parse_queue_name(name)
            except InvalidError as error:
                raise settings.build_error(key, error.detail) from None
        labels = inherited
        if settings.get_raw(f"{path}.{LABELS_KEY}") is not None and path != "root":
            labels = frozenset(settings.get_names(f"{path}.{LABELS_KEY}"))
        return YarnQueue(
            path,
            tuple(read_queue(f"{path}.{name}", labels) for name in names),
            labels,
            auto_creates_legacy=bool(
                settings.get_boolean(f"{path}.auto-create-child-queue.enabled")
            ),
            auto_creates_flexible=bool(
                settings.get_boolean(f"{path}.auto-queue-creation-v2.enabled")
            ),
        )

    root = read_queue("root", frozenset("*"))
    if root.is_leaf:
        raise settings.build_error("root.queues", "is not set: is this capacity-scheduler.xml?")
    return root


def collect_node_labels(settings: YarnSettings, root: YarnQueue) -> list[str]:
    """Return every node label that a queue lists or has a capacity for."""
    labels = {label for queue in root.iter_subtree() for label in queue.labels}
    labels.update(settings.get_names(f"root.{LABELS_KEY}"))
    for key in settings.list_keys():
        if "." in (rest := key.partition(f".{LABELS_KEY}.")[2]):
            labels.add(rest.partition(".")[0])
    return sorted(labels - {"*", ""})

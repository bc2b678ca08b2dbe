"""The work queue of keys to reconcile, and the index type that the caches use."""

import asyncio
from collections.abc import Collection, Iterable
from typing import Generic, TypeVar

from .objects import Pod, TaskGroupKey

K = TypeVar("K")


class NameIndex(Generic[K]):
    """Maps each key to an insertion-ordered set of names."""

    def __init__(self) -> None:
        self._names: dict[K, dict[str, None]] = {}

    def __getitem__(self, key: K) -> Collection[str]:
        return self._names.get(key, ())

    def set_membership(self, key: K, name: str, is_present: bool) -> None:
        (self.add if is_present else self.discard)(key, name)

    def add(self, key: K, name: str) -> None:
        self._names.setdefault(key, {})[name] = None

    def discard(self, key: K, name: str) -> None:
        if (names := self._names.get(key)) is not None:
            names.pop(name, None)
            if not names:
                del self._names[key]


class WorkQueue:
    """The deduplicated nodes, pods and task groups that changed since the last reconcile cycle."""

    def __init__(self) -> None:
        self.has_work = asyncio.Event()
        self.nodes: set[str] = set()
        # An ordered set of pod uids.
        self.pods: dict[str, None] = {}
        self.groups: set[TaskGroupKey] = set()
        # The final state of deleted pods, by uid.
        self.deleted_pods: dict[str, Pod] = {}
        # Nodes that may have less available than Clew has recorded. No pod is bound to them.
        self.stale_nodes: set[str] = set()

    def add_node(self, name: str) -> None:
        self.nodes.add(name)
        self.stale_nodes.add(name)
        self.has_work.set()

    def add_pods(self, uids: Iterable[str]) -> None:
        for uid in uids:
            self.add_pod(uid)

    def add_pod(self, uid: str) -> None:
        self.pods[uid] = None
        self.has_work.set()

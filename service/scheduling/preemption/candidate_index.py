"""Victim candidates in eviction order, computed only as far as a preemption cycle reads them."""

from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ....events.units import Instant
from ....projections.state.cluster import Cluster
from ....projections.state.nodes import Node
from ....projections.state.queues import Partition, Queue
from ....projections.state.workloads import Application, Container, Request
from .victims import Victim, VictimKey, get_request_victim_key, get_victim_key, group_victims


class _RunningApplication(Struct, eq=False):
    """An application that has, or has had, allocated containers."""

    application: Application
    # A lower bound on the sort key of each of its victims.
    min_key: VictimKey
    # Its containers by descending sort key, so the first victim is last. It is kept between cycles.
    sorted_containers: list[tuple[VictimKey, Container]] | None = None

    def iterate_containers(self) -> Iterator[tuple[VictimKey, Container]]:
        """Yield the containers that are not terminating, in eviction order."""
        if self.sorted_containers is None:
            running = (
                c for c in self.application.containers.values() if c.allocated_at is not None
            )
            self.sorted_containers = sorted(((get_victim_key(c), c) for c in running), reverse=True)
        while self.sorted_containers and self.sorted_containers[-1][1].termination:
            self.sorted_containers.pop()
        return (
            item
            for item in reversed(self.sorted_containers)
            if not (item[1].eviction_notice or item[1].termination)
        )


class RunningApplications:
    """The running applications of each leaf. Nothing is indexed until a cycle first needs them."""

    def __init__(self, cluster: Cluster, partition: Partition) -> None:
        self._cluster = cluster
        self._partition = partition
        self._by_leaf: dict[Queue, dict[Application, _RunningApplication]] | None = None

    @property
    def by_leaf(self) -> dict[Queue, dict[Application, _RunningApplication]]:
        if self._by_leaf is None:
            self._by_leaf = {}
            for application in self._cluster.applications.values():
                if application.allocated and application.queue.partition is self._partition:
                    self.add(application.containers.values())
        return self._by_leaf

    def add(self, containers: Iterable[Container]) -> None:
        if self._by_leaf is not None:
            for request, _ in groupby(containers, attrgetter("request")):
                self._add_request(self._by_leaf.setdefault(request.application.queue, {}), request)

    @staticmethod
    def _add_request(
        applications: dict[Application, _RunningApplication], request: Request
    ) -> None:
        application = request.application
        key = get_request_victim_key(request)
        previous = applications.get(application)
        applications[application] = _RunningApplication(
            application, min(key, previous.min_key) if previous else key
        )

    def remove(self, application: Application) -> None:
        if self._by_leaf and (applications := self._by_leaf.get(application.queue)):
            applications.pop(application, None)
            if not applications:
                del self._by_leaf[application.queue]


class CandidateList:
    """The victim candidates of one leaf, in eviction order, read lazily from `source`."""

    def __init__(self, source: Iterator[Victim]) -> None:
        self._source = source
        self._victims: list[Victim] = []
        # The candidates before this index are selected by plans that are final.
        self.finalized_count = 0

    def _has_index(self, index: int) -> bool:
        if index == len(self._victims) and (victim := next(self._source, None)):
            self._victims.append(victim)
        return index < len(self._victims)

    def skip_selected(self, index: int) -> int:
        while index < len(self._victims) and self._victims[index].is_selected:
            index += 1
        return index

    def iterate_from(self, index: int) -> Iterator[Victim]:
        while self._has_index(index):
            yield self._victims[index]
            index += 1


CandidatesByLeaf = dict[Queue, CandidateList]


class CandidateIndex:
    """The candidates of one cycle, by leaf: on all nodes, and on each node.

    No container may change while it is in use.
    """

    def __init__(self, applications: RunningApplications, now: Instant) -> None:
        self._now = now
        self._victims: dict[Container, Victim | None] = {}
        self._by_node: dict[Node, CandidatesByLeaf] = {}
        self.all_candidates: CandidatesByLeaf = {
            leaf: CandidateList(self._merge_victims(item.values()))
            for leaf, item in applications.by_leaf.items()
        }

    def _merge_victims(self, applications: Iterable[_RunningApplication]) -> Iterator[Victim]:
        """Yield the victims of `applications` in eviction order, opening each only when it is
        reached.
        """
        heap: list[tuple[VictimKey, Any, Any]] = [
            (running_application.min_key, None, running_application)
            for running_application in applications
        ]
        heapify(heap)
        while heap:
            _, victim, source = heappop(heap)
            if victim:
                yield victim
            else:
                source = self._iterate_victims(source)
            if victim := next(source, None):
                heappush(heap, (victim.sort_key, victim, source))

    def _iterate_victims(self, running_application: _RunningApplication) -> Iterator[Victim]:
        """Yield one application's victims in eviction order.

        A gang sorts no earlier than its first member, so it is found in time.
        """
        heap: list[tuple[VictimKey, Victim]] = []
        seen: set[Victim] = set()
        for sort_key, container in running_application.iterate_containers():
            if (victim := self._get_victim(container)) and victim not in seen:
                seen.add(victim)
                heappush(heap, (victim.sort_key, victim))
            while heap and heap[0][0] <= sort_key:
                yield heappop(heap)[1]
        yield from (victim for _, victim in sorted(heap))

    def _collect_victims(self, containers: Iterable[Container]) -> set[Victim]:
        return {victim for container in containers if (victim := self._get_victim(container))}

    def _get_victim(self, container: Container) -> Victim | None:
        """Return the victim that `container` is part of, or None if it cannot be preempted."""
        if container.allocated_at is not None and container not in self._victims:
            request = container.request
            members = (
                request.application.containers.values() if request.options.gang else [container]
            )
            members = [member for member in members if member not in self._victims]
            self._victims.update(dict.fromkeys(members))
            for victim in group_victims(members, self._now):
                self._victims.update(dict.fromkeys(victim.containers, victim))
        return self._victims.get(container)

    def get_node_candidates(self, node: Node) -> CandidatesByLeaf:
        if node not in self._by_node:
            leaves: dict[Queue, list[Victim]] = {}
            for victim in sorted(
                self._collect_victims(node.containers.values()), key=attrgetter("sort_key")
            ):
                leaves.setdefault(victim.leaf, []).append(victim)
            self._by_node[node] = {leaf: CandidateList(iter(item)) for leaf, item in leaves.items()}
        return self._by_node[node]

    def finalize_victims(self, victims: Iterable[Victim]) -> None:
        """Let later searches skip `victims`, whose selection is final."""
        for victim in victims:
            node_candidates = [self._by_node.get(c.node) for c in victim.containers if c.node]
            for candidates in filter(None, (self.all_candidates, *node_candidates)):
                candidate_list = candidates[victim.leaf]
                candidate_list.finalized_count = candidate_list.skip_selected(
                    candidate_list.finalized_count
                )

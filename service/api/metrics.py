"""Prometheus metrics. Counters are updated on each commit; gauges are computed on each scrape."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import nsmallest
from itertools import accumulate, chain

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ...events import event_types
from ...events.public_events import TYPE_NAMES
from ...events.records import Record
from ...events.units import SECOND
from ...projections.state.cluster import Cluster
from ...projections.state.queues import Queue
from ...projections.state.workloads import Container, Request
from ..engine.engine import VERSION, Engine
from ..engine.state_reader import StateReader
from ..engine.views import to_cluster_info, to_queue_info
from ..wire.responses import ClusterInfo, QueueInfo

# The maximum number of queues with their own series. A parent's totals include the others.
MAX_QUEUE_SERIES = 500
# The maximum number of top-level queues with a wait histogram. The others are counted as root.
_MAX_WAIT_HISTOGRAMS = 50

_COMMIT_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_WAIT_BOUNDS = (0.01, 0.1, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)

_DECISION_LABELS = {
    event_types.ContainerAllocated: "allocate",
    event_types.ContainerReserved: "reserve",
    event_types.ContainerPreempting: "warn",
    event_types.ContainerSpared: "spare",
    event_types.ContainerPreempted: "preempt",
    event_types.ApplicationRejected: "reject",
}
_QUEUE_GAUGE_HELP = {
    "allocated": "Resources allocated to a queue and its descendants.",
    "pending": "Resources requested by pending containers of a queue and its descendants.",
    "reserved": "The part of a queue's pending resources that has a reservation.",
    "guaranteed": "A queue's guarantee, if it has one.",
    "max": "A queue's maximum, if it has one.",
}
_PARTITION_GAUGE_HELP = {
    "capacity": "Capacity of the nodes that are not lost.",
    "allocated": "Resources allocated to containers.",
    "pending": "Resources requested by pending containers.",
}


class _Histogram:
    """Unlike prometheus_client's histogram, it takes no lock and can count a value many times."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe_value(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def add_to_family(self, family: HistogramMetricFamily, labels: Sequence[str] = ()) -> None:
        edges = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(labels, [*zip(edges, accumulate(self._counts), strict=True)], self._sum)


class ServiceMetrics:
    """Metrics of this service process: event counts, commit latency and wait times."""

    def __init__(self, engine: StateReader) -> None:
        self._engine = engine
        self._event_counts = dict.fromkeys(TYPE_NAMES, 0)
        self._commit_histogram = _Histogram(_COMMIT_BOUNDS)
        # By partition and top-level queue.
        self._wait_histograms = defaultdict[tuple[str, str], _Histogram](
            lambda: _Histogram(_WAIT_BOUNDS)
        )
        self._process_collector = ProcessCollector(namespace="clew", registry=None)
        if engine.is_writer:
            engine.commit_listeners.append(self._on_commit)

    def _on_commit(self, records: list[Record], commit_seconds: float) -> None:
        self._commit_histogram.observe_value(commit_seconds)
        events, cluster = self._event_counts, self._engine.cluster
        for record in records:
            event = record.event
            events[type(event)] += (
                len(event.containers) if isinstance(event, event_types.BatchEvent) else 1
            )
            if type(event) is event_types.ContainerAllocated:
                for request, count in _count_by_request(cluster, event.containers):
                    waits = self._get_wait_histogram(request.application.queue)
                    waits.observe_value((record.at - request.requested_at) / SECOND, count)

    def _get_wait_histogram(self, queue: Queue) -> _Histogram:
        top_level_queue = queue.path_to_root[-2:][0]
        key = (queue.partition.name, top_level_queue.path)
        if top_level_queue.dynamic or (
            key not in self._wait_histograms and len(self._wait_histograms) >= _MAX_WAIT_HISTOGRAMS
        ):
            key = (queue.partition.name, "root")
        return self._wait_histograms[key]

    def collect_service_metrics(
        self, is_leader: bool, writable: bool, stream_count: int
    ) -> list[Metric]:
        engine = self._engine
        build = GaugeMetricFamily("clew_build_info", "Always 1.", labels=["version"])
        build.add_metric([VERSION], 1)
        events = CounterMetricFamily("clew_events", "Events committed.", labels=["type"])
        for event_type, count in self._event_counts.items():
            events.add_metric([TYPE_NAMES[event_type]], count)
        decisions = CounterMetricFamily(
            "clew_decisions", "Scheduling decisions.", labels=["decision"]
        )
        for event_type, name in _DECISION_LABELS.items():
            decisions.add_metric([name], self._event_counts[event_type])
        commits = HistogramMetricFamily("clew_commit_seconds", "Time to write and sync a commit.")
        self._commit_histogram.add_to_family(commits)
        waits = HistogramMetricFamily(
            "clew_wait_seconds", "Time from request to allocation.", labels=["partition", "queue"]
        )
        for labels, histogram in self._wait_histograms.items():
            histogram.add_to_family(waits, labels)
        lag = 0
        if is_leader and isinstance(engine, Engine):
            lag = max(0, engine.durable_position - engine.storage.projected_position)
        gauges = {
            "writable": ("1 while this service accepts writes.", writable),
            "log_position": ("Position of the last durable event.", engine.durable_position),
            "projection_lag_events": ("Durable events not yet projected into history.", lag),
            "recovery_seconds": ("Duration of the last recovery.", engine.recovery_seconds),
            "open_streams": ("Open event streams and long polls.", stream_count),
        }
        gauge_families = [
            GaugeMetricFamily(f"clew_{name}", *gauge) for name, gauge in gauges.items()
        ]
        return [
            build,
            *gauge_families,
            events,
            decisions,
            commits,
            waits,
            *self._process_collector.collect(),
        ]


def build_health_metrics(is_leader: bool, paused: bool) -> list[Metric]:
    """Return the gauges that repeat `/healthz`, which needs no token."""
    return [
        GaugeMetricFamily("clew_leader", "1 while this service is the leader.", is_leader),
        GaugeMetricFamily("clew_paused", "1 while this service is paused after a restore.", paused),
    ]


def _count_by_request(cluster: Cluster, ids: list[str]) -> Sequence[tuple[Request, int]]:
    """Count the containers of a batch event by request. Usually all belong to one request."""
    first = _find_request(cluster, ids[0])
    if first and (len(ids) == 1 or first is _find_request(cluster, ids[-1])):
        return ((first, len(ids)),)
    return [*Counter(filter(None, (_find_request(cluster, id) for id in ids))).items()]


def _find_request(cluster: Cluster, id: str) -> Request | None:
    """Return None for a container that the same commit ended and corrected."""
    container = cluster.containers.get(id) or cluster.finished[id]
    return container.request if isinstance(container, Container) else None


def collect_cluster_metrics(cluster: Cluster) -> Iterator[Metric]:
    """Read the state now, and return an iterator that builds each metric family lazily."""
    # Placement rules create queues from user names, so their label cardinality is unbounded.
    all_queues = [queue for item in cluster.partitions.values() for queue in item.queues.values()]
    configured = (queue for queue in all_queues if not queue.dynamic)
    exported_queues = nsmallest(
        MAX_QUEUE_SERIES, configured, key=lambda queue: len(queue.path_to_root)
    )
    info = to_cluster_info(cluster, VERSION)
    queues = [to_queue_info(cluster, queue) for queue in exported_queues]
    return chain(
        _collect_totals(info),
        _collect_queue_metrics(info, queues, len(all_queues) - len(exported_queues)),
    )


def _collect_totals(info: ClusterInfo) -> Iterator[Metric]:
    yield GaugeMetricFamily("clew_applications", "Live applications.", info.applications)
    yield GaugeMetricFamily(
        "clew_nodes_disconnected", "Nodes whose agent is disconnected.", info.disconnected_nodes
    )
    yield GaugeMetricFamily(
        "clew_nodes_with_problem", "Nodes whose agent cannot start containers.", info.problem_nodes
    )
    for name, counts in (("nodes", info.nodes), ("containers", info.containers)):
        family = GaugeMetricFamily(f"clew_{name}", f"The {name} in each state.", labels=["state"])
        for state, count in counts.items():
            family.add_metric([state], count)
        yield family
    for name, help in _PARTITION_GAUGE_HELP.items():
        family = GaugeMetricFamily(f"clew_cluster_{name}", help, labels=["partition", "resource"])
        for partition, totals in info.partitions.items():
            for resource in totals.capacity | totals.allocated | totals.pending:
                family.add_metric([partition, resource], getattr(totals, name).get(resource, 0))
        yield family


def _collect_queue_metrics(
    cluster: ClusterInfo, queues: list[QueueInfo], omitted_count: int
) -> Iterator[Metric]:
    label_names = ["partition", "queue"]
    family = GaugeMetricFamily("clew_queue_applications", "Live applications.", labels=label_names)
    for queue in queues:
        family.add_metric([queue.partition, queue.path], queue.applications)
    yield family
    for name, help in _QUEUE_GAUGE_HELP.items():
        family = GaugeMetricFamily(f"clew_queue_{name}", help, labels=[*label_names, "resource"])
        for queue in queues:
            amounts = getattr(queue, name) or {}
            if name not in ("guaranteed", "max"):
                # A series that falls to zero must be exported as 0 rather than disappear.
                amounts = dict.fromkeys(cluster.partitions[queue.partition].capacity, 0) | amounts
            for resource, amount in amounts.items():
                family.add_metric([queue.partition, queue.path, resource], amount)
        yield family
    yield GaugeMetricFamily(
        "clew_queues_omitted", "Queues counted only in a parent.", omitted_count
    )


class _StaticCollector(list[Metric]):
    """Adapts a list of metric families to the collector interface of `generate_latest`."""

    def collect(self) -> list[Metric]:
        return self


async def render_exposition(families: Iterable[Metric]) -> bytes:
    """Render the Prometheus text format, yielding to the event loop after each large family."""
    texts: list[bytes] = []
    for family in families:
        texts.append(generate_latest(_StaticCollector([family])))
        if len(family.samples) >= MAX_QUEUE_SERIES:
            await asyncio.sleep(0)
    return b"".join(texts)

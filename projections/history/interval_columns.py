"""Columnar storage of usage intervals: owner, node, resources, start time and end time."""

from array import array
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from ...events import event_types
from ...events.clock_steps import ClockStep
from ...events.units import Instant, Resources
from ..resource_vector import ResourceRegistry, ResourceVector
from .codec import decode_compressed, encode

# The values of the `fate` column, which is the end state of an interval's container. An UNALLOCATED
# container ended, or is still pending, without an allocation: its interval has zero length and
# records only its wait time.
ENDED, PREEMPTED, RUNNING, UNALLOCATED = 0, 1, 2, 3
# The value of `wait` in every interval of an attempt except the first.
NO_WAIT = -1
# The value of `latency` if the interval's bounds are event times, not measured by the node.
NOT_MEASURED = -1

COLUMNS = ("start", "end", "wait", "latency", "fate", "owner", "node", "shape")


class UsageIntervals(Struct, gc=False):
    """A table of usage intervals. Its field and column names are part of the stored format.

    An attempt has one interval, or several if its resources, its queue or its node's labels
    changed.

    Each column is an array of 64-bit integers, one per interval. `start`, `end`, `wait` (from
    request to allocation) and `latency` (from allocation to `start`) are in microseconds. `owner`,
    `node` and `shape` are indexes into `owners`, `nodes` and `shapes` (the resource requirements).
    """

    columns: dict[str, bytes]
    shapes: list[Resources]
    # For each dimension, a list with one value per owner or node. Each is decoded on demand.
    owners: dict[str, Raw]
    nodes: dict[str, Raw]
    # The number of owners and of nodes, under the keys "owner" and "node".
    sizes: dict[str, int]

    def get_column(self, name: str) -> memoryview:
        return memoryview(self.columns[name]).cast("q")

    def get_dimension(self, name: str) -> tuple[list[Any], memoryview] | None:
        """Return the values of dimension `name` and each interval's index into them.

        The names are `application`, `user`, `groups`, `queue`, `partition`, `tag:K`, `node` and
        `label:K`. A value is None where the tag or label is missing. The result is None if no
        interval has the dimension.
        """
        for table, column in ((self.owners, "owner"), (self.nodes, "node")):
            if name in table:
                values = msgspec.msgpack.decode(table[name])
                if isinstance(values, dict):
                    values = [values.get(index) for index in range(self.sizes[column])]
                return values, self.get_column(column)
        return None


_intervals_decoder = msgspec.msgpack.Decoder(UsageIntervals)


def decode_intervals(body: bytes) -> UsageIntervals:
    return decode_compressed(body, _intervals_decoder)


def correct_intervals(
    intervals: UsageIntervals, later_steps: Sequence[ClockStep]
) -> UsageIntervals:
    """Return `intervals` with the clock steps `later_steps` applied to their times."""
    if not later_steps:
        return intervals
    from .interval_correction import shift_columns

    return replace(
        intervals, columns=intervals.columns | shift_columns(intervals.columns, later_steps)
    )


def get_time_range(intervals: UsageIntervals) -> tuple[Instant, Instant]:
    """Return the earliest start and the latest end of `intervals`."""
    return min(intervals.get_column("start"), default=0), max(
        intervals.get_column("end"), default=0
    )


class UsageIntervalsBuilder:
    """Collects rows, and assigns indexes to their owners, nodes and resource requirements."""

    def __init__(self) -> None:
        # The `COLUMNS` of each interval, in row-major order.
        self.rows = array("q")
        self._owner_indexes: dict[tuple[str, str], int] = {}
        self._specs: list[event_types.ApplicationSubmitted] = []
        # The latest index of each node. A node gets a new index whenever its labels change.
        self._node_indexes: dict[str, int] = {}
        self._nodes: list[str] = []
        self._labels: list[dict[str, str]] = []
        self._requirement_indexes: dict[ResourceVector, int] = {}

    def index_owner(self, spec: event_types.ApplicationSubmitted, queue: str) -> int:
        index = self._owner_indexes.setdefault((spec.application, queue), len(self._specs))
        if index == len(self._specs):
            self._specs.append(spec)
        return index

    def index_node(self, node: str, labels: dict[str, str]) -> int:
        index = self._node_indexes.get(node)
        if index is None or self._labels[index] != labels:
            index = self._node_indexes[node] = len(self._nodes)
            self._nodes.append(node)
            self._labels.append(labels)
        return index

    def index_requirement(self, vector: ResourceVector) -> int:
        return self._requirement_indexes.setdefault(vector, len(self._requirement_indexes))

    def build_intervals(self, resource_registry: ResourceRegistry) -> UsageIntervals:
        specs, width = self._specs, len(COLUMNS)
        owners = {
            "application": [spec.application for spec in specs],
            "user": [spec.user for spec in specs],
            "groups": [spec.groups for spec in specs],
            "partition": [spec.partition for spec in specs],
            "queue": [queue for _, queue in self._owner_indexes],
            **_group_by_name("tag", [spec.tags for spec in specs]),
        }
        nodes = {"node": self._nodes, **_group_by_name("label", self._labels)}
        return UsageIntervals(
            {name: self.rows[index::width].tobytes() for index, name in enumerate(COLUMNS)},
            [resource_registry.to_resources(vector) for vector in self._requirement_indexes],
            {name: Raw(encode(values)) for name, values in owners.items()},
            {name: Raw(encode(values)) for name, values in nodes.items()},
            {"owner": len(specs), "node": len(self._nodes)},
        )


def _group_by_name(prefix: str, maps: list[dict[str, str]]) -> dict[str, dict[int, str]]:
    """Transpose `maps` into one column per key: sparse, since every tag may be unique."""
    columns: dict[str, dict[int, str]] = {}
    for index, entries in enumerate(maps):
        for name, value in entries.items():
            columns.setdefault(name, {})[index] = value
    return {f"{prefix}:{name}": values for name, values in columns.items()}

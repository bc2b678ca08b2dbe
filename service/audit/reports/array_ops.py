"""NumPy views of history's usage intervals, with filtering and group-by operations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....projections.history.interval_columns import UsageIntervals
from ..event_search import normalize_queue_path
from ..query_context import is_in_subtree

Column = NDArray[np.int64]
Mask = NDArray[np.bool_]


def get_column(intervals: UsageIntervals, name: str) -> Column:
    return np.frombuffer(intervals.columns[name], np.int64)


def map_dimension(
    intervals: UsageIntervals, dimension: str, encode: Callable[[Any], int]
) -> Column:
    """Return `encode(value)` for each interval's value in `dimension`, which may be None."""
    dimension_data = intervals.get_dimension(dimension)
    if dimension_data is None:
        return np.full(len(intervals.get_column("start")), encode(None), np.int64)
    values, indexes = dimension_data
    return np.fromiter(map(encode, values), np.int64, len(values))[np.asarray(indexes)]


def build_filter_mask(
    intervals: UsageIntervals, queue: str | None, user: str | None, application: str | None = None
) -> Mask:
    """Return the mask of the intervals that match every filter that is not None."""
    mask = np.ones(len(intervals.get_column("start")), np.bool_)
    if queue_path := normalize_queue_path(queue):
        mask &= map_dimension(intervals, "queue", lambda path: is_in_subtree(path, queue_path)) > 0
    for dimension, expected in (("user", user), ("application", application)):
        if expected is not None:
            mask &= map_dimension(intervals, dimension, expected.__eq__) > 0
    return mask


def group_rows(columns: Sequence[Column]) -> tuple[list[Column], Column]:
    """Return the sorted distinct rows of the integer `columns`, and each row's group index."""
    groups, count = np.zeros(len(columns[0]), np.int64), 1
    for values in columns:
        min_value = int(values.min())
        width = int(values.max()) - min_value + 1
        groups, count = groups * width + (values - min_value), count * width
        if count > 4 * len(groups):
            distinct, groups = np.unique(groups, return_inverse=True)
            count = len(distinct)
    # Any row of a group can represent it.
    representatives = np.full(count, -1, np.int64)
    representatives[groups] = np.arange(len(groups))
    used = representatives >= 0
    return [values[representatives[used]] for values in columns], (np.cumsum(used) - 1)[groups]


def sum_by_group(columns: Sequence[Column], values: Column) -> tuple[list[Column], Column]:
    """Return the distinct rows of `columns`, and the exact sum of `values` for each."""
    distinct, groups = group_rows(columns)
    sums = np.zeros(len(distinct[0]), np.int64)
    np.add.at(sums, groups, values)
    return distinct, sums

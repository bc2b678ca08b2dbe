"""Applies clock steps to usage intervals. It is imported lazily, because NumPy is slow to load."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...events.clock_steps import ClockStep
from .interval_columns import COLUMNS, NO_WAIT, NOT_MEASURED

_Column = NDArray[np.int64]

_TIME_COLUMNS = ("start", "end", "wait", "latency")


def shift_columns(stored: Mapping[str, bytes], steps: Sequence[ClockStep]) -> dict[str, bytes]:
    """Return the time columns of `stored` with `steps` applied."""
    columns = {name: np.frombuffer(stored[name], np.int64).copy() for name in _TIME_COLUMNS}
    for step in steps:
        _apply_step(columns, step)
    return {name: column.tobytes() for name, column in columns.items()}


def shift_rows(rows: memoryview, step: ClockStep) -> None:
    """Apply `step` in place to `rows`, which has each interval's `COLUMNS` in row-major order."""
    table = np.frombuffer(rows, np.int64).reshape(-1, len(COLUMNS))
    _apply_step(dict(zip(COLUMNS, table.T, strict=True)), step)


def _apply_step(columns: Mapping[str, _Column], step: ClockStep) -> None:
    start, end, wait, latency = (columns[name] for name in _TIME_COLUMNS)
    outage_start = step.outage_start
    if outage_start is None:
        start += step.offset
        end += step.offset
        return

    def shift_instants(instants: _Column) -> _Column:
        return instants + step.offset * (instants > outage_start)

    is_measured = latency != NOT_MEASURED
    allocated_at = start - np.maximum(latency, 0)
    requested_at, allocated_at = shift_instants(allocated_at - wait), shift_instants(allocated_at)
    shifted_end = shift_instants(end)
    # A duration that a node measured never included the error in the outage's length.
    start[:] = np.where(is_measured, start + shifted_end - end, shift_instants(start))
    end[:] = np.maximum(start, shifted_end)
    wait[:] = np.where(wait == NO_WAIT, NO_WAIT, np.maximum(allocated_at - requested_at, 0))
    latency[:] = np.where(is_measured, np.maximum(start - allocated_at, 0), NOT_MEASURED)

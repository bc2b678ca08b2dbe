"""The default memory of a command that requests none."""

from collections.abc import Iterable

from ...events.units import Resources

_MEBIBYTE = 2**20


def compute_default_memory(cpu: float, capacities: Iterable[Resources]) -> int:
    """Return the memory in bytes for `cpu` cores, at the lowest memory-per-core ratio of any node.

    `capacities` are those of the nodes that run commands. The result is 0 if none has `cpu` cores.
    """
    shares = [
        capacity.get("memory", 0) * cpu / capacity["cpu"]
        for capacity in capacities
        if capacity.get("cpu", 0) >= cpu > 0
    ]
    return int(min(shares, default=0)) // _MEBIBYTE * _MEBIBYTE

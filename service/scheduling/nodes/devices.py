"""Chooses a container's GPUs: one device for a fraction, and whole devices for anything more."""

from collections.abc import Sequence

from ....projections.resource_vector import MILLI_PER_DEVICE
from ....projections.state.nodes import Node


def get_largest_fit(available: list[int]) -> int:
    """Return the most GPU that one container could get, given what each device has `available`."""
    return available.count(MILLI_PER_DEVICE) * MILLI_PER_DEVICE or max(available, default=0)


def choose_devices(available: list[int], gpu: int) -> tuple[int, ...]:
    """Return device indexes. A fraction takes the fullest that fits, to keep others whole."""
    if gpu < MILLI_PER_DEVICE:
        return (available.index(min(free for free in available if free >= gpu)),)
    idle_devices = [index for index, free in enumerate(available) if free == MILLI_PER_DEVICE]
    return tuple(idle_devices[: gpu // MILLI_PER_DEVICE])


def choose_devices_for_running(
    node: Node, gpu: int, device_usage: Sequence[int]
) -> tuple[int, ...]:
    """Return device indexes for work that already runs: the least used ones, if it does not fit."""
    if not gpu:
        return ()
    available = node.get_device_availability(device_usage)
    if gpu <= get_largest_fit(available) and (gpu < MILLI_PER_DEVICE or not gpu % MILLI_PER_DEVICE):
        return choose_devices(available, gpu)
    least_used = sorted(
        range(len(available)), key=lambda index: (-available[index], device_usage[index])
    )
    return tuple(sorted(least_used[: -(-gpu // MILLI_PER_DEVICE)]))

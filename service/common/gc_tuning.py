"""The settings of Python's cyclic garbage collector, for each kind of process.

Every command imports this module, so it imports nothing that is slow to load.
"""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import Task, TimerHandle

    from ..engine.state_reader import StateReader

# Discarded indexes are reference cycles, which the service's thresholds rarely collect. So it also
# collects periodically. The interval grows by one second per `_LIVE_OBJECTS_PER_SECOND` containers,
# applications and nodes.
_MIN_COLLECTION_INTERVAL = 30
_LIVE_OBJECTS_PER_SECOND = 2500
# Seconds that a query worker must be idle before it collects.
_IDLE_COLLECTION_DELAY = 10


class GcProfile(Enum):
    """Each value is the arguments of `gc.set_threshold`."""

    # Modules and pages of replies are many objects with few cycles.
    COMMAND = (20_000,)
    # Live state is many long-lived objects, and traversing them again frees nothing.
    SERVICE = (10_000, 10, 100)
    # Cached Kubernetes objects are long-lived and have no cycles.
    KUBERNETES = (10_000,)
    # Replaying events allocates many objects with few cycles.
    REPLAY = (100_000,)
    # A past state is one large cycle, slow to traverse. It is collected when the worker is idle,
    # or once several large ones have been dropped.
    QUERY_WORKER = (500_000, 0, 0)


def configure_gc(profile: GcProfile, *, freeze: bool = False) -> None:
    """Enable collection with `profile`. `freeze` exempts all objects that exist now."""
    if freeze:
        gc.freeze()
    gc.set_threshold(*profile.value)
    gc.enable()


def freeze_objects() -> None:
    """Exempt all objects that exist now from collection, without changing the thresholds."""
    gc.freeze()


@contextmanager
def use_gc_profile(profile: GcProfile) -> Iterator[None]:
    """Use the thresholds of `profile` inside the block."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(*profile.value)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable collection inside the block, where it would take as long as the allocations."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def allocate_long_lived() -> Iterator[None]:
    """Move the objects that the block creates to the oldest generation, without traversing them.

    This has an effect only under `GcProfile.SERVICE`, where `collect_periodically` frees any cycles
    among them. It also ends the exemption of frozen objects.
    """
    if gc.get_threshold() != GcProfile.SERVICE.value:
        yield
        return
    with suspend_gc():
        try:
            yield
        finally:
            # Each call moves whole generations, in constant time.
            gc.freeze()
            gc.unfreeze()
            # Freezing resets the counts, from which `collect_periodically` detects activity.
            gc.collect(1)


def schedule_idle_collection() -> "TimerHandle":
    """Schedule a full collection. Cancel the returned timer when more work arrives."""
    import asyncio

    return asyncio.get_running_loop().call_later(_IDLE_COLLECTION_DELAY, gc.collect)


async def collect_periodically(until_done: "Task[None]", engine: "StateReader") -> None:
    """Run a full collection periodically, until the task `until_done` is done."""
    import asyncio

    collected_at = time.monotonic()
    while not until_done.done():
        # The state may have grown during the wait.
        if (delay := collected_at + _compute_interval(engine) - time.monotonic()) > 0:
            await asyncio.wait([until_done], timeout=min(delay, _MIN_COLLECTION_INTERVAL))
            continue
        if any(gc.get_count()[1:]):
            gc.collect()
        collected_at = time.monotonic()


def _compute_interval(engine: "StateReader") -> float:
    cluster = engine.cluster
    live_count = len(cluster.containers) + len(cluster.applications) + len(cluster.nodes)
    return _MIN_COLLECTION_INTERVAL + live_count / _LIVE_OBJECTS_PER_SECOND

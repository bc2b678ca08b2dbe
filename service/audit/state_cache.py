"""Caches the last rebuilt cluster state, and advances it incrementally to nearby positions."""

import asyncio

from ...events.clock_steps import get_later_steps
from ...projections.history.filters import HistoryFilter
from ...projections.reducers.dispatch import apply_record
from ...projections.state.cluster import Cluster
from ..storage.query_store import QueryStore
from .query_context import iter_matching_records

# Finished work accumulates in an advanced state, so it is rebuilt after this many events.
_MAX_INCREMENTAL_EVENTS = 50_000
# An evicted state is freed after this delay, so that no response waits for the deallocation.
_DISPOSE_DELAY_SECONDS = 0.3


async def get_cached_state(store: QueryStore, position: int) -> Cluster:
    """Return the cluster state at `position`.

    The caller must not modify it. It is valid until the next call with the same `store`.
    """
    cluster, origin = store.cached_state or (None, 0)
    store.cached_state = None
    steps = await store.load_clock_steps()
    # A cached state from before the last clock step would differ from a fresh replay.
    has_last_step = cluster and not get_later_steps(steps, cluster.position)
    if (
        cluster
        and has_last_step
        and cluster.position <= position <= origin + _MAX_INCREMENTAL_EVENTS
    ):
        async for record in iter_matching_records(
            store, HistoryFilter(until=position + 1), cluster.position
        ):
            apply_record(cluster, record)
        cluster.resolve_quotas()
    else:
        dropped, cluster, origin = cluster, await store.load_state_at(position), position
        if dropped:
            asyncio.get_running_loop().call_later(
                _DISPOSE_DELAY_SECONDS, dropped.break_reference_cycles
            )
    store.cached_state = cluster, origin
    return cluster

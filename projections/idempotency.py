"""The retention time of the response to a write with an idempotency key."""

from ..events.units import SECOND, Instant
from .state.cluster import Cluster

IDEMPOTENCY_TTL = 24 * 3600 * SECOND


def get_idempotency_time(cluster: Cluster, at: Instant) -> Instant:
    """Return `at` minus all clock steps so far.

    History expires idempotency records by this time.
    """
    return at - cluster.clock.total_offset

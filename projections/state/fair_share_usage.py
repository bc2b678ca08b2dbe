"""A user's exponentially decayed resource usage, which the `fair-share` policy sorts by."""

import math

from msgspec import Struct

from ...events.units import SECOND, Instant
from ..resource_vector import ResourceVector, unpack_vector

# After this many half-lives, less than a millionth of a user's usage is left.
_EXPIRY_HALF_LIVES = 20


class DecayedUsage(Struct, array_like=True, gc=False):
    updated_at: Instant = 0
    # By resource index: thousandths times seconds up to `updated_at`, halved every half-life.
    values: list[float] = []

    def compute_at(self, now: Instant, allocated: ResourceVector, halflife: float) -> list[float]:
        """Return the usage at `now`, given that `allocated` was constant since `updated_at`."""
        rates = unpack_vector(allocated)
        rates += [0] * (len(self.values) - len(rates))
        past = self.values + [0.0] * (len(rates) - len(self.values))
        mean_lifetime = halflife / math.log(2)
        decayed_fraction = -math.expm1((self.updated_at - now) / SECOND / mean_lifetime)
        return [
            old + (rate * mean_lifetime - old) * decayed_fraction
            for old, rate in zip(past, rates, strict=True)
        ]

    def is_expired(self, now: Instant, halflife: float) -> bool:
        """Return whether it is negligible at `now`, given no allocation since `updated_at`."""
        return now - self.updated_at >= _EXPIRY_HALF_LIVES * halflife * SECOND

    def advance_to(self, now: Instant, allocated: ResourceVector, halflife: float) -> None:
        if now != self.updated_at:
            self.values = self.compute_at(now, allocated, halflife)
            self.updated_at = now

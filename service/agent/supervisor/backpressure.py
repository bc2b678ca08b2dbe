"""Tracks attached readers' offsets, so that unread output is never dropped."""

import math

from .messages import READER_TIMEOUT

# Seconds that a new container's output waits for its first reader.
_ATTACH_TIMEOUT = 5.0
# The lease timeout while the agent is disconnected, when no reader can renew_lease its lease.
_DISCONNECTED_TIMEOUT = 600.0


class ReaderLeases:
    """The leases of one container's attached readers."""

    def __init__(self, now: float) -> None:
        self._attach_deadline = now + _ATTACH_TIMEOUT
        # By reader: its offset, and when its lease expires.
        self._leases: dict[str, tuple[int, float]] = {}

    def renew_lease(self, reader: str, offset: int, now: float) -> None:
        self._attach_deadline = 0
        self._remove_expired(now)
        self._leases[reader] = offset, now + READER_TIMEOUT

    def renew_all(self, now: float, *, is_connected: bool) -> None:
        """Restart the timeouts, because the agent has just connected or disconnected."""
        self._remove_expired(now)
        deadline = now + (READER_TIMEOUT if is_connected else _DISCONNECTED_TIMEOUT)
        self._leases = {reader: (offset, deadline) for reader, (offset, _) in self._leases.items()}

    def get_unread_offset(self, now: float) -> float:
        """Return the lowest offset that a reader still needs, or infinity if none is attached."""
        if now < self._attach_deadline:
            return 0
        offsets = (offset for offset, deadline in self._leases.values() if now < deadline)
        return min(offsets, default=math.inf)

    def _remove_expired(self, now: float) -> None:
        self._leases = {reader: lease for reader, lease in self._leases.items() if now < lease[1]}

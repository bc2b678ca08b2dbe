"""A single deadline that wakes the scheduler."""

from ...events.units import Instant
from .timers import TimerRegistry, Timers


class WakeTimer:
    """At most one deadline in `registry`. Its owner must replace it once it is due."""

    def __init__(self, registry: TimerRegistry) -> None:
        self._timers: Timers[None] = registry.create_timers()
        self.deadline: Instant | None = None

    def set_deadline(self, deadline: Instant | None) -> None:
        """Replace the deadline, or cancel it if `deadline` is None."""
        if deadline == self.deadline:
            return
        self.deadline = deadline
        if deadline is None:
            self._timers.cancel(None)
        else:
            self._timers.set_timer(None, deadline, 0)

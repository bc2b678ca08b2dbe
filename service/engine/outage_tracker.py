"""Measures the time during which a running service could not serve its nodes and clients."""

from ...events.units import SECOND
from .clock import Clock
from .command_processor import CommandProcessor

# An idle engine wakes at this interval, so a gap above `_STALL_THRESHOLD` indicates a stall.
TICK_SECONDS = 0.25
_STALL_THRESHOLD = 3 * SECOND // 4


class OutageTracker:
    """Tracks stalls of the process and failing commits, so that neither causes a timeout."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # The microseconds of stall for which deadlines have not yet been extended.
        self.stall_duration = 0
        # The uptime of the last tick, or None if stall detection has not started.
        self._ticked_at: int | None = None
        # The uptime of the first failure since the last successful commit.
        self._failed_at: int | None = None

    def start_stall_detection(self) -> None:
        self._ticked_at = self._clock.read_uptime()

    def record_tick(self) -> None:
        """Count the time since the previous tick as a stall if it exceeds the threshold."""
        if self._ticked_at is not None:
            previous, self._ticked_at = self._ticked_at, self._clock.read_uptime()
            if (gap := self._ticked_at - previous) > _STALL_THRESHOLD:
                self.stall_duration += gap

    def record_failure(self) -> None:
        if self._failed_at is None:
            self._failed_at = self._clock.read_uptime()

    def record_commit(self) -> None:
        self._failed_at = None

    def extend_deadlines(self, processor: CommandProcessor) -> None:
        """Extend the heartbeat, lease and gang deadlines that a stall or a failure affected."""
        self.record_tick()
        duration, self.stall_duration = self.stall_duration, 0
        if duration:
            processor.heartbeat_monitor.extend_deadlines_after_stall(
                processor.cluster, processor.emitter.now, duration
            )
        if self._failed_at is not None:
            duration = max(duration, self._clock.read_uptime() - self._failed_at)
        if duration:
            processor.extend_deadlines_after_outage(duration)

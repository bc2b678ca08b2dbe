"""The engine's only source of time: elapsed time, kept in agreement with the wall clock."""

import logging
import time
from abc import ABC, abstractmethod
from datetime import timedelta

from ...events import event_types
from ...events.units import SECOND, Instant, format_rfc3339
from ...projections.state.cluster import Cluster
from .clock_source import UptimeReader, read_boot_id
from .clock_steps import STEP_THRESHOLD, create_step, detect_step_at_start

logger = logging.getLogger("clew.clock")

# A difference below `STEP_THRESHOLD` is removed at one part in this many: 500 ppm, as by ntpd.
_SLEW_DIVISOR = 2000
# Readings of the two clocks that are further apart than this are not compared.
_MAX_READ_INTERVAL = SECOND // 10
_MIN_REPORTED_OUTAGE = 3600 * SECOND


class Clock(ABC):
    """`now` reads the wall clock until `start`.

    Then it follows uptime, and jumps only on a step.
    """

    def __init__(self, boot_id: str | None) -> None:
        self.boot_id = boot_id
        # `now` minus uptime.
        self._boot_time: Instant | None = None
        self._min_now: Instant = 0
        self._slewed_uptime = 0
        # The sum of the offsets of the steps that `now` includes.
        self._total_offset = 0
        self._is_outage_measured = False

    @abstractmethod
    def read_uptime(self) -> int:
        """Return the microseconds since boot, including any time suspended."""

    @abstractmethod
    def read_wall_clock(self) -> Instant: ...

    def now(self) -> Instant:
        if self._boot_time is None:
            return self.read_wall_clock()
        return max(self._min_now, self._boot_time + self.read_uptime())

    def start(self, cluster: Cluster) -> event_types.ClockStepped | None:
        """Set the time from the wall clock. Return the step since the last event, if any."""
        wall_time, uptime = self.read_wall_clock(), self.read_uptime()
        step, self._is_outage_measured = detect_step_at_start(
            cluster, wall_time, self.boot_id, uptime
        )
        offset = step.offset if step else 0
        self._min_now = max(wall_time, cluster.last_event_at + offset)
        self._boot_time, self._slewed_uptime = self._min_now - uptime, uptime
        self._total_offset = cluster.clock.total_offset + offset
        if step:
            _log_step(step)
        elif cluster.position and not self._is_outage_measured:
            _log_unmeasured_outage(cluster.last_event_at, wall_time)
        return step

    def synchronize_with_state(self, cluster: Cluster) -> None:
        """Undo any step that `cluster`, recovered after a failed commit, does not have."""
        self._apply_offset(cluster.clock.total_offset - self._total_offset)
        self._min_now = max(self._min_now, cluster.last_event_at)

    def create_start_event(self, incarnation: str, version: str) -> event_types.ServiceStarted:
        return event_types.ServiceStarted(
            incarnation,
            version,
            boot_id=self.boot_id,
            uptime=None if self.boot_id is None else self.read_uptime(),
            is_outage_measured=self._is_outage_measured,
        )

    def has_step(self) -> bool:
        """Return whether the wall clock has stepped. A smaller difference is slewed instead."""
        return self._measure_step() != 0

    def consume_step(self, cluster: Cluster) -> event_types.ClockStepped | None:
        """Apply a step of the wall clock, if any. The caller must emit the returned event."""
        offset = self._measure_step()
        if not offset:
            return None
        step = create_step(cluster.clock, offset, self.now())
        self._apply_offset(step.offset)
        _log_step(step)
        return step

    def _apply_offset(self, offset: int) -> None:
        if self._boot_time is not None:
            self._boot_time += offset
        self._min_now += offset
        self._total_offset += offset

    def _measure_step(self) -> int:
        """Return the offset of a step, or 0 after slewing towards the wall clock."""
        if self._boot_time is None:
            return 0
        uptime, wall_time = self.read_uptime(), self.read_wall_clock()
        if self.read_uptime() - uptime > _MAX_READ_INTERVAL:
            return 0
        difference = wall_time - (self._boot_time + uptime)
        if abs(difference) > STEP_THRESHOLD:
            return difference
        # Elapsed time is counted in whole intervals, so that rounding loses none of it.
        if uptime - self._slewed_uptime >= SECOND:
            max_slew = (uptime - self._slewed_uptime) // _SLEW_DIVISOR
            self._min_now, self._slewed_uptime = self.now(), uptime
            self._boot_time += max(-max_slew, min(difference, max_slew))
        return 0


class SystemClock(Clock):
    """The host's clocks."""

    def __init__(self) -> None:
        super().__init__(read_boot_id())
        self._uptime_reader = UptimeReader()

    def read_uptime(self) -> int:
        return self._uptime_reader.read_uptime()

    def read_wall_clock(self) -> Instant:
        return time.time_ns() // 1000


class VirtualClock(Clock):
    """A clock that advances only on request. Without a `boot_id`, no outage can be measured."""

    def __init__(self, start: Instant, boot_id: str | None = None) -> None:
        super().__init__(boot_id)
        self._uptime = 0
        self._wall_time = start

    def read_uptime(self) -> int:
        return self._uptime

    def read_wall_clock(self) -> Instant:
        return self._wall_time

    def advance_by(self, microseconds: int) -> None:
        self._uptime += microseconds
        self._wall_time += microseconds

    def advance_to(self, instant: Instant) -> None:
        """Advance until `now` is at least `instant`."""
        while (remaining := instant - self.now()) > 0:
            self.advance_by(remaining)

    def step_wall_clock(self, offset: int) -> None:
        self._wall_time += offset

    def simulate_reboot(self, boot_id: str | None) -> None:
        """Reset the uptime. Call it only while no engine is running."""
        self.boot_id, self._uptime, self._boot_time = boot_id, 0, None


def _log_step(step: event_types.ClockStepped) -> None:
    logger.warning(
        "the wall clock stepped %s by %s: timestamps from position %d on are corrected by that "
        "offset, and deadlines, token expiries and usage follow elapsed time",
        "forward" if step.offset > 0 else "back",
        timedelta(seconds=round(abs(step.offset) / SECOND)),
        max(step.since, 1),
    )


def _log_unmeasured_outage(last_event_at: Instant, wall_time: Instant) -> None:
    if wall_time - last_event_at >= _MIN_REPORTED_OUTAGE:
        logger.warning(
            "the wall clock reads %s, which is %s after the last event (%s). The host's uptime "
            "cannot confirm that, so it is treated as an outage. If the clock is wrong, set it: "
            "timestamps, usage and token expiries are then corrected",
            format_rfc3339(wall_time),
            timedelta(seconds=(wall_time - last_event_at) // SECOND),
            format_rfc3339(last_event_at),
        )

"""Distinguishes a wall clock step from an outage, and decides which timestamps it corrects."""

from ...events import event_types
from ...events.units import SECOND, Instant
from ...projections.reducers.clock import STEP_THRESHOLD, ClockState, Outage
from ...projections.state.cluster import Cluster

# Uptime and the log's time may diverge by one part in this many (100 ppm) through slewing.
_DRIFT_DIVISOR = 10_000
# A step this soon after an unmeasured outage is assumed to correct the clock that measured it.
_RECENT_OUTAGE_AGE = 24 * 3600 * SECOND
# The assumed maximum duration of a reboot or a failover.
_RESTART_DURATION = 300 * SECOND


def detect_step_at_start(
    cluster: Cluster, wall_time: Instant, boot_id: str | None, uptime: int
) -> tuple[event_types.ClockStepped | None, bool]:
    """Return the step since the last event, if any, and whether uptime measured the outage."""
    if not cluster.position:
        return None, False
    state, outage_length = cluster.clock, wall_time - cluster.last_event_at
    offset = _measure_offset(cluster, wall_time, boot_id, uptime)
    if offset is not None:
        return (create_step(state, offset, wall_time - offset) if offset else None), True
    if outage_length < -STEP_THRESHOLD:
        return create_step(state, outage_length, cluster.last_event_at), False
    # The previous start found the clock behind the log, and this one finds it as far ahead.
    lag = -state.unmeasured_offset
    if 0 < lag <= outage_length <= 2 * lag + _RESTART_DURATION:
        return event_types.ClockStepped(lag), False
    return None, False


def _measure_offset(
    cluster: Cluster, wall_time: Instant, boot_id: str | None, uptime: int
) -> int | None:
    """Return the step that uptime shows, 0 for none, or None if uptime is not comparable."""
    state = cluster.clock
    if boot_id is None or boot_id != state.boot_id:
        return None
    elapsed = uptime - state.start_uptime
    tolerance = STEP_THRESHOLD + abs(elapsed) // _DRIFT_DIVISOR
    expected_time = state.started_at + elapsed
    if expected_time < cluster.last_event_at - tolerance:
        # A container has its host's boot id, but may have an uptime of its own.
        return None
    offset = wall_time - max(expected_time, cluster.last_event_at)
    is_step = abs(offset) > tolerance or wall_time < cluster.last_event_at - STEP_THRESHOLD
    return offset if is_step else 0


def create_step(state: ClockState, offset: int, now: Instant) -> event_types.ClockStepped:
    """Return the event for a step of `offset` that is detected at `now`, before the step."""
    outage = _find_mismeasured_outage(state, offset, now)
    if outage is None:
        return event_types.ClockStepped(offset)
    # The outage cannot become negative. Slewing removes the remainder.
    return event_types.ClockStepped(max(offset, -outage.length), outage.position, outage.start)


def _find_mismeasured_outage(state: ClockState, offset: int, now: Instant) -> Outage | None:
    """Return the outage after which the clock was wrong by `offset`, if there is a likely one."""
    previous = state.last_step
    if previous and not previous.since and abs(previous.offset + offset) <= abs(offset) // 10:
        # It reverts the previous step, which corrected every timestamp.
        return None
    for outage in reversed(state.outages):
        is_recent = now - outage.end <= _RECENT_OUTAGE_AGE
        is_mostly_error = -offset >= outage.length // 2
        if abs(offset) <= outage.length + STEP_THRESHOLD // 2 and (is_recent or is_mostly_error):
            return outage
    return None

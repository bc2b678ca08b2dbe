"""Lists each finished application or container once, as last corrected, by actual end time."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ...events.clock_steps import ClockStep
from ...events.units import Instant
from ..summaries import ContainerSummary
from .event_blocks import Summary
from .filters import MAX_REPORT_DELAY, HistoryFilter
from .inverted_index import build_key_groups
from .pending_reasons import find_container_entries
from .reader import HistoryReader


class EndPeriod(Struct, frozen=True):
    """Bounds on the end time and on the end event's position. Upper bounds are exclusive."""

    since: Instant | None = None
    until: Instant | None = None
    since_position: int = 1
    until_position: int | None = None

    def __contains__(self, instant: Instant) -> bool:
        is_early = self.since is not None and instant < self.since
        return not is_early and (self.until is None or instant < self.until)


ALL_TIME = EndPeriod()


class FinishedSearch:
    """One paginated query for the finished work that matches a filter and a period."""

    def __init__(
        self,
        history: HistoryReader,
        head: int,
        steps: Sequence[ClockStep],
        event_filter: HistoryFilter,
        period: EndPeriod,
    ) -> None:
        self._history, self._head, self._steps = history, head, steps
        self._filter, self._period = event_filter, period

    async def find_page(
        self, end: int, limit: int, max_bytes: int
    ) -> tuple[list[Summary], int | None]:
        """Return the summaries before position `end`, newest first, and the next page's `end`."""
        period, history = self._period, self._history
        first = max(period.since_position, await self._find_first_position(period.since, 1))
        end = end if period.until_position is None else min(end, period.until_position)
        late_time = None if period.until is None else period.until + MAX_REPORT_DELAY
        first_late = await self._find_first_position(late_time, end)
        items: list[Summary] = []
        while True:
            count = limit - len(items)
            positions = await self._find_positions(first, first_late, end, count + 1)
            is_applications = self._filter.finished == "applications"
            summaries = await history.read_summaries(
                positions[:count], is_applications, self._steps, max_bytes
            )
            items += await self._select_current(positions, summaries)
            if len(summaries) == len(positions):
                return items, None
            end = positions[len(summaries) - 1]
            if len(items) == limit or (items and len(summaries) < count):
                return items, end

    async def _find_first_position(self, at: Instant | None, default: int) -> int:
        if at is None:
            return default
        return await self._history.find_position_at(at - 1, self._head, self._steps) + 1

    async def _find_positions(self, first: int, first_late: int, end: int, limit: int) -> list[int]:
        """Return up to `limit` matching positions in [`first`, `end`), in descending order.

        From `first_late` on, only a late report can have an end time within the period.
        """
        boundary = max(first, min(first_late, end))
        positions: list[int] = []
        for event_filter, position_range in (
            (replace(self._filter, is_late=True), range(end - 1, boundary - 1, -1)),
            (self._filter, range(boundary - 1, first - 1, -1)),
        ):
            if event_filter.container is not None:
                positions += [
                    p
                    for p, _ in await find_container_entries(
                        self._history, event_filter, position_range
                    )
                ]
            elif len(positions) < limit:
                positions += await self._history.find_positions(
                    build_key_groups(event_filter, None), position_range, limit
                )
        return positions[:limit]

    async def _select_current(
        self, positions: list[int], summaries: list[Summary]
    ) -> list[Summary]:
        """Drop the summaries that are outside the period, or superseded by a correction."""
        correctable_ids = [summary.id for summary in summaries if _is_correctable(summary)]
        end_positions = (
            await self._history.find_end_positions(correctable_ids) if correctable_ids else {}
        )
        return [
            summary
            for position, summary in zip(positions, summaries, strict=False)
            if not position < end_positions.get(summary.id, 0) <= self._head
            and (summary.ended_at or 0) in self._period
        ]


def _is_correctable(summary: Summary) -> bool:
    if isinstance(summary, ContainerSummary):
        return summary.state == "lost"
    return summary.state != "succeeded" or summary.unsuccessful > 0

"""The clock steps of a log, which every query needs in order to correct timestamps."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from ...events import event_types
from ...events.clock_steps import ClockStep, extract_steps
from ...events.log import LogReader, StoreError
from ...events.public_events import TYPE_NAMES
from ...events.records import CorruptLogError
from ...projections.history.reader import HistoryReader
from ...projections.state.cluster import Cluster
from .history_manager import CORRUPTION_ERRORS

_TYPE_NAME = TYPE_NAMES[event_types.ClockStepped]
_COMMITS_PER_READ = 256


class ClockStepCache:
    """Scans each position once: in history's index, or in the log if it is not yet projected."""

    def __init__(
        self,
        log: LogReader,
        history: HistoryReader,
        get_history_position: Callable[[], Awaitable[int]],
    ) -> None:
        self._log, self._history = log, history
        self._get_history_position = get_history_position
        self._steps: list[ClockStep] = []
        self._searched_position = 0

    def get_steps_if_current(self, live: Cluster) -> Sequence[ClockStep] | None:
        """Return the steps up to `live.position`, or None if one has yet to be loaded."""
        last_step = self._steps[-1] if self._steps else None
        return self._steps if live.clock.last_step == last_step else None

    async def load_steps(self, head: int) -> Sequence[ClockStep]:
        """Return the steps up to position `head`, in order."""
        steps, position = self._steps, self._searched_position
        if position < head:
            with suppress(*CORRUPTION_ERRORS, StoreError):
                indexed_position = min(head, await self._get_history_position())
                steps = steps + await self._history.find_clock_steps(position, indexed_position)
                position = max(position, indexed_position)
            log_steps, position = await self._search_log(position, head)
            steps = steps + log_steps
            if position > self._searched_position:
                self._steps, self._searched_position = steps, position
        return [step for step in steps if step.position <= head]

    async def _search_log(self, after: int, last: int) -> tuple[list[ClockStep], int]:
        """Return the steps after position `after`, and the last position that was scanned."""
        steps: list[ClockStep] = []
        # The events before a corrupt commit remain readable.
        with suppress(CorruptLogError):
            while after < last and (
                commits := await self._log.read_commits(after, _COMMITS_PER_READ)
            ):
                for commit in commits:
                    if _TYPE_NAME.encode() in commit.body:
                        steps += extract_steps(commit.decode_records(after))
                    after = commit.last
        return steps, after

"""The recorded attempts of one container, and the replay commands that refer to it."""

from ...events.units import Resources
from ...projections.state.workloads import ALLOCATED_STATES
from ..engine.commands.applications import CancelWorkload
from ..engine.commands.containers import resize_container
from ..engine.commands.transaction import Command, Transaction
from .workload_runner import AttemptOutcome


class AttemptHistory:
    """The recorded outcomes of one container's attempts, by retry count."""

    def __init__(self) -> None:
        # The retry count of its latest recorded attempt.
        self.retry_count = 0
        # The id of its latest attempt in the replay.
        self.replay_id: str | None = None
        # A correction showed that a lost attempt had completed, so its retry was withdrawn.
        self.is_retry_withdrawn = False
        # By retry count: the outcomes of attempts that ran to their end, and the run times of those
        # that were preempted, lost or stopped with their gang.
        self.outcomes: dict[int, AttemptOutcome] = {}
        self.interrupted_runtimes: dict[int, int] = {}
        self.is_interrupted = False

    def start_attempt(self, retry_count: int) -> None:
        self.retry_count, self.is_interrupted = retry_count, False
        self.outcomes.pop(retry_count, None)

    def get_outcome(self, retry_count: int) -> AttemptOutcome | None:
        """Return how the attempt after `retry_count` retries ends, or None if it keeps running."""
        retry_count = min(retry_count, self.retry_count)
        if outcome := self.outcomes.get(retry_count):
            return outcome
        # An interrupted attempt had not finished, so it needed at least a microsecond more.
        min_runtime = self.interrupted_runtimes.get(retry_count, -1) + 1
        if later_counts := [count for count in self.outcomes if count > retry_count]:
            outcome = self.outcomes[min(later_counts)]
            return outcome._replace(runtime=max(outcome.runtime, min_runtime))
        if self.is_interrupted:
            return AttemptOutcome(max(min_runtime, self.interrupted_runtimes[self.retry_count] + 1))
        return None


class CancelReplayedContainer(Command[None]):
    """Cancels a container that had not started, under its id in the replay."""

    history: AttemptHistory

    def run(self, tx: Transaction) -> None:
        if self.history.replay_id and not self.history.is_retry_withdrawn:
            CancelWorkload(self.history.replay_id).run(tx)


class ResizeReplayedContainer(Command[None]):
    """Resizes a container, if it is also allocated in the replay."""

    history: AttemptHistory
    resources: Resources

    def run(self, tx: Transaction) -> None:
        container = tx.cluster.containers.get(self.history.replay_id or "")
        if container and container.state in ALLOCATED_STATES:
            resize_container(tx, container, self.resources)

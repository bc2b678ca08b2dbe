"""Aging under `fair-share`: a request that has waited `starvation.timeout` precedes other users."""

from collections import Counter

from ....events.units import SECOND, Instant
from ....projections.state.queues import Account
from ....projections.state.workloads import Application, Container, Request

# The most jobs that a user holds by promotion. Without a bound, a backlog older than the timeout
# would turn `fair-share` into `fifo`.
_MAX_PROMOTED_JOBS = 2


def has_timed_out(application: Application, since: float, now: Instant) -> bool:
    """Return whether a wait that began at `since` has reached the `starvation.timeout`."""
    timeout = application.queue.policy.starvation_timeout
    return timeout is not None and now - since >= timeout * SECOND


class AgingIndex:
    """Counts each user's jobs that were reserved or allocated after the timeout."""

    def __init__(self) -> None:
        # A job is a gang, or any other container.
        self.promoted: dict[Container, tuple[Account, object]] = {}
        self._member_counts: dict[Account, Counter[object]] = {}

    def is_starved(self, request: Request, now: Instant) -> bool:
        """Return whether `request` is promoted ahead of the other users of its leaf."""
        application = request.application
        return has_timed_out(application, request.ordering_time, now) and self.has_allowance(
            application
        )

    def has_allowance(self, application: Application) -> bool:
        """Return whether `application` is under `fair-share`, and its user may be promoted."""
        account = application.usage_account
        return (
            account is not None and len(self._member_counts.get(account, ())) < _MAX_PROMOTED_JOBS
        )

    def add_container(self, container: Container, served_at: Instant) -> None:
        """Count a container that was reserved or allocated at `served_at`, if it had timed out."""
        request = container.request
        application, gang = request.application, request.options.gang
        if application.usage_account and has_timed_out(
            application, request.ordering_time, served_at
        ):
            job = (application, gang) if gang else container
            self.promoted[container] = (application.usage_account, job)
            self._member_counts.setdefault(application.usage_account, Counter())[job] += 1

    def remove_container(self, container: Container) -> None:
        if container not in self.promoted:
            return
        account, job = self.promoted.pop(container)
        member_counts = self._member_counts[account]
        member_counts[job] -= 1
        if not member_counts[job]:
            del member_counts[job]
            if not member_counts:
                del self._member_counts[account]

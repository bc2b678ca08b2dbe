"""The interface through which the engine uses the log and its history."""

from collections.abc import Sequence
from typing import Protocol

from ...events.log import Log, StoreError
from ...events.records import Commit, Head
from ...projections.state.cluster import Cluster, IdempotencyEntry
from ...projections.summaries import ApplicationSummary, ContainerSummary

Finished = ApplicationSummary | ContainerSummary | IdempotencyEntry


class HistoryUnavailableError(StoreError):
    """History is being rebuilt or cannot be read. The log is unaffected: retry the lookup."""


class Storage(Protocol):
    @property
    def log(self) -> Log: ...

    @property
    def projected_position(self) -> int:
        """The position up to which history has durably stored finished work."""
        ...

    @property
    def is_rewound(self) -> bool:
        """Whether the recovered log lost commits that it once had. It may have grown since."""
        ...

    async def recover_state(self) -> tuple[Cluster, Head]:
        """Return the state at the log's head: the newest valid snapshot plus the later events.

        Its `finished` has all work that ended after `projected_position`.
        """
        ...

    def select_incarnation(self, cluster: Cluster) -> str:
        """Return the incarnation of `cluster`, or a new one if the log is empty or restored."""
        ...

    async def find_finished(self, keys: Sequence[str]) -> dict[str, Finished]:
        """Return the summaries and idempotency records whose ids or keys are in `keys`.

        Raises `HistoryUnavailableError`, without waiting, while history cannot be read.
        """
        ...

    def on_commit(self, commit: Commit) -> None:
        """Handle `commit`, which has become durable. It must not block."""
        ...

"""Trial allocations: tentative changes to scheduler nodes, which are dropped or committed."""

from typing import Self

from .scheduler_node import SavedUsage, SchedulerNode


class TrialAllocation:
    """A context in which changes to scheduler nodes are tentative. Trials may be nested.

    A node's usage is saved before its first change, and restored on exit unless the trial was
    committed. Searches cache no failure meanwhile, so a dropped trial needs to wake nothing.
    """

    __slots__ = ("_open_trials", "_saved")

    def __init__(self, open_trials: "list[TrialAllocation]") -> None:
        # The partition's open trials, innermost last.
        self._open_trials = open_trials
        self._saved: dict[SchedulerNode, SavedUsage] = {}

    def __enter__(self) -> Self:
        self._open_trials.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open_trials.pop()
        for scheduler_node, usage in self._saved.items():
            scheduler_node.restore_usage(usage)

    def save_node(self, scheduler_node: SchedulerNode) -> None:
        """Call it before each change to `scheduler_node`."""
        if scheduler_node not in self._saved:
            self._saved[scheduler_node] = scheduler_node.save_usage()

    def commit(self) -> None:
        """Pass the changes to the enclosing trial. With none, the caller must emit them."""
        if len(self._open_trials) > 1:
            enclosing = self._open_trials[-2]
            for scheduler_node, usage in self._saved.items():
                enclosing._saved.setdefault(scheduler_node, usage)
        self._saved = {}

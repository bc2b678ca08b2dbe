"""An in-memory implementation of `Log`, for simulations and tests."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter

from .log import FencedError
from .log_reader import Manifest
from .records import Commit, Environment, Head

_get_last_position = attrgetter("last")


class MemoryLog:
    def __init__(self) -> None:
        self._head = Head()
        self._commits: list[Commit] = []
        self._environments: dict[str, Environment] = {}

    def copy_from(self, source: "MemoryLog") -> None:
        """Replace all contents with those of `source`."""
        self._head = source._head
        self._commits = source._commits.copy()
        self._environments = source._environments.copy()

    async def read_head(self) -> Head:
        return self._head

    async def read_commits(self, after: int, limit: int) -> list[Commit]:
        start = bisect_right(self._commits, after, key=_get_last_position)
        return self._commits[start : start + limit]

    async def acquire_epoch(self) -> Head:
        self._head = Head(self._head.epoch + 1, self._head.position, self._head.hash)
        return self._head

    async def append(
        self,
        head: Head,
        commit: Commit,
        environments: Sequence[Environment] = (),
        ended_applications: Sequence[str] = (),
    ) -> None:
        if head != self._head:
            raise FencedError("another service has taken over the log")
        self._commits.append(commit)
        self._head = Head(head.epoch, commit.last, commit.hash)
        self._environments.update((environment.key, environment) for environment in environments)
        if ended_applications and self._environments:
            self._environments = {
                key: environment
                for key, environment in self._environments.items()
                if environment.application not in ended_applications
            }

    async def read_environments(self, keys: Sequence[str]) -> dict[str, dict[str, str]]:
        return {key: self._environments[key].values for key in keys if key in self._environments}

    async def read_manifest(self) -> Manifest:
        return Manifest(self._head, list(self._environments.values()))

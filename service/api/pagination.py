"""Keyset pagination of live objects. A cursor is a sort key, so it stays valid under changes."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Callable, Mapping
from itertools import islice, takewhile
from typing import Any, Generic, Protocol, TypeVar

from ...projections.state.cluster import Cluster
from ..engine.state_reader import StateReader
from ..wire.queries import PageQuery, parse_cursor
from ..wire.responses import Page


class HasId(Protocol):
    id: str


T = TypeVar("T")
Item = TypeVar("Item", bound=HasId)
# Filters a list and keeps its order. One comprehension is much cheaper than a call for each item.
ItemFilter = Callable[[list[Item]], list[Item]]

_ITEMS_PER_BATCH = 2000
# How long a search runs before it yields to the event loop.
_TIME_SLICE_SECONDS = 0.004
_INDEX_TTL_SECONDS = 30


def get_page_by_name(
    objects: Mapping[str, T], query: PageQuery, to_info: Callable[[T], Any]
) -> Page[Any]:
    """Return a page of a small collection, sorted by dotted name with parents before children."""

    def get_sort_key(name: str) -> str:
        return name.replace(".", "\0")

    names = sorted(objects, key=get_sort_key)
    start = bisect_right(names, get_sort_key(query.cursor), key=get_sort_key) if query.cursor else 0
    page_names = names[start : start + query.limit]
    has_more = start + query.limit < len(names)
    return Page(
        [to_info(objects[name]) for name in page_names], page_names[-1] if has_more else None
    )


class Paginator(Generic[Item]):
    """Paginates a dict of live objects whose insertion order is that of `get_sequence`.

    A dict does not support binary search, so a list of its values is cached as an index for
    `_INDEX_TTL_SECONDS`.
    """

    def __init__(
        self, get_objects: Callable[[Cluster], dict[str, Item]], get_sequence: Callable[[Item], int]
    ) -> None:
        self._get_objects = get_objects
        self._get_sequence = get_sequence
        self._indexed_objects: dict[str, Item] | None = None
        self._index: list[Item] = []

    async def get_page(
        self,
        engine: StateReader,
        query: PageQuery,
        to_infos: Callable[[Cluster, list[Item]], list[T]],
        filter_items: ItemFilter[Item] | None = None,
        *,
        candidates: list[Item] | None = None,
        max_count: int | None = None,
    ) -> tuple[Page[T], int]:
        """Return the page after `query.cursor`, and the log position that it reflects.

        `candidates`, if given, is an ordered superset of the items that `filter_items` accepts.
        `max_count` is an upper bound on the number of matches, which ends the search early.
        """
        limit = query.limit + 1 if max_count is None else min(query.limit + 1, max_count)
        matches = await self.find_items(
            engine.cluster, parse_cursor(query.cursor), limit, filter_items, candidates
        )
        has_more = len(matches) > query.limit
        del matches[query.limit :]

        def build_page(cluster: Cluster) -> Page[T]:
            # The engine may have run during the search, so filter again at a single position.
            current_items = self._select_current(cluster, matches)
            items = to_infos(
                cluster, filter_items(current_items) if filter_items else current_items
            )
            return Page(items, str(self._get_sequence(matches[-1])) if has_more else None)

        return await engine.read_state(build_page)

    async def find_items(
        self,
        cluster: Cluster,
        after_sequence: int,
        limit: int,
        filter_items: ItemFilter[Item] | None,
        candidates: list[Item] | None = None,
    ) -> list[Item]:
        """Return up to `limit` matches after `after_sequence`, including any added meanwhile."""
        objects = self._get_objects(cluster)
        if not limit or (candidates is None and not after_sequence and not filter_items):
            return list(islice(objects.values(), limit))
        matches: list[Item] = []
        yield_at = time.perf_counter() + _TIME_SLICE_SECONDS
        while len(matches) < limit:
            ordered_items = self._refresh_index(objects) if candidates is None else candidates
            start = bisect_right(ordered_items, after_sequence, key=self._get_sequence)
            if not (batch := ordered_items[start : start + _ITEMS_PER_BATCH]):
                break
            after_sequence = self._get_sequence(batch[-1])
            # The index keeps removed objects, and a node's id may have been registered again.
            matches += (
                item
                for item in (filter_items(batch) if filter_items else batch)
                if objects.get(item.id) is item
            )
            if len(matches) < limit and time.perf_counter() > yield_at:
                await asyncio.sleep(0)
                yield_at = time.perf_counter() + _TIME_SLICE_SECONDS
        return matches[:limit]

    def _select_current(self, cluster: Cluster, items: list[Item]) -> list[Item]:
        """Look `items` up in `cluster`, which a recovery may have replaced since the search."""
        objects = self._get_objects(cluster)
        return [
            current
            for item in items
            if (current := objects.get(item.id))
            and self._get_sequence(current) == self._get_sequence(item)
        ]

    def _refresh_index(self, objects: dict[str, Item]) -> list[Item]:
        """Append new objects to the index, or rebuild it if over half of its entries are stale."""
        if self._indexed_objects is None:
            asyncio.get_running_loop().call_later(_INDEX_TTL_SECONDS, self._drop_index)
        if self._indexed_objects is not objects or not 0 < len(self._index) <= 2 * len(objects):
            self._indexed_objects, self._index = objects, list(objects.values())
        else:
            last_sequence = self._get_sequence(self._index[-1])
            newer = takewhile(
                lambda item: self._get_sequence(item) > last_sequence, reversed(objects.values())
            )
            self._index += reversed(list(newer))
        return self._index

    def _drop_index(self) -> None:
        self._indexed_objects, self._index = None, []

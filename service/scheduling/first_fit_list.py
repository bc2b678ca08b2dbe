"""A sorted list that finds its first item with enough resources, skipping chunks with none."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ...projections.resource_vector import ResourceMask, ResourceVector

T = TypeVar("T")

_MAX_CHUNK_SIZE = 96
_MAX_GROUP_SIZE = 32
# A range's bounds are discarded once this many vectors have been appended to them.
_MAX_APPENDED_BOUNDS = 8
# Computing a range's bounds costs about as much as this many unsuccessful scans of it.
_MISS_THRESHOLD = 6


class _BoundedRange(Struct, eq=False, kw_only=True):
    """A range of items, with upper bounds on their vectors that are computed lazily."""

    # Every vector in the range is at most one of these. The first `merged_count` were computed, and
    # the rest were appended since. None if there are no bounds.
    bounds: list[ResourceVector] | None = None
    merged_count: int = 0
    miss_count: int = _MISS_THRESHOLD - 2

    def may_contain_fit(self, bias: ResourceVector, mask: ResourceMask) -> bool:
        if self.bounds is None:
            return True
        for bound in self.bounds:  # noqa: SIM110, since `any` takes three times as long
            if (bound + bias) & mask == mask:
                return True
        return False

    def add_bound(self, vector: ResourceVector) -> None:
        assert self.bounds
        self.bounds.append(vector)
        if len(self.bounds) > self.merged_count + _MAX_APPENDED_BOUNDS:
            self.bounds = None

    def remove_bound(self, vector: ResourceVector) -> None:
        assert self.bounds
        if vector in self.bounds[self.merged_count :]:
            del self.bounds[self.bounds.index(vector, self.merged_count)]


class _ChunkGroup(_BoundedRange, eq=False):
    """Adjacent chunks, which a search can skip together."""

    chunks: "list[Chunk[Any]]"


class Chunk(_BoundedRange, Generic[T], eq=False):
    """Adjacent items, as parallel lists."""

    group: _ChunkGroup
    keys: list[Any]
    items: list[T]
    vectors: list[ResourceVector]


class FirstFitList(Generic[T]):
    """Items sorted by unique keys, each with a vector. `merge` returns a bound on two vectors."""

    __slots__ = ("_chunk_start_keys", "_merge", "chunks")

    def __init__(self, merge: Callable[[ResourceVector, ResourceVector], ResourceVector]) -> None:
        self._merge = merge
        self.chunks: list[Chunk[T]] = []
        # The lowest key that each chunk after the first may hold.
        self._chunk_start_keys: list[Any] = []

    def add(self, key: Any, item: T, vector: ResourceVector) -> None:
        if not self.chunks:
            chunk = Chunk(_ChunkGroup([]), [key], [item], [vector])
            chunk.group.chunks.append(chunk)
            self.chunks.append(chunk)
            return
        chunk_index = bisect_right(self._chunk_start_keys, key)
        chunk = self.chunks[chunk_index]
        keys = chunk.keys
        index = len(keys) if key > keys[-1] else bisect_left(keys, key)
        keys.insert(index, key)
        chunk.items.insert(index, item)
        chunk.vectors.insert(index, vector)
        if chunk.bounds:
            chunk.add_bound(vector)
        if chunk.group.bounds:
            chunk.group.add_bound(vector)
        if len(keys) > _MAX_CHUNK_SIZE:
            self._split_chunk(chunk_index)

    def _split_chunk(self, chunk_index: int) -> None:
        chunk, half = self.chunks[chunk_index], _MAX_CHUNK_SIZE // 2
        group = chunk.group
        upper = Chunk(group, chunk.keys[half:], chunk.items[half:], chunk.vectors[half:])
        del chunk.keys[half:], chunk.items[half:], chunk.vectors[half:]
        chunk.bounds = None
        self.chunks.insert(chunk_index + 1, upper)
        self._chunk_start_keys.insert(chunk_index, upper.keys[0])
        group.chunks.insert(group.chunks.index(chunk) + 1, upper)
        if len(group.chunks) > _MAX_GROUP_SIZE:
            next_group = _ChunkGroup(group.chunks[_MAX_GROUP_SIZE // 2 :])
            del group.chunks[_MAX_GROUP_SIZE // 2 :]
            group.bounds = None
            for moved in next_group.chunks:
                moved.group = next_group

    def remove(self, key: Any) -> ResourceVector:
        """Remove the item with `key`, and return its vector."""
        chunk_index = index = 0
        chunk = self.chunks[0]
        if key is not chunk.keys[0]:
            chunk_index = bisect_right(self._chunk_start_keys, key)
            chunk = self.chunks[chunk_index]
            index = bisect_left(chunk.keys, key)
        del chunk.keys[index], chunk.items[index]
        vector = chunk.vectors.pop(index)
        if chunk.bounds:
            chunk.remove_bound(vector)
        if chunk.group.bounds:
            chunk.group.remove_bound(vector)
        if not chunk.keys:
            chunk.group.chunks.remove(chunk)
            del self.chunks[chunk_index]
            if self._chunk_start_keys:
                del self._chunk_start_keys[max(0, chunk_index - 1)]
        return vector

    def find_first(
        self, bias: ResourceVector, mask: ResourceMask, start_key: Any = None
    ) -> T | None:
        """Return the first item from `start_key` on for which `(vector + bias) & mask == mask`."""
        chunks = self.chunks
        if not chunks:
            return None
        chunk_index = start = 0
        chunk = chunks[0]
        if start_key is not None and start_key > chunk.keys[0]:
            chunk_index = bisect_right(self._chunk_start_keys, start_key)
            chunk = chunks[chunk_index]
            start = bisect_left(chunk.keys, start_key)
        if start < len(chunk.keys) and (chunk.vectors[start] + bias) & mask == mask:
            return chunk.items[start]
        while chunk_index < len(chunks):
            group = chunks[chunk_index].group
            remaining_chunks = group.chunks[group.chunks.index(chunks[chunk_index]) :]
            if group.may_contain_fit(bias, mask):
                for chunk in remaining_chunks:
                    if chunk.may_contain_fit(bias, mask):
                        vectors = chunk.vectors
                        for index in range(start, len(vectors)):
                            if (vectors[index] + bias) & mask == mask:
                                return chunk.items[index]
                        if not start and self._count_miss(chunk):
                            self._compute_bounds(chunk, vectors, bias, mask)
                    start = 0
                if len(remaining_chunks) == len(group.chunks) > 1 and self._count_miss(group):
                    member_vectors = (
                        vector
                        for chunk in remaining_chunks
                        for vector in chunk.bounds or chunk.vectors
                    )
                    self._compute_bounds(group, member_vectors, bias, mask)
            chunk_index, start = chunk_index + len(remaining_chunks), 0
        return None

    @staticmethod
    def _count_miss(bounded_range: _BoundedRange) -> bool:
        """Count an unsuccessful scan, and return whether bounds are now worth computing."""
        bounded_range.miss_count = (bounded_range.miss_count + 1) % _MISS_THRESHOLD
        return not bounded_range.miss_count

    def _compute_bounds(
        self,
        bounded_range: _BoundedRange,
        vectors: Iterable[ResourceVector],
        bias: int,
        mask: ResourceMask,
    ) -> None:
        """Compute one bound for each insufficient resource. A single one would exclude little."""
        bounds: dict[int, ResourceVector] = {}
        for vector in set(vectors):
            lacking = (~(vector + bias) & mask).bit_length()
            bounds[lacking] = self._merge(bounds[lacking], vector) if lacking in bounds else vector
        bounded_range.bounds, bounded_range.merged_count = [*bounds.values()], len(bounds)

    def __iter__(self) -> Iterator[T]:
        for chunk in self.chunks:
            yield from chunk.items

    def __reversed__(self) -> Iterator[T]:
        for chunk in reversed(self.chunks):
            yield from reversed(chunk.items)

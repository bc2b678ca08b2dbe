"""The inverted index of events: for each key and segment of positions, where the key occurs.

The postings of frequent keys are bitmaps, and those of other keys are lists of offsets. A
combination of filters is an intersection of postings, so its cost does not depend on how rarely the
filters match together.
"""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache, partial

from .codec import CorruptHistoryError, compress_bytes, decompress_bytes
from .filters import HistoryFilter, find_matching_types

# Segment n starts at position n * SEGMENT_SIZE, which is a multiple of the block size.
SEGMENT_SIZE = 32768
# This many consecutive container serials share one key.
SERIAL_BUCKET_SIZE = 16

# Key prefixes. The postings of an uppercase prefix are bitmaps.
TYPE, USER, QUEUE, STATE = "T", "U", "Q", "S"
APPLICATION, CONTAINER, NODE, PREEMPTOR, EQUIVALENCE_CLASS, NAME, TAG = (
    "a",
    "c",
    "n",
    "b",
    "l",
    "m",
    "t",
)
# The complete key of the events that report an end late.
LATE = "d"

# An `application.corrected` event is also indexed under this type if its application had ended.
FINISHED_CORRECTED = "application.corrected.finished"
_FINISHING_TYPES = {
    "applications": ("application.ended", FINISHED_CORRECTED),
    "containers": tuple(
        f"container.{name}" for name in ("released", "preempted", "lost", "corrected")
    ),
}

# A combination of frequent values: type, user, two queues and two states.
Facet = tuple[str, str | None, str | None, str | None, str | None, str | None]
Postings = int | set[int]

# Copying an array is faster than constructing one.
_create_bitmap = array("Q", bytes(SEGMENT_SIZE // 8)).__copy__
_create_offset_list = array("H").__copy__
_create_sparse_bitmap = partial(defaultdict, int)


@lru_cache(maxsize=4096, typed=True)
def make_key(prefix: str, value: Hashable) -> str:
    """Return the index key for `value`, which is hashed if it is long or not printable."""
    text = f"{prefix}{value}"
    if len(text) < 300 and text.isprintable():
        return text
    return f"{prefix}#{hashlib.sha256(text.encode(errors='replace')).hexdigest()}"


def make_tag_key(name: str, value: str) -> str:
    return make_key(TAG, (name, value))


def build_key_groups(event_filter: HistoryFilter, serial: int | None) -> list[list[str]]:
    """Return groups of keys, most selective first. An event must have one key of each group."""
    values = {
        CONTAINER: None if serial is None else serial // SERIAL_BUCKET_SIZE,
        APPLICATION: event_filter.application,
        PREEMPTOR: event_filter.by,
        NAME: event_filter.name,
        NODE: event_filter.node,
        STATE: event_filter.state,
        USER: event_filter.user,
        QUEUE: event_filter.queue and event_filter.queue.lower(),
    }
    groups = [[LATE]] if event_filter.is_late else []
    groups += [[make_tag_key(*tag)] for tag in event_filter.tags.items()]
    groups += [[make_key(prefix, value)] for prefix, value in values.items() if value is not None]
    if event_filter.types:
        groups.append(
            [
                make_key(TYPE, name)
                for pattern in event_filter.types
                for name in find_matching_types(pattern)
            ]
        )
    if event_filter.finished:
        groups.append([make_key(TYPE, name) for name in _FINISHING_TYPES[event_filter.finished]])
    return groups


def _get_facet_keys(facet: Facet) -> list[str]:
    """Return the bitmap keys of `facet`, including those of its queues' ancestors."""
    type_name, user, queue, previous_queue, state, reason = facet
    keys = [make_key(TYPE, type_name), *_get_queue_keys(queue), *_get_queue_keys(previous_queue)]
    if user is not None:
        keys.append(make_key(USER, user))
    if state:
        keys.append(make_key(STATE, state))
    if reason:
        keys.append(make_key(STATE, reason))
    return keys


@lru_cache(maxsize=4096)
def _get_queue_keys(queue: str | None) -> tuple[str, ...]:
    """Return the keys of `queue` and its ancestors."""
    if not queue:
        return ()
    return (make_key(QUEUE, queue.lower()), *_get_queue_keys(queue.rpartition(".")[0]))


def _decode_offsets(stored: bytes) -> "array[int]":
    try:
        return array("H", stored)
    except (TypeError, ValueError) as error:
        raise CorruptHistoryError(f"history is corrupt: {error}") from None


def _decode_bitmap(stored: bytes) -> int:
    return int.from_bytes(decompress_bytes(stored), "little")


class IndexSegment:
    """A segment under construction. Callers add postings directly to the public maps."""

    def __init__(self, number: int, stored: Iterable[tuple[str, bytes]] = ()) -> None:
        self.number = number
        # For each facet, the 64-bit word of each block in which it occurs, by block index. With
        # many users and queues, most facets occur in only a few blocks.
        self.facets: defaultdict[Facet, defaultdict[int, int]] = defaultdict(_create_sparse_bitmap)
        # `offsets_by_key` uses complete keys. The other maps avoid building a key for each event.
        self.applications: defaultdict[str, array[int]] = defaultdict(_create_offset_list)
        self.offsets_by_key: defaultdict[str, array[int]] = defaultdict(_create_offset_list)
        self.nodes: defaultdict[str, array[int]] = defaultdict(_create_offset_list)
        self.serial_buckets: defaultdict[int, array[int]] = defaultdict(_create_offset_list)
        self._stored = dict(stored)

    def take_changed_rows(self) -> list[tuple[int, str, bytes]]:
        """Merge the added postings with the stored ones, and return the rows that changed."""
        stored = self._stored
        bitmaps: dict[str, array[int]] = {}
        for facet, words in self.facets.items():
            for key in _get_facet_keys(facet):
                if (bitmap := bitmaps.get(key)) is None:
                    bitmap = bitmaps[key] = (
                        array("Q", decompress_bytes(stored[key]))
                        if key in stored
                        else _create_bitmap()
                    )
                for block_index, word in words.items():
                    bitmap[block_index] |= word
        changed = {key: compress_bytes(bitmap.tobytes()) for key, bitmap in bitmaps.items()}
        for prefix, offset_lists in (
            ("", self.offsets_by_key),
            (APPLICATION, self.applications),
            (NODE, self.nodes),
            (CONTAINER, self.serial_buckets),
        ):
            for value, offsets in offset_lists.items():
                key = f"{prefix}{value}"
                changed[key] = stored.get(key, b"") + offsets.tobytes()
            offset_lists.clear()
        self.facets.clear()
        stored.update(changed)
        return [(self.number, key, changed[key]) for key in sorted(changed)]


def decode_postings(key: str, stored: bytes) -> Postings:
    return _decode_bitmap(stored) if key[0].isupper() else set(_decode_offsets(stored))


def union_postings(left: Postings, right: Postings) -> Postings:
    """Return the union. Both arguments have the same type, as do all keys of one group."""
    return left | right  # pyright: ignore[reportOperatorIssue]


def intersect_postings(left: Postings, right: Postings) -> Postings:
    if isinstance(left, int):
        return left & right if isinstance(right, int) else intersect_postings(right, left)
    if isinstance(right, set):
        return left & right
    bits = right.to_bytes(SEGMENT_SIZE // 8, "little")
    return {offset for offset in left if bits[offset >> 3] >> (offset & 7) & 1}


def get_sorted_offsets(postings: Postings) -> list[int]:
    if isinstance(postings, set):
        return sorted(postings)
    digits = f"{postings:b}"[::-1]
    offsets = [digits.find("1")]
    while offsets[-1] >= 0:
        offsets.append(digits.find("1", offsets[-1] + 1))
    return offsets[:-1]

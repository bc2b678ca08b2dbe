"""History's copy of the events, in blocks that are cheap to decode for a single event.

The log cannot serve filtered queries fast enough: each event on a page of one node's events may be
in a different commit, which may be megabytes long or archived.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import DecodeError, Raw, Struct
from msgspec.msgpack import Decoder

from ...events.records import Record
from ...events.units import Instant
from ..summaries import ApplicationSummary, ContainerSummary
from .codec import CorruptHistoryError, decode_compressed, encode

# Block n starts at position n * BLOCK_SIZE. A batch event is split at block boundaries.
BLOCK_SIZE = 64

Summary = ApplicationSummary | ContainerSummary


class BlockEntry(Struct, array_like=True, omit_defaults=True, gc=False):
    """A record, and the pending reasons that are in effect after it."""

    record: Record
    # The application's queue path. It is set only together with `reasons`.
    queue: str | None = None
    # The pending reason after the event, by the hash of each equivalence class that it affects.
    reasons: dict[int, str | None] = {}


_offset_map_decoder = Decoder(dict[int, Raw])
_entry_decoder = Decoder(BlockEntry)
_application_decoder = Decoder(ApplicationSummary)
_container_decoder = Decoder(ContainerSummary)


class EventBlock(Struct):
    """A block under construction. Both maps are keyed by offset; loaded values stay `Raw`."""

    number: int
    at: Instant
    entries: dict[int, Any] = {}
    # The summary of the application or container that ended at each offset.
    summaries: dict[int, Any] = {}

    @classmethod
    def from_row(cls, number: int, at: Instant, entries: bytes, summaries: bytes) -> "EventBlock":
        return cls(
            number,
            at,
            decode_compressed(entries, _offset_map_decoder),
            decode_compressed(summaries, _offset_map_decoder),
        )

    def to_row(self) -> tuple[int, Instant, bytes, bytes]:
        """Return the row of `blocks`, uncompressed because verification needs no compression."""
        return self.number, self.at, encode(self.entries), encode(self.summaries)


def decode_all_entries(entries: bytes) -> list[BlockEntry]:
    return [
        _entry_decoder.decode(raw)
        for raw in decode_compressed(entries, _offset_map_decoder).values()
    ]


def decode_entries_at(entries: bytes, positions: Iterable[int]) -> Iterator[BlockEntry]:
    """Yield the entry for each of `positions`. Positions of one batch event share an object."""
    stored = decode_compressed(entries, _offset_map_decoder)
    starts = list(stored)
    decoded: dict[int, BlockEntry] = {}
    for position in positions:
        start = starts[bisect_right(starts, position % BLOCK_SIZE) - 1]
        if start not in decoded:
            decoded[start] = _entry_decoder.decode(stored[start])
        yield decoded[start]


def decode_summaries_at(
    summaries: bytes, positions: Iterable[int], is_applications: bool
) -> list[Summary]:
    """Return the summary of the application or container that ended at each of `positions`."""
    stored = decode_compressed(summaries, _offset_map_decoder)
    decoder = _application_decoder if is_applications else _container_decoder
    try:
        return [decoder.decode(stored[position % BLOCK_SIZE]) for position in positions]
    except (KeyError, DecodeError):
        raise CorruptHistoryError("history has no summary at an indexed position") from None

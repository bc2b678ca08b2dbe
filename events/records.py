"""`Record`, the envelope of an event, and `Commit`, the hash-chained unit of an append."""

import hashlib
from bisect import bisect_left, bisect_right
from typing import Any, Literal

import msgspec
import orjson
from msgspec import Raw, Struct

from .event_types import BatchEvent, Event
from .units import Instant

GENESIS_HASH = bytes(32)

# Encoding creates many temporary objects. Those of a chunk of this size fit in the CPU cache.
_RECORDS_PER_CHUNK = 200


class Cause(Struct, frozen=True, array_like=True, gc=False):
    """The user, scheduler rule or node that caused an event."""

    kind: Literal["user", "rule", "node"]
    name: str


class IdempotencyRecord(Struct, frozen=True, array_like=True, gc=False):
    """The stored response to a write with an idempotency key. Public events do not include it."""

    # The user and the idempotency key. It contains "/", so it cannot equal an application or
    # container id.
    key: str
    # A hash of the command, which distinguishes a retry from a reuse of the key.
    fingerprint: str
    response: Any


class Record(Struct, array_like=True, omit_defaults=True, gc=False):
    """An event with its position, timestamp and cause.

    A batch event takes one position for each of its containers, from `position` to `last_position`.
    """

    position: int
    at: Instant
    cause: Cause
    event: Event
    # Set on the last record of a command that had an idempotency key.
    idempotency_record: IdempotencyRecord | None = None

    @property
    def last_position(self) -> int:
        event = self.event
        return (
            self.position + len(event.containers) - 1
            if isinstance(event, BatchEvent)
            else self.position
        )


class Head(Struct, frozen=True):
    """The last position and hash of a log, and the epoch, which each new writer increments."""

    epoch: int = 0
    position: int = 0
    hash: bytes = GENESIS_HASH


class Commit(Struct, frozen=True, gc=False):
    """The records from position `first` to `last`, which are appended atomically as one row."""

    first: int
    last: int
    # The timestamp of the last record.
    at: Instant
    hash: bytes
    body: bytes

    def decode_records(self, after: int = 0, until: int | None = None) -> list[Record]:
        """Return the records that overlap the positions between `after` and `until`, exclusive."""
        try:
            if after < self.first and (until is None or self.last < until):
                return _decoder.decode(self.body)
            # One API call can make a commit megabytes long, and skipping a record is much faster
            # than decoding it.
            encoded = _split_records(self.body)
            start = bisect_right(encoded, after + 1, 1, key=_decode_position) - 1
            end = None if until is None else bisect_left(encoded, until, key=_decode_position)
            return [*map(_decode_record, encoded[start:end])]
        except msgspec.DecodeError as error:
            raise CorruptLogError(self.first, f"an event cannot be decoded: {error}") from None


class Environment(Struct, frozen=True):
    """A container's environment variables, stored outside the log until its application ends."""

    key: str
    application: str
    values: dict[str, str]


class CorruptLogError(Exception):
    """The log fails verification or decoding at `position`."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(f"the log is damaged at position {position}: {problem}")
        self.position = position
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), (self.position, self.problem)


class _RecordPrefix(Struct, array_like=True):
    """The first field of a `Record`, so that its position can be decoded without its event."""

    position: int


_decoder = msgspec.json.Decoder(list[Record])
_split_records = msgspec.json.Decoder(list[Raw]).decode
_decode_record = msgspec.json.Decoder(Record).decode
_decode_prefix = msgspec.json.Decoder(_RecordPrefix).decode


def _decode_position(record: Raw) -> int:
    return _decode_prefix(record).position


def compute_chain_hash(previous_hash: bytes, body: bytes) -> bytes:
    """Return the SHA-256 of `previous_hash` followed by `body`."""
    digest = hashlib.sha256(previous_hash)
    digest.update(body)
    return digest.digest()


def encode_commit(records: list[Record], previous_hash: bytes) -> Commit:
    """Encode `records` as the commit that follows the commit with `previous_hash`."""
    parts: list[bytes] = []
    for start in range(0, len(records), _RECORDS_PER_CHUNK):
        chunk = orjson.dumps(msgspec.to_builtins(records[start : start + _RECORDS_PER_CHUNK]))
        # Struct constructors do not validate, and an undecodable event would make every replay
        # fail.
        _decoder.decode(chunk)
        parts += b"," if parts else b"[", chunk[1:-1]
    body = b"".join((*parts, b"]"))
    return Commit(
        records[0].position,
        records[-1].last_position,
        records[-1].at,
        compute_chain_hash(previous_hash, body),
        body,
    )

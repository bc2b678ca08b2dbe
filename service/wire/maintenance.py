"""Results of verifying, copying and archiving a log."""

import re

from msgspec import Struct

from .errors import InvalidError

_HEAD_PATTERN = re.compile(r"(?:\d+:)?([0-9a-fA-F]{64})")


class VerificationFault(Struct):
    position: int
    # `log`, or `history`, which can be rebuilt from the log.
    part: str
    message: str


class VerificationReport(Struct):
    ok: bool
    # The last valid position, and the hash chain's value at it.
    position: int
    head: str
    # The first invalid position, if there is one.
    first_bad_position: int | None
    faults: list[VerificationFault]
    # How much of each was compared with the replay.
    snapshots: int
    history: int


class CopyResult(Struct):
    destination: str
    position: int
    head: str
    # For a salvage: the corruption at which the copy stops, if the original is or was longer.
    damage: str | None = None


class ArchiveResult(Struct):
    # The position up to which commits are now archived.
    archived: int = 0
    # The totals that this call archived.
    events: int = 0
    segments: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    # The call stopped early, and another call will continue.
    more: bool = False


def parse_head(text: str) -> bytes:
    if not (match := _HEAD_PATTERN.fullmatch(text.strip())):
        raise InvalidError("head: expected the 64 hexadecimal digits that `clew verify` prints")
    return bytes.fromhex(match[1])

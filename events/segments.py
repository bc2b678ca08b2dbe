"""Archive segments: consecutive commits, compressed into one row."""

import msgspec
import zstandard

from .records import Commit, CorruptLogError, compute_chain_hash
from .units import Instant

# Only the first commit's hash is stored. The others can be recomputed, and are incompressible.
_SegmentBody = tuple[bytes, list[tuple[int, Instant, bytes]]]

_decoder = msgspec.msgpack.Decoder(_SegmentBody)


def pack_segment(commits: list[Commit]) -> Commit:
    """Compress `commits` into a segment: a `Commit` with the timestamp and hash of the last one."""
    rows = [(commit.last, commit.at, commit.body) for commit in commits]
    compressor = zstandard.ZstdCompressor(level=9, write_checksum=True)
    body = compressor.compress(msgspec.msgpack.encode((commits[0].hash, rows)))
    return Commit(commits[0].first, commits[-1].last, commits[-1].at, commits[-1].hash, body)


def unpack_segment(segment: Commit) -> list[Commit]:
    """Return the commits in `segment`, or raise `CorruptLogError` if its hash does not match."""
    try:
        hash, rows = _decoder.decode(zstandard.decompress(segment.body))
    except (zstandard.ZstdError, msgspec.DecodeError, MemoryError) as error:
        problem = f"an archived segment cannot be read: {error}"
        raise CorruptLogError(segment.first, problem) from None
    commits: list[Commit] = []
    first = segment.first
    for last, at, body in rows:
        if commits:
            hash = compute_chain_hash(hash, body)
        commits.append(Commit(first, last, at, hash, body))
        first = last + 1
    if (first - 1, hash) != (segment.last, segment.hash):
        raise CorruptLogError(segment.first, "an archived segment does not match its hash")
    return commits

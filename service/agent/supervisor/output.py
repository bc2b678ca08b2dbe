"""A container's output on disk: both streams interleaved, in rotating segment files.

A segment is named after its start offset, and contains whole frames: stream number, length and
data.
"""

import errno
import math
import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

from ...wire.output import OutputChunk, OutputExcerpt

OUTPUT_DIRECTORY = "output"
MAX_CHUNK_BYTES = 2**16

_MAX_SEGMENTS = 8
_HEADER = struct.Struct(">BI")


class OutputWriter:
    """Appends frames, and deletes the oldest segments to stay within `limit` bytes."""

    def __init__(self, directory: str, limit: int) -> None:
        self._directory = directory
        self._segment_size = limit // _MAX_SEGMENTS
        self._segment_offsets: list[int] = []
        self._fd: int | None = None
        self._offset = 0
        # The bytes that could not be written, and the reason for the last failure.
        self.lost_bytes = 0
        self.error: str | None = None

    @property
    def size(self) -> int:
        return self._offset

    @property
    def max_chunk_bytes(self) -> int:
        return min(MAX_CHUNK_BYTES, self._segment_size - _HEADER.size)

    def is_blocked(self, unread_offset: float, limit_factor: int = 1) -> bool:
        """Return whether the next chunk could exceed `limit_factor` times the limit.

        That can happen only because the output from `unread_offset` on must be retained.
        """
        segment_offsets = self._segment_offsets
        return (
            len(segment_offsets) >= _MAX_SEGMENTS * limit_factor
            and segment_offsets[1] > unread_offset
            and self._offset + _HEADER.size + self.max_chunk_bytes
            > segment_offsets[-1] + self._segment_size
        )

    def write(self, stream: int, data: bytes, unread_offset: float = math.inf) -> None:
        """Append `data`, or count it as lost. No output from `unread_offset` on is removed."""
        frame = _HEADER.pack(stream, len(data)) + data
        try:
            fd = self._fd
            if (
                fd is None
                or self._offset + len(frame) > self._segment_offsets[-1] + self._segment_size
            ):
                fd = self._rotate_segment(unread_offset)
            if os.write(fd, frame) < len(frame):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            self.lost_bytes += len(data)
            self.error = error.strerror
            self._close_failed_segment()
        self._offset += len(frame)

    def _close_failed_segment(self) -> None:
        """Close the segment, and delete it if empty, so that it does not displace real output."""
        self.close()
        if self._segment_offsets and self._segment_offsets[-1] == self._offset:
            with suppress(OSError):
                os.unlink(f"{self._directory}/{self._segment_offsets.pop()}")

    def _rotate_segment(self, unread_offset: float) -> int:
        self.close()
        os.makedirs(self._directory, 0o700, exist_ok=True)
        while (
            len(self._segment_offsets) >= _MAX_SEGMENTS
            and self._segment_offsets[1] <= unread_offset
        ):
            with suppress(FileNotFoundError):
                os.unlink(f"{self._directory}/{self._segment_offsets.pop(0)}")
        self._fd = os.open(f"{self._directory}/{self._offset}", os.O_WRONLY | os.O_CREAT, 0o600)
        self._segment_offsets.append(self._offset)
        return self._fd

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def delete_output(directory: str) -> None:
    if os.access(directory, os.F_OK):
        shutil.rmtree(directory, ignore_errors=True)


def read_excerpt(directory: Path, offset: int, max_bytes: int) -> OutputExcerpt:
    """Read about `max_bytes` from `offset`. The result is `complete` if it reaches the end."""
    excerpt = OutputExcerpt(directory.name, offset, complete=True)
    try:
        if segment_offsets := sorted(map(int, os.listdir(directory))):
            excerpt.written = (
                segment_offsets[-1] + (directory / str(segment_offsets[-1])).stat().st_size
            )
    except FileNotFoundError:
        return excerpt
    first = max((start for start in segment_offsets if start <= offset), default=0)
    for start in (start for start in segment_offsets if start >= first):
        # A gap can be reported only at the start of an excerpt.
        if excerpt.pieces and (start > excerpt.next or not excerpt.complete):
            excerpt.complete = False
            break
        excerpt.dropped += max(0, start - excerpt.next)
        excerpt.next = max(start, excerpt.next)
        with suppress(FileNotFoundError), open(directory / str(start), "rb") as file:
            read_size = max(0, max_bytes - (excerpt.next - offset - excerpt.dropped))
            read_size += _HEADER.size + MAX_CHUNK_BYTES
            data = os.pread(file.fileno(), read_size, excerpt.next - start)
            excerpt.next += _decode_frames(data, excerpt.pieces)
            excerpt.complete = len(data) < read_size or not excerpt.pieces
    return excerpt


def find_tail_offset(directory: Path, size: int) -> int:
    """Return the offset of the frame in which the last `size` bytes begin."""
    with suppress(FileNotFoundError):
        if segment_offsets := sorted(map(int, os.listdir(directory))):
            target_offset = (
                segment_offsets[-1] + (directory / str(segment_offsets[-1])).stat().st_size - size
            )
            start = max(
                (start for start in segment_offsets if start <= target_offset),
                default=segment_offsets[0],
            )
            with open(directory / str(start), "rb") as file:
                return start + _decode_frames(file.read(max(0, target_offset - start)), [])
    return 0


def _decode_frames(data: bytes, chunks: list[OutputChunk]) -> int:
    """Append each complete frame in `data` to `chunks`, and return the bytes consumed."""
    offset = 0
    while (body_offset := offset + _HEADER.size) <= len(data):
        stream, length = _HEADER.unpack_from(data, offset)
        if body_offset + length > len(data):
            break
        offset = body_offset + length
        chunks.append(OutputChunk("stdout" if stream == 1 else "stderr", data[body_offset:offset]))
    return offset

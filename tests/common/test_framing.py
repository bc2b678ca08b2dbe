"""Length-prefixed frames."""

import asyncio
import io

import pytest

from clew.service.common.framing import encode_frame, read_frame, read_frames, take_frames

PAYLOADS = [b"first", b"", b"x" * 300]
STREAM = b"".join(map(encode_frame, PAYLOADS))


@pytest.mark.parametrize("tail", [b"", b"\0\0", b"\0\0\0\5par"])
async def test_every_reader_stops_before_an_incomplete_frame(tail):
    buffer, reader = bytearray(STREAM + tail), asyncio.StreamReader()
    reader.feed_data(STREAM + tail)
    reader.feed_eof()

    assert (list(take_frames(buffer)), buffer) == (PAYLOADS, tail)
    assert list(read_frames(io.BytesIO(STREAM + tail))) == PAYLOADS
    assert [await read_frame(reader) for _ in PAYLOADS] == PAYLOADS
    with pytest.raises(EOFError):
        await read_frame(reader)

"""Decoding a body in slices gives the same value or error as decoding it in one call."""

import asyncio
import codecs

import pytest

from clew.service.api.sliced_decoder import SlicedBodyDecoder
from clew.service.engine.commands import slicing
from clew.service.wire.errors import InvalidError
from clew.service.wire.requests import MoveSpec

DECODER = SlicedBodyDecoder(MoveSpec)
ARRAY = b'[{"queue": "a"}, {"queue": "b"}]'


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (ARRAY, [MoveSpec("a"), MoveSpec("b")]),
        (codecs.BOM_UTF8 + ARRAY, [MoveSpec("a"), MoveSpec("b")]),
        (b'{"queue": "a"}', MoveSpec("a")),
        (b"[]", []),
    ],
)
async def test_valid_body_is_decoded(data, expected):
    assert await DECODER.decode_in_slices(data) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'[{"queue": "a"}, {"queue": 1}]', r"^\[1\]\.queue: expected"),
        (ARRAY[:-1], "^the body is not JSON: line 1"),
        (b'[{"queue": "\xff"}]', "^the body is not JSON"),
    ],
)
async def test_error_is_located_in_the_whole_body(data, message):
    with pytest.raises(InvalidError, match=message):
        await DECODER.decode_in_slices(data)


async def test_other_tasks_run_between_items(monkeypatch):
    monkeypatch.setattr(slicing, "_SLICE_SECONDS", 0)
    other_task = asyncio.create_task(asyncio.sleep(0))

    await DECODER.decode_in_slices(ARRAY)

    assert other_task.done()

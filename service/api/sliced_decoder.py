"""Decodes a large JSON array in slices, so that other requests are served meanwhile."""

from contextlib import suppress
from typing import Any

import msgspec

from ..common.request_validation import BodyDecoder
from ..engine.commands.slicing import Sliced, run_cooperatively

# A body of this size takes about 20 ms to decode.
MAX_UNSLICED_BYTES = 2**19

_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class SlicedBodyDecoder(BodyDecoder):
    """Decodes JSON as `annotation` or as an array of it."""

    def __init__(self, annotation: Any) -> None:
        super().__init__(annotation, many=True)
        self._decode_item = msgspec.json.Decoder(annotation).decode

    async def decode_in_slices(self, data: bytes) -> Any:
        """Return or raise the same as a call of the decoder, yielding between an array's items."""
        # Decoding `data` in one call handles a single object, and locates an error in the body.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return await run_cooperatively(self._decode_items(data))
        return self(data)

    def _decode_items(self, data: bytes) -> Sliced[list[Any]]:
        items: list[Any] = []
        for encoded_item in _split_array(data):
            items.append(self._decode_item(encoded_item))
            yield
        return items

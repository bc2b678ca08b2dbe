"""Rejects a JSON body that is within the byte limit, but would take gigabytes once decoded."""

import codecs
from contextlib import suppress

import msgspec
from msgspec import Raw, Struct

from ..wire.admission_limits import Limits
from ..wire.errors import TooLargeError

# One of these bytes precedes each value in an array or an object.
_VALUE_DELIMITERS = b",[{"


class _ItemLists(Struct, gc=False):
    """The lists in a body in which each item stands for at least one container."""

    requests: tuple[Raw, ...] = ()
    ids: tuple[Raw, ...] = ()


_decode_item_lists = msgspec.json.Decoder(_ItemLists | list[_ItemLists]).decode


def check_body_size(data: bytes, limits: Limits) -> None:
    """Raise `TooLargeError` if `data` exceeds `body_values` or `containers_per_call`."""
    if len(data) <= min(limits.containers_per_call, limits.body_values):
        return
    delimiter_count = sum(map(data.count, _VALUE_DELIMITERS))
    if delimiter_count > limits.body_values and _count_values(data) > limits.body_values:
        raise TooLargeError(f"the body: the limit is {limits.body_values} values")
    if delimiter_count > (limit := limits.containers_per_call):
        # The route's decoder reports any other error in the body.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            decoded = _decode_item_lists(data.removeprefix(codecs.BOM_UTF8))
            items = decoded if isinstance(decoded, list) else [decoded]
            if max(len(items), sum(len(item.requests) + len(item.ids) for item in items)) > limit:
                raise TooLargeError(f"the body: the limit is {limit} items per request")


def _count_values(data: bytes) -> int:
    """Count the value delimiters that are outside strings."""
    # Imported here, because few bodies need it and it would slow every startup.
    import numpy as np

    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()
    return sum(map(outside_strings.count, _VALUE_DELIMITERS))

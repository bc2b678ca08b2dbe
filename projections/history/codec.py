"""The encoding of history's values: MessagePack, compressed by Zstandard with a checksum."""

from typing import TypeVar

import msgspec
import zstandard

from ...events.log import StoreError

T = TypeVar("T")

encode = msgspec.msgpack.Encoder().encode
compress_bytes = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
_decompress = zstandard.ZstdDecompressor().decompress


class CorruptHistoryError(StoreError):
    """History is corrupt or does not match the log, and must be rebuilt."""


def encode_compressed(value: object) -> bytes:
    return compress_bytes(encode(value))


def decompress_bytes(data: bytes) -> bytes:
    try:
        return _decompress(data)
    except (zstandard.ZstdError, TypeError, MemoryError) as error:
        raise CorruptHistoryError(f"history is corrupt: {error}") from None


def decode_compressed(data: bytes, decoder: msgspec.msgpack.Decoder[T]) -> T:
    try:
        return decoder.decode(decompress_bytes(data))
    except msgspec.DecodeError as error:
        raise CorruptHistoryError(f"history is corrupt: {error}") from None

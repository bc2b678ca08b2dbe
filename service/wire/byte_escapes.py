"""Escapes non-UTF-8 arguments for JSON, which cannot encode lone surrogates."""

import re

# A private-use range. U+EF80 + N stands for the byte 0x80 + N.
_ESCAPE_OFFSET = 0xEF00
_NEEDS_ESCAPE = re.compile("[\udc80-\udcff\uef80-\uefff]")
_TO_SURROGATES = {_ESCAPE_OFFSET + byte: 0xDC00 + byte for byte in range(0x80, 0x100)}


def escape_bytes(text: str) -> str:
    """Escape the undecodable bytes of `text`, which is as `os.fsdecode` returns it."""

    def escape_match(match: re.Match[str]) -> str:
        raw = match[0].encode(errors="surrogateescape")
        return "".join(chr(_ESCAPE_OFFSET + byte) for byte in raw)

    return _NEEDS_ESCAPE.sub(escape_match, text)


def unescape_bytes(text: str) -> bytes:
    """Return the bytes that `escape_bytes` was given."""
    return text.translate(_TO_SURROGATES).encode(errors="surrogateescape")

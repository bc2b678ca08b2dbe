"""Prints a container's standard output and standard error."""

import codecs
import re
import sys

from ..wire.output import OutputExcerpt, format_gap_notice
from .formatting import escape_controls
from .output import print_stderr

# Color sequences, tabs and line endings are safe to send to a terminal.
_SAFE_SEQUENCE = re.compile(r"(\x1b\[[0-9;]{0,40}m|[\n\r\t]+)")
_PARTIAL_COLOR_SEQUENCE = re.compile(r"\x1b(\[[0-9;]{0,40})?\Z")
# A partial line that exceeds this length is flushed without waiting for its end.
_MAX_BUFFERED_LINE_BYTES = 2**16


class LogPrinter:
    """Copies one container's stdout and stderr to those of this process.

    `prefix` starts each line, and implies `line_buffered`. Unless `trusted`, control sequences are
    escaped on a stream that is a terminal.
    """

    def __init__(
        self, *, prefix: str = "", line_buffered: bool = False, trusted: bool = True
    ) -> None:
        self._prefix = prefix.encode()
        self._line_buffered = line_buffered or bool(prefix)
        self._partial_lines = {"stdout": b"", "stderr": b""}
        self._sanitizers = {
            name: _TerminalSanitizer()
            for name in self._partial_lines
            if not trusted and getattr(sys, name).isatty()
        }

    def print_excerpt(self, excerpt: OutputExcerpt) -> None:
        if excerpt.dropped or excerpt.removed:
            print_stderr(format_gap_notice(excerpt))
        for chunk in excerpt.pieces:
            data = self._partial_lines[chunk.stream] + chunk.data
            should_flush = not self._line_buffered or len(data) > _MAX_BUFFERED_LINE_BYTES + len(
                chunk.data
            )
            split_index = (
                len(data) if should_flush else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            )
            self._partial_lines[chunk.stream] = data[split_index:]
            self._write(chunk.stream, data[:split_index])
        if excerpt.complete:
            for stream, partial_line in self._partial_lines.items():
                line_ending = b"\n" if partial_line and self._prefix else b""
                self._write(stream, partial_line + line_ending)

    def _write(self, stream: str, data: bytes) -> None:
        if self._prefix:
            data = b"".join(self._prefix + line for line in data.splitlines(keepends=True))
        if sanitizer := self._sanitizers.get(stream):
            data = sanitizer(data)
        if data:
            file = getattr(sys, stream).buffer
            file.write(data)
            file.flush()


class _TerminalSanitizer:
    """Escapes the terminal control sequences in untrusted output, except for colors."""

    def __init__(self) -> None:
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._partial_sequence = ""

    def __call__(self, data: bytes) -> bytes:
        text = self._partial_sequence + self._decode(data)
        split_index = (
            match.start() if (match := _PARTIAL_COLOR_SEQUENCE.search(text)) else len(text)
        )
        self._partial_sequence = text[split_index:]
        parts = _SAFE_SEQUENCE.split(text[:split_index])
        parts[::2] = map(escape_controls, parts[::2])
        return "".join(parts).encode()

"""Reads a plain or gzip trace file, and parses fields with their line numbers for errors."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...common.yaml.loader import format_location
from ...wire.errors import InvalidError
from ...wire.quantities import MAX_SECONDS

MAX_BYTES = 2**29
MAX_NUMBER = 10**12

_GZIP_MAGIC = b"\x1f\x8b"
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")


class TraceFile(NamedTuple):
    name: str
    data: bytes

    def iter_lines(self) -> Iterator[str]:
        # Old traces have Latin-1 in comments. A replacement character in a field is rejected later.
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8-sig", "replace")


def read_trace_file(path: Path) -> TraceFile:
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(_GZIP_MAGIC)
            data = (gzip.GzipFile(fileobj=file) if is_gzip else file).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidError(f"{path}: damaged gzip data: {error}") from None
    except OSError as error:
        raise InvalidError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InvalidError(f"{path} is over the limit of {MAX_BYTES:,} bytes, uncompressed")
    return TraceFile(str(path), data)


class TraceRow(NamedTuple):
    """One row's fields by name, with the file name and line number for error messages."""

    source: str
    line: int
    fields: dict[str, str]

    def build_error(self, field: str, message: str) -> InvalidError:
        return InvalidError(f"{format_location(self.source, self.line)}: {field}: {message}")

    def parse_number(self, field: str, min_value: int = 0, max_value: int = MAX_NUMBER) -> float:
        text = self.fields[field]
        if not text:
            raise self.build_error(field, "the value is missing")
        if not _NUMBER.fullmatch(text):
            raise self.build_error(field, f"{text[:40]!r} is not a plain number such as 1200")
        if not min_value <= (value := float(text)) <= max_value:
            raise self.build_error(
                field, f"{text[:40]} is not between {min_value} and {max_value:,}"
            )
        return value

    def parse_seconds(self, field: str, min_value: int = 0) -> float:
        return self.parse_number(field, min_value, MAX_SECONDS)

    def parse_integer(self, field: str, min_value: int = 0) -> int:
        if not (value := self.parse_number(field, min_value)).is_integer():
            raise self.build_error(field, f"{self.fields[field][:40]} is not a whole number")
        return int(value)

    def register_unique_id(self, field: str, name: str, lines_by_id: dict[str, int]) -> None:
        """Record this row's line for `name` in `lines_by_id`. Raise if `name` is a duplicate."""
        if lines_by_id.setdefault(name, self.line) != self.line:
            raise self.build_error(field, f"{name} is already on line {lines_by_id[name]}")

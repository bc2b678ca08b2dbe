"""Prints results as text or JSON, with terminal control characters escaped."""

import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from queue import Queue
from typing import Any, Protocol, TypeVar

import msgspec

from .formatting import escape_controls, format_cell
from .tables import Column, format_column, render_table

T = TypeVar("T")
# Maps each column heading to a function that returns an item's value.
Columns = Mapping[str, Callable[[T], object]]

# Control characters, separators and bidirectional controls that JSON encoding does not escape.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Items per printed batch, and batches to prefetch. Their product is a client's largest page size.
_BATCH_SIZE, _MAX_PREFETCHED_BATCHES = 1000, 5


class PositionSource(Protocol):
    """A client, which knows the log position of its latest response."""

    @property
    def position(self) -> int: ...


class Output:
    """Prints a command's result as text or, with `as_json`, as JSON.

    Lists are streamed. If the source is `remote`, a thread prefetches the next page.
    """

    def __init__(
        self,
        as_json: bool,
        source: PositionSource | None = None,
        remote: bool = False,
        check_names: Callable[[], None] = lambda: None,
    ) -> None:
        # Raises if a filter names something that never existed. Every empty list calls it.
        self.check_names = check_names
        self.as_json = as_json
        self._source = source
        self.remote = remote

    def print_json(self, value: Any) -> None:
        """Print `value` as the API returns it, with the log position of the latest response."""
        if self._source and self._source.position and not hasattr(value, "position"):
            value = msgspec.to_builtins(value)
            value.setdefault("position", self._source.position)
        _write_bytes(_encode_json(value, 2 if sys.stdout.isatty() else -1), b"\n")

    def print_result(self, value: object, *lines: str) -> None:
        """Print `value` in JSON mode, and `lines` otherwise."""
        if self.as_json:
            self.print_json(value)
        else:
            print_lines(*lines)

    def print_fields(self, value: object, fields: Mapping[str, object] | None = None) -> None:
        """Print one object with a field per line: `fields`, or else its own non-empty fields."""
        if self.as_json:
            return self.print_json(value)
        values = msgspec.to_builtins(value) if fields is None else fields
        cells = {
            name: text for name, field_value in values.items() if (text := format_cell(field_value))
        }
        width = max(map(len, cells), default=0)
        return print_lines(*(f"{name:{width}}  {text}" for name, text in cells.items()))

    def print_table(self, items: Iterable[T], columns: Columns[T], empty_message: str) -> None:
        """Print a row for each item, or `empty_message` if there are none."""
        first_batch, remaining_batches = self._split_batches(items)
        if self.as_json:
            self._print_json_list(first_batch, remaining_batches)
        elif first_batch:
            chunks = (
                [format_column(map(get_value, batch)) for get_value in columns.values()]
                for batch in chain([first_batch], remaining_batches)
            )
            _print_table_chunks([*columns], chunks)
        else:
            print_lines(empty_message)

    def print_items(self, items: Iterable[T], describe: Callable[[T], str]) -> None:
        """Print a line for each item: `describe(item)`, or its JSON."""
        if self.as_json:
            return self.print_json_lines(items)
        first_batch, remaining_batches = self._split_batches(items)
        for batch in chain([first_batch], remaining_batches):
            print_lines(*map(describe, batch))
        return None

    def print_json_lines(self, items: Iterable[object]) -> None:
        first_batch, remaining_batches = self._split_batches(items)
        for batch in chain([first_batch], remaining_batches):
            _write_bytes(_escape_json(msgspec.json.Encoder().encode_lines(batch)))

    def print_json_chunks(self, chunks: Iterable[str]) -> None:
        """Stream the `chunks` of an encoded JSON document, which may not fit in memory."""
        if sys.stdout.isatty():
            return self.print_json(msgspec.json.decode("".join(chunks)))
        for chunk in chunks:
            _write_bytes(_escape_json(chunk.encode()))
        return _write_bytes(b"\n")

    def print_csv(self, kind: str, items: Iterable[object]) -> None:
        from ..wire.exports import format_export_header, format_export_items

        first_batch, remaining_batches = self._split_batches(items)
        print_document(format_export_header(kind, "csv"))
        for batch in chain([first_batch], remaining_batches):
            print_document(format_export_items(kind, "csv", batch))

    def _print_json_list(
        self, first_batch: list[Any], remaining_batches: Iterator[list[Any]]
    ) -> None:
        if len(first_batch) < _BATCH_SIZE:
            return self.print_json({"items": first_batch})
        _write_bytes(b'{"items":[', _encode_json(first_batch)[1:-1])
        for batch in remaining_batches:
            _write_bytes(b",", _encode_json(batch)[1:-1])
        return _write_bytes(b'],"position":%d}\n' % (self._source.position if self._source else 0))

    def _split_batches(self, items: Iterable[T]) -> tuple[list[T], Iterator[list[T]]]:
        """Return the first batch of `items` and an iterator over the remaining batches.

        The first is fetched eagerly, so that an error response is raised before any output.
        """
        items = iter(items)
        batches = iter(lambda: [*islice(items, _BATCH_SIZE)], [])
        first_batch = next(batches, [])
        if not first_batch:
            self.check_names()
        return first_batch, _prefetch_batches(batches) if self.remote and len(
            first_batch
        ) == _BATCH_SIZE else batches


def _prefetch_batches(batches: Iterator[list[T]]) -> Iterator[list[T]]:
    """Consume `batches` in a background thread, and re-raise its exception in the caller."""
    prefetched: Queue[list[T] | Exception] = Queue(maxsize=_MAX_PREFETCHED_BATCHES)

    def fetch_batches() -> None:
        try:
            for batch in batches:
                prefetched.put(batch)
            prefetched.put([])
        except Exception as error:
            prefetched.put(error)

    def get_batch() -> list[T]:
        if isinstance(batch := prefetched.get(), Exception):
            raise batch
        return batch

    # A daemon thread, because an executor would delay Ctrl-C until an unresponsive service answers.
    threading.Thread(target=fetch_batches, daemon=True).start()
    return iter(get_batch, [])


def format_json(value: object, indent: int = -1) -> str:
    return _encode_json(value, indent).decode()


def _encode_json(value: object, indent: int = -1) -> bytes:
    data = msgspec.json.encode(value)
    return _escape_json(data if indent < 0 else msgspec.json.format(data, indent=indent))


def _escape_json(json: bytes) -> bytes:
    if json.isascii() and b"\x7f" not in json:
        return json
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json.decode()).encode()


def _write_bytes(*chunks: bytes) -> None:
    """Write `chunks` to stdout unchanged, since JSON and files are UTF-8 in every locale."""
    sys.stdout.flush()
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.flush()


def print_lines(*lines: str) -> None:
    """Print `lines` in one write, so that a reader of the first line also receives the others."""
    sys.stdout.write("".join([f"{escape_controls(line)}\n" for line in lines]))


def print_stderr(*lines: str) -> None:
    for line in lines:
        print(escape_controls(line), file=sys.stderr)


def print_document(text: str) -> None:
    """Print a file's `text` verbatim, or with control characters escaped on a terminal."""
    if sys.stdout.isatty():
        print_lines(*text.expandtabs().splitlines())
    else:
        _write_bytes(text.encode())


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        _print_table_chunks(headings, [[*map(format_column, zip(*rows, strict=True))]])


def _print_table_chunks(headings: Sequence[str], chunks: Iterable[Sequence[Column]]) -> None:
    sys.stdout.writelines(render_table(headings, chunks, get_terminal_width()))


def get_terminal_width() -> int | None:
    """Return the width in columns, or None for a pipe, whose lines are never wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, as in `2 nodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def truncate_to_second(time: str | None) -> str | None:
    """Remove the fractional seconds from the RFC 3339 timestamp `time`."""
    return time and f"{time[:19]}Z"

"""Reads CSV rows, tolerating the variations that spreadsheets and data frames produce."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from ...common.yaml.loader import format_location, format_suggestion
from ...wire.errors import InvalidError
from .source import TraceFile, TraceRow

_MAX_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_MISSING_VALUES = {"nan", "na", "n/a", "#n/a", "null", "none"}
_TOTAL_ROW_LABELS = {"total", "totals", "total:", "grand total", "sum"}
# In a file separated by semicolons, 12.000 is likely to be twelve thousand.
_GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")


def find_header(source: TraceFile, column: str) -> tuple[int, str] | None:
    """Return the line number and separator of the header that contains `column`, or None."""
    for number, line in enumerate(islice(source.iter_lines(), _MAX_TITLE_LINES), 1):
        separator = max(_SEPARATORS, key=line.count)
        if column in map(_normalize_column_name, line.split(separator)):
            return number, separator
    return None


def read_table(
    source: TraceFile, header: tuple[int, str], required: Sequence[str], optional: Sequence[str]
) -> Iterator[TraceRow]:
    """Yield each non-empty row. Cells are trimmed, and a missing value becomes ""."""
    first, separator = header
    reader = csv.reader(
        islice(source.iter_lines(), first - 1, None), delimiter=separator, skipinitialspace=True
    )
    try:
        columns = [_normalize_column_name(cell) for cell in next(reader)]
        _check_columns(columns, required, optional, TraceRow(source.name, first, {}))
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _parse_row(source, first - 1 + reader.line_num, columns, cells)
    except csv.Error as error:
        raise InvalidError(
            f"{format_location(source.name, first - 1 + reader.line_num)}: {error}"
        ) from None


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[ -]", "_", cell.strip().strip('"').strip().lower())


def _check_columns(
    columns: list[str], required: Sequence[str], optional: Sequence[str], header: TraceRow
) -> None:
    seen: set[str] = set()
    for column in filter(None, columns):
        if column in seen:
            raise header.build_error(repr(column[:40]), "the header has this column twice")
        seen.add(column)
    for column in required:
        if column not in seen:
            raise header.build_error(column, "the header lacks this column")
    # Other columns are ignored, so a misspelled optional one would silently change the workload.
    missing = [column for column in optional if column not in seen]
    for column in sorted(seen.difference(required, optional)):
        if hint := format_suggestion(column, missing):
            raise header.build_error(repr(column[:40]), f"unknown column{hint}")


def _parse_row(source: TraceFile, line: int, columns: list[str], cells: list[str]) -> TraceRow:
    values = ["" if cell.strip().lower() in _MISSING_VALUES else cell.strip() for cell in cells]
    row = TraceRow(source.name, line, dict(zip(columns, values, strict=False)))
    if values[0].lower() in _TOTAL_ROW_LABELS:
        raise row.build_error("column 1", "this looks like a row of totals: remove it")
    if any(values[len(columns) :]):
        raise row.build_error(f"column {len(columns) + 1}", "the row is longer than the header")
    if missing_column := next(filter(None, columns[len(values) :]), None):
        raise row.build_error(repr(missing_column[:40]), "the row ends before this column")
    return row


def reject_grouped_numbers(row: TraceRow, *columns: str) -> None:
    """Raise if a value in `columns` has a dot that could be a thousands separator."""
    for column in columns:
        if _GROUPED_NUMBER.fullmatch(text := row.fields.get(column, "")):
            raise row.build_error(column, f"{text} is ambiguous: write numbers without separators")

"""Renders a table in blocks of rows, so that memory use does not grow with its length."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from .formatting import escape_controls, format_cell

# The number of rows that are buffered to compute column widths before any is printed.
BLOCK_ROWS = 10_000
_COLUMN_SEPARATOR = "  "

Column = list[str]


def format_column(values: Iterable[object]) -> Column:
    texts = [value if type(value) is str else format_cell(value) for value in values]
    return texts if "".join(texts).isprintable() else [*map(escape_controls, texts)]


def render_table(
    headings: Sequence[str], chunks: Iterable[Sequence[Column]], max_width: int | None
) -> Iterator[str]:
    """Yield the text of a table. Each of `chunks` has some rows, as one list of cells per column.

    `max_width` is the terminal's width, or None to disable wrapping.
    """
    block = [[heading.upper()] for heading in headings]
    widths = [0] * len(block)
    for chunk in chunks:
        for column, cells in zip(block, chunk, strict=True):
            column += cells
        if len(block[0]) > BLOCK_ROWS:
            widths = [*map(max, widths, map(_measure_column, block))]
            yield _render_block(block, widths, max_width)
            block = [[] for _ in headings]
    if not any(widths):
        # The table fits in one block, so columns that are empty in every row can be omitted.
        block = [column for column in block if any(column[1:])]
    if block and block[0]:
        width_pairs = zip(widths, map(_measure_column, block), strict=False)
        yield _render_block(block, [*map(max, width_pairs)], max_width)


def _render_block(block: list[Column], widths: list[int], max_width: int | None) -> str:
    if max_width and (fitted_widths := _fit_widths(block, widths, max_width)):
        block, widths = _wrap_block(block, fitted_widths), fitted_widths
    else:
        block = [[text or "-" for text in column] for column in block]
    padded = [*map(_pad_column, block[:-1], widths), block[-1]]
    return "\n".join(map(str.rstrip, map(_COLUMN_SEPARATOR.join, zip(*padded, strict=True)))) + "\n"


def _fit_widths(block: list[Column], widths: list[int], max_width: int) -> list[int] | None:
    """Return column widths reduced to fit `max_width`.

    Return None if `widths` already fit, or if fitting would split a word such as an id.
    """
    excess = sum(widths) + len(_COLUMN_SEPARATOR) * (len(widths) - 1) - max_width
    if excess <= 0:
        return None
    min_widths = [_measure_column(["-", *" ".join(column).split()]) for column in block]
    if sum(widths) - sum(min_widths) < excess:
        return None
    widths = [*widths]
    for _ in range(excess):
        shrinkable = (index for index, width in enumerate(widths) if width > min_widths[index])
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _wrap_block(block: list[Column], widths: list[int]) -> list[Column]:
    lines: list[Sequence[str]] = []
    for row in zip(*block, strict=True):
        lines += zip_longest(*map(_wrap_cell, row, widths), fillvalue="")
    return [[*column] for column in zip(*lines, strict=True)]


def _wrap_cell(text: str, width: int) -> list[str]:
    if len(text) <= width:
        return [text or "-"]
    return textwrap.wrap(text, width, break_on_hyphens=False)


def _measure_column(column: Column) -> int:
    return max(map(len if "".join(column).isascii() else _get_display_width, column), default=0)


def _pad_column(column: Column, width: int) -> Column:
    if "".join(column).isascii():
        return [text.ljust(width) for text in column]
    return [text + " " * (width - _get_display_width(text)) for text in column]


def _get_display_width(text: str) -> int:
    from rich.cells import cell_len

    return cell_len(text)

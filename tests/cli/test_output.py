"""Table layout and the streaming of long lists."""

import json

import pytest

from clew.service.cli.output import Output
from clew.service.cli.tables import BLOCK_ROWS, format_column, render_table
from clew.service.client import UnavailableError

ROWS = [["job-1", "日本語", None, "it waits for room"], ["job-22", "\x1b[2J", None, None]]
UNWRAPPED = """\
ID      NAME     NOTE
job-1   日本語   it waits for room
job-22  \\x1b[2J  -
"""
WRAPPED = """\
ID      NAME     NOTE
job-1   日本語   it waits
                 for room
job-22  \\x1b[2J  -
"""


@pytest.mark.parametrize(
    ("max_width", "expected"),
    [(None, UNWRAPPED), (34, UNWRAPPED), (26, WRAPPED), (21, UNWRAPPED)],
    ids=["a pipe", "just wide enough", "narrow", "too narrow for whole words"],
)
def test_table_wraps_to_terminal_width_only_at_whitespace(max_width, expected):
    columns = [*map(format_column, zip(*ROWS, strict=True))]

    assert "".join(render_table(["id", "name", "unused", "note"], [columns], max_width)) == expected


def test_long_table_is_streamed_and_keeps_empty_columns():
    chunks = iter([[["a"] * BLOCK_ROWS, [""] * BLOCK_ROWS], [["longer"], ["late"]]])
    text = render_table(["id", "note"], chunks, None)

    assert next(text) == "ID  NOTE\n" + "a   -\n" * BLOCK_ROWS
    assert [*text] == ["longer  late\n"]


def test_interrupted_list_is_invalid_json(capsys):
    def generate_items():
        yield from range(2500)
        raise UnavailableError("connection lost")

    with pytest.raises(UnavailableError):
        Output(as_json=True, remote=True).print_table(generate_items(), {}, "")

    with pytest.raises(json.JSONDecodeError):
        json.loads(capsys.readouterr().out)


def test_json_escapes_control_characters(capsys):
    names = ["\x7f", "\x1b\x9b\u202eé"]
    for name in names:
        Output(as_json=True).print_json_lines([name])

    lines = capsys.readouterr().out.splitlines()
    assert all(map(str.isprintable, lines))
    assert [*map(json.loads, lines)] == names

"""The help and the shell completion of every command."""

import inspect
import re

import pytest

from clew.service.cli.app import COMMANDS, GROUPS, load_command
from clew.service.cli.main import run_command


def read_help(capsys, command_path):
    assert run_command([*command_path.split(), "--help"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command_path", COMMANDS)
def test_help_describes_every_parameter_without_python_types(capsys, command_path):
    undescribed = [
        p.name
        for p in load_command(command_path).params
        if not (p.help or getattr(p, "hidden", False))
    ]

    assert undescribed == []
    assert re.findall(r"<[\w|\[\] ]+>", read_help(capsys, command_path)) == []


@pytest.mark.parametrize("group", ["", *GROUPS])
def test_command_list_does_not_truncate_summaries(capsys, group):
    listing = "".join(read_help(capsys, group).split())

    for command_path in [*COMMANDS, *GROUPS]:
        if command_path.rpartition(" ")[0] == group:
            summary = inspect.cleandoc(load_command(command_path).help).partition("\n\n")[0]
            assert "".join(summary.split()) in listing


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("clew res", ["plain,restore", "plain,resume"]),
        ("clew node un", ["plain,undrain"]),
        ("clew run --queue a --queue b --mem", ["plain,--memory"]),
        ("clew nodes --state dr", ["plain,draining"]),
        ("clew submit jo", ["file,jo"]),
    ],
)
def test_bash_completion(capsys, monkeypatch, command_line, expected):
    monkeypatch.setenv("_CLEW_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", command_line)
    monkeypatch.setenv("COMP_CWORD", str(command_line.count(" ")))

    assert run_command([]) == 0
    assert capsys.readouterr().out.split() == expected

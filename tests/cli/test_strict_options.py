"""A command line that would be misread is a usage error, before any request is sent."""

import shlex

import pytest

from clew.service.cli.main import run_command


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("apps --user ann --user bob", "--user takes one value"),
        ("containers --app a --application=b", "--application takes one value"),
        ("apps --queue ''", "--queue has an empty value"),
        ("--token '' whoami", "--token has an empty value"),
        ("run --gpu= -- true", "--gpu has an empty value"),
        ("run --name --gang -- true", "--name needs a value, but is followed by --gang"),
        ("run --queue -- true", "--queue needs a value"),
        ("node device n1 0 --healthy --unhealthy", "--healthy and --unhealthy contradict"),
        ("run python train.py --gpu 1", "--gpu is ambiguous after the program's name"),
        ("run python train.py --time=1h", "--time is ambiguous"),
        ("run -q research -- true", "'research' comes before --"),
        ("run --gang 4 -- true", "'4' comes before --"),
        ("run --mem=4G -- true", "Did you mean --memory?"),
        ("run --gres gpu:2 -- true", "Did you mean --gpu?"),
        ("apps -u ann", "Did you mean --user?"),
        ("scancel 12", "Did you mean 'clew cancel'?"),
        ("node list", "Did you mean 'clew nodes'?"),
        ("node drian n1", "'drain'"),
        ("backup ''", "An argument is empty"),
        ("events --url http://127.0.0.1:1 --data missing", "--url and --data"),
    ],
)
def test_misread_command_line_is_a_usage_error(capsys, monkeypatch, command_line, expected):
    monkeypatch.setenv("CLEW_URL", "invalid, so that no request can be sent")

    assert run_command(shlex.split(command_line)) == 2
    assert expected in capsys.readouterr().err

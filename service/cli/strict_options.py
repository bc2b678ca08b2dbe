"""Rejects command lines that the option parser would accept with another meaning than intended."""

from collections.abc import Iterator
from typing import Any

import click

from .foreign_spellings import FOREIGN_OPTIONS

# Options for which an empty value is an empty list.
_EMPTY_VALUE_ALLOWED = frozenset({"--daemonset-namespaces"})


def check_options(context: click.Context, arguments: list[str]) -> None:
    """Fail with a usage error if `arguments` would drop or misread an option.

    The typical cause is an unset shell variable, as in `--queue "$QUEUE"` or `--name $NAME`.
    """
    options = {
        spelling: parameter
        for parameter in context.command.params
        for spelling in (*parameter.opts, *parameter.secondary_opts)
        if isinstance(parameter, click.Option)
    }
    first_uses: dict[str | None, tuple[str, object]] = {}
    for spelling, value in _read_options(context, options, arguments):
        option = options[spelling]
        if value is not None and not value.strip() and spelling not in _EMPTY_VALUE_ALLOWED:
            context.fail(f"{spelling} has an empty value.")
        setting = (spelling in option.opts) if value is None else value
        first_spelling, first_setting = first_uses.setdefault(option.name, (spelling, setting))
        if first_setting != setting and value is None:
            context.fail(f"{first_spelling} and {spelling} contradict each other.")
        if first_setting != setting and not option.multiple:
            context.fail(f"{spelling} takes one value, but is given twice with different values.")


def reject_filters(**filters: object) -> None:
    """Fail if any of `filters` is given together with an id, which would make it ineffective."""
    for name, value in filters.items():
        if value is not None:
            raise click.BadParameter(
                "it filters a list, so it cannot go with an id", param_hint=f"--{name}"
            )


def _read_options(
    context: click.Context, options: dict[str, Any], arguments: list[str]
) -> Iterator[tuple[str, str | None]]:
    """Yield the spelling and value of each known option. The value of a flag is None."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            return
        spelling, equals, value = argument.partition("=")
        if spelling not in options:
            if context.allow_interspersed_args and not argument.strip():
                context.fail("An argument is empty.")
            if not (argument.startswith("-") or context.allow_interspersed_args):
                if not isinstance(context.command, click.Group):
                    _check_trailing_command(context, options, argument, [*remaining])
                return
            _reject_foreign_option(context, options, spelling)
        elif options[spelling].is_flag or options[spelling].count:
            yield spelling, None
        elif equals:
            yield spelling, value
        elif (value := next(remaining, None)) is not None:
            if value == "--" or value.partition("=")[0] in options:
                context.fail(f"{spelling} needs a value, but is followed by {value.split('=')[0]}.")
            yield spelling, value


def _reject_foreign_option(context: click.Context, options: dict[str, Any], spelling: str) -> None:
    if equivalents := [name for name in FOREIGN_OPTIONS.get(spelling, ()) if name in options]:
        context.fail(f"No such option: {spelling}. Did you mean {' or '.join(equivalents)}?")


def _check_trailing_command(
    context: click.Context, options: dict[str, Any], program: str, arguments: list[str]
) -> None:
    """Check a command that no `--` precedes, and in which Clew's options would be ignored."""
    from shutil import which

    if "--" in arguments and not ("/" in program or which(program)):
        context.fail(
            f"{program!r} comes before --, but is neither a program nor an option's value. "
            "If it is the program, put -- before it."
        )
    for argument in arguments:
        spelling = argument.partition("=")[0]
        if spelling.startswith("--") and spelling in options:
            context.fail(
                f"{spelling} is ambiguous after the program's name. For Clew, put it before "
                f"{program!r}. To pass it to the program, put -- before {program!r}."
            )

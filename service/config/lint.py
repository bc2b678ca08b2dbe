"""Warnings for queue-file values that are valid but probably unintended."""

import re
from collections.abc import Iterable, Mapping

from ..common.yaml.loader import Document
from ..wire.errors import InvalidError
from ..wire.quantities import is_bare_number, parse_amount_option
from .parse_context import ParseContext

# For each property: the range of bare numbers that suggests another unit, how such a number is
# read, and the unit that was probably meant.
_SUSPECT_BARE_NUMBERS = {
    "runtime.default": (0, 61, "seconds, not Slurm's minutes", "m"),
    "runtime.max": (0, 61, "seconds, not Slurm's minutes", "m"),
    "starvation.timeout": (0, 61, "seconds", "h"),
    "usage.halflife": (0, 61, "seconds", "d"),
    "preemption.deadzone": (1, 101, "a multiple of the guarantee", "%"),
}
_GROUP_PREFIX = re.compile(r"[@%+]|(?:g|groups?|u|users?)[:=]")
_GLOB = re.compile(r"[\w.-]*[\w-]\*")


def lint_amount(resource: str, text: str, document: Document, context: ParseContext) -> None:
    """Warn of an amount that a command-line option would reject as ambiguous."""
    try:
        parse_amount_option(resource, text, "")
    except InvalidError as error:
        context.add_warning(document, error.detail.removeprefix(": "))


def lint_properties(
    properties: Mapping[str, str], document: Document, context: ParseContext
) -> None:
    for key, text in properties.items():
        if not is_bare_number(text):
            continue
        if key == "user.share.min" and 0 < float(text) < 1:
            hint = f"you may mean {float(text) * 100:g}%"
            context.add_warning(
                document.get_child(key), f"{text} is read as {text}%, not as a fraction: {hint}"
            )
        elif key in _SUSPECT_BARE_NUMBERS:
            lower_bound, upper_bound, meaning, unit = _SUSPECT_BARE_NUMBERS[key]
            if lower_bound < float(text) < upper_bound:
                message = f"{text} is read as {meaning}: you may mean {text}{unit}"
                context.add_warning(document.get_child(key), message)


def lint_names(names: Iterable[str], document: Document, context: ParseContext) -> None:
    """Warn of user or group names that look like a list, a pattern or another system's syntax."""
    for name in names:
        if re.search(r"[,;]", name):
            context.add_warning(document, f"{name[:80]!r} is read as one name, not as a list")
        elif name != "*" and "*" in name:
            context.add_warning(document, f"{name[:80]!r} is read as one name, not as a pattern")
        elif prefix := _GROUP_PREFIX.match(name):
            context.add_warning(
                document, f"{prefix[0]!r} is read as part of the name {name[:80]!r}"
            )
        elif name == "ALL":
            context.add_warning(document, "'ALL' is read as a name: for everyone write '*'")


def lint_pattern(pattern: str | None, document: Document, context: ParseContext) -> None:
    if pattern and _GLOB.fullmatch(pattern):
        context.add_warning(
            document,
            f"{pattern[:80]!r} is a regular expression, and matches every name that contains "
            f"{pattern[:-2][:80]!r}: for a prefix write '^{pattern[:-1][:80]}'",
        )

"""Declarations and parsers of the options that several commands share."""

import math
import re
import sys
import time
from collections.abc import Callable, Container, Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import click
import msgspec

from ..wire.admission_limits import Limits
from ..wire.errors import ClewError, InvalidError
from ..wire.quantities import (
    Quantity,
    canonicalize_resource_name,
    check_resource_spelling,
    find_intended_resource,
    parse_amount,
    parse_amount_option,
    parse_duration,
)
from .parameters import Option


def _parse_retry_duration(value: str) -> float:
    if value == "inf":
        return math.inf
    try:
        return parse_duration(value, "--retry-for")
    except InvalidError as error:
        raise click.UsageError(error.detail) from None


UrlOption = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="URL of the service, or a comma-separated list. [env: CLEW_URL]",
    ),
]
TokenOption = Annotated[
    str | None, Option("--token", metavar="TOKEN", help="API token. [env: CLEW_TOKEN]")
]
CaOption = Annotated[
    Path | None,
    Option("--ca", metavar="FILE", help="CA certificate for TLS. [env: CLEW_CA]"),
]
RetryOption = Annotated[
    str,
    Option(
        "--retry-for",
        metavar="DURATION",
        type=_parse_retry_duration,
        envvar="CLEW_RETRY_FOR",
        help="Retry for this long while the service is unreachable.",
    ),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
DataOption = Annotated[
    Path | None,
    Option("--data", metavar="DIR", help="Read this data directory instead of a service."),
]
DatabaseOption = Annotated[
    str | None,
    Option("--database", metavar="URL", help="Read this PostgreSQL database instead of a service."),
]
LimitOption = Annotated[
    int | None,
    Option("--limit", metavar="N", min=1, help="Maximum number of items to print."),
]
LimitOverridesOption = Annotated[
    list[str] | None,
    Option(
        "--limit",
        metavar="NAME=N",
        envvar="CLEW_LIMITS",
        help=f"Change a limit: {', '.join(Limits.__struct_encode_fields__)}.",
    ),
]
PartitionOption = Annotated[
    str | None, Option("--partition", metavar="NAME", help="Partition name.")
]
CsvOption = Annotated[bool, Option("--csv", help="Print CSV, safe to open in a spreadsheet.")]
_POINT_IN_TIME_HELP = "A date or time (UTC by default), a duration ago such as 2h, or position:N."
AtOption = Annotated[str | None, Option("--at", metavar="WHEN", help=_POINT_IN_TIME_HELP)]
SinceOption = Annotated[
    str | None, Option("--since", metavar="WHEN", help=f"Start, inclusive. {_POINT_IN_TIME_HELP}")
]
UntilOption = Annotated[
    str | None,
    Option("--until", metavar="WHEN", help="End, exclusive. Written like --since."),
]
QueueFilter = Annotated[
    str | None,
    Option("--queue", metavar="QUEUE", help="Filter by queue, including its descendants."),
]
UserFilter = Annotated[str | None, Option("--user", metavar="USER", help="Filter by user.")]
NodeFilter = Annotated[str | None, Option("--node", metavar="ID", help="Filter by node.")]
ApplicationFilter = Annotated[
    str | None,
    Option("--application", "--app", metavar="ID", help="Filter by application."),
]
StateFilter = Annotated[str | None, Option("--state", metavar="STATE", help="Filter by state.")]


def check_time_options(**options: str | None) -> None:
    """Reject a value of --since, --until or --at that is invalid, or both a position and a date."""
    for name, text in options.items():
        if text is not None:
            from ..wire.time_parsing import check_point_in_time_option

            check_point_in_time_option(text, f"--{name}")


def check_period_order(since: str | None, until: str | None) -> None:
    """Reject an --until before --since, which would select nothing."""
    if since and until:
        from ..wire.time_parsing import parse_point_in_time

        now = time.time_ns() // 1000
        start, end = (
            parse_point_in_time(since, "--since", now),
            parse_point_in_time(until, "--until", now),
        )
        # A position cannot be compared with a time without the log.
        with suppress(TypeError):
            if end < start:  # pyright: ignore[reportOperatorIssue]
                raise InvalidError(f"--until: {until!r} is before --since {since!r}")


def parse_pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    """Parse the `NAME=VALUE` items of a repeatable `option`, such as `--label a=1`."""
    pairs: dict[str, str] = {}
    for text in items or ():
        name, equals, value = text.partition("=")
        if not (name.strip() and equals):
            raise click.BadParameter(f"expected NAME=VALUE, got {text!r}", param_hint=option)
        if value.startswith("=") or name.rstrip().endswith("!"):
            raise click.BadParameter(
                f"only NAME=VALUE is supported, got {text!r}", param_hint=option
            )
        if re.search(r",\s*[\w./-]+=", value):
            raise click.BadParameter(
                f"repeat the option for each pair in {text!r}", param_hint=option
            )
        if pairs.setdefault(name.strip(), value.strip()) != value.strip():
            raise click.BadParameter(f"{name!r} is given twice", param_hint=option)
    return pairs


def split_commas(items: Iterable[str] | None) -> list[str]:
    """Return the values of an option that may be repeated or comma-separated."""
    return [part.strip() for text in items or () for part in text.split(",") if part.strip()]


def check_mutually_exclusive(**options: object) -> None:
    """Fail with a usage error if more than one of `options` is set."""
    if len(names := [f"--{name}" for name, value in options.items() if value]) > 1:
        raise click.BadParameter("give only one of them", param_hint=" and ".join(names))


def parse_resource_options(
    items: list[str] | None, get_offered_names: Callable[[], Container[str]] = tuple
) -> dict[str, Quantity]:
    """Parse the items of --resources into canonical names and amounts, zeros included.

    A misspelling of a built-in resource is rejected, unless `get_offered_names` returns it.
    """
    amounts: dict[str, Quantity] = {}
    for name, text in parse_pairs(split_commas(items), "--resources").items():
        try:
            resource = canonicalize_resource_name(name)
            if find_intended_resource(name) and name not in get_offered_names():
                check_resource_spelling(name)
            if resource in amounts:
                raise InvalidError(f"{resource} is given twice, under two names")
        except InvalidError as error:
            raise InvalidError(f"--resources: {error.detail}") from None
        amounts[resource] = parse_amount_option(resource, text, f"--resources {name}")
    return amounts


def parse_limit_options(items: list[str] | None) -> Limits:
    """Return the default limits, overridden by the `NAME=N` items of --limit."""
    values: dict[str, int] = {}
    for name, text in parse_pairs(split_commas(items), "--limit").items():
        try:
            value = parse_amount(name, text)
            if not (isinstance(value, int) and value):
                raise InvalidError(f"expected a whole number of at least 1, got {text!r}")
        except InvalidError as error:
            raise click.BadParameter(f"{name}: {error.detail}", param_hint="--limit") from None
        if (field := name.replace("-", "_")) not in Limits.__struct_encode_fields__:
            known = ", ".join(Limits.__struct_encode_fields__)
            raise click.BadParameter(f"{name!r} is not one of {known}", param_hint="--limit")
        values[field] = value
    return msgspec.convert(values, Limits)


def describe_file(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_file(path: Path, max_bytes: int) -> bytes:
    """Read `path`, or standard input for `-`. Raise `InvalidError` if it exceeds `max_bytes`."""
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise InvalidError(f"{describe_file(path)} is over the limit of {max_bytes / 2**20:g} MiB")
    return data


@contextmanager
def convert_store_errors() -> Generator[None]:
    """Convert storage errors to `ClewError`, which is printed as one line with no traceback."""
    from ...events.log import StoreError
    from ...events.records import CorruptLogError

    try:
        yield
    except (StoreError, CorruptLogError) as error:
        raise ClewError(str(error)) from None


@contextmanager
def prefix_errors_with_file(path: Path) -> Generator[None]:
    """Prefix the message of an `InvalidError` raised inside with the name of `path`."""
    try:
        yield
    except InvalidError as error:
        raise InvalidError(f"{describe_file(path)}: {error.detail}") from None

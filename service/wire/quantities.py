"""Parsing and formatting of resource amounts and durations. See docs/units.md."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any

from msgspec import Meta

from ...events.units import MILLI, Amount, Resources, from_milli
from .errors import InvalidError

# Every JSON decoder represents integers exactly up to the first, and thousandths up to the second.
MAX_AMOUNT = 2**53
MAX_FRACTIONAL_AMOUNT = 10**12
MAX_SECONDS = 100 * 365 * 86400

# Integers are bounded when they are decoded, because a command is hashed as MessagePack, which
# holds only 64 bits, before it is validated.
# A number, or text such as "500m" or "4Gi".
Quantity = Annotated[int, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)] | float | str
# Seconds, or text such as "1h30m".
Duration = Annotated[int, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)] | float | str

# For an amount or a duration. It includes whitespace, because an amount's text is a cache key.
_MAX_TEXT_LENGTH = 100
# Resources with more names are not cached, which bounds the size of the cache.
_MAX_CACHED_NAMES = 6
_ALIASES = {"vcore": "cpu", "nvidia.com/gpu": "gpu"}
# Patterns for the names that other schedulers use, in lower case and without punctuation.
_BUILT_IN_NAME_PATTERNS = {
    "cpu": "(?:v|n|num)?(?:cpu|core)|cpucore|processor",
    "memory": "(?:mem|memory|ram)(?:[kmg]i?b|byte)?|memorie",
    "gpu": "(?:n|num|gres|nvidia|nvidiacom|yarnio)?gpu",
}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,252}")
_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_QUANTITY = re.compile(rf"([+-]?{_NUMBER}(?:[eE][+-]?[0-9]{{1,3}})?) *([A-Za-z]{{0,3}})")
_DECIMAL = {prefix: 1000**power for power, prefix in enumerate("KMGTPE", 1)}
_BINARY = {prefix: 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_KUBERNETES_SUFFIXES: dict[str, int | Decimal] = (
    {"": 1, "m": Decimal("0.001")}
    | {prefix.replace("K", "k"): factor for prefix, factor in _DECIMAL.items()}
    | {f"{prefix}i": factor for prefix, factor in _BINARY.items()}
)
# Docker, Spark and Slurm use powers of 1024. Kubernetes' meaning of a suffix takes precedence.
_BYTE_SUFFIXES = (
    {"b": 1, "B": 1, "K": 1024, "kB": 1000}
    | {prefix.lower(): _BINARY[prefix] for prefix in "GTP"}
    | {f"{prefix.lower()}b": factor for prefix, factor in _BINARY.items()}
    | {f"{prefix}B": factor for prefix, factor in _DECIMAL.items()}
    | {
        suffix: factor
        for prefix, factor in _BINARY.items()
        for infix in (f"{prefix}i", f"{prefix}iB")
        for suffix in (infix, infix.lower(), infix.upper(), infix.capitalize())
    }
    | _KUBERNETES_SUFFIXES
)
BUILT_IN_RESOURCES = frozenset(_BUILT_IN_NAME_PATTERNS)
_COUNTED_RESOURCES = ("cpu", "gpu")
# No process runs in less, so a smaller bare number in an option was meant in another unit.
_MIN_BARE_MEMORY_BYTES = 4 * 2**20
_MAX_LIKELY_GIBIBYTES = 128

_SECONDS_PER_UNIT = {
    unit: seconds
    for units, seconds in {
        "ns": 1e-9,
        "us µs μs": 1e-6,
        "ms": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
        "y year years": 365 * 86400,
    }.items()
    for unit in units.split()
}
# Compiled on first use, to keep them out of every command's start-up time.
_DURATION_TERM = rf"({_NUMBER}) ?([A-Za-zµμ]+) ?"
# Slurm's days-hours[:minutes[:seconds]], and hours:minutes:seconds.
_SLURM_DURATION = (
    r"([0-9]+)-([01]?[0-9]|2[0-4])(?::([0-5]?[0-9])(?::([0-5]?[0-9]))?)?"
    r"|([0-9]+):([0-5]?[0-9]|60):([0-5]?[0-9]|60)"
)


@lru_cache(maxsize=256)
def canonicalize_resource_name(name: str) -> str:
    """Validate `name`, and resolve an alias such as `vcore` to its canonical name."""
    if not _NAME.fullmatch(name):
        raise InvalidError(f"{name[:80]!r} is not a resource name: use letters, digits and ._/-")
    return _ALIASES.get(name, name)


def find_intended_resource(name: str) -> str | None:
    """Return the built-in resource of which `name` is a plural, case variant or foreign alias."""
    if _ALIASES.get(name, name) not in BUILT_IN_RESOURCES:
        normalized = re.sub(r"[._/-]", "", name.lower())
        for built_in, pattern in _BUILT_IN_NAME_PATTERNS.items():
            if re.fullmatch(f"(?:requests|limits)?(?:{pattern})s?", normalized):
                return built_in
    return None


def check_resource_spelling(name: str) -> None:
    """Reject a misspelling of a built-in resource, which would otherwise be a new resource.

    Only for new input: stored events and running nodes may hold such names.
    """
    if built_in := find_intended_resource(name):
        raise InvalidError(f"{name!r} is not a built-in resource: write {built_in!r}")


def is_byte_resource(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


def is_bare_number(text: str) -> bool:
    """Return whether `text` is an unsigned number with no unit."""
    return re.fullmatch(_NUMBER, text.strip()) is not None


def parse_quantity(text: str, *, allow_byte_units: bool = False) -> Decimal:
    """Return the value of a Kubernetes quantity, or of a size such as 4GB if `allow_byte_units`."""
    suffixes = _BYTE_SUFFIXES if allow_byte_units else _KUBERNETES_SUFFIXES
    if match := _QUANTITY.fullmatch(text):
        number, suffix = match.groups()
        if suffix in suffixes:
            return Decimal(number) * suffixes[suffix]
        if allow_byte_units and suffix[1:] in ("b", "B") and suffix[0].upper() in _BINARY:
            prefix = suffix[0].upper()
            raise InvalidError(
                f"{text[:40]!r} is ambiguous: write {number}{prefix}B for powers of 1000, "
                f"or {number}{prefix}i for powers of 1024"
            )
    examples = "2, 512Mi, 4Gi or 4GB" if allow_byte_units else "2, 0.5 or 500m"
    raise InvalidError(f"{text[:40]!r} is not a quantity such as {examples}")


def parse_amount(resource: str, quantity: Quantity) -> Amount:
    """Return `quantity` in cores, bytes or devices, exact to a thousandth."""
    if type(quantity) is int and 0 <= quantity <= MAX_AMOUNT:
        return quantity
    if type(quantity) is float and 0 < quantity < 10**6 and resource != "memory":
        thousandths = round(quantity * MILLI)
        if thousandths / MILLI == quantity:
            return from_milli(thousandths)
    return _parse_as_text(resource, quantity)


@lru_cache(maxsize=4096, typed=True)
def _parse_as_text(resource: str, quantity: Quantity) -> Amount:
    if len(text := str(quantity)) > _MAX_TEXT_LENGTH:
        raise InvalidError(
            f"{text.strip()[:40]!r} is not a quantity: the limit is {_MAX_TEXT_LENGTH} characters"
        )
    text = text.strip()
    quoted = repr(text[:40])
    value = parse_quantity(text, allow_byte_units=resource not in _COUNTED_RESOURCES)
    if value < 0:
        raise InvalidError(f"{quoted} is negative")
    if value > MAX_AMOUNT:
        raise InvalidError(f"{quoted} is too large: the limit is {MAX_AMOUNT}")
    if value > MAX_FRACTIONAL_AMOUNT and resource != "memory" and value % 1:
        raise InvalidError(
            f"{quoted} is too large for a fraction: the limit is {MAX_FRACTIONAL_AMOUNT}"
        )
    if resource == "memory":
        if text.endswith("m") and value % 1:
            raise InvalidError(
                f"{quoted} is a fraction of a byte: for mebibytes write {text[:-1]}Mi"
            )
        if 0 < value < 1:
            raise InvalidError(f"{quoted} is a fraction of a byte: add a unit such as Gi")
        return math.ceil(value)
    thousandths = round(value * MILLI)
    # The tolerance accepts floating-point error, as in 0.1 + 0.2.
    if abs(value * MILLI - thousandths) > Decimal("1e-6") or (value and not thousandths):
        raise InvalidError(f"{quoted} is finer than a thousandth")
    return from_milli(thousandths)


def parse_size_option(text: str, option: str) -> int:
    """Return the bytes in a command-line size. An error names `option`."""
    text = text.strip()
    if text.endswith("m") and is_bare_number(number := text[:-1].strip()):
        raise InvalidError(
            f"{option}: {text!r} is ambiguous: m is mebibytes in Docker and Spark, and "
            f"thousandths of a byte in Kubernetes. You probably mean {number}Mi"
        )
    return int(_parse_named_amount("memory", text, option))


def parse_amount_option(resource: str, text: str, option: str) -> Amount:
    """Like `parse_amount`, but reject forms that are likely mistakes on a command line."""
    text = text.strip()
    if resource == "memory" and is_bare_number(text) and 0 < float(text) < _MIN_BARE_MEMORY_BYTES:
        likely_unit = "Gi" if float(text) <= _MAX_LIKELY_GIBIBYTES else "Mi"
        raise InvalidError(
            f"{option}: {text!r} is ambiguous: a bare number is bytes in Kubernetes, and "
            f"mebibytes in Slurm. You probably mean {text}{likely_unit}; for bytes write {text}B"
        )
    if is_byte_resource(resource):
        return parse_size_option(text, option)
    if resource in _COUNTED_RESOURCES and re.fullmatch(rf"{_NUMBER} *[kKMGTPE]i?", text):
        raise InvalidError(
            f"{option}: {text!r} has a size suffix: expected a count such as 2, 0.5 or 500m"
        )
    return _parse_named_amount(resource, text, option)


def _parse_named_amount(resource: str, text: str, option: str) -> Amount:
    try:
        return parse_amount(resource, text)
    except InvalidError as error:
        raise InvalidError(f"{option}: {error.detail}") from None


def parse_resources(
    quantities: Mapping[str, Quantity], field: str, *, keep_zeros: bool = False
) -> Resources:
    """Return amounts by sorted canonical name. An error names `field` and the resource.

    Equal inputs may share one result, so the caller must not modify it.
    """
    parse = _parse_cached_resources if len(quantities) <= _MAX_CACHED_NAMES else _parse_resources
    try:
        return parse(keep_zeros, *quantities, *quantities.values())
    except InvalidError as error:
        raise InvalidError(f"{field}.{error.detail}") from None


def _parse_resources(keep_zeros: bool, *names_and_quantities: Any) -> Resources:
    """Parse the resource names, followed by their quantities. A flat cache key is the smallest."""
    amounts: Resources = {}
    name_count = len(names_and_quantities) // 2
    for index, input_name in enumerate(names_and_quantities[:name_count]):
        try:
            name = canonicalize_resource_name(input_name)
            if name in amounts:
                raise InvalidError(f"{name} is given twice, under two names")
            amounts[name] = parse_amount(name, names_and_quantities[name_count + index])
        except InvalidError as error:
            raise InvalidError(f"{input_name[:80]}: {error.detail}") from None
    return {name: amounts[name] for name in sorted(amounts) if keep_zeros or amounts[name]}


# `typed`, because True equals 1 but is not a quantity.
_parse_cached_resources = lru_cache(maxsize=8192, typed=True)(_parse_resources)


def parse_duration(duration: Duration, field: str) -> float:
    """Return the seconds in `duration`, zero or more. An error names `field`."""
    text = str(duration).strip()
    seconds = _parse_duration_text(text, field) if isinstance(duration, str | bool) else duration
    if not 0 <= seconds <= MAX_SECONDS:
        raise InvalidError(f"{field}: {text[:40]} is not between 0 seconds and 100 years")
    return round(float(seconds), 6)


def _parse_duration_text(text: str, field: str) -> float:
    if is_bare_number(text):
        return float(text)
    if 0 < len(text) <= _MAX_TEXT_LENGTH:
        if match := re.fullmatch(_SLURM_DURATION, text):
            parts = match.groups("0")
            days, hours, minutes, seconds = map(int, parts[:4] if match[1] else (0, *parts[4:]))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        if match := re.fullmatch(r"([0-9]+):([0-9]{1,2})", text):
            first, second = map(int, match.groups())
            raise InvalidError(
                f"{field}: {text!r} is ambiguous: write {first}h{second}m for hours and minutes, "
                f"or {first}m{second}s for minutes and seconds"
            )
        if match := re.fullmatch(r"([0-9]{1,3}) ?M", text):
            raise InvalidError(
                f"{field}: {text!r} is ambiguous: write {match[1]}m for minutes, "
                f"or {int(match[1]) * 30}d for months"
            )
        terms = re.findall(_DURATION_TERM, text)
        factors = [_SECONDS_PER_UNIT.get(unit.lower(), 0) for _, unit in terms]
        # A repeated unit, as in 1m30m, is a typo for another unit.
        if (
            all(factors)
            and len(set(factors)) == len(terms)
            and not re.sub(_DURATION_TERM, "", text)
        ):
            return sum(float(term[0]) * factor for term, factor in zip(terms, factors, strict=True))
    raise InvalidError(
        f"{field}: {text[:40]!r} is not a duration such as 90s, 1h30m, 1:30:00 or 2-12:00:00"
    )


def parse_positive_duration(duration: Duration | None, field: str) -> float | None:
    if duration is None:
        return None
    if not (seconds := parse_duration(duration, field)):
        raise InvalidError(f"{field}: it must be more than zero")
    return seconds


def format_duration(seconds: float) -> str:
    """Format `seconds` exactly, as text that `parse_duration` accepts, such as 1h30m."""
    minutes, remainder = divmod(round(seconds, 6), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    terms = zip((days, hours, minutes, remainder), "dhms", strict=True)
    return "".join(_format_decimal(value, 6) + unit for value, unit in terms if value) or "0s"


def _format_decimal(value: float, max_decimals: int) -> str:
    return f"{value:.{max_decimals}f}".rstrip("0").removesuffix(".")


def format_amount(resource: str, amount: Amount) -> str:
    """Format `amount` for display: bytes in the largest binary unit, others to a thousandth."""
    if is_byte_resource(resource):
        for prefix in "EPTGMK":
            # The rounded value decides the unit, so that 1 byte under 1Gi is not 1024Mi.
            if abs(amount) >= _BINARY[prefix] * (1 - 0.005 / 1024):
                return f"{_format_decimal(amount / _BINARY[prefix], 2)}{prefix}i"
        return str(round(amount))
    return str(amount) if isinstance(amount, int) else _format_decimal(amount, 3)


def format_distinct_amounts(resource: str, first: Amount, second: Amount) -> tuple[str, str]:
    """Format two amounts that are being compared, exactly if rounding would make them equal."""
    texts = format_amount(resource, first), format_amount(resource, second)
    return (f"{first:,}", f"{second:,}") if texts[0] == texts[1] else texts


def format_resources(resources: Resources) -> str:
    parts = (f"{name} {format_amount(name, amount)}" for name, amount in resources.items())
    return ", ".join(parts) or "nothing"

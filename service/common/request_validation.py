"""Decodes request bodies and parameters into their types, with errors that name the field."""

import codecs
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import orjson
from msgspec import Struct

from ..wire.errors import InvalidError
from ..wire.validation_messages import JSON_TYPE_NAMES, format_key_step, reword_type_error
from .yaml.loader import format_suggestion
from .yaml.typed_conversion import get_expected_types, get_struct_fields

_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\[\.\.\.\]")
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
_MISSING_FIELD = re.compile(r"Object missing required field `(.*)`")
_ERROR_LOCATION = re.compile(r"(.*) - at `(key` in `)?\$([\w.\[\]]*)`", re.DOTALL)
_BOUNDS = {" of length": " with a length", " >= ": " of at least ", " <= ": " of at most "}
# The search for the invalid entry of a map checks at most this many.
_MAX_KEYS_CHECKED = 2000


class BodyDecoder:
    """Decodes JSON as `annotation` or, with `many`, also as an array of it."""

    def __init__(self, annotation: Any, *, many: bool = False) -> None:
        self.annotation = annotation | list[annotation] if many else annotation
        self._decode = msgspec.json.Decoder(self.annotation).decode

    def __call__(self, data: bytes) -> Any:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            return self._decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            message = str(error)
        _reject_out_of_range_number(data)
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError as error:
            location = f"line {error.lineno}, column {error.colno}"
            raise InvalidError(f"the body is not JSON: {location}: {error.msg}") from None
        raise InvalidError(_format_validation_error(message, value, self.annotation, "the body"))


def _reject_out_of_range_number(data: bytes) -> None:
    """Name the field of a non-finite number or one over 64 bits, which orjson cannot represent."""
    if not re.search(rb"[0-9]{19}|[0-9][eE]\+?[0-9]{3}|NaN|Infinity", data):
        return
    pending: list[tuple[str, Any]] = []
    with suppress(ValueError, RecursionError):
        pending.append(("", json.loads(data)))
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += ((path + format_key_step(key), item) for key, item in value.items())
        elif isinstance(value, list):
            pending += ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, int | float) and not -(2**63) <= value < 2**63:
            field = path.removeprefix(".")[:400] or "the body"
            raise InvalidError(f"{field}: the number {str(value)[:40]} is out of range")


def read_query(pairs: Iterable[tuple[str, str]], query_type: type[Struct]) -> Any:
    """Convert the query string's `pairs` to `query_type`, or raise `InvalidError`."""
    fields = get_struct_fields(query_type)
    values: dict[str, Any] = {}
    for name, text in pairs:
        if name not in fields:
            hint = format_suggestion(name, fields)
            raise InvalidError(f"{name[:80]!r} is not a query parameter of this route{hint}")
        read_parameter(name, text, str)
        if fields[name].default == ():
            values.setdefault(name, []).extend(text.split(","))
        elif values.setdefault(name, text) != text:
            raise InvalidError(f"{name}: it is given twice")
    for name, value in values.items():
        # Lax conversion would read the text "null" as no value.
        if not isinstance(value, str) or str not in get_expected_types(fields[name].type).scalars:
            values[name] = _convert_value(name, value, fields[name].type, strict=False)
    return _convert_value("", values, query_type)


def read_parameter(name: str, text: str, annotation: Any) -> Any:
    if not text.isprintable():
        raise InvalidError(f"{name}: expected printable text")
    return _convert_value(name, text, annotation, strict=False)


def _convert_value(name: str, value: object, annotation: Any, *, strict: bool = True) -> Any:
    try:
        return msgspec.convert(value, annotation, strict=strict)
    except msgspec.ValidationError as error:
        raise InvalidError(
            _format_validation_error(str(error), value, annotation, name, name)
        ) from None


def _format_validation_error(
    message: str, value: Any, annotation: Any, root_name: str, prefix: str = ""
) -> str:
    """Rewrite msgspec's `message` about `value` as "field path: problem"."""
    # A top-level message ends with the unknown field's name, which may look like a location.
    is_top_level = (unknown := _UNKNOWN_FIELD.fullmatch(message)) and unknown[1] in value
    location = None if is_top_level else _ERROR_LOCATION.fullmatch(message)
    problem, in_key, steps = location.groups() if location else (message, None, "")
    path, value, annotation = _resolve_path(steps, value, annotation)
    if in_key:
        annotation = get_expected_types(annotation).entry[0]
        value = _find_invalid_key(((key, key) for key in value or ()), annotation)
    expected = get_expected_types(annotation)
    if unknown := _UNKNOWN_FIELD.fullmatch(problem):
        field_names = get_struct_fields(expected.structs[0]) if expected.structs else ()
        path, problem = (
            path + format_key_step(unknown[1]),
            "unknown field" + format_suggestion(unknown[1], field_names),
        )
    elif missing := _MISSING_FIELD.fullmatch(problem):
        path, problem = path + format_key_step(missing[1]), "this field is required"
    elif "matching regex" in problem:
        problem = f"expected {expected.description or 'other text'}, got {str(value)[:40]!r}"
    elif problem.startswith("Invalid enum value"):
        problem = f"{str(value)[:40]!r} is not one of {', '.join(_list_choices(annotation))}"
    else:
        problem = reword_type_error(problem, JSON_TYPE_NAMES)
        for phrase, replacement in _BOUNDS.items():
            problem = problem.replace(phrase, replacement)
    field = (prefix + path).removeprefix(".") or root_name
    return f"{field}: {'bad key: ' if in_key else ''}{problem[:400]}"


def _resolve_path(steps: str, value: Any, annotation: Any) -> tuple[str, Any, Any]:
    """Return the path, value and annotation at `steps`, adding the map keys that msgspec omits."""
    path = ""
    try:
        for name, index in _PATH_STEP.findall(steps):
            expected = get_expected_types(annotation)
            if name:
                step, annotation = name, get_struct_fields(expected.structs[0])[name].type
            elif index:
                step, annotation = int(index), expected.get_item_type(int(index))
            else:
                annotation = expected.entry[1]
                step = _find_invalid_key(value.items(), annotation)
            value = value[step]
            path += f"[{step}]" if isinstance(step, int) else format_key_step(str(step))
    except (LookupError, TypeError, AttributeError):
        # The key was not among those checked, or a duplicate key hid the invalid value.
        return steps, None, Any
    return path, value, annotation


def _find_invalid_key(entries: Iterable[tuple[str, object]], annotation: Any) -> str | None:
    for key, value in islice(entries, _MAX_KEYS_CHECKED):
        try:
            msgspec.convert(value, annotation)
        except msgspec.ValidationError:
            return key
    return None


def _list_choices(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [
        choice for part in getattr(annotation, "__args__", ()) for choice in _list_choices(part)
    ]

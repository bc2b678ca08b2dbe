"""Type-directed conversion of scalars: `no` is a string in a `str` field, and otherwise false."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import Struct
from msgspec.structs import FieldInfo, fields

from .nodes import YamlNode

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "false": False}
_YAML_BOOLEANS = _BOOLEANS | {"yes": True, "no": False, "on": True, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_PADDED = re.compile(r"[-+]?0[0-9]")


@dataclass
class ExpectedTypes:
    """The alternatives of an annotation, by the kind of node that each can be read from."""

    scalars: set[type] = field(default_factory=set)
    structs: list[type[Struct]] = field(default_factory=list)
    # The key and value annotations of a dictionary.
    entry: tuple[Any, Any] = (Any, Any)
    # The annotations of a sequence's items. The last one applies to all remaining items.
    items: tuple[Any, ...] = (Any,)
    # The annotation's description, which errors show instead of its regular expression.
    description: str | None = None

    def convert_scalar(self, node: YamlNode) -> object:
        """Return the value of the scalar `node`, as an expected type if possible."""
        text = node.value
        scalar_types = self.scalars
        accepts_text = str in scalar_types
        # Quotes force a string only where a string is allowed, since templates quote numbers too.
        if not isinstance(text, str) or (node.style and accepts_text):
            return text
        if is_null(node):
            return "" if accepts_text and not text and NoneType not in scalar_types else None
        if accepts_text and len(scalar_types) == 1:
            return text
        booleans = _BOOLEANS if accepts_text else _YAML_BOOLEANS
        if text.lower() in booleans and (bool in scalar_types or not accepts_text):
            return booleans[text.lower()]
        if accepts_text and (_PADDED.match(text) or scalar_types.isdisjoint((int, float))):
            return text
        if _INTEGER.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text) and (float in scalar_types or not accepts_text):
            return number if math.isfinite(number := float(text)) else text
        return text

    def select_struct(self, entries: dict[str, YamlNode]) -> type[Struct] | None:
        """Return the struct type for `entries`: the only candidate, or the one with its tag."""
        for candidate in self.structs:
            config = candidate.__struct_config__
            tag = entries.get(config.tag_field or "")
            if len(self.structs) == 1 or (tag and tag.value == str(config.tag)):
                return candidate
        return None

    def get_item_type(self, index: int) -> Any:
        return self.items[min(index, len(self.items) - 1)]


def is_null(node: YamlNode) -> bool:
    return not node.style and isinstance(node.value, str) and node.value in _NULLS


@cache
def get_struct_fields(struct: type[Struct]) -> dict[str, FieldInfo]:
    return {info.encode_name: info for info in fields(struct)}


@cache
def get_expected_types(annotation: Any) -> ExpectedTypes:
    expected = ExpectedTypes()
    _collect_types(annotation, expected)
    return expected


def _collect_types(annotation: Any, expected: ExpectedTypes) -> None:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        _collect_types(arguments[0], expected)
        expected.description = getattr(arguments[1], "description", None)
    elif origin in (Union, UnionType):
        for alternative in arguments:
            _collect_types(alternative, expected)
    elif origin is Literal:
        expected.scalars.update(map(type, arguments))
    elif origin in (Any, object):
        expected.scalars.update((NoneType, bool, int, float, str))
    elif origin in (dict, Mapping):
        expected.entry = arguments or expected.entry
    elif arguments:
        expected.items = tuple(argument for argument in arguments if argument is not ...)
    elif origin in (NoneType, bool, int, float):
        expected.scalars.add(origin)
    elif isinstance(origin, type) and issubclass(origin, Struct):
        expected.structs.append(origin)
    elif isinstance(origin, type) and issubclass(origin, Enum):
        expected.scalars.update(type(member.value) for member in origin)
    else:
        expected.scalars.add(str)

"""msgspec's validation errors, reworded for the author of a JSON or YAML document."""

import re
from collections.abc import Mapping

_TYPE_UNION = re.compile(r"`((?:str|int|float|bool|object|array|null| \| )+)`")
_SCALAR_NAMES = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
}
JSON_TYPE_NAMES = _SCALAR_NAMES | {"object": "an object", "array": "an array"}
YAML_TYPE_NAMES = _SCALAR_NAMES | {"object": "a mapping", "array": "a list", "null": "nothing"}


def reword_type_error(message: str, type_names: Mapping[str, str]) -> str:
    """Reword a `message` such as "Expected `int` >= 1" with the `type_names` of a format."""

    def format_union(match: re.Match[str]) -> str:
        names = match[1].split(" | ")
        implied = {"null"} if len(names) > 1 else set()
        implied |= {"int"} if "float" in names else set()
        return " or ".join(type_names.get(name, name) for name in names if name not in implied)

    return _TYPE_UNION.sub(format_union, message).replace("Expected", "expected")


def format_key_step(key: str) -> str:
    """Return the part of a field path that selects `key`."""
    return f".{key}" if key.isprintable() and 0 < len(key) <= 80 else f"[{key[:80]!r}]"

"""Reads YARN's flat key-value settings, and tracks which keys the import has used."""

import re
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException, ElementTree
from msgspec import Struct

from ...common.yaml.loader import load_yaml
from ...wire.errors import InvalidError

PREFIX = "yarn.scheduler.capacity."

_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,15}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE]-?[0-9])?")
_VARIABLE = re.compile(r"\$\{([^${}]{1,500})\}")
# Hadoop's own limit on substitutions in one value.
_MAX_SUBSTITUTIONS = 20


class _Property(Struct):
    name: str
    value: str | None = None


class _SchedulerConf(Struct):
    property: list[_Property]


class YarnSettings:
    """The settings of one file. A `key` omits `PREFIX`, unless it starts with `yarn.`."""

    def __init__(self, data: bytes, max_bytes: int) -> None:
        if len(data) > max_bytes:
            raise InvalidError(f"the file is over the limit of {max_bytes:,} bytes")
        is_json = data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
        pairs = _read_json(data, max_bytes) if is_json else _read_xml(data)
        # The last duplicate of a key wins, and an empty value counts as unset.
        self._values = {name.strip(): value for name, value in pairs if value}
        self._remaining_expansion_bytes = max_bytes
        self._used_keys: set[str] = set()
        self._notes: dict[tuple[str, str], None] = {}

    def list_keys(self) -> list[str]:
        return [name.removeprefix(PREFIX) for name in self._values]

    def has_key(self, key: str) -> bool:
        return _qualify_key(key) in self._values

    def get_raw(self, key: str) -> str | None:
        """Return the untrimmed value with variables expanded, or None, and mark `key` as used."""
        name = _qualify_key(key)
        if (value := self._values.get(name)) is None:
            return None
        if name not in self._used_keys:
            self._used_keys.add(name)
            value = self._values[name] = self._substitute_variables(key, value)
        return value

    def get_text(self, key: str) -> str:
        return (self.get_raw(key) or "").strip()

    def get_names(self, key: str) -> list[str]:
        names = (name.strip() for name in self.get_text(key).split(","))
        return list(dict.fromkeys(filter(None, names)))

    def get_boolean(self, key: str) -> bool | None:
        text = self.get_text(key).lower()
        if text not in ("", "true", "false"):
            raise self.build_error(key, f"{text[:40]!r} is neither true nor false")
        return text == "true" if text else None

    def get_number(self, key: str) -> float | None:
        return self.parse_number(key, text) if (text := self.get_text(key)) else None

    def parse_number(self, key: str, text: str) -> float:
        if not _NUMBER.fullmatch(text):
            raise self.build_error(key, f"{text[:40]!r} is not a number")
        return float(text)

    def build_error(self, key: str, message: str) -> InvalidError:
        return InvalidError(f"{self._format_key(key)}: {message}")

    def add_note(self, key: str, reason: str) -> None:
        """Record that `key` was not converted, or was converted only in part."""
        self._notes[key, reason] = None

    def list_unused_keys(self) -> list[str]:
        return [key for key in self.list_keys() if _qualify_key(key) not in self._used_keys]

    def format_notes(self) -> list[str]:
        return [f"{self._format_key(key)}: {reason}" for key, reason in self._notes]

    def _format_key(self, key: str) -> str:
        name = key if key in self._values else _qualify_key(key)
        return name if name.isprintable() else repr(name)

    def _substitute_variables(self, key: str, value: str) -> str:
        for _ in range(_MAX_SUBSTITUTIONS):
            if not (match := _VARIABLE.search(value)):
                return value
            if match[1] not in self._values:
                raise self.build_error(key, f"{match[0][:80]!r} is not set in this file")
            self._remaining_expansion_bytes -= len(self._values[match[1]])
            if self._remaining_expansion_bytes < 0:
                break
            value = value.replace(match[0], self._values[match[1]], 1)
        raise self.build_error(key, "its variables refer to themselves, or expand too far")


def _qualify_key(key: str) -> str:
    return key if key.startswith("yarn.") else PREFIX + key


def _read_json(data: bytes, max_bytes: int) -> list[tuple[str, str | None]]:
    properties = load_yaml(data, max_bytes=max_bytes).convert_to(_SchedulerConf).property
    return [(entry.name, entry.value) for entry in properties]


def _read_xml(data: bytes) -> list[tuple[str, str | None]]:
    try:
        root = ElementTree.fromstring(data.lstrip(b" \t\r\n"))
    except (ParseError, LookupError) as error:
        hint = " (a YuniKorn file needs no import: apply it)" if b"partitions:" in data else ""
        raise InvalidError(f"not well-formed XML: {error}{hint}") from None
    except DefusedXmlException:
        raise InvalidError("XML entities are not expanded: write their values in place") from None
    except ValueError as error:
        raise InvalidError(f"{error}: save the file as UTF-8") from None
    if root.tag != "configuration":
        raise InvalidError(
            f"the top element is <{root.tag[:80]}>, not capacity-scheduler.xml's <configuration>"
        )
    if root.find(".//{http://www.w3.org/2001/XInclude}include") is not None:
        raise InvalidError("xi:include is not followed: paste the included properties in its place")
    return [
        (entry.findtext("name", entry.get("name", "")), entry.findtext("value", entry.get("value")))
        for entry in root.iter("property")
    ]

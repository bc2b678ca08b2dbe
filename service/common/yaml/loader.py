"""Loads user-written YAML or JSON. Every validation error names its line."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import NoneType
from typing import Any, TypeVar, overload

import msgspec

from ...wire.admission_limits import Limits
from ...wire.errors import InvalidError
from ...wire.validation_messages import YAML_TYPE_NAMES, format_key_step, reword_type_error
from .nodes import YamlError, YamlNode, parse_document
from .typed_conversion import get_expected_types, get_struct_fields, is_null

T = TypeVar("T")
DocumentPathStep = str | int

MAX_DEPTH = 100

_MESSAGE_REPLACEMENTS = {
    "Object missing required field": "missing field",
    "Invalid enum value": "unknown value",
}


def load_yaml(
    text: str | bytes,
    source: str = "",
    *,
    max_bytes: int = Limits().body_bytes,
    max_depth: int = MAX_DEPTH,
) -> "Document":
    """Parse one document. `source` names it in errors; `max_bytes` counts expanded aliases."""
    try:
        data = text.encode() if isinstance(text, str) else text
        if len(data) > max_bytes:
            raise InvalidError(f"{source or 'the file'} is over the limit of {max_bytes:,} bytes")
        return Document(parse_document(data.decode("utf-8-sig"), max_bytes, max_depth), source)
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        before = error.object[: error.start]
        line = 1 + (before.count("\n") if isinstance(before, str) else before.count(b"\n"))
        raise InvalidError(
            f"{format_location(source, line)}: not UTF-8 text: save it as UTF-8"
        ) from None
    except YamlError as error:
        raise InvalidError(f"{format_location(source, error.line)}: {error.problem}") from None


def format_location(source: str, line: int) -> str:
    return f"{source}, line {line}" if source else f"line {line}"


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" suffix if `name` is close to one of `candidates`, else ""."""
    matches = get_close_matches(name[:80].lower(), list(candidates), 1, 0.8)
    return f" (did you mean {matches[0]}?)" if matches else ""


class Document:
    """A YAML document or one of its subtrees, with its source, line and path.

    A struct may declare a field as a `Document`, to defer its conversion and keep its line.
    """

    __slots__ = ("_label", "_node", "_path", "source")

    def __init__(
        self, node: YamlNode, source: str, path: tuple[DocumentPathStep, ...] = (), label: str = ""
    ) -> None:
        self._node = node
        self._path = path
        self._label = label
        self.source = source

    @property
    def line(self) -> int:
        return self._node.line

    @property
    def value(self) -> Any:
        """The content as JSON types: `no`, `010`, `1:30` and dates remain strings."""
        return self._to_builtins(Any)

    def load_embedded(self, name: str, *, max_bytes: int, max_depth: int) -> "Document":
        """Parse this node's string as a nested document. Return any other node as it is."""
        text = self._node.value
        if not isinstance(text, str):
            return self.with_label("")
        if self._node.style == "|":
            # Leading blank lines make the line numbers match those of the outer file.
            text, name = "\n" * self.line + text, self.source
        return load_yaml(text, name, max_bytes=max_bytes, max_depth=max_depth)

    def get_keys(self) -> list[str]:
        """Return the keys of a mapping, or an empty list for any other node."""
        return list(self._node.value) if isinstance(self._node.value, dict) else []

    def get_child(self, *path: DocumentPathStep) -> "Document":
        """Return the subtree at `path`. A missing one is null, and has its parent's line."""
        node = self._node
        for step in path:
            node = node.get_child(step) or YamlNode("", node.line)
        return Document(node, self.source, self._path + path, self._label)

    def with_label(self, label: str) -> "Document":
        """Return the same subtree, identified in messages by `label` instead of its path."""
        return Document(self._node, self.source, label=label)

    def format_message(self, message: str) -> str:
        """Return `message`, prefixed with this node's line and path."""
        path = "".join(map(_format_path_step, self._path)).removeprefix(".")
        parts = (format_location(self.source, self.line), self._label, path, message)
        return ": ".join(part for part in parts if part)

    def make_error(self, message: str) -> InvalidError:
        return InvalidError(self.format_message(message))

    @contextmanager
    def locate_errors(self) -> Generator[None]:
        """Add this node's line and path to an `InvalidError` that is raised in the block."""
        try:
            yield
        except InvalidError as error:
            raise self.make_error(error.detail.removeprefix(": ")) from None

    @overload
    def convert_to(self, annotation: type[T]) -> T: ...
    @overload
    def convert_to(self, annotation: Any) -> Any: ...
    def convert_to(self, annotation: Any) -> Any:
        """Convert to the msgspec type `annotation`. A plain scalar takes its field's type."""
        try:
            return msgspec.convert(self._to_builtins(annotation), annotation)
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at `")[0]
        # msgspec's paths omit dictionary keys, so find the innermost child that fails by itself.
        for step, child, key_type, child_type in self._iterate_children(annotation):
            try:
                msgspec.convert(_convert_key(str(step), key_type), key_type)
            except msgspec.ValidationError as error:
                raise child.make_error(
                    f"bad key: {_format_validation_error(str(error), str(step))}"
                ) from None
            child.convert_to(child_type)
        if "matching regex" in problem and (rule := get_expected_types(annotation).description):
            problem = f"expected {rule}"
        raise self.make_error(_format_validation_error(problem, self._node.value))

    def _to_builtins(self, annotation: Any) -> Any:
        if annotation is Document:
            return self
        content = self._node.value
        if isinstance(content, str):
            return get_expected_types(annotation).convert_scalar(self._node)
        if isinstance(content, list):
            return [
                child._to_builtins(child_type)
                for _, child, _, child_type in self._iterate_children(annotation)
            ]
        return {
            _convert_key(str(step), key_type): child._to_builtins(child_type)
            for step, child, key_type, child_type in self._iterate_children(annotation)
        }

    def _iterate_children(
        self, annotation: Any
    ) -> Iterator[tuple[DocumentPathStep, "Document", Any, Any]]:
        """Yield each child's key or index, the child, and the types of its key and its value."""
        content, expected = self._node.value, get_expected_types(annotation)
        if isinstance(content, list):
            for index in range(len(content)):
                yield index, self.get_child(index), Any, expected.get_item_type(index)
        elif isinstance(content, dict):
            struct = expected.select_struct(content)
            for key, node in content.items():
                if struct is None:
                    yield key, self.get_child(key), *expected.entry
                elif info := get_struct_fields(struct).get(key):
                    # An optional key with a null value counts as omitted.
                    if info.required or not is_null(node) or _is_nullable(info.type):
                        yield key, self.get_child(key), Any, info.type
                elif key == struct.__struct_config__.tag_field:
                    yield key, self.get_child(key), Any, type(struct.__struct_config__.tag)
                elif struct.__struct_config__.forbid_unknown_fields:
                    raise self.get_child(key).make_error(
                        "unknown field" + format_suggestion(key, get_struct_fields(struct))
                    )


def _is_nullable(annotation: Any) -> bool:
    return NoneType in get_expected_types(annotation).scalars


def _convert_key(text: str, annotation: Any) -> object:
    expected = get_expected_types(annotation)
    return text if str in expected.scalars else expected.convert_scalar(YamlNode(text, 0))


def _format_path_step(step: DocumentPathStep) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return format_key_step(step)


def _format_validation_error(problem: str, value: object) -> str:
    """Rewrite msgspec's message `problem` with YAML's type names, and append `value`."""
    problem = reword_type_error(problem, YAML_TYPE_NAMES)
    for phrase, replacement in _MESSAGE_REPLACEMENTS.items():
        problem = problem.replace(phrase, replacement)
    if isinstance(value, str) and value and problem.startswith("expected"):
        problem += f" ({value[:40]!r})"
    return problem[:400]

"""Parses YAML into a tree that has line numbers, and keeps every scalar as a string."""

import re
from dataclasses import dataclass, field

import msgspec
import yaml

_TAG_PREFIX = "tag:yaml.org,2002:"
_TEXT_TAGS = {"!", f"{_TAG_PREFIX}str"}
_KINDS = ("int", "float", "bool", "null", "map", "seq")
_TAGS = {None, *_TEXT_TAGS, *(_TAG_PREFIX + kind for kind in _KINDS)}
# Valid in JSON but not in YAML 1.1. Escaped backslashes are matched only to skip them.
_JSON_ONLY = re.compile(
    r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|[\t\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"
)
# A no-break space in an indent or after a key, as in text copied from a web page.
_NO_BREAK_SPACE = re.compile(r"[ -]*(?:\w[\w.-]*:)?\xa0")
_TOO_DEEP = "nested too deeply: the limit is {} levels"


class YamlError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line
        self.problem = problem


@dataclass(slots=True)
class YamlNode:
    value: "str | list[YamlNode] | dict[str, YamlNode]"
    line: int
    # A scalar's quote or block character. It is empty for a plain scalar.
    style: str = ""

    def get_child(self, step: str | int) -> "YamlNode | None":
        if isinstance(self.value, dict):
            return self.value.get(str(step))
        if isinstance(self.value, list) and isinstance(step, int) and step < len(self.value):
            return self.value[step]
        return None


@dataclass(slots=True)
class _OpenCollection:
    """A collection whose end has not been read yet."""

    node: YamlNode
    anchor: str | None
    start: int
    height: int = 1
    key: YamlNode | None = None
    merged: list[YamlNode] = field(default_factory=list)


def parse_document(text: str, max_bytes: int, max_depth: int) -> YamlNode:
    """Return the root of the single document in `text`. An empty document is an empty scalar."""
    text = _json_as_yaml(text)
    try:
        return _Composer(max_bytes, max_depth).build_tree(text)
    except yaml.MarkedYAMLError as error:
        raise _convert_parser_error(error, text, max_depth) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise YamlError(line, str(error.reason)) from None
    except UnicodeDecodeError:
        raise YamlError(1, "a tag is not UTF-8") from None


def _convert_parser_error(error: yaml.MarkedYAMLError, text: str, max_depth: int) -> YamlError:
    """Return a `YamlError` for `error`, naming invisible whitespace if that is the cause."""
    line, problem = error.problem_mark.line + 1 if error.problem_mark else 1, error.problem
    lines = text.split("\n", line)[:line]
    if "nesting depth" in str(problem):
        return YamlError(line, _TOO_DEEP.format(max_depth))
    if lines[-1].lstrip(" ").startswith("\t"):
        return YamlError(line, "YAML is indented with spaces, and this line has a tab")
    for number, content in enumerate(lines, 1):
        if _NO_BREAK_SPACE.match(content):
            return YamlError(number, "a no-break space is used where YAML needs an ASCII space")
    if error.context and error.context_mark:
        problem = f"{problem} ({error.context} from line {error.context_mark.line + 1})"
    return YamlError(line, problem or "not YAML")


def _json_as_yaml(text: str) -> str:
    """If `text` is JSON, escape the characters that YAML 1.1 rejects."""
    if not text.lstrip().startswith(("{", "[")) or not _JSON_ONLY.search(text):
        return text
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return text
    return _JSON_ONLY.sub(_escape_for_yaml, text)


def _escape_for_yaml(match: re.Match[str]) -> str:
    token = match[0]
    if token in ("\t", "\\\\"):
        return token.replace("\t", " ")
    character = msgspec.json.decode(f'"{token}"')
    return f"\\U{ord(character):08x}"


class _Composer:
    """Builds the tree from parser events, since PyYAML's own composer recurses without a bound."""

    def __init__(self, max_bytes: int, max_depth: int) -> None:
        self.max_bytes = max_bytes
        self.max_depth = max_depth
        self.documents: list[YamlNode] = []
        self.stack: list[_OpenCollection] = []
        # Each anchor's node, with its size and height once aliases are expanded.
        self.anchors: dict[str, tuple[YamlNode, int, int]] = {}
        self.expansion = 0

    def build_tree(self, text: str) -> YamlNode:
        max_expansion = self.max_bytes - len(text)
        for event in yaml.parse(text, yaml.CSafeLoader):
            line = event.start_mark.line + 1
            if isinstance(event, yaml.ScalarEvent):
                self._check_tag(event.tag, line)
                style = event.style or ('"' if event.tag in _TEXT_TAGS else "")
                self._add_node(
                    YamlNode(event.value, line, style), event.anchor, len(event.value), 0
                )
            elif isinstance(event, yaml.CollectionStartEvent):
                self._check_tag(event.tag, line)
                self._check_depth(1, line)
                node = YamlNode({} if isinstance(event, yaml.MappingStartEvent) else [], line)
                self.stack.append(
                    _OpenCollection(node, event.anchor, event.start_mark.index + self.expansion)
                )
            elif isinstance(event, yaml.CollectionEndEvent):
                self._close_collection(event.end_mark.index)
            elif isinstance(event, yaml.AliasEvent):
                self._add_alias(str(event.anchor), line, max_expansion)
        return self.documents[0] if self.documents else YamlNode("", 1)

    def _check_tag(self, tag: str | None, line: int) -> None:
        if tag not in _TAGS:
            raise YamlError(line, f"the tag {str(tag)[:80]!r} is not supported: quote the text")

    def _check_depth(self, height: int, line: int) -> None:
        if len(self.stack) + height > self.max_depth:
            raise YamlError(line, _TOO_DEEP.format(self.max_depth))

    def _add_alias(self, anchor: str, line: int, max_expansion: int) -> None:
        if anchor not in self.anchors:
            raise YamlError(line, f"*{anchor[:80]} names no anchor that ends before it")
        node, size, height = self.anchors[anchor]
        self._check_depth(height, line)
        self.expansion += size
        if self.expansion > max_expansion:
            raise YamlError(line, f"aliases expand past the limit of {self.max_bytes:,} bytes")
        self._add_node(YamlNode(node.value, line, node.style), None, size, height)

    def _close_collection(self, end: int) -> None:
        closed = self.stack.pop()
        if isinstance(entries := closed.node.value, dict):
            for merge in closed.merged:
                for source in merge.value if isinstance(merge.value, list) else [merge]:
                    if not isinstance(source.value, dict):
                        raise YamlError(merge.line, "<< takes a mapping, or a list of mappings")
                    for key, node in source.value.items():
                        entries.setdefault(key, node)
        self._add_node(
            closed.node, closed.anchor, end + self.expansion - closed.start, closed.height
        )

    def _add_node(self, node: YamlNode, anchor: str | None, size: int, height: int) -> None:
        if anchor:
            self.anchors[anchor] = (node, size, height)
        if not self.stack:
            self._add_document(node)
            return
        parent = self.stack[-1]
        if height >= parent.height:
            parent.height = height + 1
        entries = parent.node.value
        if isinstance(entries, list):
            entries.append(node)
        elif parent.key is None:
            parent.key = node
        elif isinstance(entries, dict):
            key, parent.key = parent.key, None
            if not isinstance(key.value, str):
                raise YamlError(key.line, "a key must be text, not a list or a mapping")
            if key.value == "<<" and not key.style:
                parent.merged.append(node)
            elif key.value in entries:
                first = entries[key.value].line
                raise YamlError(
                    key.line, f"duplicate key {key.value[:80]!r} (first on line {first})"
                )
            else:
                # Errors refer to the line of the key, which may precede that of the value.
                node.line = key.line
                entries[key.value] = node

    def _add_document(self, node: YamlNode) -> None:
        if node.value == "" and not node.style:
            return
        if self.documents:
            raise YamlError(node.line, "a second document starts here: the file may hold only one")
        self.documents.append(node)

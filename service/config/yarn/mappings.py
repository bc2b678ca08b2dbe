"""Converts YARN queue mappings, in legacy or JSON format, to placement rules."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from msgspec import Struct

from ...common.yaml.loader import load_yaml
from ...wire.errors import InvalidError
from .partition import YamlMapping, drop_empty_values
from .queues import YarnQueue
from .settings import YarnSettings

_LEGACY_KEY = "queue-mappings"
_JSON_KEY = "mapping-rule-json"
_USER = "%user"
_SPECIFIED = "%specified"
_TARGETS = {"user": _USER, "specified": _SPECIFIED, "defaultQueue": "root.default"}


class _JsonRule(Struct, rename="camel"):
    type: Literal["user", "group", "application"]
    matches: str
    policy: str
    parent_queue: str = ""
    custom_placement: str = ""
    fallback_result: str = "skip"
    create: bool = True


class _JsonRules(Struct):
    rules: list[_JsonRule]


class QueueMapping(NamedTuple):
    """Maps the users or groups in `filter`, or everyone if it is None, to `target`."""

    target: str
    filter: YamlMapping | None = None
    create: bool = True
    # For messages: the key that defines the mapping, and its text there.
    key: str = _LEGACY_KEY
    source_text: str = ""


def read_mappings(settings: YarnSettings) -> list[QueueMapping]:
    """Return the mappings in YARN's evaluation order, including the user-specified queue."""
    specified = QueueMapping(_SPECIFIED)
    if settings.get_text("mapping-rule-format").lower() == "json":
        return [*_read_json(settings), specified]
    mappings = _read_legacy(settings)
    if settings.get_boolean("queue-mappings-override.enable"):
        return [*mappings, specified]
    return [specified, *mappings]


def _read_legacy(settings: YarnSettings) -> list[QueueMapping]:
    mappings = []
    for entry in settings.get_names(_LEGACY_KEY):
        parts = [part.strip() for part in entry.split(":")]
        if len(parts) != 3 or parts[0] not in ("u", "g") or not all(parts):
            raise settings.build_error(
                _LEGACY_KEY, f"{entry[:80]!r} is not u:USER:QUEUE or g:GROUP:QUEUE"
            )
        kind, principal, target = parts
        mappings.append(
            QueueMapping(
                target, _build_filter(kind == "g", principal), source_text=repr(entry[:200])
            )
        )
    return mappings


def _read_json(settings: YarnSettings) -> list[QueueMapping]:
    if not (text := settings.get_text(_JSON_KEY)):
        return []
    try:
        rules = load_yaml(text).convert_to(_JsonRules).rules
    except InvalidError as error:
        raise settings.build_error(_JSON_KEY, error.detail) from None
    mappings = []
    for number, rule in enumerate(rules, 1):
        source_text = f"rule {number}"
        target = rule.custom_placement if rule.policy == "custom" else _TARGETS.get(rule.policy)
        if not target or (rule.type == "application" and rule.matches != "*"):
            kind = f"of type {rule.type} with policy {rule.policy[:40]!r}"
            settings.add_note(_JSON_KEY, f"{source_text} is left out: Clew has no rule {kind}")
            continue
        if rule.fallback_result != "skip":
            settings.add_note(
                _JSON_KEY, f"where {source_text} finds no queue, Clew tries the next rule"
            )
        if rule.policy == "user" and rule.parent_queue:
            target = f"{rule.parent_queue}.{target}"
        rule_filter = _build_filter(rule.type == "group", rule.matches)
        mappings.append(QueueMapping(target, rule_filter, rule.create, _JSON_KEY, source_text))
    return mappings


def _build_filter(is_group: bool, name: str) -> YamlMapping | None:
    if name in (_USER, "*"):
        return None
    # A single entry with a metacharacter would be parsed as a regular expression.
    literal = name if re.fullmatch(r"[\w.@ -]+", name) else f"^{re.escape(name)}$"
    return {"groups" if is_group else "users": [literal]}


class RuleWriter:
    """Builds the placement rules for mappings.

    YARN resolves a queue by its short name, whereas Clew needs one rule for each possible parent.
    """

    def __init__(self, root: YarnQueue) -> None:
        self.queues_by_name: dict[str, list[YarnQueue]] = defaultdict(list)
        self.parents_of_leaves: list[YarnQueue] = []
        for queue in root.iter_subtree():
            for name in {queue.name, queue.path}:
                self.queues_by_name[name].append(queue)
            if queue.auto_creates or any(child.is_leaf for child in queue.children):
                self.parents_of_leaves.append(queue)

    def build_rules(self, mapping: QueueMapping) -> list[YamlMapping] | str:
        """Return the rules equivalent to `mapping`, or the reason why it cannot be converted."""
        parent_name, _, leaf_name = mapping.target.rpartition(".")
        if "%" in parent_name or (
            "%" in leaf_name and leaf_name != _USER and mapping.target != _SPECIFIED
        ):
            return "Clew's rules name a queue after the user, but not after a group or application"
        if not parent_name and leaf_name in (_USER, _SPECIFIED):
            kind = "user" if leaf_name == _USER else "provided"
            return [_build_rule(kind, mapping, parent) for parent in self.parents_of_leaves]
        parent = self._find_queue(parent_name)
        create = bool(parent and parent.auto_creates and mapping.create)
        if leaf_name == _USER:
            if not parent or parent.is_leaf:
                return "it names no single parent queue"
            return [_build_rule("user", mapping, parent, create=create)]
        path = f"{parent.path}.{leaf_name}" if parent else mapping.target
        if queue := self._find_queue(path):
            if not queue.is_leaf:
                return f"{queue.path} is a parent queue, which takes no applications"
            return [_build_rule("fixed", mapping, value=queue.path)]
        if not create:
            return "it names no single queue"
        return [_build_rule("fixed", mapping, value=path, create=True)]

    def _find_queue(self, name: str) -> YarnQueue | None:
        """Return the queue with the short name or path `name`, or None if it is not unique."""
        matches = self.queues_by_name.get(name) or self.queues_by_name.get(f"root.{name}", [])
        return matches[0] if len(matches) == 1 else None


def _build_rule(
    kind: str,
    mapping: QueueMapping,
    parent: YarnQueue | None = None,
    value: str = "",
    create: bool = False,
) -> YamlMapping:
    parent_rule = parent and parent.path != "root" and {"name": "fixed", "value": parent.path}
    rule = {"name": kind, "value": value, "create": create, "parent": parent_rule}
    return drop_empty_values(rule | {"filter": mapping.filter})

"""Parses and validates a partition's placement rules."""

from typing import Literal

import re2

from ...events.queue_config import RECOVERY_QUEUE, PlacementRule, QueueConfig, RuleFilter
from ..common.yaml.loader import Document
from .acl import check_name
from .lint import lint_names, lint_pattern
from .parse_context import ParseContext
from .properties import parse_choice
from .schema import FilterSection, RuleSection
from .tree import parse_queue_name

_RULE_KINDS: dict[str, Literal["provided", "user", "fixed", "tag"]] = {
    "provided": "provided",
    "user": "user",
    "fixed": "fixed",
    "tag": "tag",
}
_REGEX_METACHARACTERS = frozenset("^$*+?()[{}|")


def read_rules(
    sections: tuple[RuleSection, ...], root: QueueConfig, document: Document, context: ParseContext
) -> tuple[PlacementRule, ...]:
    leaf_flags = _build_leaf_flags(root, "root")
    rules = []
    for index, section in enumerate(sections):
        rules.append(_read_rule(section, document.get_child(index), context))
        _check_fixed_prefix(rules[-1], leaf_flags, document.get_child(index), context)
    return tuple(rules) or (PlacementRule("provided"),)


def _read_rule(section: RuleSection, document: Document, context: ParseContext) -> PlacementRule:
    with document.get_child("name").locate_errors():
        kind = parse_choice(section.name, _RULE_KINDS)
    value = section.value.lower()
    if kind in ("fixed", "tag") and not value:
        raise document.make_error(f"a {kind} rule needs a value")
    if kind in ("provided", "user") and value:
        context.add_warning(document.get_child("value"), f"has no effect on a {kind} rule")
        value = ""
    if kind == "fixed":
        with document.get_child("value").locate_errors():
            value = ".".join(map(parse_queue_name, section.value.split(".")))
        if _is_full_path(value) and section.parent:
            raise document.get_child("parent").make_error(
                f"{value} is a full path, so it takes no parent rule"
            )
    return PlacementRule(
        name=kind,
        value=value,
        create=section.create,
        parent=section.parent and _read_rule(section.parent, document.get_child("parent"), context),
        filter=section.filter
        and _read_filter(section.filter, document.get_child("filter"), context),
    )


def _read_filter(section: FilterSection, document: Document, context: ParseContext) -> RuleFilter:
    with document.get_child("type").locate_errors():
        allow = parse_choice(section.type or "allow", {"allow": True, "deny": False})
    users, user_pattern = _read_names_or_pattern(
        section.users, document.get_child("users"), context
    )
    groups, group_pattern = _read_names_or_pattern(
        section.groups, document.get_child("groups"), context
    )
    return RuleFilter(allow, users, groups, user_pattern, group_pattern)


def _read_names_or_pattern(
    entries: tuple[str, ...], document: Document, context: ParseContext
) -> tuple[tuple[str, ...], str | None]:
    """Return (names, None), or ((), pattern) if `entries` is a single regular expression."""
    if len(entries) == 1 and not _REGEX_METACHARACTERS.isdisjoint(entries[0]):
        lint_pattern(entries[0], document.get_child(0), context)
        return (), _validate_pattern(entries[0], document.get_child(0))
    for index, entry in enumerate(entries):
        # Machine account names end in $, so a trailing $ is not a metacharacter here.
        if not _REGEX_METACHARACTERS.isdisjoint(entry.removesuffix("$")):
            raise document.get_child(index).make_error(
                "a regular expression must be the list's only entry"
            )
        with document.get_child(index).locate_errors():
            check_name(entry)
    lint_names(entries, document, context)
    return entries, None


def _validate_pattern(pattern: str, document: Document) -> str:
    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")[:120]
        raise document.make_error(
            f"{pattern[:80]!r} is not a regular expression: {cause}"
        ) from None
    return pattern


def _check_fixed_prefix(
    rule: PlacementRule, leaf_flags: dict[str, bool], document: Document, context: ParseContext
) -> None:
    """Validate the queue paths of the leading `fixed` rules in `rule`'s parent chain.

    The chain is followed from its outermost parent, until a rule depends on the submission.
    """
    chain = [(rule, document)]
    while parent := chain[-1][0].parent:
        chain.append((parent, chain[-1][1].get_child("parent")))
    path = "root"
    for chain_rule, rule_document in reversed(chain):
        if chain_rule.name != "fixed":
            return
        path = chain_rule.value if _is_full_path(chain_rule.value) else f"{path}.{chain_rule.value}"
        problem = _find_path_error(
            path, leaf_flags, context.limits.queue_depth, final=chain_rule is rule
        )
        if problem:
            raise rule_document.get_child("value").make_error(problem)
        if path not in leaf_flags and not chain_rule.create:
            missing = f"{path} does not exist, and this rule does not set create"
            if not rule.create:
                raise rule_document.get_child("value").make_error(missing)
            context.add_warning(rule_document.get_child("value"), missing)


def _find_path_error(
    path: str, leaf_flags: dict[str, bool], max_depth: int, *, final: bool
) -> str | None:
    """Return why a rule cannot use `path`, or None. A `final` path must not be a parent queue."""
    names = path.split(".")
    if len(names) - 1 > max_depth:
        return f"nested too deeply: the limit is {max_depth} levels below root"
    if ".".join(names[:2]) == RECOVERY_QUEUE:
        return f"{RECOVERY_QUEUE} is reserved for recovered work"
    for length in range(1, len(names) + (not final)):
        if leaf_flags.get(ancestor := ".".join(names[:length])):
            return f"{ancestor} is a leaf, so it cannot have children: set parent: true"
    if final and leaf_flags.get(path) is False:
        return f"{path} is a parent queue, and applications run only in leaves"
    return None


def _is_full_path(value: str) -> bool:
    return value.partition(".")[0] == "root"


def _build_leaf_flags(queue: QueueConfig, path: str) -> dict[str, bool]:
    """Return, by path, whether each queue in the subtree of `queue` is a leaf."""
    leaf_flags = {path: queue.leaf}
    for child in queue.children:
        leaf_flags |= _build_leaf_flags(child, f"{path}.{child.name}")
    return leaf_flags

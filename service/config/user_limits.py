"""Parses and validates a queue's per-user and per-group `limits`."""

from collections.abc import Sequence

from ...events.queue_config import Limit, Quota
from ...events.units import Resources
from ..common.yaml.loader import Document
from ..wire.quantities import format_distinct_amounts
from .acl import check_name
from .lint import lint_names
from .parse_context import ParseContext
from .quotas import read_amounts
from .schema import LimitSection

# One queue's limits, keyed by ("users" or "groups", name).
LimitIndex = dict[tuple[str, str], Limit]


def read_limits(
    sections: Sequence[LimitSection], document: Document, context: ParseContext
) -> tuple[Limit, ...]:
    return tuple(
        _read_limit(section, document.get_child(index), context)
        for index, section in enumerate(sections)
    )


def _read_limit(section: LimitSection, document: Document, context: ParseContext) -> Limit:
    if not (section.users or section.groups):
        raise document.make_error("a limit needs users or groups")
    if not (section.maxresources or section.maxapplications):
        raise document.make_error("a limit needs maxresources or maxapplications")
    lint_names(section.users, document.get_child("users"), context)
    lint_names(section.groups, document.get_child("groups"), context)
    resources = read_amounts(section.maxresources, document.get_child("maxresources"), context)
    return Limit(section.users, section.groups, resources, section.maxapplications or None)


def check_limits(
    limits: Sequence[Limit],
    queue_max: Quota | None,
    max_applications: int | None,
    ancestors: Sequence[LimitIndex],
    document: Document,
) -> LimitIndex:
    """Return the index of `limits`. Raise if they conflict with each other or with a bound.

    The bounds are `queue_max`, `max_applications` and the limits in `ancestors`.
    """
    index: LimitIndex = {}
    for limit_index, limit in enumerate(limits):
        limit_document = document.get_child(limit_index)
        _check_upper_bounds(
            limit,
            queue_max.amounts if queue_max else {},
            max_applications,
            "the queue's",
            limit_document,
        )
        for kind, names in (("users", limit.users), ("groups", limit.groups)):
            for name_index, name in enumerate(names):
                _check_order(kind, name, index, limit_document.get_child(kind, name_index))
                _check_ancestors(limit, kind, name, ancestors, limit_document)
                index[kind, name] = limit
    return index


def _check_order(kind: str, name: str, earlier: LimitIndex, document: Document) -> None:
    with document.locate_errors():
        check_name(name)
    if (kind, name) in earlier:
        raise document.make_error(f"{name} has a limit on this queue already")
    if (kind, "*") in earlier:
        raise document.make_error(f"{name} comes after the wildcard '*', which must be last")
    if (kind, name) == ("groups", "*") and all(other != "groups" for other, _ in earlier):
        raise document.make_error("the wildcard group '*' needs a limit on a named group before it")


def _check_ancestors(
    limit: Limit, kind: str, name: str, ancestors: Sequence[LimitIndex], document: Document
) -> None:
    named_limits = [ancestor[kind, name] for ancestor in ancestors if (kind, name) in ancestor]
    for bound in named_limits or [
        ancestor[kind, "*"] for ancestor in ancestors if (kind, "*") in ancestor
    ]:
        if bound.max_applications and not limit.max_applications:
            raise document.make_error(
                f"maxapplications must be set, as it is for {name} on an ancestor"
            )
        bound_name = f"an ancestor's limit for {name},"
        _check_upper_bounds(
            limit, bound.max_resources, bound.max_applications, bound_name, document
        )


def _check_upper_bounds(
    limit: Limit,
    resources: Resources,
    applications: int | None,
    bound_name: str,
    document: Document,
) -> None:
    if applications and (limit.max_applications or 0) > applications:
        message = f"{limit.max_applications} is over {bound_name} {applications}"
        raise document.get_child("maxapplications").make_error(message)
    for name, amount in limit.max_resources.items():
        if amount > resources.get(name, amount):
            amount_text, bound_text = format_distinct_amounts(name, amount, resources[name])
            message = f"{name} {amount_text} is over {bound_name} {bound_text}"
            raise document.get_child("maxresources").make_error(message)

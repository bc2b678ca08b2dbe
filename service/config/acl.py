"""Parses access control lists, and detects those that have no effect."""

from collections.abc import Sequence
from typing import NamedTuple

from ...events.queue_config import Acl
from ..wire.errors import InvalidError


class InheritedAcl(NamedTuple):
    """An ancestor's ACL as sets. `origin` describes it in warnings."""

    origin: str
    everyone: bool
    users: frozenset[str]
    groups: frozenset[str]


def check_name(name: str) -> str:
    """Return `name` if it is a valid user or group name, or `*`. Otherwise raise."""
    if not (name.isprintable() and 0 < len(name.strip()) == len(name) <= 256):
        raise InvalidError(f"{name[:80]!r} is not a user or group name")
    return name


def parse_acl(text: str) -> Acl:
    """Parse comma-separated users, optionally followed by one space and comma-separated groups."""
    if text.strip() == "*":
        return Acl(everyone=True)
    users, _, groups = text.partition(" ")
    if " " in groups or (users.endswith(",") and groups):
        raise InvalidError(
            f"{text[:80]!r} has a stray space: write 'user,user group,group', "
            "with one space before the groups and no other"
        )
    if "*" in (users, groups):
        return Acl(everyone=True)
    return Acl(users=_parse_names(users), groups=_parse_names(groups))


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(
        check_name(name) for name in dict.fromkeys(text.split(",")) if name not in ("", "*")
    )


def ignores_wildcard(text: str, acl: Acl) -> bool:
    """Return whether `text` contains a `*` that was not parsed as everyone."""
    return "*" in text and not acl.everyone


def build_inherited_acls(origin: str, acl: Acl) -> tuple[InheritedAcl, ...]:
    """Return the entries that descendants inherit from `acl`: none if it is empty."""
    if acl == Acl():
        return ()
    return (InheritedAcl(origin, acl.everyone, frozenset(acl.users), frozenset(acl.groups)),)


def find_redundancy(acl: Acl, inherited_acls: Sequence[InheritedAcl]) -> str | None:
    """Return a warning if `acl` adds no user or group to `inherited_acls`, or else None.

    Access is the union of the ACLs on the path from root, so a queue cannot restrict it.
    """
    for inherited in inherited_acls:
        if inherited.everyone:
            return f"has no effect: {inherited.origin} already admits everyone, here too"
    if acl.everyone or not inherited_acls:
        return None
    new_users, new_groups = set(acl.users), set(acl.groups)
    for inherited in inherited_acls:
        new_users = new_users.difference(inherited.users)
        new_groups = new_groups.difference(inherited.groups)
    if new_users or new_groups:
        return None
    origins = inherited_acls[-1].origin + (
        " and those before it" if len(inherited_acls) > 1 else ""
    )
    return f"has no effect: it adds nobody to {origins}, and a queue cannot narrow an inherited ACL"

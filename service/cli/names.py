"""Distinguishes a name that never existed from one that merely matches nothing now.

The checks cost requests, so callers make them only after an empty result or a 404.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from ..wire.errors import ForbiddenError, InvalidError, NotFoundError
from .field_errors import get_field

if TYPE_CHECKING:
    from ..client import Client

NAME_KINDS = ("partition", "queue", "node", "user", "application", "container")

# Suggestions come from at most this many of the latest events.
_MAX_CANDIDATE_EVENTS = 5000
_MIN_SIMILARITY = 0.7
# For each kind, the event types that create such a name.
_CREATING_EVENTS = {
    "queue": ("queue.created", "application.submitted", "application.moved"),
    "node": ("node.registered",),
    "user": ("token.created", "application.submitted", "application.rejected"),
    "application": ("application.submitted",),
    "container": ("container.requested", "container.adopted"),
}


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return ` (did you mean X?)` for the candidate closest to `name`, or an empty string."""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates if candidate != name}
    matches = get_close_matches(name[:253].lower(), by_lowercase, 1, _MIN_SIMILARITY)
    return f" (did you mean {by_lowercase[matches[0]]}?)" if matches else ""


def require_known_names(client: "Client", **names: str | None) -> None:
    """Raise `NotFoundError` for the first of `names`, keyed by kind, that the log never had."""
    for kind in NAME_KINDS:
        name = names.get(kind)
        try:
            if name and not _has_existed(client, kind, name):
                raise NotFoundError(f"there is no {kind} {name}{_suggest_name(client, kind, name)}")
        except ForbiddenError:
            # A node's token may not read history, so the name cannot be checked.
            return


@contextmanager
def suggest_names(client: "Client", **names: str | None) -> Generator[None]:
    """Add a suggestion to an error that one of `names`, keyed by kind, has caused."""
    try:
        yield
    except NotFoundError:
        require_known_names(client, **names)
        raise
    except InvalidError as error:
        kind = get_field(error.detail) or ""
        if (name := names.get(kind)) and not _has_existed(client, kind, name):
            error.detail += _suggest_name(client, kind, name)
        raise


def build_unknown_id_error(client: "Client", id: str) -> NotFoundError:
    """Return the error for an `id` that is neither an application nor a container."""
    message = f"there is no application or container {id}"
    try:
        applications = _list_recent_events(client, "application")
        containers = _list_recent_events(client, "container")
    except ForbiddenError:
        return NotFoundError(message)
    if named := [event["application"] for event in applications if event.get("name") == id]:
        return NotFoundError(f"{message} (it is the name of {', '.join(named[-3:])}: use the id)")
    ids = [event["application"] for event in applications]
    return NotFoundError(
        message + format_suggestion(id, ids + [e["container"] for e in containers])
    )


def _is_live(client: "Client", kind: str, name: str) -> bool:
    """Check the live state, which is cheaper than history and readable during a history rebuild."""
    lookups = {
        "partition": lambda: client.cluster(partition=name),
        "queue": lambda: client.queue(qualify_queue(name)),
        "node": lambda: client.node(name),
    }
    # A client that reads files has no live state, and raises `InvalidError`.
    with suppress(NotFoundError, InvalidError):
        return kind in lookups and bool(lookups[kind]())
    return False


def _has_existed(client: "Client", kind: str, name: str) -> bool:
    if _is_live(client, kind, name):
        return True
    if kind == "partition":
        return name.lower() in _list_configured_names(client, kind)
    filters: dict[str, Any] = {kind: name, "type": _CREATING_EVENTS[kind]}
    if list(client.events(limit=1, **filters)):
        return True
    if kind == "queue":
        return qualify_queue(name) in _list_configured_names(client, kind)
    return False


def _suggest_name(client: "Client", kind: str, name: str) -> str:
    if kind == "partition":
        if qualify_queue(name) in _list_configured_names(client, "queue"):
            # What Slurm calls a partition is usually a queue here.
            return f" (did you mean --queue {name}?)"
        return format_suggestion(name, _list_configured_names(client, kind))
    candidates = {event[kind] for event in _list_recent_events(client, kind) if event.get(kind)}
    if kind != "queue":
        return format_suggestion(name, candidates)
    # The common prefix would make every pair of short paths look similar.
    paths = sorted(candidates.union(_list_configured_names(client, kind)))
    short_name = qualify_queue(name).removeprefix("root.")
    if same_leaf := [path for path in paths if path.endswith(f".{short_name}")]:
        return f" (did you mean {same_leaf[0]}?)"
    return format_suggestion(short_name, (path.removeprefix("root.") for path in paths))


def qualify_queue(name: str) -> str:
    """Return the full path of a queue whose `name` may omit `root.` and have any case."""
    path = name.lower()
    return path if path.partition(".")[0] == "root" else f"root.{path}"


def _list_configured_names(client: "Client", kind: str) -> Iterator[str]:
    """Yield each partition name or queue path that any version of the queue file has added."""
    # Outside the default partition, a queue is listed as PARTITION:PATH.
    pattern = re.compile(rf"added {kind} (?:[^:]+:(?=root))?(.+)")
    for version in client.config_history():
        yield from (match[1] for match in map(pattern.fullmatch, version.changes) if match)


def _list_recent_events(client: "Client", kind: str) -> list[dict[str, Any]]:
    from ..client.method_descriptors import run_blocking
    from ..client.session import build_path
    from ..wire.responses import Page, PublicEvent

    count = _MAX_CANDIDATE_EVENTS
    query = {"type": _CREATING_EVENTS[kind], "last": count, "limit": count}
    return run_blocking(client.session.get(build_path("events"), Page[PublicEvent], query)).items

"""Submits to a service of release 1.0.0, which rejects the request fields that were added since."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..wire.errors import ClewError, InvalidError
from ..wire.requests import ApplicationSpec
from .output import print_stderr

T = TypeVar("T")

# Release 1.0.0 sends no error code, so its message identifies the case.
_UNKNOWN_NEW_FIELD = re.compile(
    r"\b(umask|rlimits|require_queue|byte_escapes|on_member_failure): unknown field"
)


def send_with_fallback(specs: Sequence[ApplicationSpec], send: Callable[[], T]) -> T:
    """Call `send`. If the service is too old for `specs`, downgrade them in place and repeat."""
    try:
        return send()
    except InvalidError as error:
        if not _UNKNOWN_NEW_FIELD.search(error.detail):
            raise
    requests = [request for spec in specs for request in spec.requests]
    if any(request.byte_escapes for request in requests):
        raise ClewError(
            "the service is release 1.0.0, which takes only UTF-8 in the command, its directory "
            "and its environment: upgrade the service, or try --no-inherit-env"
        )
    if any(request.on_member_failure == "stop_gang" for request in requests):
        raise ClewError("the service is release 1.0.0, which cannot stop a gang: upgrade it")
    consequences = {
        "the umask and resource limits are the agent's": any(
            request.umask is not None or request.rlimits for request in requests
        ),
        "placement rules may override the queue": any(spec.require_queue for spec in specs),
        "a gang continues when a member fails": any(request.gang for request in requests),
    }
    applicable = [text for text, applies in consequences.items() if applies]
    print_stderr(f"clew: the service is release 1.0.0, so {'; '.join(applicable)}")
    for spec in specs:
        spec.require_queue = False
    for request in requests:
        request.umask, request.rlimits, request.on_member_failure = None, {}, None
    return send()

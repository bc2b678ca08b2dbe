"""Validates the options of a request, once for all the requests that have the same ones."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from ....events.queue_config import Policy
from ....events.specs import DEFAULT_OPTIONS, Constraints, Requirement, SchedulingOptions
from ...scheduling.user_usage import count_container_text
from ...wire.agent_protocol import MAX_LAUNCH_BYTES
from ...wire.errors import InvalidError, TooLargeError
from ...wire.quantities import Duration, parse_positive_duration
from ...wire.requests import RequestSpec
from .transaction import Transaction

_NO_CONSTRAINTS = Constraints()
_MAX_CACHED_OPTIONS = 1000
_encode_key = msgspec.msgpack.Encoder().encode


def validate_options(
    tx: Transaction, spec: RequestSpec, priority: int, policy: Policy, field_prefix: str
) -> tuple[SchedulingOptions, int]:
    """Return the options of `spec`, and the bytes that each container counts for as text.

    `priority` is the application's, and `policy` is that of its queue.
    """
    # The key has every field but these three, so a new field of `RequestSpec` is part of it.
    cache_key = (
        _encode_key(replace(spec, resources=None, count=1, id=None)),
        priority,
        policy.runtime_default,
        policy.runtime_max,
    )
    result = tx.options_cache.get(cache_key)
    if result is None:
        result = _build_options(tx, spec, priority, policy, field_prefix)
        if len(tx.options_cache) < _MAX_CACHED_OPTIONS:
            tx.options_cache[cache_key] = result
    return result


@lru_cache(maxsize=_MAX_CACHED_OPTIONS)
def _intern_options(options: SchedulingOptions) -> SchedulingOptions:
    """Return the instance that recent requests with options equal to `options` share."""
    return options


def _build_options(
    tx: Transaction, spec: RequestSpec, priority: int, policy: Policy, field_prefix: str
) -> tuple[SchedulingOptions, int]:
    if spec.command is None and (spec.env or spec.cwd):
        raise InvalidError(f"{field_prefix}command: env and cwd require a command")
    if spec.command is None and (spec.umask is not None or spec.rlimits or spec.byte_escapes):
        raise InvalidError(f"{field_prefix}command: umask, rlimits and byte_escapes need a command")
    if spec.gang is None and spec.on_member_failure is not None:
        raise InvalidError(f"{field_prefix}on_member_failure: it requires a gang")
    if spec.gang is None and spec.gang_timeout is not None:
        raise InvalidError(f"{field_prefix}gang_timeout: it requires a gang")
    if spec.ports:
        tx.check_entry_count(spec.ports, f"{field_prefix}ports")
    priority = priority if spec.priority is None else spec.priority
    is_timed = spec.max_runtime is not None or policy.runtime_default or policy.runtime_max
    options = SchedulingOptions(
        priority,
        bool(priority or spec.node) and spec.privileged and tx.caller.is_admin,
        spec.gang,
        parse_positive_duration(spec.gang_timeout, f"{field_prefix}gang_timeout")
        if spec.gang
        else None,
        _build_constraints(tx, spec, field_prefix),
        spec.ports and tuple(sorted(set(spec.ports))),
        _resolve_max_runtime(spec.max_runtime, policy, f"{field_prefix}max_runtime")
        if is_timed
        else None,
        spec.preemptible,
        spec.requeue,
        spec.retries,
        spec.preempts,
        spec.on_member_failure or ("stop_gang" if spec.gang and spec.command else "continue"),
    )
    if options == DEFAULT_OPTIONS:
        # The shared default instance is omitted from the log.
        return DEFAULT_OPTIONS, 0
    launch = (*spec.command, spec.cwd or "", *spec.env, *spec.env.values()) if spec.command else ()
    # Several start commands are sent in one message, and an agent rejects a message over its size
    # limit.
    if len("\0".join(launch).encode()) > MAX_LAUNCH_BYTES:
        raise TooLargeError(
            f"{field_prefix}command: the limit is {MAX_LAUNCH_BYTES} bytes, env included"
        )
    text_bytes = count_container_text(options, launch)
    # An interned instance outlives its requests, so one with much text is not interned.
    return options if text_bytes else _intern_options(options), text_bytes


def _resolve_max_runtime(requested: Duration | None, policy: Policy, field: str) -> float | None:
    seconds = (
        parse_positive_duration(requested, field) or policy.runtime_default or policy.runtime_max
    )
    if seconds and policy.runtime_max and seconds > policy.runtime_max:
        raise InvalidError(f"{field}: the queue's runtime.max is {policy.runtime_max:g} s")
    return seconds


def _build_constraints(tx: Transaction, spec: RequestSpec, field_prefix: str) -> Constraints:
    if not (
        spec.node or spec.node_selector or spec.node_affinity or spec.tolerations or spec.command
    ):
        return _NO_CONSTRAINTS
    expressions = tuple(expression for term in spec.node_affinity for expression in term)
    tx.check_entry_count(spec.node_selector, f"{field_prefix}node_selector")
    tx.check_entry_count(expressions, f"{field_prefix}node_affinity")
    tx.check_entry_count(spec.node_affinity, f"{field_prefix}node_affinity")
    tx.check_entry_count(spec.tolerations, f"{field_prefix}tolerations")
    for expression in expressions:
        if expression.operator in ("Gt", "Lt") and len(expression.values) != 1:
            raise InvalidError(
                f"{field_prefix}node_affinity: {expression.operator} takes one value"
            )
    selector = tuple(
        Requirement(key, values=(value,) if isinstance(value, str) else tuple(sorted(set(value))))
        for key, value in sorted(spec.node_selector.items())
    )
    affinity = tuple(
        tuple(replace(expression, values=tuple(sorted(expression.values))) for expression in term)
        for term in spec.node_affinity
    )
    return Constraints(spec.node, selector, affinity, spec.tolerations, bool(spec.command))

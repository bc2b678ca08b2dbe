"""Formats the scheduler's structured pending reasons for the API."""

from collections import Counter
from typing import assert_never

from ...events.pending_reason import PendingReason
from ...events.units import SECOND
from ...projections.state.workloads import Container
from ..scheduling.reason_details import (
    ApplicationLimitReached,
    BlockerDetails,
    GangBlocked,
    NodesFull,
    NodesMismatched,
    NodesTooSmall,
    PendingExplanation,
    QuotaExceeded,
    QuotaOwner,
    RequestForecast,
    ServicePaused,
    UnavailableNode,
    UserShareExceeded,
)
from ..scheduling.scheduler import Scheduler
from ..wire.quantities import format_resources
from ..wire.requests import DryRunPlacement, ReasonInfo

_MAX_NAMED_NODES = 3

# A summary, and the figures that it is based on.
_Description = tuple[str, dict[str, object]]


def describe_container(scheduler: Scheduler, container: Container) -> ReasonInfo | None:
    """Return why `container` is pending, or None if it is not or is about to be allocated."""
    explanation = scheduler.explain_container(container)
    return explanation and format_explanation(explanation)


def format_forecast(forecast: RequestForecast) -> DryRunPlacement:
    reason = forecast.reason and format_explanation(forecast.reason)
    return DryRunPlacement(forecast.count, forecast.nodes, reason)


def format_reason_code(code: str, *, never: bool = False) -> ReasonInfo:
    """Return a reason without details, whose summary only spells out `code`."""
    return ReasonInfo(code, code.replace("_", " "), never)


def format_explanation(explanation: PendingExplanation) -> ReasonInfo:
    code = explanation.code
    if explanation.details is None:
        return format_reason_code(code.value, never=explanation.never)
    summary, figures = _describe_blocker(code, explanation.details)
    if unavailable_nodes := explanation.unavailable_nodes:
        summary += f"; {_format_unavailable_nodes(unavailable_nodes)}"
        figures["unavailable"] = dict(Counter(node.condition for node in unavailable_nodes))
    if avoided_nodes := explanation.avoided_nodes:
        figures["avoided_nodes"] = avoided_nodes
        summary += f"; it avoids {', '.join(avoided_nodes)}, where an earlier attempt failed"
    if reservation := explanation.reservation:
        nodes = reservation.nodes
        figures |= {"reserved_nodes": nodes, "preempting": reservation.is_preemptor}
        target = f"{len(nodes)} nodes" if len(nodes) > 1 else nodes[0] if nodes else "its headroom"
        summary += f"; it has reserved {target}"
        if reservation.is_preemptor:
            summary += ", where victims are leaving"
    figures = {"requested": explanation.requested, **figures}
    return ReasonInfo(code.value, summary, explanation.never, figures)


def _describe_blocker(code: PendingReason, details: BlockerDetails) -> _Description:
    match details:
        case ServicePaused():
            return "the service is paused after a restore, until an admin runs `clew resume`", {}
        case ApplicationLimitReached(owner, running_count, limit):
            name, figures = _describe_owner(owner)
            summary = f"{name} runs {running_count} applications of {limit} allowed"
            return summary, figures | {"running": running_count, "limit": limit}
        case QuotaExceeded():
            return _describe_quota(details)
        case UserShareExceeded(queue, user, held_share, allowed_share):
            summary = (
                f"user {user} holds {held_share:.0%} of {queue}, "
                f"and {allowed_share:.0%} is a share while others wait"
            )
            return summary, {
                "queue": queue,
                "user": user,
                "held": held_share,
                "share": allowed_share,
            }
        case GangBlocked():
            return _describe_gang(code, details)
        case NodesMismatched():
            return _describe_mismatch(details)
        case NodesTooSmall():
            return _describe_small_nodes(details)
        case NodesFull():
            return _describe_full_nodes(details)
        case _:
            assert_never(details)


def _describe_owner(owner: QuotaOwner) -> _Description:
    figures: dict[str, object] = {"queue": owner.queue}
    if owner.subject == "queue":
        return f"queue {owner.queue}", figures
    if owner.subject == "masters":
        return f"the masters' share of {owner.queue}", figures
    return f"{owner.subject} {owner.name} in {owner.queue}", figures | {owner.subject: owner.name}


def _describe_quota(details: QuotaExceeded) -> _Description:
    owner, figures = _describe_owner(details.owner)
    figures |= {"limit": details.limit, "used": details.used}
    needed, limit, used = map(format_resources, (details.needed, details.limit, details.used))
    if details.exceeds_limit:
        return f"it needs {needed}, and {owner} is limited to {limit}", figures
    summary = f"it needs {needed}, and {owner} uses {used} of its limit of {limit}"
    if details.reserved_by:
        figures |= {"reserved": details.reserved, "reserved_by": details.reserved_by}
        summary += f", with the rest reserved for {details.reserved_by}"
    return summary, figures


def _describe_gang(code: PendingReason, details: GangBlocked) -> _Description:
    figures: dict[str, object] = {"gang": details.gang, "members": details.member_count}
    members = f"the {details.member_count} members of gang {details.gang}"
    if code is PendingReason.TOO_LARGE:
        return f"{members} would not fit even on empty nodes", figures
    if details.fitting_count is None:
        return f"other members of gang {details.gang} are still stopping", figures
    fitting = f"only {details.fitting_count}" if details.fitting_count else "none"
    return f"{fitting} of {members} have room", figures | {"fit": details.fitting_count}


def _get_node_figures(details: NodesMismatched | NodesTooSmall | NodesFull) -> dict[str, object]:
    return {"nodes": details.node_count, "matching": details.matching_count}


def _describe_mismatch(details: NodesMismatched) -> _Description:
    figures, constraints = _get_node_figures(details), details.constraints
    if not details.node_count:
        return f"partition {details.partition} has no nodes", figures
    figures["ruled_out"] = details.excluded_counts
    if details.is_pinned_node_absent:
        node_state = "lost" if details.is_pinned_node_lost else "not in its partition"
        return f"it names node {constraints.node}, which is {node_state}", figures
    labels = ", ".join(f"{test.key}={'|'.join(test.values)}" for test in constraints.selector)
    descriptions = {
        "node": f"not node {constraints.node}",
        "node_selector": f"without the labels {labels}",
        "node_affinity": "outside its node affinity",
        "taints": "with a taint that it does not tolerate",
        "no_agent": "with no agent to run its command",
        "agent_of_another_user": "with an agent that runs only another user's work",
    }
    counts = ", ".join(
        f"{count} {descriptions[mismatch]}" for mismatch, count in details.excluded_counts.items()
    )
    return f"no node matches it ({counts})", figures


def _describe_small_nodes(details: NodesTooSmall) -> _Description:
    summary = (
        f"no node can hold {format_resources(details.needed)}: "
        f"the largest, {details.largest_node}, has {format_resources(details.largest_capacity)}"
    )
    return summary, _get_node_figures(details) | {
        "largest_node": details.largest_node,
        "largest": details.largest_capacity,
        "most": details.max_capacity,
    }


def _describe_full_nodes(details: NodesFull) -> _Description:
    needed = format_resources(details.needed)
    figures = _get_node_figures(details) | {
        "lacking": details.lacking_counts,
        "draining": details.condition_counts.get("draining", 0),
    }
    if fit := details.reserved_fit:
        figures |= {"node": fit.node, "reserved_by": fit.reserved_by}
        summary = f"the room for {needed} on {fit.node} is reserved for {fit.reserved_by}"
        if fit.backfill_runtime:
            figures["backfill_runtime"] = seconds = fit.backfill_runtime / SECOND
            summary += f", but is open to work with a max_runtime of at most {seconds:g} s"
        return summary, figures
    counts = [f"{count} short of {name}" for name, count in details.lacking_counts.items()]
    counts += [
        f"{count} {'with a problem' if condition == 'problem' else condition}"
        for condition, count in details.condition_counts.items()
    ]
    nodes = (
        f"{details.matching_count} matching {'node' if details.matching_count == 1 else 'nodes'}"
    )
    return f"there is no room for {needed} on {nodes} ({', '.join(counts)})", figures


def _format_unavailable_nodes(nodes: list[UnavailableNode]) -> str:
    clauses = [
        f"node {node.id} has a problem ({node.problem})"
        if node.condition == "problem"
        else f"node {node.id} is {node.condition}"
        for node in nodes[:_MAX_NAMED_NODES]
    ]
    if len(nodes) > _MAX_NAMED_NODES:
        clauses.append(f"and {len(nodes) - _MAX_NAMED_NODES} more unavailable")
    return ", ".join(clauses)

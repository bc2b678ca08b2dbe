"""Explains why a YARN setting has no equivalent in a queue file."""

import re
from collections.abc import Collection

_REASONS = {
    r"maximum-applications$": "Clew does not cap a backlog (max-parallel-apps caps what runs)",
    r"locality|per-node-heartbeat|schedule-asynchronously|multi-node": (
        "Clew places work as it arrives, not on heartbeats, and has no locality delay"
    ),
    r"maximum-allocation": "a container is bounded by its queue's max and by the largest node",
    r"user-settings\.": "users have no weights: give a user a limit or a queue",
    r"intra-queue-preemption": "Clew preempts between queues, not within one",
    r"enable-size-based-weight$": "fair ordering does not weigh applications by their demand",
    r"default-application-priority$": "an application's priority is 0 unless it gives one",
    r"default-node-label-expression$": "an application names its partition itself",
    r"acl_(administer_queues|administer_jobs|submit_jobs)$": "an old name, which YARN ignores too",
    r"acl_application_max_priority$": "priority.max is set for a queue, not for each user",
    r"accessible-node-labels\.": "the queue may not use this label",
    r"(user-limit-factor|user-limit-percent|am-resource-percent)$": "YARN reads it on leaves only",
    r"\.priority$": "YARN reads it only below a parent ordered by priority-utilization",
    r"mutation-api\.version$": "internal YARN metadata",
}


def get_unsupported_reason(key: str, queues: Collection[str]) -> str:
    if "template." in key:
        return "not a setting of a child template, or of a queue that creates leaves"
    queue_path, _, name = key.rpartition(".")
    is_queue_setting = name in ("capacity", "maximum-capacity", "state", "queues")
    if is_queue_setting and queue_path not in queues and "accessible-node-labels" not in key:
        return "no parent lists this queue, so YARN ignores it too"
    reasons = (reason for pattern, reason in _REASONS.items() if re.search(pattern, key))
    return next(reasons, "Clew has no such setting")

"""Converts folded attempts to the entries of an explanation's `attempts` list."""

from ....events.units import SECOND, format_rfc3339
from ...wire.audit_responses import AttemptInfo
from ..attempt_fold import AttemptRecord
from ..formatting import format_optional_time


def build_attempt_info(attempt: AttemptRecord) -> AttemptInfo:
    creation_event, stop_record = attempt.creation_event, attempt.stop_record
    last_record = attempt.outcome_record or stop_record
    last_event = last_record and last_record.event
    runtime = attempt.measured_runtime
    return AttemptInfo(
        id=attempt.id,
        attempt=getattr(creation_event, "attempt", 1),
        replaces=getattr(creation_event, "replaces", None),
        resources=attempt.resources,
        master=creation_event.master,
        requested_at=format_rfc3339(attempt.requested_at),
        state=attempt.state,
        node=attempt.node,
        reserved_at=format_optional_time(attempt.reserved_at),
        allocated_at=format_optional_time(attempt.allocated_at),
        warned_at=format_optional_time(stop_record.at if stop_record else None),
        ended_at=format_optional_time(attempt.ended_at),
        by=getattr(last_event, "by", None),
        reason=getattr(last_event, "reason", None),
        exit_code=getattr(last_event, "exit_code", None),
        runtime=None if runtime is None else runtime / SECOND,
    )

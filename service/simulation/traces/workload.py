"""The jobs and nodes that are parsed from a trace."""

from datetime import datetime

from msgspec import Struct

from ...wire.requests import ApplicationSpec, NodeSpec


class TraceJob(Struct, frozen=True):
    # Seconds from the start of the trace.
    submit_time: float
    # Recorded seconds, which may be zero or exceed `max_runtime`. None if the job never ends.
    runtime: float | None
    spec: ApplicationSpec
    # Whether the trace records another processor count than the one that `spec` requests.
    is_resized: bool = False


class TraceWorkload(Struct, frozen=True):
    nodes: list[NodeSpec]
    # Sorted by submit time, then by file order.
    jobs: list[TraceJob]
    # The number of skipped rows, by reason.
    skipped: dict[str, int]
    start: datetime | None = None
    # The usage recorded in the trace, including skipped rows. None if no job ever ends.
    recorded_cpu_seconds: float | None = None

"""Reads Standard Workload Format (SWF), the format of the Parallel Workloads Archive."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from ...wire.admission_limits import Limits
from ...wire.errors import InvalidError
from ...wire.quantities import MAX_SECONDS
from ...wire.requests import ApplicationSpec, NodeSpec, RequestSpec
from .source import TraceFile, TraceRow
from .workload import TraceJob, TraceWorkload

FIELDS = (
    "job number", "submit time", "wait time", "run time", "allocated processors", "CPU time",
    "used memory", "requested processors", "requested time", "requested memory", "status", "user",
    "group", "executable", "queue", "partition", "preceding job", "think time",
)  # fmt: skip
UNKNOWN = -1
MAX_NODES = 1_000_000

_MAX_MEMBERS = Limits().containers_per_call
_HEADER = re.compile(r";\s*(MaxProcs|MaxNodes|UnixStartTime)\s*:\s*(\S+)", re.IGNORECASE)
_NUMBERS = re.compile(r"(?:(?:-1|[0-9]{1,12})\s+)*+")
# Statuses of the partial executions of a swapped-out job. A separate row has their total.
_PARTIAL_STATUSES = (2, 3, 4)


def read_swf(
    source: TraceFile, nodes: list[NodeSpec] | None, node_cpus: int | None, departures: bool
) -> TraceWorkload:
    header = _read_header(source)
    max_processors = None
    if nodes is None:
        max_processors = _read_machine_size(header, source)
        nodes = _build_nodes(max_processors, node_cpus)
    jobs: list[TraceJob] = []
    skipped: Counter[str] = Counter()
    lines_by_id: dict[str, int] = {}
    cpu_seconds = 0.0
    for row in _iter_rows(source):
        if row.parse_integer("status", UNKNOWN) in _PARTIAL_STATUSES:
            skipped["part of a job that was swapped out"] += 1
            continue
        job_id = f"job-{row.parse_integer('job number')}"
        row.register_unique_id("job number", job_id, lines_by_id)
        job = _build_job(row, job_id, max_processors, node_cpus, departures)
        cpu_seconds += _compute_recorded_cpu_seconds(row)
        if isinstance(job, TraceJob):
            jobs.append(job)
        else:
            skipped[job] += 1
    return TraceWorkload(
        nodes, jobs, dict(skipped), _read_start_time(header), cpu_seconds if departures else None
    )


def _get_processor_count(row: TraceRow, field: str, fallback_field: str) -> int:
    count = row.parse_integer(field, UNKNOWN)
    return count if count > 0 else row.parse_integer(fallback_field, UNKNOWN)


def _compute_recorded_cpu_seconds(row: TraceRow) -> float:
    processors = _get_processor_count(row, "allocated processors", "requested processors")
    return max(0, processors) * max(0, row.parse_seconds("run time", UNKNOWN))


def _read_header(source: TraceFile) -> dict[str, TraceRow]:
    """Return the supported header comments before the first job, by lower-case name."""
    header: dict[str, TraceRow] = {}
    for number, line in enumerate(map(str.strip, source.iter_lines()), 1):
        if match := _HEADER.match(line):
            name = match[1].lower()
            header.setdefault(name, TraceRow(source.name, number, {match[1]: match[2]}))
        elif line and not line.startswith(";"):
            _parse_row(source, number, line)
            break
    return header


def _read_header_value(header: dict[str, TraceRow], name: str) -> int:
    if not (row := header.get(name.lower())):
        return UNKNOWN
    return row.parse_integer(next(iter(row.fields)), UNKNOWN)


def _read_start_time(header: dict[str, TraceRow]) -> datetime | None:
    seconds = _read_header_value(header, "UnixStartTime")
    if seconds > MAX_SECONDS:
        raise header["unixstarttime"].build_error("UnixStartTime", "is not in seconds since 1970")
    return None if seconds == UNKNOWN else datetime.fromtimestamp(seconds, UTC)


def _read_machine_size(header: dict[str, TraceRow], source: TraceFile) -> int:
    for name in ("MaxProcs", "MaxNodes"):
        if (size := _read_header_value(header, name)) > 0:
            return size
    if not any(_iter_rows(source)):
        raise InvalidError(f"{source.name}: the trace has no jobs")
    raise InvalidError(f"{source.name}: no '; MaxProcs: N' header: add one, or give --nodes")


def _build_nodes(processors: int, node_cpus: int | None) -> list[NodeSpec]:
    groups = _split_processors(processors, node_cpus)
    if (count := sum(count for count, _ in groups)) > MAX_NODES:
        raise InvalidError(f"--node-cpus makes {count:,} nodes: the limit is {MAX_NODES:,}")
    sizes = [cpus for count, cpus in groups for _ in range(count)]
    width = len(str(count))
    return [NodeSpec(f"node-{n:0{width}}", {"cpu": cpus}) for n, cpus in enumerate(sizes, 1)]


def _split_processors(processors: int, node_cpus: int | None) -> list[tuple[int, int]]:
    """Return (count, CPUs) pairs: the full nodes of `node_cpus`, then the remainder."""
    size = node_cpus or processors
    full_node_count, remainder = divmod(processors, size)
    return [
        (count, cpus) for count, cpus in ((full_node_count, size), (1, remainder)) if count and cpus
    ]


def _iter_rows(source: TraceFile) -> Iterator[TraceRow]:
    for number, line in enumerate(map(str.strip, source.iter_lines()), 1):
        if line and not line.startswith(";"):
            yield _parse_row(source, number, line)


def _parse_row(source: TraceFile, number: int, line: str) -> TraceRow:
    values = line.partition(";")[0].split(maxsplit=len(FIELDS))
    row = TraceRow(source.name, number, dict(zip(FIELDS, values, strict=False)))
    if len(values) != len(FIELDS):
        field = FIELDS[len(values)] if len(values) < len(FIELDS) else f"after {FIELDS[-1]}"
        raise row.build_error(
            field,
            f"a row of Standard Workload Format is {len(FIELDS)} numbers separated by spaces, "
            f"and a comment starts with ';', but this line is {line[:60]!r}",
        )
    # Unused fields are validated too, to detect a malformed row. The regex is the fast path.
    if not _NUMBERS.fullmatch(line + " "):
        for field in FIELDS:
            row.parse_number(field, UNKNOWN)
    return row


def _build_job(
    row: TraceRow, job_id: str, max_processors: int | None, node_cpus: int | None, departures: bool
) -> TraceJob | str:
    """Return the job for `row`, or the reason why the row is skipped."""
    submit_time, runtime = (
        row.parse_seconds("submit time", UNKNOWN),
        row.parse_seconds("run time", UNKNOWN),
    )
    limit = row.parse_seconds("requested time", UNKNOWN)
    processors = _get_processor_count(row, "requested processors", "allocated processors")
    if submit_time < 0:
        return "no submit time"
    if processors <= 0:
        return "no processor count"
    if runtime < 0 and departures:
        return "no run time"
    if max_processors and processors > max_processors:
        return "more processors than the machine has"
    groups = _split_processors(processors, node_cpus)
    members = sum(count for count, _ in groups)
    if members > _MAX_MEMBERS:
        return f"a gang of more than {_MAX_MEMBERS:,} containers"
    requests = [
        RequestSpec(
            {"cpu": cpus},
            count=count,
            gang="job" if members > 1 else None,
            max_runtime=limit if limit > 0 and departures else None,
        )
        for count, cpus in groups
    ]
    user, group = row.parse_integer("user", UNKNOWN), row.parse_integer("group", UNKNOWN)
    tags = {name: row.parse_integer(name, UNKNOWN) for name in ("queue", "partition")}
    spec = ApplicationSpec(
        id=job_id,
        user="unknown" if user == UNKNOWN else f"user-{user}",
        groups=() if group == UNKNOWN else (f"group-{group}",),
        tags={name: str(value) for name, value in tags.items() if value != UNKNOWN},
        requests=requests,
    )
    is_resized = 0 < row.parse_integer("allocated processors", UNKNOWN) != processors
    return TraceJob(submit_time, runtime if departures else None, spec, is_resized)

"""Reads the pod and node lists of Alibaba's 2023 GPU cluster trace."""

from collections import Counter

import msgspec

from ....events.units import MILLI, from_milli
from ...wire.quantities import Quantity
from ...wire.requests import ApplicationSpec, Id, NodeSpec, RequestSpec, Text
from .source import TraceFile, TraceRow
from .table import read_table, reject_grouped_numbers
from .workload import TraceJob, TraceWorkload

# Identifies the format: both lists have this column, and no other trace format does.
KEY_COLUMN = "cpu_milli"
GPU_MODEL_LABEL = "gpu.model"
# The trace has no users.
USER = "trace"

_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_TIME_COLUMNS = ("creation_time", "scheduled_time", "deletion_time")
_MAX_MEBIBYTES = 2**33


def read_node_list(source: TraceFile, header: tuple[int, str]) -> list[NodeSpec]:
    nodes = []
    lines_by_id: dict[str, int] = {}
    for row in read_table(source, header, _NODE_COLUMNS, ("model",)):
        reject_grouped_numbers(row, *_NODE_COLUMNS[1:])
        node_id = _read_id(row, "sn", lines_by_id)
        model = _read_text(row, "model")
        labels = {GPU_MODEL_LABEL: model} if model else {}
        nodes.append(
            NodeSpec(node_id, _read_resources(row, row.parse_integer("gpu") * MILLI), labels)
        )
    return nodes


def read_pod_list(
    source: TraceFile, header: tuple[int, str], nodes: list[NodeSpec], departures: bool
) -> TraceWorkload:
    jobs: list[TraceJob] = []
    skipped: Counter[str] = Counter()
    lines_by_id: dict[str, int] = {}
    cpu_seconds = 0.0
    for row in read_table(source, header, _POD_COLUMNS, (*_TIME_COLUMNS, "gpu_spec", "qos")):
        reject_grouped_numbers(row, *_POD_COLUMNS[1:], *_TIME_COLUMNS)
        spec = _build_application(row, _read_id(row, "name", lines_by_id))
        submit_time = row.parse_seconds("creation_time") if "creation_time" in row.fields else 0.0
        runtime = _read_runtime(row, submit_time)
        if not spec.requests[0].resources:
            skipped["no resources requested"] += 1
        elif departures and row.fields.get("scheduled_time") == "":
            skipped["never scheduled, so no run time"] += 1
        else:
            jobs.append(TraceJob(submit_time, runtime if departures else None, spec))
            cpu_seconds += (runtime or 0) * row.parse_integer("cpu_milli") / MILLI
    has_ends = any(job.runtime is not None for job in jobs)
    return TraceWorkload(
        nodes, jobs, dict(skipped), recorded_cpu_seconds=cpu_seconds if has_ends else None
    )


def _build_application(row: TraceRow, pod: str) -> ApplicationSpec:
    devices = row.parse_integer("num_gpu")
    share = row.parse_integer("gpu_milli") if devices or row.fields["gpu_milli"] else 0
    if devices and not 0 < share <= MILLI:
        raise row.build_error("gpu_milli", f"{share} is not between 1 and {MILLI}")
    if devices > 1 and share != MILLI:
        raise row.build_error("gpu_milli", f"must be {MILLI} for a pod that has several GPUs")
    models = sorted({model.strip() for model in _read_text(row, "gpu_spec").split("|")} - {""})
    request = RequestSpec(
        _read_resources(row, devices * share),
        node_selector={GPU_MODEL_LABEL: models} if models else {},
    )
    tags = {"qos": qos} if (qos := _read_text(row, "qos")) else {}
    return ApplicationSpec(id=pod, user=USER, groups=(), tags=tags, requests=[request])


def _read_runtime(row: TraceRow, submit_time: float) -> float | None:
    start = row.parse_seconds("scheduled_time") if row.fields.get("scheduled_time") else submit_time
    if not row.fields.get("deletion_time"):
        return None
    if (end := row.parse_seconds("deletion_time")) < start:
        raise row.build_error(
            "deletion_time", f"{end:.12g} is before the pod starts, at {start:.12g}"
        )
    return end - start


def _read_resources(row: TraceRow, gpu_milli: int) -> dict[str, Quantity]:
    amounts = {
        "cpu": from_milli(row.parse_integer("cpu_milli")),
        "gpu": from_milli(gpu_milli),
        "memory": round(row.parse_number("memory_mib", max_value=_MAX_MEBIBYTES) * 2**20),
    }
    return {name: amount for name, amount in amounts.items() if amount}


def _read_id(row: TraceRow, column: str, lines_by_id: dict[str, int]) -> str:
    name = _read_validated(row, column, Id, "1 to 253 letters, digits and ._:@-")
    row.register_unique_id(column, name, lines_by_id)
    return name


def _read_text(row: TraceRow, column: str) -> str:
    text = _read_validated(row, column, Text, "a short text")
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise row.build_error(column, "not UTF-8 text: save the file as UTF-8")
    return text


def _read_validated(row: TraceRow, column: str, annotation: object, description: str) -> str:
    text = row.fields.get(column, "")
    try:
        return msgspec.convert(text, annotation)
    except msgspec.ValidationError:
        raise row.build_error(column, f"{text[:40]!r} is not {description}") from None

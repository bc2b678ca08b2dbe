"""Reads a workload trace, detecting its format from its content."""

from operator import attrgetter
from pathlib import Path

from ...common.yaml.loader import load_yaml
from ...wire.errors import InvalidError
from ...wire.quantities import check_resource_spelling, parse_resources
from ...wire.requests import NodeSpec
from .alibaba import KEY_COLUMN, read_node_list, read_pod_list
from .source import TraceFile, read_trace_file
from .swf import read_swf
from .table import find_header
from .workload import TraceWorkload


def read_trace(
    path: Path,
    nodes: Path | None = None,
    *,
    node_cpus: int | None = None,
    departures: bool = True,
) -> TraceWorkload:
    """Read Standard Workload Format or Alibaba's pod list, plain or gzip.

    `nodes` replaces the machine that the trace describes. `node_cpus` splits that machine into
    nodes, and its jobs into gangs. Without `departures`, no job ever ends.
    """
    if node_cpus is not None and node_cpus < 1:
        raise InvalidError("--node-cpus must be at least 1")
    source = read_trace_file(path)
    cluster = read_nodes(nodes) if nodes else None
    if not (header := find_header(source, KEY_COLUMN)):
        workload = read_swf(source, cluster, node_cpus, departures)
    elif cluster is None:
        raise InvalidError(f"{path}: a pod list does not describe its cluster: give --nodes")
    elif node_cpus:
        raise InvalidError(f"{path}: --node-cpus is for Standard Workload Format, not a pod list")
    else:
        workload = read_pod_list(source, header, cluster, departures)
    if not (workload.jobs or workload.skipped):
        raise InvalidError(f"{path}: the trace has no jobs")
    workload.jobs.sort(key=attrgetter("submit_time"))
    return workload


def read_nodes(path: Path) -> list[NodeSpec]:
    """Read Alibaba's node list, or a YAML or JSON list of nodes in the API's format."""
    source = read_trace_file(path)
    header = find_header(source, KEY_COLUMN)
    nodes = read_node_list(source, header) if header else _read_node_specs(source)
    if not nodes:
        raise InvalidError(f"{path}: the list has no nodes")
    return nodes


def _read_node_specs(source: TraceFile) -> list[NodeSpec]:
    document = load_yaml(source.data, source.name)
    nodes = document.convert_to(list[NodeSpec])
    lines: dict[str, int] = {}
    for index, node in enumerate(nodes):
        document_part = document.get_child(index)
        if node.id in lines:
            raise document_part.get_child("id").make_error(
                f"{node.id} is already on line {lines[node.id]}"
            )
        lines[node.id] = document_part.line
        with document_part.locate_errors():
            parse_resources(node.capacity, "capacity")
        for name in node.capacity:
            with document_part.get_child("capacity", name).locate_errors():
                check_resource_spelling(name)
    return nodes

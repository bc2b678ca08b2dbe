"""Generated ids. They contain the log's incarnation, so a restored log never repeats one."""

from collections.abc import Iterable

from ...projections.state.cluster import Cluster
from ..wire.requests import RequestSpec


def get_next_application_id(cluster: Cluster) -> str:
    return f"app-{cluster.incarnation}-{cluster.application_sequence + 1}"


def get_next_container_id(cluster: Cluster) -> str:
    return f"c-{cluster.incarnation}-{cluster.container_sequence + 1}"


def assign_container_ids(first_generated: str, specs: Iterable[RequestSpec]) -> list[list[str]]:
    """Return the ids for each of `specs`. A container with its own id also uses up a serial."""
    prefix, _, number = first_generated.rpartition("-")
    start = int(number)
    ids: list[list[str]] = []
    for spec in specs:
        if spec.count == 1:
            ids.append([spec.id or f"{prefix}-{start}"])
        else:
            ids.append([f"{prefix}-{serial}" for serial in range(start, start + spec.count)])
        start += spec.count
    return ids


def is_reserved_id(cluster: Cluster, id: str) -> bool:
    """Return whether this log has generated `id`, or could generate it."""
    prefix, _, number = id.rpartition("-")
    return number.isdigit() and prefix in (f"app-{cluster.incarnation}", f"c-{cluster.incarnation}")

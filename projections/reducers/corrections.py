"""Reducers for corrections: a reconnected node's reports about containers recorded as lost."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ...events import event_types
from ...events.clock_steps import ClockStep
from ...events.units import SECOND
from ..state.workloads import Application, Container
from ..summaries import (
    ApplicationSummary,
    ContainerSummary,
    set_measured_times,
    shift_summary,
    summarize_application,
    summarize_container,
)

if TYPE_CHECKING:
    from ..state.cluster import Cluster

# A lost container can be corrected for `_RETENTION`. Only the latest `_MAX_LOST_CONTAINERS` are
# retained.
_RETENTION = 30 * 24 * 3600 * SECOND
_MAX_LOST_CONTAINERS = 100_000


class LostWorkloads(Struct):
    """Finished workloads that stay in the state, because a correction may still arrive."""

    # By id, oldest first.
    containers: dict[str, ContainerSummary] = {}
    # The number of entries in `containers`, by application id.
    container_counts: dict[str, int] = {}
    # The applications of `containers` that have ended, by id.
    applications: dict[str, ApplicationSummary] = {}

    def add_container(self, summary: ContainerSummary) -> None:
        self.containers[summary.id] = summary
        counts = self.container_counts
        counts[summary.application] = counts.get(summary.application, 0) + 1

    def remove_container(self, id: str) -> ContainerSummary:
        summary = self.containers.pop(id)
        self.container_counts[summary.application] -= 1
        if not self.container_counts[summary.application]:
            del self.container_counts[summary.application]
            self.applications.pop(summary.application, None)
        return summary

    def shift_instants(self, step: ClockStep) -> None:
        self.containers = {id: shift_summary(s, step) for id, s in self.containers.items()}
        self.applications = {id: shift_summary(s, step) for id, s in self.applications.items()}


def track_lost_containers(cluster: Cluster, event: event_types.ContainerLost) -> None:
    """Retain the containers of `event`, already applied, whose node may yet report their end."""
    if event.runtimes:
        return
    lost_workloads = cluster.lost_workloads
    for id in event.containers:
        container = cluster.finished[id]
        assert isinstance(container, Container)
        if container.node and (container.node.spec.agent or container.node.spec.confirms):
            lost_workloads.add_container(summarize_container(container))
    expired_ids: list[str] = []
    excess_count = len(lost_workloads.containers) - _MAX_LOST_CONTAINERS
    for id, summary in lost_workloads.containers.items():
        if (
            len(expired_ids) >= excess_count
            and (summary.ended_at or 0) > cluster.last_event_at - _RETENTION
        ):
            break
        expired_ids.append(id)
    for id in expired_ids:
        lost_workloads.remove_container(id)


def track_ended_application(cluster: Cluster, application: Application) -> None:
    if application.id in cluster.lost_workloads.container_counts:
        cluster.lost_workloads.applications[application.id] = summarize_application(application)


def apply_container_corrected(cluster: Cluster, event: event_types.ContainerCorrected) -> None:
    # `application.corrected` may follow, when `lost_workloads` no longer has the application.
    if application := cluster.lost_workloads.applications.get(event.application):
        cluster.replace_finished(application)
    for index, id in enumerate(event.containers):
        summary = replace(cluster.lost_workloads.remove_container(id), is_corrected=True)
        if event.reason:
            summary = replace(
                summary,
                state="released",
                reason=event.reason,
                exit_code=event.exit_code,
                message=event.message,
            )
        if event.runtimes:
            ended_at = cluster.last_event_at - event.delays[index]
            summary = set_measured_times(summary, ended_at, event.runtimes[index])
        cluster.replace_finished(summary)


def apply_application_corrected(cluster: Cluster, event: event_types.ApplicationCorrected) -> None:
    if application := cluster.applications.get(event.application):
        application.completed, application.unsuccessful = event.completed, event.unsuccessful
        application.outcome = event.state or application.outcome
        return
    summary = cluster.finished[event.application]
    if isinstance(summary, Application):
        summary = summarize_application(summary)
    assert isinstance(summary, ApplicationSummary)
    summary = replace(
        summary,
        completed=event.completed,
        unsuccessful=event.unsuccessful,
        state=event.state or summary.state,
    )
    if summary.id in cluster.lost_workloads.applications:
        cluster.lost_workloads.applications[summary.id] = summary
    cluster.replace_finished(summary)

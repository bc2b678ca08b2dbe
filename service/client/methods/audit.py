"""Methods that query history."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from ...wire.audit_queries import ExportFormat, ExportKind
from ...wire.audit_responses import (
    ConfigChange,
    DryRunExplanation,
    Explanation,
    GpuAllocationInfo,
    ResourceTimeline,
    StarvationReport,
    StateDiff,
    StateReport,
    UsageReport,
)
from ...wire.errors import NotFoundError
from ...wire.queries import MAX_PAGE_SIZE
from ...wire.requests import ApplicationSpec
from ...wire.responses import ApplicationInfo, ContainerInfo
from ..method_descriptors import (
    Fields,
    MethodGroup,
    PointInTimeLike,
    streaming_method,
    unary_method,
)
from ..session import build_path


class PeriodFilters(TypedDict, total=False):
    since: PointInTimeLike | None
    until: PointInTimeLike | None


class ScopeFilters(PeriodFilters, total=False):
    # Includes the queue's descendants.
    queue: str | None
    user: str | None


class FinishedFilters(ScopeFilters, total=False):
    application: str | None
    state: str | None
    # A substring of the id or name.
    search: str | None
    limit: int | None


class StateFilters(TypedDict, total=False):
    parts: str | Sequence[str] | None
    queue: str | None
    user: str | None
    node: str | None
    application: str | None
    state: str | None
    limit: int | None


class UsageOptions(ScopeFilters, total=False):
    # "day" or "month".
    period: str | None
    timezone: str | None
    application: str | None


class AuditMethods(MethodGroup):
    @unary_method
    async def explain(
        self, id: str, at: PointInTimeLike | None = None, *, detail: bool = False
    ) -> Explanation:
        """Explain the scheduling of the container or application `id`.

        `detail` adds the details of every decision, which is slower because it replays the log.
        """
        query = {"at": at, "detail": detail}
        for kind in ("container", "application"):
            try:
                return await self.session.get(
                    build_path(f"{kind}s", id, "explain"), Explanation, query
                )
            except NotFoundError as error:
                if error.code == "not_yet_created":
                    raise
        raise NotFoundError(f"there is no application or container {id}")

    @unary_method
    async def explain_submission(
        self, application: ApplicationSpec | Fields, at: PointInTimeLike | None = None
    ) -> DryRunExplanation:
        """Explain how `application` would be scheduled, without submitting it."""
        route, query = build_path("explain"), {"at": at}
        return await self.session.send(
            "POST", route, DryRunExplanation, application, query, key=False
        )

    @unary_method
    async def starvation(
        self, *, partition: str | None = None, **scope: Unpack[ScopeFilters]
    ) -> StarvationReport:
        """Report a queue's or user's wait times, their causes, and who held the resources."""
        return await self.session.get(
            build_path("explain"), StarvationReport, {**scope, "partition": partition}
        )

    @unary_method
    async def state(
        self,
        at: PointInTimeLike | None = None,
        *,
        offset: int | None = None,
        **filters: Unpack[StateFilters],
    ) -> StateReport:
        return await self.session.get(
            build_path("state"), StateReport, {**filters, "at": at, "offset": offset}
        )

    @unary_method
    async def state_diff(
        self,
        base: PointInTimeLike,
        at: PointInTimeLike | None = None,
        **filters: Unpack[StateFilters],
    ) -> StateDiff:
        query = {**filters, "base": base, "at": at}
        return await self.session.get(build_path("state", "diff"), StateDiff, query)

    @streaming_method
    def gpu_holders(
        self,
        node: str,
        index: int,
        at: PointInTimeLike | None = None,
        **period: Unpack[PeriodFilters],
    ) -> AsyncGenerator[GpuAllocationInfo]:
        route = build_path("nodes", node, "devices", index, "holders")
        return self.session.iterate_pages(route, GpuAllocationInfo, {**period, "at": at})

    @streaming_method
    def config_history(self, **period: Unpack[PeriodFilters]) -> AsyncGenerator[ConfigChange]:
        return self.session.iterate_pages(build_path("config", "history"), ConfigChange, period)

    @streaming_method
    def finished_applications(
        self,
        *,
        name: str | None = None,
        tags: Mapping[str, str] = {},
        **filters: Unpack[FinishedFilters],
    ) -> AsyncGenerator[ApplicationInfo]:
        """Yield finished applications, most recently ended first."""
        query = {**filters, "name": name, "tag": [f"{k}={v}" for k, v in tags.items()]}
        return self.session.iterate_pages(
            build_path("history", "applications"), ApplicationInfo, query
        )

    @streaming_method
    def finished_containers(
        self, *, node: str | None = None, **filters: Unpack[FinishedFilters]
    ) -> AsyncGenerator[ContainerInfo]:
        """Yield every finished attempt, most recently ended first."""
        query = {**filters, "node": node}
        return self.session.iterate_pages(build_path("history", "containers"), ContainerInfo, query)

    @streaming_method
    def export(
        self, kind: ExportKind, format: ExportFormat = "jsonl", **filters: Any
    ) -> AsyncGenerator[str]:
        """Stream the list `kind` as chunks of text. `filters` are those of that list's route."""
        return self.session.stream_text(build_path("export", kind), {**filters, "format": format})

    @streaming_method
    def export_state(
        self, at: PointInTimeLike | None = None, **filters: Unpack[StateFilters]
    ) -> AsyncGenerator[str]:
        """Stream the result of `state` as chunks of JSON text, for a state of any size."""
        return self.session.stream_text(build_path("state"), {**filters, "at": at})

    @unary_method
    async def usage(
        self, by: str | Sequence[str] = (), **options: Unpack[UsageOptions]
    ) -> UsageReport:
        """Return the usage report, with all of its pages merged."""
        query = {**options, "by": by, "limit": MAX_PAGE_SIZE}
        report = await self.session.get(build_path("usage"), UsageReport, query)
        # Pin the period, since a relative time would resolve differently for later pages.
        query |= {"since": report.since, "until": report.until}
        while report.next:
            page = await self.session.get(
                build_path("usage"), UsageReport, {**query, "cursor": report.next}
            )
            report.items += page.items
            report.next = page.next
        return report

    @unary_method
    async def usage_csv(self, by: str | Sequence[str] = (), **options: Unpack[UsageOptions]) -> str:
        query = {**options, "by": by, "format": "csv"}
        return (await self.session.fetch_body("GET", build_path("usage"), query)).decode()

    @unary_method
    async def timeline(
        self, *, buckets: int | None = None, **scope: Unpack[ScopeFilters]
    ) -> ResourceTimeline:
        return await self.session.get(
            build_path("timeline"), ResourceTimeline, {**scope, "buckets": buckets}
        )

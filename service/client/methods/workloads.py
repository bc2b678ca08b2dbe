"""Methods for applications, containers and events."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import TypedDict, Unpack

from ...wire.requests import (
    AdoptionSpec,
    ApplicationSpec,
    DryRun,
    MoveSpec,
    ReleaseSpec,
    RequestedContainers,
    RequestSpec,
    StartSpec,
    Submission,
)
from ...wire.responses import (
    AdoptedContainer,
    ApplicationInfo,
    ContainerInfo,
    EmptyResponse,
    InvalidAllocation,
    Items,
    PublicEvent,
)
from ..method_descriptors import (
    Fields,
    MethodGroup,
    PointInTimeLike,
    streaming_method,
    to_list,
    unary_method,
)
from ..session import build_path


class WorkloadFilters(TypedDict, total=False):
    partition: str | None
    # Includes the queue's descendants.
    queue: str | None
    user: str | None
    state: str | None
    # The maximum number of items over all pages.
    limit: int | None


class EventFilters(TypedDict, total=False):
    after: int | None
    type: str | Sequence[str] | None
    application: str | None
    container: str | None
    node: str | None
    queue: str | None
    user: str | None
    since: PointInTimeLike | None
    until: PointInTimeLike | None


class ApplicationMethods(MethodGroup):
    @unary_method
    async def submit(
        self, application: ApplicationSpec | Fields, *, key: str | None = None
    ) -> Submission:
        """Submit `application` idempotently. An explicit `key` deduplicates across processes."""
        idempotency_key = key or not _has_id(application)
        return await self.session.send(
            "POST", build_path("applications"), Submission, application, key=idempotency_key
        )

    @unary_method
    async def submit_all(
        self, applications: Iterable[ApplicationSpec | Fields], *, key: str | None = None
    ) -> list[Submission]:
        """Submit `applications` atomically."""
        route, body = build_path("applications"), [*applications]
        idempotency_key = key or not all(map(_has_id, body))
        return (
            await self.session.send("POST", route, Items[Submission], body, key=idempotency_key)
        ).items

    @unary_method
    async def dry_run(self, application: ApplicationSpec | Fields) -> DryRun:
        """Return whether and where `application` would start, without submitting it."""
        return (await ApplicationMethods.dry_run_all.run(self, [application]))[0]

    @unary_method
    async def dry_run_all(self, applications: Iterable[ApplicationSpec | Fields]) -> list[DryRun]:
        """Return a dry run for each of `applications`, evaluated independently of the others."""
        route, body, query = build_path("applications"), [*applications], {"dry_run": True}
        return (await self.session.send("POST", route, Items[DryRun], body, query, key=False)).items

    @unary_method
    async def request(self, application: str, *requests: RequestSpec | Fields) -> list[str]:
        """Add `requests` to `application`, and return the ids of the new containers."""
        route = build_path("applications", application, "requests")
        reply = await self.session.send("POST", route, Items[RequestedContainers], requests)
        return [id for requested in reply.items for id in requested.containers]

    @streaming_method
    def applications(
        self, *, search: str | None = None, **filters: Unpack[WorkloadFilters]
    ) -> AsyncGenerator[ApplicationInfo]:
        """Yield live applications, oldest first. `search` is a substring of the id or name."""
        query = {"search": search, **filters}
        return self.session.iterate_pages(build_path("applications"), ApplicationInfo, query)

    @unary_method
    async def application(self, id: str) -> ApplicationInfo:
        return await self.session.get(build_path("applications", id), ApplicationInfo)

    @unary_method
    async def cancel(self, id: str) -> ApplicationInfo:
        route = build_path("applications", id)
        return await self.session.send("DELETE", route, ApplicationInfo, key=False)

    @unary_method
    async def move(self, id: str, queue: str) -> ApplicationInfo:
        route = build_path("applications", id, "move")
        return await self.session.send("POST", route, ApplicationInfo, MoveSpec(queue))

    @unary_method
    async def renew(self, id: str) -> ApplicationInfo:
        route = build_path("applications", id, "renew")
        return await self.session.send("POST", route, ApplicationInfo, key=False)


class ContainerMethods(MethodGroup):
    @streaming_method
    def containers(
        self,
        *,
        application: str | None = None,
        node: str | None = None,
        **filters: Unpack[WorkloadFilters],
    ) -> AsyncGenerator[ContainerInfo]:
        """Yield live containers, oldest first."""
        query = {"application": application, "node": node, **filters}
        return self.session.iterate_pages(build_path("containers"), ContainerInfo, query)

    @unary_method
    async def container(self, id: str) -> ContainerInfo:
        return await self.session.get(build_path("containers", id), ContainerInfo)

    @unary_method
    async def cancel_container(self, id: str) -> ContainerInfo:
        return await self.session.send(
            "DELETE", build_path("containers", id), ContainerInfo, key=False
        )

    @unary_method
    async def start(self, ids: str | Iterable[str]) -> None:
        body = StartSpec(to_list(ids))
        await self.session.send(
            "POST", build_path("containers", "start"), EmptyResponse, body, key=False
        )

    @unary_method
    async def release(
        self,
        ids: str | Iterable[str],
        *,
        exit_code: int | None = None,
        message: str | None = None,
        signalled: bool | None = None,
        cancelled: bool = False,
    ) -> None:
        body = ReleaseSpec(to_list(ids), exit_code, message, signalled, cancelled)
        await self.session.send(
            "POST", build_path("containers", "release"), EmptyResponse, body, key=False
        )

    @unary_method
    async def refuse(self, ids: str | Iterable[str]) -> None:
        """Report that the containers `ids`, which have an eviction notice, will not be evicted."""
        await self.session.send(
            "POST", build_path("containers", "refuse"), EmptyResponse, StartSpec(to_list(ids))
        )

    @unary_method
    async def recheck(self, ids: str | Iterable[str]) -> list[InvalidAllocation]:
        """Return the containers in `ids` whose nodes no longer satisfy their constraints."""
        route, body = build_path("containers", "recheck"), StartSpec(to_list(ids))
        return (
            await self.session.send("POST", route, Items[InvalidAllocation], body, key=False)
        ).items

    @unary_method
    async def adopt(self, *containers: AdoptionSpec | Fields) -> list[AdoptedContainer]:
        route = build_path("containers", "adopt")
        return (
            await self.session.send("POST", route, Items[AdoptedContainer], containers, key=False)
        ).items


class EventMethods(MethodGroup):
    @streaming_method
    def events(
        self, *, limit: int | None = None, **filters: Unpack[EventFilters]
    ) -> AsyncGenerator[PublicEvent]:
        """Yield the matching events that are in the log now, oldest first."""
        # Pages are large, because the service decodes a whole commit for a page of any size.
        query = {**filters, "limit": limit}
        return self.session.iterate_pages(build_path("events"), PublicEvent, query, page_size=5000)

    @streaming_method
    def follow(self, **filters: Unpack[EventFilters]) -> AsyncGenerator[PublicEvent]:
        """Yield the matching events, then each new one as it is committed, each exactly once."""
        return self.session.stream_events(build_path("events", "stream"), filters)


def _has_id(application: ApplicationSpec | Fields) -> bool:
    return bool(
        application.id if isinstance(application, ApplicationSpec) else application.get("id")
    )

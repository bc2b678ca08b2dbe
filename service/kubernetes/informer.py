"""An informer: lists and watches one resource type, and relists if the watch has expired."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar, cast

import msgspec
from msgspec import Struct, field

from ..common.backoff import Backoff
from .kube_client import READ_TIMEOUT, ApiStatus, KubeClient, KubernetesError
from .objects import KubeObject, ObjectMeta

logger = logging.getLogger("clew.kubernetes")

T = TypeVar("T", bound=KubeObject)


class _ListMetadata(Struct):
    version: str = field(name="resourceVersion")
    next: str = field(default="", name="continue")


class _ObjectList(Struct, Generic[T]):
    metadata: _ListMetadata
    items: list[T] | None = None


class _WatchEvent(Struct):
    type: str
    object: msgspec.Raw


_decode_event = msgspec.json.Decoder(_WatchEvent).decode


def get_namespaced_name(metadata: ObjectMeta) -> str:
    return f"{metadata.namespace}/{metadata.name}" if metadata.namespace else metadata.name


class Informer(Generic[T]):
    """Caches objects in `items`, and calls `on_change(old, new)` with None for an absent one."""

    def __init__(
        self,
        kube_client: KubeClient,
        path: str,
        object_type: type[T],
        on_change: Callable[[T | None, T | None], None],
        get_key: Callable[[ObjectMeta], str] = get_namespaced_name,
        page_size: int = 500,
    ) -> None:
        self.items: dict[str, T] = {}
        # Set while the watch is connected.
        self.synced = asyncio.Event()
        self._kube_client, self._path, self._on_change, self._get_key = (
            kube_client,
            path,
            on_change,
            get_key,
        )
        self._page_size = page_size
        self._decode_object = msgspec.json.Decoder(object_type).decode
        self._decode_list = msgspec.json.Decoder(cast(Any, _ObjectList)[object_type]).decode
        self._resource_version = ""

    async def list_objects(self) -> None:
        """Replace `items` with a paginated list, and call `on_change` for each difference."""
        listed: dict[str, T] = {}
        query = {"limit": str(self._page_size)}
        while True:
            page = self._decode_list(
                await self._kube_client.send_request("GET", self._path, query=query)
            )
            listed.update((self._get_key(item.metadata), item) for item in page.items or ())
            if not page.metadata.next:
                break
            query["continue"] = page.metadata.next
        for key in self.items.keys() - listed.keys():
            self._on_change(self.items.pop(key), None)
        for item in listed.values():
            self._put_object(item)
        self._resource_version = page.metadata.version

    async def run(self) -> None:
        """Watch until cancelled, reconnecting with backoff."""
        backoff = Backoff(0.1, 5)
        while True:
            try:
                if not self._resource_version:
                    await self.list_objects()
                await self._watch_objects()
                backoff.reset()
            except KubernetesError as error:
                if error.http_status == 410 or "ResourceVersionTooLarge" in error.causes:
                    self._resource_version = ""
                logger.warning("watching %s: %s", self._path, error.detail)
            self.synced.clear()
            await asyncio.sleep(backoff.next_delay())

    async def _watch_objects(self) -> None:
        query = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._resource_version,
            "timeoutSeconds": str(READ_TIMEOUT - 20),
        }
        async with aclosing(self._kube_client.stream_lines(self._path, query)) as chunks:
            async for lines in chunks:
                for line in lines:
                    self._apply_event(_decode_event(line))
                self.synced.set()

    def _apply_event(self, event: _WatchEvent) -> None:
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=ApiStatus)
            raise KubernetesError(status.code, status.message, status.cause_reasons)
        if event.type == "BOOKMARK":
            self._resource_version = msgspec.json.decode(
                event.object, type=KubeObject
            ).metadata.resource_version
            return
        item = self._decode_object(event.object)
        # A DELETED event carries the object's final state, such as a pod's exit codes.
        self._put_object(item)
        if event.type == "DELETED":
            self._on_change(self.items.pop(self._get_key(item.metadata)), None)
        self._resource_version = item.metadata.resource_version

    def _put_object(self, item: T) -> None:
        key = self._get_key(item.metadata)
        old, self.items[key] = self.items.get(key), item
        if old != item:
            self._on_change(old, item)

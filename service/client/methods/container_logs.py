"""Methods that read container output and wait for applications to end."""

import secrets
import time
from collections.abc import AsyncGenerator

from ...wire.errors import GoneError, InvalidError, UnavailableError
from ...wire.output import OutputExcerpt, OutputOffsets, OutputSpec, describe_removal
from ...wire.responses import ApplicationInfo, Items
from ..method_descriptors import MethodGroup, streaming_method, unary_method
from ..session import build_path

# The timeout of one long-poll request, in seconds.
_LONG_POLL_TIMEOUT = 10.0


class OutputMethods(MethodGroup):
    @unary_method
    async def wait(self, id: str, timeout: float | None = None) -> ApplicationInfo:
        """Return the application once it has ended, or as it is after `timeout` seconds."""
        route = build_path("applications", id, "wait")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            poll_timeout = round(min(_LONG_POLL_TIMEOUT, max(0, deadline - time.monotonic())), 3)
            info = await self.session.get(route, ApplicationInfo, {"timeout": poll_timeout})
            if info.ended_at or poll_timeout < _LONG_POLL_TIMEOUT:
                return info

    @unary_method
    async def read_output(
        self, offsets: OutputOffsets, *, wait: float = 0, reader: str | None = None
    ) -> list[OutputExcerpt]:
        """Return each container's output from its offset, omitting those with nothing new.

        With a `reader` id, the containers block rather than drop output from `offsets` on, for as
        long as calls with that id arrive at least every 30 s.
        """
        route, body = build_path("containers", "logs"), OutputSpec(offsets, wait, reader)
        try:
            return (
                await self.session.send("POST", route, Items[OutputExcerpt], body, key=False)
            ).items
        except InvalidError:
            if reader is None:
                raise
        # A service of release 1.0.0 rejects `reader`.
        return await OutputMethods.read_output.run(self, offsets, wait=wait)

    @streaming_method
    async def output(self, id: str, *, follow: bool = False) -> AsyncGenerator[OutputExcerpt]:
        """Yield the output of container `id` so far or, with `follow`, until the container ends.

        Raises `GoneError` if its node has removed the output.
        """
        reader = secrets.token_hex(8) if follow else None
        offset, unavailable_since, end_offset = 0, None, None
        while True:
            wait = _LONG_POLL_TIMEOUT if follow else 0.0
            if unavailable_since:
                wait = 1
            excerpts = await OutputMethods.read_output.run(
                self, {id: offset}, wait=wait, reader=reader
            )
            if excerpts and excerpts[0].unavailable:
                unavailable_since = unavailable_since or time.monotonic()
                if time.monotonic() >= unavailable_since + self.session.retry_for:
                    raise UnavailableError(excerpts[0].unavailable)
                await self.session.transport.sleep(0.1)
                continue
            unavailable_since = None
            for excerpt in excerpts:
                if excerpt.removed:
                    raise GoneError(describe_removal(id))
                offset, end_offset = excerpt.next, end_offset or excerpt.written
                yield excerpt
                if excerpt.complete:
                    return
            if not follow and (not excerpts or offset >= (end_offset or 0)):
                return

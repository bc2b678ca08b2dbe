"""Serves the application on a listener, with a problem document even for malformed HTTP."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from .access_log import AccessLogger
from .app import create_app, wrap_with_error_handling
from .listener import BACKLOG, Listener
from .request_context import ServiceContext
from .responses import build_problem_response

# Seconds for which a shutdown waits for responses in progress.
_SHUTDOWN_TIMEOUT = 2


@asynccontextmanager
async def run_http_server(
    service: ServiceContext, listener: Listener, *, access_log: bool = False
) -> AsyncGenerator[None]:
    class Connection(web.RequestHandler):
        __slots__ = ()

        def handle_error(
            self, request: web.BaseRequest, status: int = 500, exc: Any = None, message: Any = None
        ) -> web.StreamResponse:
            if status != 400:
                return super().handle_error(request, status, exc, message)
            # The rest of the message quotes the request, which may hold a token.
            cause = str(message).partition(":")[0][:200]
            response = build_problem_response(
                400, f"the request is not valid HTTP: {cause}", service.engine.durable_position
            )
            response.force_close()
            return response

        def log_exception(self, *args: Any, **kwargs: Any) -> None:
            # A body that cannot be decompressed is a client error, and its sender got a response.
            if not isinstance(kwargs.get("exc_info"), web.RequestPayloadError):
                super().log_exception(*args, **kwargs)

    runner = web.AppRunner(create_app(service), shutdown_timeout=_SHUTDOWN_TIMEOUT)
    await runner.setup()
    loop, manager = asyncio.get_running_loop(), runner.server
    assert manager
    # The annotation has `BaseRequest`, but an application's server creates only `Request` objects.
    handler: Any = wrap_with_error_handling(manager.request_handler, service.engine)
    manager.request_handler = handler
    # None disables the access log, although aiohttp's annotation does not allow it.
    access_logger: Any = logging.getLogger("clew.access") if access_log else None
    server = await loop.create_server(
        lambda: Connection(
            manager, loop=loop, access_log=access_logger, access_log_class=AccessLogger
        ),
        # The listener outlives this server, for a leader that becomes a standby.
        sock=listener.socket.dup(),
        ssl=listener.tls,
        backlog=BACKLOG,
    )
    try:
        yield
    finally:
        server.close()
        await runner.cleanup()

"""Builds the aiohttp application from the route tables, with errors as problem documents."""

import logging
from functools import cache

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from ...events.log import StoreError
from ...events.records import CorruptLogError
from ..engine.engine import VERSION
from ..engine.state_reader import StateReader
from ..wire.errors import ClewError
from . import openapi
from .dashboard import add_dashboard_routes
from .request_context import RequestContext, ServiceContext
from .responses import build_problem_response
from .routes import (
    agents,
    applications,
    audit,
    cluster,
    container_logs,
    containers,
    events,
    maintenance,
    metrics,
    nodes,
    recovery,
    tickets,
    tokens,
)
from .routing import ALL_ROLES, RouteTable, bind_route

logger = logging.getLogger("clew.api")

ROUTES = RouteTable(
    [
        *cluster.routes,
        *nodes.routes,
        *applications.routes,
        *containers.routes,
        *events.routes,
        *tokens.routes,
        *agents.routes,
        *container_logs.routes,
        *tickets.routes,
        *metrics.routes,
        *maintenance.routes,
        *recovery.routes,
        *audit.routes,
    ]
)


@ROUTES.add(
    "GET", "/openapi.json", ALL_ROLES, produces="application/json", operation_id="get_openapi"
)
async def get_openapi(context: RequestContext) -> web.Response:
    """Get this OpenAPI document."""
    return web.Response(body=_encode_openapi_document(), content_type="application/json")


@cache
def _encode_openapi_document() -> bytes:
    return orjson.dumps(openapi.build_document(ROUTES, VERSION))


def wrap_with_error_handling(handler: Handler, engine: StateReader) -> Handler:
    """Return `handler`, with each of its errors converted to a problem document.

    This is not an aiohttp middleware, because the first middleware adds a cost to every request.
    """

    async def handle_errors(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except ClewError as error:
            # The traceback's frames refer to the error. That cycle would keep the request body in
            # memory until the next full garbage collection.
            error.__traceback__ = error.__context__ = None
            return build_problem_response(
                error.status, error.detail, engine.durable_position, error.code
            )
        except web.HTTPMethodNotAllowed as error:
            allowed = ", ".join(sorted(error.allowed_methods))
            detail = f"{request.path[:300]} allows {allowed}, not {request.method}"
            response = build_problem_response(
                405, detail, engine.durable_position, "method_not_allowed"
            )
            response.headers["Allow"] = allowed
            return response
        except web.HTTPNotFound:
            return build_problem_response(
                404, f"there is no route {request.path[:300]}", engine.durable_position
            )
        except web.HTTPError as error:
            return build_problem_response(
                error.status, error.text or error.reason, engine.durable_position
            )
        except (StoreError, CorruptLogError) as error:
            logger.error("%s %s: %s", request.method, request.rel_url.raw_path, error)
            if isinstance(error, StoreError):
                return build_problem_response(503, str(error), engine.durable_position)
            return build_problem_response(500, str(error), engine.durable_position, "log_corrupt")
        except Exception:
            logger.exception("%s %s failed", request.method, request.rel_url.raw_path)
            return build_problem_response(500, "internal server error", engine.durable_position)

    return handle_errors


def create_app(service: ServiceContext) -> web.Application:
    app = web.Application(client_max_size=service.engine.limits.body_bytes)
    for route in ROUTES:
        route_handler = bind_route(route, service)
        app.router.add_route(route.method, route.path, route_handler)
        if route.method == "GET" and not route.roles:
            app.router.add_route("HEAD", route.path, route_handler)
    add_dashboard_routes(app)
    return app

"""The route table. A handler's annotations define its request decoding and its OpenAPI schema."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from aiohttp import web

from ...events.specs import Role
from ..common.request_validation import BodyDecoder, read_parameter, read_query
from ..wire.errors import ForbiddenError, UnavailableError
from ..wire.queries import Query
from ..wire.responses import Items
from .body_reader import SMALL_BODY_BYTES
from .json_limits import check_body_size
from .request_context import RequestContext, ServiceContext
from .responses import POSITION_HEADER, build_json_response
from .sliced_decoder import MAX_UNSLICED_BYTES, SlicedBodyDecoder

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)
Roles = tuple[Role, ...]

# A handler's return value: the response body, and the log position that it reflects.
HandlerResult = tuple[T, int]

# Needs no token.
PUBLIC: Roles = ()
ADMINS: Roles = ("admin",)
WRITERS: Roles = ("user", "admin")
READERS: Roles = ("user", "auditor", "admin")
ALL_ROLES: Roles = (*READERS, "node")
# A handler that accepts node tokens must call `RequestContext.require_node`.
NODES: Roles = ("admin", "node")


@dataclass(frozen=True)
class Route:
    """A route and the types that its handler takes and returns.

    A handler takes a `RequestContext`, then by name any path parameters, `query` and `body`. A
    `body` annotated as a list accepts one object or an array, and the response has the same form. A
    `body` annotated as bytes is not decoded. A handler returns a `HandlerResult`, or else an
    aiohttp response with the media type `produces`.
    """

    method: str
    path: str
    roles: Roles
    handler: Handler
    produces: str | None
    parameters: dict[str, Any]
    query: type[Query]
    body: Any
    accepts_array: bool
    response_type: Any
    # Published in OpenAPI, where client generators use it as a method name.
    operation_id: str
    # A standby serves the route too.
    on_standby: bool = False
    # With `on_standby`: accept a token that a pause suspends. See `RequestContext.is_suspended`.
    allow_suspended: bool = False


class RouteTable(list[Route]):
    """A list of routes, with `add` as the decorator that registers a handler."""

    def add(
        self,
        method: str,
        path: str,
        roles: Roles,
        *,
        operation_id: str | None = None,
        produces: str | None = None,
        on_standby: bool = False,
        allow_suspended: bool = False,
    ) -> Callable[[H], H]:
        def register_handler(handler: H) -> H:
            hints = get_type_hints(handler, include_extras=True)
            del hints["context"]
            return_type, body = hints.pop("return"), hints.pop("body", None)
            accepts_array = get_origin(body) is list
            route = Route(
                method=method,
                path=path,
                roles=roles,
                handler=handler,
                produces=produces,
                query=hints.pop("query", Query),
                parameters=hints,
                body=get_args(body)[0] if accepts_array else body,
                accepts_array=accepts_array,
                response_type=None if produces else get_args(return_type)[0],
                operation_id=operation_id or handler.__name__,
                on_standby=on_standby,
                allow_suspended=allow_suspended,
            )
            self.append(route)
            return handler

        return register_handler


def bind_route(
    route: Route, service: ServiceContext
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    """Return the aiohttp handler that authorizes and decodes a request, and calls the route."""
    engine, body_reader = service.engine, service.body_reader
    max_body_bytes = engine.limits.body_bytes if route.roles and route.body else SMALL_BODY_BYTES
    array_decoder = SlicedBodyDecoder(route.body) if route.accepts_array else None
    decode = array_decoder or (bytes if route.body in (None, bytes) else BodyDecoder(route.body))
    default_query = route.query()
    requires_token = bool(route.roles) and not route.on_standby

    async def handle_request(request: web.Request) -> web.StreamResponse:
        context = RequestContext(service, request, requires_token=requires_token)
        if route.on_standby:
            try:
                context.caller = context.authenticate_on_standby()
            except UnavailableError as error:
                if not (route.allow_suspended and error.code == "paused"):
                    raise
                context.is_suspended = True
        if route.roles and context.caller.role not in route.roles:
            raise ForbiddenError(
                f"a token with the role {context.caller.role} may not {route.method} {route.path}: "
                f"it requires the role {' or '.join(route.roles)}"
            )
        arguments = {
            name: read_parameter(name, request.match_info[name], annotation)
            for name, annotation in route.parameters.items()
        }
        query = default_query
        if request.query_string and route.roles:
            query = read_query(request.query.items(), route.query)
        if route.query is not Query:
            arguments["query"] = query
        is_single_object = False
        data = (
            await body_reader.read_body(request, context.caller, max_body_bytes)
            if request.body_exists
            else b""
        )
        try:
            if route.body is None:
                _check_body_is_empty(data)
            else:
                if route.body is not bytes:
                    check_body_size(data, engine.limits)
                if array_decoder and len(data) > MAX_UNSLICED_BYTES:
                    body = await array_decoder.decode_in_slices(data)
                else:
                    body = decode(data)
                is_single_object = route.accepts_array and not isinstance(body, list)
                arguments["body"] = [body] if is_single_object else body
            result = await route.handler(context, **arguments)
        finally:
            body_reader.release_body(context.caller, data)
        if route.produces:
            if not result.prepared:
                result.headers.setdefault(POSITION_HEADER, str(engine.durable_position))
            return result
        response, position = result
        if route.accepts_array:
            response = response[0] if is_single_object else Items(response)
        return await build_json_response(response, position)

    return handle_request


_decode_empty_object = BodyDecoder(Query)


def _check_body_is_empty(data: bytes) -> None:
    """Accept no body, `null` or `{}` for a route that takes no body."""
    if data.strip() not in (b"", b"null"):
        _decode_empty_object(data)

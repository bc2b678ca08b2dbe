"""JSON responses and problem documents. Each has the log position that it reflects."""

import asyncio
from http import HTTPStatus

import msgspec
import orjson
from aiohttp import web
from msgspec.structs import replace

from ..wire.errors import build_error
from ..wire.responses import Items, Page, Problem

POSITION_HEADER = "Clew-Position"
PROBLEM_MEDIA_TYPE = "application/problem+json"

_ITEMS_PER_SLICE = 1000
_RETRY_HEADERS = {"Retry-After": "1"}
_PROBLEM_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_HEADERS, 503: _RETRY_HEADERS}


async def build_json_response(value: object, position: int) -> web.Response:
    """Encode `value`. A long list is encoded in slices, yielding to the event loop between them."""
    if not isinstance(value, Page | Items) or len(value.items) <= _ITEMS_PER_SLICE:
        return _build_response(value, position)
    slices: list[bytes] = []
    for start in range(0, len(value.items), _ITEMS_PER_SLICE):
        await asyncio.sleep(0)
        slice_items = msgspec.to_builtins(value.items[start : start + _ITEMS_PER_SLICE])
        slices.append(orjson.dumps(slice_items)[1:-1])
    items = orjson.Fragment(b"[%b]" % b",".join(slices))
    return _build_response(replace(value, items=[]), position, items=items)


def _build_response(
    value: object,
    position: int,
    status: int = 200,
    media_type: str = "application/json",
    **extra_fields: object,
) -> web.Response:
    document = msgspec.to_builtins(value)
    document.update(extra_fields, position=position)
    headers = {POSITION_HEADER: str(position), "Content-Type": media_type}
    return web.Response(body=orjson.dumps(document), status=status, headers=headers)


def build_problem_response(
    status: int, detail: str, position: int, code: str | None = None
) -> web.Response:
    """Return an RFC 9457 problem document. `code` defaults to that of `status`."""
    # A detail may quote a header or a path that is not valid Unicode.
    detail = detail.encode(errors="replace").decode()
    code = build_error(status, detail, code).code
    document = Problem("about:blank", HTTPStatus(status).phrase, status, detail, code)
    response = _build_response(document, position, status, PROBLEM_MEDIA_TYPE)
    response.headers.update(_PROBLEM_HEADERS.get(status, {}))
    return response

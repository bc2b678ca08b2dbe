"""Serves the dashboard's static files. They contain no cluster data, so they need no token."""

import hashlib
from functools import cache
from pathlib import Path

from aiohttp import web

_STATIC_DIRECTORY = Path(__file__).parent.parent / "dashboard"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # Trusted Types: no string can become markup, even through a bug in the dashboard.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
}


@cache
def _load_files() -> dict[str, tuple[bytes, str]]:
    """Return the content and media type of each URL path.

    Asset URLs contain a hash of all assets. A browser may therefore cache them indefinitely, and an
    upgrade never mixes old and new files.
    """
    assets = {
        file.relative_to(_STATIC_DIRECTORY).as_posix(): (
            file.read_bytes(),
            _MEDIA_TYPES[file.suffix],
        )
        for file in sorted(_STATIC_DIRECTORY.rglob("*"))
        if file.suffix in _MEDIA_TYPES
    }
    page, html_media_type = assets.pop("index.html")
    version = hashlib.sha256(b"".join(body for body, _ in assets.values())).hexdigest()[:12]
    prefix = f"dashboard/{version}/"
    files = {f"/{prefix}{name}": file for name, file in assets.items()}
    return files | {"/": (page.replace(b'"dashboard/', b'"' + prefix.encode()), html_media_type)}


async def _get_file(request: web.Request) -> web.Response:
    if request.path not in _load_files():
        raise web.HTTPNotFound
    body, media_type = _load_files()[request.path]
    cache_control = "no-cache" if request.path == "/" else "max-age=31536000, immutable"
    headers = _HEADERS | {"Cache-Control": cache_control}
    return web.Response(body=body, content_type=media_type, charset="utf-8", headers=headers)


def add_dashboard_routes(app: web.Application) -> None:
    app.router.add_get("/", _get_file)
    app.router.add_get("/dashboard/{name:.+}", _get_file)

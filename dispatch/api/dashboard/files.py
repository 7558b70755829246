"""The page's own files."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[web.RouteDef]:
    """Open to all, since they hold no data. Read now, so that an upgrade cannot mix versions."""
    return [
        _file_route(file.name, file.read_bytes())
        for file in (files("dispatch.api") / "page").iterdir()
        if PurePath(file.name).suffix in MEDIA_TYPES
    ]


def _file_route(name: str, content: bytes) -> web.RouteDef:
    headers = {"Content-Type": f"{MEDIA_TYPES[PurePath(name).suffix]}; charset=utf-8"}

    async def handle(request: web.Request) -> web.Response:
        return web.Response(body=content, headers=headers | PAGE_HEADERS)

    return web.get("/" if name == "index.html" else f"/dashboard/{name}", handle)

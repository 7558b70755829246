"""What the management routes share: the token, parameters and replies."""

import hmac
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from dispatch.model.turns import in_turns

JSON = "application/json"
ITEMS_AT_ONCE = 200


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def guarded(handler: Handler, token: str, *, strict: bool = False) -> Handler:
    """A `strict` route takes the token only as a Bearer, and does not exist without one."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            _check(list(_presented_tokens(request, strict)), token, strict)
            return await handler(request)
        except Refusal as refusal:
            return reply({"errors": [str(refusal)]}, refusal.status)

    return handle


def _check(presented: list[str], token: str, strict: bool) -> None:
    if not token:
        raise Refusal(404 if strict else 403, "ManagementToken is not configured")
    if not presented:
        raise Refusal(401, "a token is needed, as Authorization: Bearer TOKEN")
    known = token.encode(errors="replace")
    if not any(hmac.compare_digest(it.encode(errors="replace"), known) for it in presented):
        raise Refusal(403, "that is not the ManagementToken")


def _presented_tokens(request: web.Request, strict: bool) -> Iterator[str]:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if strict:
        if scheme:
            yield value if scheme == "Bearer" else ""
        return
    if scheme in ("Bearer", "OAuth2"):
        yield value.strip()
    elif scheme.lower() == "basic":
        with suppress(ValueError):
            yield b64decode(value).decode().partition(":")[2].strip()
    yield from (it.strip() for it in request.query.getall("api_token", ()))


async def parameters(request: web.Request) -> dict[str, str]:
    """From the query and the form. If both have a name, the form wins."""
    refusal = Refusal(400, "the request's body is not a URL-encoded form")
    if request.content_type.startswith("multipart/"):
        raise refusal
    try:
        form = await request.post()
    except (ValueError, LookupError, ConnectionError, web.RequestPayloadError):
        raise refusal from None
    return {**request.query, **{name: it for name, it in form.items() if isinstance(it, str)}}


def reply(value: Any, status: int = 200) -> web.Response:
    headers = {"Cache-Control": "no-store"}
    return web.Response(body=to_json(value), status=status, content_type=JSON, headers=headers)


async def reply_items(request: web.Request, items: Iterable[Any]) -> web.StreamResponse:
    """Streams the items, one on each line, producing them only as fast as the client reads."""
    response = web.StreamResponse(headers={"Content-Type": JSON, "Cache-Control": "no-store"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(b'{"items":[\n')
        separator = b""
        # Encode each item at once: keeping a chunk of objects alive triggers full collections.
        async for chunk in in_turns(map(to_json, items), ITEMS_AT_ONCE):
            await response.write(separator + b",\n".join(chunk))
            separator = b",\n"
        await response.write_eof(b"\n]}\n")
    return response

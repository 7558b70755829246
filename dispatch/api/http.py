"""What the management routes share: the token, parameters and replies."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from dispatch.controller.auth import Access, Authenticator, Caller, audit, token_in_header
from dispatch.controller.errors import Forbidden
from dispatch.model.turns import in_turns

JSON = "application/json"
ITEMS_AT_ONCE = 200
CALLER = web.RequestKey("caller", Caller)


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def guarded(
    handler: Handler, auth: Authenticator, access: Access, *, strict: bool = False
) -> Handler:
    """The handler finds its caller in `request[CALLER]`.

    A `strict` route takes the token only as a Bearer, and does not exist without one.
    """

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            request[CALLER] = _authorize(request, auth, access, strict)
            response = await handler(request)
        except Refusal as refusal:
            response = reply({"errors": [str(refusal)]}, refusal.status)
        audit(request, access, response.status)
        return response

    return handle


def _authorize(request: web.Request, auth: Authenticator, access: Access, strict: bool) -> Caller:
    if not auth.management_token:
        raise Refusal(404 if strict else 403, "ManagementToken is not configured")
    refusal = Refusal(401, "a token is needed, as Authorization: Bearer TOKEN")
    for token in _presented_tokens(request, strict):
        try:
            return auth.authorize(request, token, access)
        except Forbidden as error:
            refusal = Refusal(403, str(error))
    raise refusal


def _presented_tokens(request: web.Request, strict: bool) -> Iterator[str]:
    if strict:
        scheme, _, value = request.headers.get("Authorization", "").partition(" ")
        if scheme:
            yield value if scheme == "Bearer" else ""
        return
    if token := token_in_header(request, basic=True):
        yield token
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

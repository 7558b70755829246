"""HTTP to a controller: its parameters and errors, and how much load we may put on it."""

import asyncio
import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import urlencode, urljoin

import aiohttp
import tenacity

from dispatch.config.tls import client_context
from dispatch.model.backoff import Backoff
from dispatch.model.clock import Clock
from dispatch.model.controller import ControllerRefused, ControllerUnavailable
from dispatch.model.text import one_line

TIMEOUT = 60.0
MAX_REPLY = 32 << 20
MAX_QUERY = 1000
READ_ATTEMPTS = 3
MIN_PAUSE = 0.2
MAX_PAUSE = 5.0


class ServerFault(ControllerUnavailable):
    """The controller is up, and failed at this request."""


class ReplyTooLarge(ServerFault):
    pass


class Transport:
    """An async context manager. `in_flight` caps the requests under way."""

    def __init__(self, url: str, token: str, clock: Clock, in_flight: int, insecure: bool) -> None:
        self._base = f"{url.rstrip('/')}/arvados/v1/"
        self._token = token
        self._clock = clock
        self._slots = asyncio.Semaphore(in_flight)
        self._tls = client_context() if url.lower().startswith("https:") and not insecure else False
        self.overloaded_at: float | None = None
        self._backoff = Backoff(MIN_PAUSE, MAX_PAUSE)

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # A short keep-alive, so that a write is not sent just as the server hangs up.
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls, keepalive_timeout=4),
            headers={"Authorization": f"Bearer {self._token}"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        params: Mapping[str, object] | None = None,
        *,
        timeout: float = TIMEOUT,
        max_reply: int = MAX_REPLY,
    ) -> dict[str, Any]:
        """The JSON object that `path` answers, from /arvados/v1/. Raises only ControllerError.

        `params` are form-encoded, with lists and objects as JSON. A GET is tried again.
        `timeout` covers it all.
        """
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_worth_retrying),
            stop=tenacity.stop_after_attempt(READ_ATTEMPTS if method == "GET" else 1),
            wait=tenacity.wait_random_exponential(MIN_PAUSE),
            reraise=True,
        )
        call = f"{method} {path}"
        message = _message(method, urljoin(self._base, path), params or {})
        try:
            async with asyncio.timeout(timeout):
                return await retrying(self._exchange, call, message, max_reply)
        except TimeoutError:
            raise ControllerUnavailable(f"{call}: no answer in {timeout:g}s") from None

    async def _exchange(
        self, call: str, message: Mapping[str, Any], max_reply: int
    ) -> dict[str, Any]:
        async with self._slots:
            if self._backoff.active(now := self._clock.now()):
                await asyncio.sleep(self._backoff.until - now)
            try:
                async with self._session.request(
                    **message, allow_redirects=False, middlewares=(_send_once,)
                ) as response:
                    self._note_load(response.status)
                    content = await _read(call, response, max_reply)
            except (aiohttp.ClientError, _Dropped, OSError, ValueError) as error:
                raise ControllerUnavailable(f"{call}: {self._fit_for_log(error)}") from None
        reply = _parse(content)
        if response.status != HTTPStatus.OK:
            raise self._failure(call, response.status, reply)
        if reply is None:
            raise ControllerUnavailable(f"{call}: the reply is not a JSON object")
        return reply

    def _note_load(self, status: int) -> None:
        now = self._clock.now()
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            self.overloaded_at = now
            self._backoff.fail(now)
        elif not self._backoff.active(now):
            self._backoff.succeed()

    def _failure(self, call: str, status: int, reply: Mapping[str, Any] | None) -> Exception:
        errors = (reply or {}).get("errors")
        text = f"{call}: HTTP {status}"
        if isinstance(errors, list) and (said := [e for e in errors if isinstance(e, str)]):
            text += f": {self._fit_for_log('; '.join(said))}"
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            return ServerFault(text)
        if status == HTTPStatus.UNAUTHORIZED:
            return ControllerRefused(f"{text} (is SystemRootToken the controller's?)")
        if 400 <= status < 500 and status not in (408, 429):
            return ControllerRefused(text)
        return ControllerUnavailable(text)

    def _fit_for_log(self, cause: object) -> str:
        text = (str(cause) or type(cause).__name__).replace(self._token, "[token]")[:500]
        return one_line(text)


class _Dropped(Exception):
    """A broken connection, as an exception on which aiohttp does not retry."""


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Keeps aiohttp from sending a PUT again by itself: a late cancel can undo Complete."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _Dropped(str(error)) from None


def _worth_retrying(error: BaseException) -> bool:
    return isinstance(error, ControllerUnavailable) and not isinstance(error, ReplyTooLarge)


def _message(method: str, url: str, params: Mapping[str, object]) -> dict[str, Any]:
    fields = {
        key: value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in params.items()
    }
    if method != "GET":
        return {"method": method, "url": url, "data": aiohttp.FormData(fields)}
    if len(urlencode(fields)) < MAX_QUERY:
        return {"method": method, "url": url, "params": fields}
    override = {"X-Http-Method-Override": "GET"}
    return {"method": "POST", "url": url, "data": fields, "headers": override}


async def _read(call: str, response: aiohttp.ClientResponse, limit: int) -> bytearray:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if max(len(content), response.content_length or 0) > limit:
            raise ReplyTooLarge(f"{call}: the reply is larger than {limit >> 20}MiB")
    return content


def _parse(content: bytearray) -> dict[str, Any] | None:
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return reply if isinstance(reply, dict) else None

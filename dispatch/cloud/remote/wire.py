"""Requests to a cloud's API: paced, retried, and sent from threads so as not to block the loop."""

import asyncio
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Protocol

import requests
import tenacity
from libcloud.common.base import Connection
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from dispatch.cloud.remote.errors import Refusal, fit_to_show
from dispatch.model.cloud import BadCredentials, BadRequest, CloudError, RateLimited

THREADS = 8
TIMEOUT = 30.0  # to connect, for each read, and for a whole body
ATTEMPTS = 3
FIRST_PAUSE = 0.5
MAX_PAUSE = 5.0  # a cloud that asks for more is left to the pool's back-off
MAX_REPLY = 32 * 2**20


@dataclass(frozen=True, slots=True)
class Request:
    """Any request may be sent more than once, so a write must be idempotent."""

    method: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    body: str | None = field(default=None, repr=False)
    writes: bool = False


class Reply:
    """Stands in for libcloud's Response, which has no size limit and drops a 429's body."""

    def __init__(self, response: requests.Response, connection: Connection) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self.body = bytearray()
        deadline = time.monotonic() + TIMEOUT
        with response:
            for chunk in response.iter_content(2**16):
                self.body += chunk
                if len(self.body) > MAX_REPLY:
                    raise CloudError(f"the cloud's reply is larger than {MAX_REPLY >> 20}MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError("the reply is arriving too slowly")

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    @property
    def retry_after(self) -> float | None:
        try:
            return min(Retry().parse_retry_after(self.headers["Retry-After"]), 3600.0)
        except (KeyError, ValueError, InvalidHeader):
            return None


class Dialect(Protocol):
    """How to reach one cloud's API. All but `refusal` run in the threads, and may block."""

    def connect(self) -> Connection: ...

    def authorize(self, connection: Connection) -> tuple[Mapping[str, str], str]:
        """The headers for the next request, and the secret that it will carry."""

    def log_out(self) -> None:
        """Makes the next request look for credentials afresh."""

    def refusal(self, reply: Reply) -> Refusal: ...


class Wire:
    def __init__(self, dialect: Dialect, requests_per_second: float) -> None:
        self._dialect = dialect
        self._gap = 1 / requests_per_second if requests_per_second else 0.0
        self._turn = asyncio.Lock()
        self._next_turn = 0.0
        self._threads = ThreadPoolExecutor(THREADS, "cloud")
        # A libcloud connection keeps the last reply, so threads that shared one would swap them.
        self._connections: dict[int, Connection] = {}
        self._logging_in = threading.Lock()

    async def send(self, request: Request) -> Reply:
        """A 2xx reply. Raises Refusal if the cloud said no, and CloudError if it said nothing."""
        in_doubt = False

        async def attempt() -> Reply:
            nonlocal in_doubt
            try:
                return await self._send_once(request)
            except (Refusal, CloudError) as error:
                if not in_doubt:
                    in_doubt = request.writes and _error_type(error) is CloudError
                    raise
                # The attempt that went unanswered may have worked, whatever this one was told.
                if isinstance(error, Refusal):
                    raise replace(error, error_type=CloudError) from None
                raise CloudError(str(error)) from None

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: _worth_retrying(request, error)),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=_pause,
            reraise=True,
        )
        return await retrying(attempt)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for connection in list(self._connections.values()):
            hang_up(connection)

    async def _send_once(self, request: Request) -> Reply:
        loop = asyncio.get_running_loop()
        async with self._turn:
            await asyncio.sleep(self._next_turn - loop.time())
            self._next_turn = loop.time() + self._gap
        return await loop.run_in_executor(self._threads, self._exchange, request)

    def _exchange(self, request: Request) -> Reply:
        thread = threading.get_ident()
        with self._logging_in:
            if thread not in self._connections:
                self._connections[thread] = self._connect()
            headers, secret = self._dialect.authorize(self._connections[thread])
        reply = exchange(self._connections[thread], request, headers)
        if 200 <= reply.status < 300:
            return reply
        if secret:
            reply.body = reply.body.replace(secret.encode(), b"[hidden]")
        refusal = self._dialect.refusal(reply)
        if refusal.error_type is BadCredentials:
            with self._logging_in:
                self._dialect.log_out()
        raise refusal

    def _connect(self) -> Connection:
        try:
            return self._dialect.connect()
        except ValueError:  # libcloud splits a URL at every colon
            raise BadRequest("Endpoint must name its host, or give an IPv4 address") from None


class PlainConnection(Connection):
    responseCls = Reply  # type: ignore[assignment]

    def __init__(self, url: str, proxied: bool = True) -> None:
        super().__init__(url=url, timeout=TIMEOUT)  # type: ignore[no-untyped-call]
        self.connect()  # type: ignore[no-untyped-call]
        assert self.connection and self.connection.session
        self.connection.session.trust_env = proxied


def exchange(connection: Connection, request: Request, headers: Mapping[str, str]) -> Reply:
    try:
        reply: Reply = connection.request(
            request.path,
            method=request.method,
            params=dict(request.query),
            data=request.body,
            headers=dict(headers),
            stream=True,
            retry_failed=False,
        )
    except (OSError, ValueError) as error:
        raise CloudError(f"no answer from {connection.host}: {_root_cause(error)}") from None
    return reply


def bearer(token: str) -> tuple[Mapping[str, str], str]:
    """What `Dialect.authorize` returns for a JSON API that takes an OAuth token."""
    return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}, token


def hang_up(connection: Connection) -> None:
    if connection.connection and connection.connection.session:
        connection.connection.session.close()


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return fit_to_show(str(error))


def _error_type(error: BaseException) -> type[BaseException]:
    return error.error_type if isinstance(error, Refusal) else type(error)


def _retry_after(error: BaseException | None) -> float:
    return (error.retry_after or 0) if isinstance(error, Refusal) else 0


def _worth_retrying(request: Request, error: BaseException) -> bool:
    if _retry_after(error) > MAX_PAUSE:
        return False
    # One throttled page would spoil a whole listing. The pool retries throttled writes.
    return _error_type(error) is CloudError or (
        _error_type(error) is RateLimited and not request.writes
    )


def _pause(state: tenacity.RetryCallState) -> float:
    backoff = tenacity.wait_exponential(FIRST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE)
    return max(backoff(state), _retry_after(state.outcome.exception() if state.outcome else None))

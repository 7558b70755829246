"""HTTP requests to the running service."""

import http.client
import json
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, urlencode, urlsplit

from dispatch.config.tls import client_context
from dispatch.model.text import printable

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

CONNECT_TIMEOUT = 10
TIMEOUT = 120
RESTART_TIMEOUT = 600
PIECE = 2**20  # bytes of a request, each of which may take the whole TIMEOUT to send
RETRY_INTERVAL = 0.25
TOKEN_REFUSED = "the service refused the token: check $DISPATCH_TOKEN, or use its --config"
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1", None: "localhost"}


class ServiceError(Exception):
    """A request to the service failed."""


class Unreachable(ServiceError):
    """The service gave no answer."""


class Refused(ServiceError):
    """The service answered with an HTTP `status`, and a list of `errors`."""

    def __init__(self, status: int, errors: list[str]) -> None:
        super().__init__(status, errors)
        self.status = status
        self.errors = errors

    def __str__(self) -> str:
        return "\n".join(map(printable, self.errors))


class Reply(NamedTuple):
    body: bytes
    headers: http.client.HTTPMessage

    def json(self) -> Any:
        return _parse(self.body)


class Connection:
    """Once a `patient` one has reached the service, it sends requests again through a restart."""

    def __init__(
        self, urls: Sequence[str], token: str, *, insecure: bool = False, patient: bool = False
    ) -> None:
        self._urls = [urlsplit(url.rstrip("/")) for url in urls]
        self._token = token
        self._insecure = insecure
        self._patient = patient
        self.team: str | None = None  # as which an admin acts
        self.has_connected = False
        self.on_lost: Callable[[], None] = lambda: None
        self.on_progress: Callable[[float], None] = lambda part_sent: None

    def get(self, path: str, **params: object) -> Any:
        return self.send("GET", path, params).json()

    def post(self, path: str, body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        return self.send("POST", path, body=json.dumps(body).encode(), headers=headers).json()

    def items(self, path: str) -> Iterator[Any]:
        """Those of a reply {"items": [...]}. If it has one on each line, as they arrive."""
        with self._request("GET", path, None, {}) as response:
            if (start := response.readline()) != b'{"items":[\n':
                yield from _parse(start + response.read())["items"] or ()
                return
            while (line := response.readline()) != b"]}\n":
                if not line.endswith(b"\n"):
                    raise Unreachable("the service's reply was cut short")
                if line != b"\n":
                    yield _parse(line.removesuffix(b",\n"))

    def stream(self, path: str, params: Mapping[str, object], size: int) -> Iterator[bytes]:
        """The body of a GET, in pieces of at most that size."""
        with self._request("GET", f"{path}?{encode(params)}", None, {}) as response:
            while piece := response.read(size):
                yield piece

    def send(
        self,
        method: str,
        path: str,
        params: Mapping[str, object] | None = None,
        body: Iterable[bytes] | bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Reply:
        """Raises Refused unless the status is 200. `params` go in the query."""
        target = f"{path}?{encode(params)}" if params else path
        deadline = None
        while True:
            try:
                with self._request(method, target, body, headers or {}) as response:
                    return Reply(response.read(), response.headers)
            except Unreachable:
                if not (self._patient and self.has_connected):
                    raise
                if deadline is None:
                    self.on_lost()
                    deadline = time.monotonic() + RESTART_TIMEOUT
                if time.monotonic() > deadline:
                    raise
                time.sleep(RETRY_INTERVAL)

    @asynccontextmanager
    async def websocket(self, target: str) -> AsyncIterator["ClientWebSocketResponse"]:
        import aiohttp  # slow to import, and few commands need it

        url, connection = self._connect()
        connection.close()
        host = f"[{connection.host}]" if ":" in connection.host else connection.host
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT)) as session,
                session.ws_connect(
                    f"{url.scheme}://{host}:{connection.port}{url.path}{target}",
                    headers={"Authorization": f"Bearer {self._token}"},
                    ssl=False if self._insecure else client_context(),
                ) as socket,
            ):
                yield socket
        except aiohttp.WSServerHandshakeError as error:
            raise Refused(error.status, _errors(error.status, error.message.encode())) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unreachable(f"no answer from the service: {printable(str(error))}") from None

    @contextmanager
    def _request(
        self,
        method: str,
        target: str,
        body: Iterable[bytes] | bytes | None,
        headers: Mapping[str, str],
    ) -> Iterator[http.client.HTTPResponse]:
        authorization = {"Authorization": f"Bearer {self._token}".encode()}
        if self.team is not None:
            target += ("&" if "?" in target else "?") + encode({"team": self.team})
        if isinstance(body, bytes) and len(body) > PIECE:
            headers, body = {**headers, "Content-Length": str(len(body))}, self._in_pieces(body)
        url, connection = self._connect()
        try:
            with closing(connection):
                connection.request(method, url.path + target, body, {**headers, **authorization})
                response = connection.getresponse()
                if response.status in (502, 503, 504):
                    self._try_last(url)
                    raise Unreachable(f"the service is not available (HTTP {response.status})")
                if response.status != 200:
                    raise Refused(response.status, _errors(response.status, response.read()))
                yield response
        except (OSError, http.client.HTTPException) as error:
            self._try_last(url)
            raise Unreachable(f"no answer from the service: {printable(str(error))}") from None

    def _in_pieces(self, body: bytes) -> Iterator[bytes]:
        for start in range(0, len(body), PIECE):
            yield body[start : start + PIECE]
            self.on_progress(min((start + PIECE) / len(body), 1))

    def _connect(self) -> tuple[SplitResult, http.client.HTTPConnection]:
        """To the first URL that answers. http.client takes no notice of proxy variables."""
        failures = []
        for url in self._urls:
            connection = self._connection(url)
            try:
                connection.connect()
            except OSError as error:
                connection.close()
                self._try_last(url)
                failures.append(f"{url.scheme}://{url.netloc} ({error.strerror or error})")
            else:
                connection.sock.settimeout(TIMEOUT)
                self.has_connected = True
                return url, connection
        raise no_service(f"at {' or '.join(failures)}")

    def _try_last(self, url: SplitResult) -> None:
        """A service that has hung may still accept connections, while its standby works."""
        self._urls = sorted(self._urls, key=lambda it: it == url)

    def _connection(self, url: SplitResult) -> http.client.HTTPConnection:
        host = LOOPBACK_FOR.get(url.hostname) or str(url.hostname)
        if url.scheme != "https":
            return http.client.HTTPConnection(host, url.port or 80, CONNECT_TIMEOUT)
        context = client_context()
        if self._insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(
            host, url.port or 443, timeout=CONNECT_TIMEOUT, context=context
        )


def encode(params: Mapping[str, object]) -> str:
    """As Arvados takes them: all but text is JSON. None is left out."""
    given = {name: value for name, value in params.items() if value is not None}
    return urlencode(
        {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in given.items()
        },
        errors="replace",
    )


def no_service(where: str) -> Unreachable:
    return Unreachable(
        f"no service is running {where}.\nStart one with `dispatch serve`, and the same --config."
    )


def _parse(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise ServiceError("the reply is not JSON: is another program on that port?") from None


def _errors(status: int, body: bytes) -> list[str]:
    hint = [TOKEN_REFUSED] if status in (401, 403) else []
    try:
        return hint + [str(error) for error in _parse(body)["errors"]]
    except (ServiceError, KeyError, TypeError):
        return hint or [f"HTTP {status}: {body[:200].decode(errors='replace').strip()}"]

"""What every route shares: tokens, parameters, and errors in Arvados's form."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import structlog
from aiohttp import web
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from dispatch.config.credentials import Credentials
from dispatch.controller.errors import BadRequest, NotFound, StorageError, Unavailable, faults_of
from dispatch.model.controller import ControllerRefused

log = structlog.get_logger()

MAX_BODY = 16 * 2**20  # of any request but a submission, which is streamed
MAX_WAIT = 60


@dataclass(frozen=True, slots=True)
class Call:
    request: web.Request
    root: bool  # else it has the management token
    params: dict[str, str]

    @property
    def uuid(self) -> str:
        return self.request.match_info["uuid"]

    def json(self, name: str, default: Any = None) -> Any:
        try:
            return from_json(self.params[name]) if self.params.get(name) else default
        except ValueError as error:
            raise BadRequest(f"{name}: not JSON: {error}") from None

    def count(self, name: str, default: int = 0) -> int:
        value = self.json(name, default)
        if type(value) is not int or not 0 <= value < 2**63:
            raise BadRequest(f"{name}: expected a whole number, 0 or more")
        return value

    @property
    def wait(self) -> float:
        seconds = self.json("wait", 0)
        if type(seconds) not in (int, float) or not 0 <= seconds <= MAX_WAIT:
            raise BadRequest(f"wait: expected seconds, from 0 to {MAX_WAIT}")
        return float(seconds)


Handler = Callable[[Call], Awaitable[web.StreamResponse]]


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Handler
    management: bool = False  # that token will do as well
    takes_form: bool = False  # parameters may come in the body, as Arvados allows


def reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")


def definitions(routes: Iterable[Route], credentials: Credentials) -> list[web.RouteDef]:
    found = []
    for route in routes:
        found.append(web.route(route.method, route.path, _guarded(route, credentials)))
        if route.method == "GET" and route.takes_form:
            found.append(web.post(route.path, _guarded(route, credentials)))
    return found


def _guarded(
    route: Route, credentials: Credentials
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() not in ("bearer", "oauth2") or not token:
            return _refusal(401, "a token is needed, as Authorization: Bearer TOKEN")
        root = _same(token, credentials.root_token)
        if not root and not (route.management and _same(token, credentials.management_token)):
            return _refusal(403, "this token may not do that")
        if route.method not in (request.method, request.headers.get("X-Http-Method-Override")):
            return _refusal(405, "a POST here needs X-Http-Method-Override: GET")
        return await _answer(route, request, root)

    return handle


async def _answer(route: Route, request: web.Request, root: bool) -> web.StreamResponse:
    try:
        form = await _form(request) if route.takes_form and request.can_read_body else {}
        return await route.handler(Call(request, root, {**request.query, **form}))
    except BadRequest as error:
        return _refusal(400, *error.args)
    except ValidationError as error:
        return _refusal(400, *faults_of(error))
    except UnicodeError:
        return _refusal(400, "the request holds text that is not UTF-8")
    except web.HTTPRequestEntityTooLarge:
        return _refusal(413, f"the request is larger than {MAX_BODY // 2**20}MiB")
    except (ConnectionError, web.RequestPayloadError):
        return _refusal(400, "the request's body was cut short or garbled")
    except NotFound as error:
        return _refusal(404, str(error))
    except ControllerRefused as error:
        return _refusal(422, str(error))
    except Unavailable as error:
        return _refusal(503, str(error))
    except StorageError as error:
        log.error("the controller's database failed", error=str(error))
        return _refusal(507, str(error))


async def _form(request: web.Request) -> dict[str, str]:
    if request.content_type.startswith("multipart/"):  # its parser fails in too many ways
        raise BadRequest("a form must be URL-encoded")
    try:
        fields = await request.post()
    except (ValueError, LookupError):
        raise BadRequest("the request's body is not a form") from None
    return {name: value for name, value in fields.items() if isinstance(value, str)}


def _same(token: str, known: str) -> bool:
    return hmac.compare_digest(token.encode(errors="replace"), known.encode())


def _refusal(status: int, *errors: str) -> web.Response:
    return reply({"errors": errors}, status)

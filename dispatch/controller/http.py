"""What every route shares: tokens, parameters, and errors in Arvados's form."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog
from aiohttp import web
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from dispatch.config.settings import Settings
from dispatch.controller import records
from dispatch.controller.auth import AUDIT, Access, Authenticator, Caller, audit, token_in_header
from dispatch.controller.database import Database
from dispatch.controller.errors import (
    BadRequest,
    Forbidden,
    NotFound,
    StorageError,
    Unavailable,
    faults_of,
)
from dispatch.model.controller import ControllerRefused, ControllerUnavailable

log = structlog.get_logger()

MAX_BODY = 16 * 2**20  # of any request but a submission, which is streamed
MAX_WAIT = 60


@dataclass(frozen=True, slots=True)
class Call:
    request: web.Request
    caller: Caller
    settings: Settings  # those in force now
    params: dict[str, str]
    authorize: Callable[[], object]  # again; raises Forbidden if the token no longer works

    @property
    def uuid(self) -> str:
        return self.request.match_info["uuid"]

    def note(self, **details: object) -> None:
        """Adds to this request's line in the audit log."""
        self.request[AUDIT].update(details)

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
    """If its path has a {uuid}, the handler gets only containers that the caller may see."""

    method: str
    path: str
    handler: Handler
    access: Access = Access.ADMIN
    takes_form: bool = False  # parameters may come in the body, as Arvados allows
    basic: bool = False  # the token may be the password of a Basic login


def reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json")


@dataclass(frozen=True, slots=True)
class Guard:
    """Stands before every route of the built-in controller."""

    auth: Authenticator
    database: Database
    settings: Callable[[], Settings]  # those in force now, which a reload changes

    def definitions(self, routes: Iterable[Route]) -> list[web.RouteDef]:
        found = []
        for route in routes:
            found.append(web.route(route.method, route.path, partial(self._handle, route)))
            if route.method == "GET" and route.takes_form:
                found.append(web.post(route.path, partial(self._handle, route)))
        return found

    async def _handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        response = await _with_errors_as_replies(self._answer(route, request))
        audit(request, route.access, response.status)
        return response

    async def _answer(self, route: Route, request: web.Request) -> web.StreamResponse:
        if not (token := token_in_header(request, basic=route.basic)):
            return _refusal(401, "a token is needed, as Authorization: Bearer TOKEN")
        authorize = partial(self.auth.authorize, request, token, route.access)
        caller = authorize()
        if route.method not in (request.method, request.headers.get("X-Http-Method-Override")):
            return _refusal(405, "a POST here needs X-Http-Method-Override: GET")
        if caller.scope and caller.scope not in self.settings().dispatch.teams:
            await self.database.read(partial(records.check_former_team, team=caller.scope))
        if caller.scope is not None and (uuid := request.match_info.get("uuid")):
            await self.database.read(partial(records.check_known, uuids=[uuid], scope=caller.scope))
        form = await _form(request) if route.takes_form and request.can_read_body else {}
        return await route.handler(
            Call(request, caller, self.settings(), {**request.query, **form}, authorize)
        )


async def _with_errors_as_replies(answer: Awaitable[web.StreamResponse]) -> web.StreamResponse:
    try:
        return await answer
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
    except Forbidden as error:
        return _refusal(403, str(error))
    except NotFound as error:
        return _refusal(404, str(error))
    except ControllerRefused as error:
        return _refusal(422, str(error))
    except (Unavailable, ControllerUnavailable) as error:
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


def _refusal(status: int, *errors: str) -> web.Response:
    return reply({"errors": errors}, status)

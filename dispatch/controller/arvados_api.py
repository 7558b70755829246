"""The part of Arvados's containers API that a dispatcher uses."""

from functools import partial

from aiohttp import web
from sqlalchemy import literal

from dispatch.controller import containers, filters, records, rules
from dispatch.controller.auth import Access
from dispatch.controller.database import Database
from dispatch.controller.errors import BadRequest
from dispatch.controller.http import Call, Route, reply
from dispatch.controller.rules import Lifecycle, Limits
from dispatch.controller.sql import Int, Query

BASE = "/arvados/v1"
DEFAULT_LIMIT = 100


class ArvadosApi:
    def __init__(self, database: Database, identity: str, limits: Limits) -> None:
        self._database = database
        self._identity = identity
        self._limits = limits

    def routes(self) -> list[Route]:
        one = f"{BASE}/containers/{{uuid}}"
        return [
            Route("GET", f"{BASE}/api_client_authorizations/current", self.current),
            Route("GET", f"{BASE}/containers", self.index, Access.READ, takes_form=True),
            Route("GET", one, self.get, Access.READ, takes_form=True),
            Route("PUT", one, self.update, Access.WRITE, takes_form=True),
            Route("POST", f"{one}/lock", self.lock),
            Route("POST", f"{one}/unlock", self.unlock),
        ]

    async def current(self, call: Call) -> web.Response:
        return reply({"uuid": self._identity})

    async def index(self, call: Call) -> web.Response:
        order = call.params.get("order") or "uuid"
        search = (
            records.SEARCH.where(*filters.parse_filters(call.json("filters", []), self._identity))
            .where(filters.in_scope(call.caller.scope))
            .order_by(*filters.parse_order(call.json("order") if order[0] in '["' else order))
            .limit(literal(min(call.count("limit", DEFAULT_LIMIT), records.PAGE), Int))
            .offset(literal(call.count("offset"), Int))
        )
        view = self._view(call)
        items = await self._database.read(
            lambda sql: view.records(sql, records.page(sql, Query(search)(sql)))
        )
        return reply({"items": items})

    async def get(self, call: Call) -> web.Response:
        return await self._record(call.uuid, self._view(call))

    async def update(self, call: Call) -> web.Response:
        view, rule = self._view(call), partial(_update, *_parse_update(call))
        await self._database.write(partial(containers.apply, uuid=call.uuid, rule=rule))
        return await self._record(call.uuid, view)

    async def lock(self, call: Call) -> web.Response:
        return await self._apply(call, rules.lock)

    async def unlock(self, call: Call) -> web.Response:
        return await self._apply(call, partial(rules.unlock, limits=self._limits))

    async def _apply(self, call: Call, rule: containers.Rule) -> web.Response:
        stored = await self._database.write(partial(containers.apply, uuid=call.uuid, rule=rule))
        fields = stored.status(self._identity)._asdict()
        locked_by = fields.pop("locked_by")
        return reply(fields | {"locked_by_uuid": locked_by, "auth_uuid": None})

    async def _record(self, uuid: str, view: records.View) -> web.Response:
        [record] = await self._database.read(
            lambda sql: view.records(sql, [records.one(sql, uuid)])
        )
        return reply(record)

    def _view(self, call: Call) -> records.View:
        return records.View.selecting(call.json("select"), self._identity, call.caller)


def _parse_update(call: Call) -> tuple[str | None, bool]:
    """The error to set, if any, and whether to cancel."""
    match call.json("container"):
        case {"state": "Cancelled", "runtime_status": {"error": str(error)}, **rest} if not rest:
            return error, True
        case {"runtime_status": {"error": str(error)}, **rest} if not rest:
            return error, False
        case {"state": "Cancelled", **rest} if not rest:
            return None, True
    raise BadRequest('container: only "state": "Cancelled" and runtime_status.error can be set')


def _update(error: str | None, cancel: bool, lifecycle: Lifecycle) -> Lifecycle:
    if error is not None:
        lifecycle = rules.set_error(lifecycle, error)
    return rules.set_cancelled(lifecycle) if cancel else lifecycle

"""The routes for containers' owners: submit, output, cancel, retry, batches and cost."""

import secrets
import sqlite3
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

from aiohttp import web
from pydantic import BaseModel, ConfigDict, RootModel

from dispatch.config.settings import Settings
from dispatch.controller import containers, costs, output, records, rules, submissions
from dispatch.controller.admission import read_submission
from dispatch.controller.database import Database
from dispatch.controller.errors import BadRequest
from dispatch.controller.filters import FAILED, Query
from dispatch.controller.http import Call, Route, reply
from dispatch.controller.notifier import ChangeNotifier
from dispatch.controller.spec import Name

BASE = "/dispatch/v1"
CHUNK = 2**14  # of a submission, between turns of the loop
AT_ONCE = 500  # containers to a transaction, so that other writes get their turn
MAX_KEY = 200


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    uuids: list[str] | None = None
    batch: str | None = None


class Piece(NamedTuple):
    data: bytes
    then: str  # "more" may come of this attempt, the "next" has begun, or "none": all is over


class UserApi:
    def __init__(
        self, database: Database, notifier: ChangeNotifier, settings: Callable[[], Settings]
    ) -> None:
        self._database = database
        self._notifier = notifier
        self._settings = settings

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{BASE}/submit", self.submit),
            Route("GET", f"{BASE}/containers/{{uuid}}/output", self.output, management=True),
            Route("POST", f"{BASE}/cancel", self.cancel, management=True),
            Route("POST", f"{BASE}/retry", self.retry),
            Route("GET", f"{BASE}/batches", self.batches, management=True),
            Route("GET", f"{BASE}/cost", self.cost, management=True),
        ]

    async def submit(self, call: Call) -> web.Response:
        key = call.request.headers.get("Idempotency-Key") or secrets.token_hex()
        if len(key) > MAX_KEY:
            raise BadRequest(f"Idempotency-Key: longer than {MAX_KEY} characters")
        batch = RootModel[Name | None].model_validate(call.params.get("batch")).root
        chunks = call.request.content.iter_chunked(CHUNK)
        submission = await read_submission(chunks, self._settings(), batch)
        uuids = await self._database.write(
            partial(submissions.store, submission=submission, key=key)
        )
        return reply({"uuids": await uuids.listed()})

    async def output(self, call: Call) -> web.Response:
        attempt = call.count("attempt") if "attempt" in call.params else None
        query = partial(_piece, uuid=call.uuid, attempt=attempt, offset=call.count("offset"))
        piece = await self._notifier.poll(
            call.uuid,
            call.wait,
            partial(self._database.read, query),
            enough=lambda piece: piece != (b"", "more"),
        )
        return web.Response(
            body=piece.data,
            content_type="application/octet-stream",
            headers={"X-Dispatch-Then": piece.then, "X-Content-Type-Options": "nosniff"},
        )

    async def cancel(self, call: Call) -> web.Response:
        return await self._apply(call, rules.cancel, "+state NOT IN ('Complete', 'Cancelled')")

    async def retry(self, call: Call) -> web.Response:
        return await self._apply(call, rules.retry, FAILED)

    async def batches(self, call: Call) -> web.Response:
        query = partial(records.batches, only=call.params.get("batch"))
        return reply({"items": await self._database.read(query)})

    async def cost(self, call: Call) -> web.Response:
        query = partial(costs.summary, only_batch=call.params.get("batch"))
        return reply(await self._database.read(query))

    async def _apply(self, call: Call, rule: containers.Rule, concerned: str) -> web.Response:
        selection = Selection.model_validate_json(await call.request.read())
        changed = 0
        async for uuids in self._selected(selection, concerned):
            changed += await self._database.write(
                partial(containers.apply_to_each, uuids=uuids, rule=rule)
            )
        return reply({"changed": changed})

    async def _selected(self, selection: Selection, concerned: str) -> AsyncIterator[list[str]]:
        match selection:
            case Selection(uuids=list(uuids), batch=None):
                await self._database.read(partial(records.check_known, names=uuids))
                for start in range(0, len(uuids), AT_ONCE):
                    yield uuids[start : start + AT_ONCE]
            case Selection(uuids=None, batch=str(batch)):
                query = Query(f"batch = ? AND uuid > ? AND {concerned}", (batch, ""), limit=AT_ONCE)
                while page := await self._database.read(partial(records.uuids, query=query)):
                    yield page
                    query = query._replace(values=(batch, page[-1]))
            case _:
                raise BadRequest("expected either uuids or batch")


def _piece(sql: sqlite3.Connection, uuid: str, attempt: int | None, offset: int) -> Piece:
    stored = containers.load(sql, uuid)
    latest = stored.lifecycle.lock_count
    attempt = latest if attempt is None else attempt
    data = output.read(sql, stored.id, attempt, offset)
    if offset + len(data) < output.size(sql, stored.id, attempt):
        return Piece(data, "more")
    if attempt < latest:
        return Piece(data, "next")
    return Piece(data, "none" if stored.lifecycle.state.final else "more")

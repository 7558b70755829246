"""The routes for containers' owners: submit, output, cancel, retry, batches and cost."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, RootModel
from sqlalchemy import bindparam, select

from dispatch.controller import (
    attempts,
    budgets,
    containers,
    cost_report,
    records,
    rules,
    schema,
    sizes,
    submissions,
)
from dispatch.controller.admission import read_submission
from dispatch.controller.auth import Access
from dispatch.controller.database import Database, Transaction
from dispatch.controller.errors import BadRequest
from dispatch.controller.filters import FAILED, NOT_FINAL
from dispatch.controller.grants import check_still_granted
from dispatch.controller.http import Call, Route, reply
from dispatch.controller.notifier import ChangeNotifier
from dispatch.controller.spec import MAX_NAME, Name
from dispatch.controller.sql import Condition, Query, among
from dispatch.model.printed import Stream
from dispatch.placement.chooser import Chooser

BASE = "/dispatch/v1"
CHUNK = 2**14  # bytes of a submission that are checked before other tasks get a turn
STEP = 500  # containers in one transaction, so that other writes get their turn
MAX_KEY = 200
MAX_LOGGED = 100  # UUIDs in one line of the audit log

_c = schema.containers.c
_REPLICAS = Query(select(_c.uuid).where(among(_c.uuid, "uuids"), _c.spec.contains('"replica":{')))


class Selection(BaseModel):
    model_config = ConfigDict(extra="forbid")

    uuids: list[str] | None = None
    batch: str | None = None
    # For going through a large batch in several requests.
    limit: int | None = Field(None, gt=0)
    cursor: str = ""


class OutputPart(BaseModel):
    stream: Stream | None = None
    until: int | None = Field(None, ge=0)


class Action:
    """Cancelling or retrying.

    `apply` returns how many it changed, with their dependents. `applies_to` finds those it could.
    """

    def __init__(
        self, apply: Callable[[Call, Sequence[str], Transaction], int], applies_to: Condition
    ) -> None:
        self.apply = apply
        uuid, batch, team = schema.containers.c["uuid", "batch", "team"]
        self.next_in_batch = Query(
            select(uuid)
            .where(batch == bindparam("batch"), uuid > bindparam("after"), applies_to)
            .where(team == bindparam("team"))
            .order_by(uuid)
            .limit(STEP)
        )


def _cancel(call: Call, uuids: Sequence[str], tx: Transaction) -> int:
    return len(containers.apply_to_each(tx, uuids, rules.cancel))


def _retry(call: Call, uuids: Sequence[str], tx: Transaction) -> int:
    # A replica is replaced by its service, which would not know of this one.
    replicas = {uuid for (uuid,) in _REPLICAS(tx.sql, uuids=uuids)}
    changes = containers.apply_to_each(tx, [it for it in uuids if it not in replicas], rules.retry)
    queued = [it.before.uuid for it in changes if not it.after.state.final]
    check_still_granted(tx.sql, queued, call.caller, call.settings)
    return len(queued)


CANCEL = Action(_cancel, NOT_FINAL)
RETRY = Action(_retry, FAILED)


class UserApi:
    def __init__(self, database: Database, notifier: ChangeNotifier) -> None:
        self._database = database
        self._notifier = notifier

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{BASE}/submit", self.submit, Access.WRITE),
            Route("GET", f"{BASE}/containers/{{uuid}}/output", self.output, Access.READ),
            Route("POST", f"{BASE}/cancel", self.cancel, Access.CANCEL),
            Route("POST", f"{BASE}/retry", self.retry, Access.WRITE),
            Route("GET", f"{BASE}/batches", self.batches, Access.READ),
            Route("GET", f"{BASE}/steps", self.steps, Access.READ),
            Route("GET", f"{BASE}/cost", self.cost, Access.READ),
            Route("GET", f"{BASE}/sizes", self.sizes, Access.READ),
        ]

    async def submit(self, call: Call) -> web.Response:
        key = call.request.headers.get("Idempotency-Key") or secrets.token_hex()
        if len(key) > MAX_KEY:
            raise BadRequest(f"Idempotency-Key: longer than {MAX_KEY} characters")
        batch = RootModel[Name | None].model_validate(call.params.get("batch")).root
        budget = None
        if "budget" in call.params:
            if not batch:
                raise BadRequest("budget: needs a batch")
            budget = budgets.NewBudget.model_validate(
                {"batch": batch, "budget": call.params["budget"]}
            )
            call.note(Budget=budget.budget)
        chunks = call.request.content.iter_chunked(CHUNK)
        submission = await read_submission(chunks, call.settings, call.caller, batch)

        def store(tx: Transaction) -> submissions.Uuids:
            if budget:
                budgets.set_budget(tx, submission.team, budget)
            return submissions.store(tx, submission, key)

        uuids = await self._database.write(store)
        call.note(Containers=submission.count, First=uuids.pattern % uuids.ids.start, Batch=batch)
        warnings = {"warnings": it} if (it := submission.warnings(call.settings)) else {}
        return reply({"uuids": await uuids.listed(), **warnings})

    async def output(self, call: Call) -> web.Response:
        attempt = call.count("attempt") if "attempt" in call.params else None
        offset = call.count("offset")
        part = OutputPart.model_validate(call.params).model_dump()
        query = partial(attempts.read_output, uuid=call.uuid, number=attempt, offset=offset, **part)
        page = await self._notifier.poll(
            call.uuid,
            call.wait,
            partial(self._database.read, query),
            enough=lambda page: page.end > offset or page.then != "more",
        )
        return web.Response(
            body=page.data,
            content_type="application/octet-stream",
            headers={
                "X-Dispatch-Then": page.then,
                "X-Dispatch-Offset": str(page.end),
                "X-Content-Type-Options": "nosniff",
            },
        )

    async def cancel(self, call: Call) -> web.Response:
        return await self._apply(call, CANCEL)

    async def retry(self, call: Call) -> web.Response:
        return await self._apply(call, RETRY)

    async def batches(self, call: Call) -> web.Response:
        query = partial(records.batches, only=call.params.get("batch"), scope=call.caller.scope)
        return reply({"items": await self._database.read(query)})

    async def steps(self, call: Call) -> web.Response:
        batch = call.params.get("batch", "")
        query = partial(records.steps, batch=batch, scope=call.caller.scope)
        return reply({"items": await self._database.browse(query)})

    async def sizes(self, call: Call) -> web.Response:
        batch, scope = call.params.get("batch"), call.caller.scope
        query = partial(sizes.report, chooser=Chooser(call.settings), batch=batch, scope=scope)
        return reply({"items": await self._database.browse(query)})

    async def cost(self, call: Call) -> web.Response:
        wanted = cost_report.Wanted.model_validate(call.params | {"label": call.json("label", {})})
        query = partial(cost_report.summary, wanted=wanted, scope=call.caller.scope)
        return reply(await self._database.browse(query))

    async def _apply(self, call: Call, action: Action) -> web.Response:
        scope = call.caller.scope
        match Selection.model_validate_json(await call.request.read()):
            case Selection(uuids=list(uuids), batch=None):
                await self._database.read(partial(records.check_known, uuids=uuids, scope=scope))
                call.note(Containers=len(uuids), UUIDs=uuids[:MAX_LOGGED])
                changed = 0
                for start in range(0, len(uuids), STEP):
                    step = partial(action.apply, call, uuids[start : start + STEP])
                    changed += await self._database.write(step)
                return reply({"changed": changed})
            case Selection(uuids=None, batch=str(batch), limit=limit, cursor=cursor):
                call.note(Batch=batch[:MAX_NAME])
                team = await self._database.read(
                    partial(records.team_of_batch, batch=batch, scope=scope)
                )
                return reply(await self._apply_to_batch(call, action, team, batch, cursor, limit))
        raise BadRequest("expected either uuids or batch")

    async def _apply_to_batch(
        self, call: Call, action: Action, team: str, batch: str, after: str, limit: int | None
    ) -> dict[str, object]:
        changed = 0
        while rows := await self._database.read(
            partial(action.next_in_batch, team=team, batch=batch, after=after)
        ):
            uuids = [uuid for (uuid,) in rows]
            changed += await self._database.write(partial(action.apply, call, uuids))
            after = uuids[-1]
            if limit and changed >= limit:
                return {"changed": changed, "cursor": after}
        return {"changed": changed}

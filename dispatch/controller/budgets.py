"""Storing batches' budgets, and reading how much of each budget has been spent."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection, bindparam, exists, select

from dispatch.config.teams import Team
from dispatch.controller import records
from dispatch.controller.auth import Access
from dispatch.controller.costs import DOLLAR
from dispatch.controller.database import Database, Transaction
from dispatch.controller.errors import NotFound
from dispatch.controller.http import Call, Route, reply
from dispatch.controller.schema import attempts, batch_costs, batch_counts, budgets, containers
from dispatch.controller.spec import Name
from dispatch.controller.sql import Query, Upsert, among, total
from dispatch.model.budget import Account, Budget

PATH = "/dispatch/v1/budgets"
CHANGED = "budgets"  # a topic of the change notifier


class NewBudget(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    batch: Annotated[Name, Field(min_length=1)]
    budget: Annotated[float, Field(gt=0, le=10**9)] | None  # in dollars; None removes it


_b, _c, _n = budgets.c, batch_costs.c, batch_counts.c
_SAVE = Upsert(budgets, ["team", "batch", "dollars"])
_HAS_CONTAINERS = exists().where(_n.team == _b.team, _n.batch == _b.batch, _n["count"] > 0)
_BATCHES = Query(
    select(
        *_b["team", "batch", "dollars"],
        select(total(_c.cost)).where(_c.team == _b.team, _c.batch == _b.batch).scalar_subquery(),
        _HAS_CONTAINERS.where(_n.state != "Complete", _n.state != "Cancelled"),
    )
)
_MONTHS = Query(
    select(_c.team, total(_c.cost))
    .where(among(_c.team, "teams"), _c.day.startswith(bindparam("month")))
    .where(_c.day > bindparam("month"))  # so that the index is used
    .group_by(_c.team)
)


def set_budget(tx: Transaction, team: str, new: NewBudget) -> None:
    if new.budget is None:
        tx.sql.execute(budgets.delete().where(_b.team == team, _b.batch == new.batch))
    else:
        _SAVE(tx.sql, [(team, new.batch, new.budget)])
    tx.touched.add(CHANGED)


def forget_unused(tx: Transaction) -> None:
    tx.sql.execute(budgets.delete().where(~_HAS_CONTAINERS))


def read(sql: Connection, teams: Mapping[str, Team], now: datetime) -> dict[Account, Budget]:
    limits = {name: team.monthly_budget for name, team in teams.items() if team.monthly_budget}
    spent = {row[0]: row[1] for row in _MONTHS(sql, teams=list(limits), month=f"{now:%Y-%m}")}
    months = {Account(it): Budget(limits[it], spent.get(it, 0) / DOLLAR) for it in limits}
    return months | {
        Account(team, batch): Budget(dollars, cost / DOLLAR, bool(active))
        for team, batch, dollars, cost, active in _BATCHES(sql)
    }


def recent_costs(sql: Connection, since_uptime: float) -> dict[str, float]:
    """By team, in dollars, of the containers that have ended since then."""
    query = (
        select(containers.c.team, total(attempts.c.charge))
        .join_from(containers, attempts)
        .where(containers.c.finished_uptime > since_uptime)
        .group_by(containers.c.team)
    )
    return {team: cost / DOLLAR for team, cost in sql.execute(query)}


class BudgetApi:
    def __init__(self, database: Database) -> None:
        self._database = database

    def routes(self) -> list[Route]:
        return [
            Route("GET", PATH, self._list, Access.READ),
            Route("POST", PATH, self._set, Access.WRITE),
        ]

    async def _list(self, call: Call) -> web.Response:
        teams, now = call.settings.dispatch.teams, self._database.clock.wall()
        found = await self._database.read(lambda sql: read(sql, teams, now))
        items = [
            {"team": team, "batch": batch or None, "budget": it.dollars, "spent": it.spent}
            for (team, batch), it in sorted(found.items())
            if call.caller.sees(team)
        ]
        return reply({"items": items})

    async def _set(self, call: Call) -> web.Response:
        new = NewBudget.model_validate_json(await call.request.read())
        call.note(Batch=new.batch, Budget=new.budget)

        def change(tx: Transaction) -> None:
            team = records.team_of_batch(tx.sql, new.batch, call.caller.scope)
            if not records.batches(tx.sql, new.batch, team):
                raise NotFound(new.batch, "batch")
            set_budget(tx, team, new)

        await self._database.write(change)
        return reply(new.model_dump())

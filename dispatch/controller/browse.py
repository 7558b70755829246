"""What the dashboard reads from the store: lists of containers, batches, and causes of failure."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field
from sqlalchemy import Connection, bindparam, case, func, literal, select

from dispatch.controller import records
from dispatch.controller.cost_report import PARTS
from dispatch.controller.costs import DOLLAR
from dispatch.controller.filters import FAILED, HELD, in_scope
from dispatch.controller.reasons import BLOCKED
from dispatch.controller.records import Record, in_bound_scope, step_of
from dispatch.controller.schema import attempts, batch_counts, containers, ledger, reason_counts
from dispatch.controller.sql import Condition, Int, Query, Real, Text, among, total
from dispatch.model.container import Cause, State

PAGE = 50
COUNTED_AHEAD = 10_000  # a list is counted only this far beyond the page that is shown
MAX_STEP_NAMES = 20_000
EXAMPLES = 5
EXAMPLES_AMONG = 500  # the containers that ended just before a cause's latest

Status = Literal["waiting", "blocked", "running", "succeeded", "failed", "cancelled"]


class Listing(BaseModel):
    """Which page of a list is wanted. A `sort` that begins with - is descending."""

    q: str = Field("", max_length=200)
    sort: str = ""
    page: int = Field(1, ge=1, le=10**9)

    @property
    def offset(self) -> int:
        return (self.page - 1) * PAGE

    @property
    def descending(self) -> bool:
        return self.sort.startswith("-")

    @property
    def column(self) -> str:
        return self.sort.removeprefix("-")


class ContainerListing(Listing):
    status: Status | None = None
    batch: str | None = None
    step: str | None = None
    cause: Cause | None = None
    exit_code: int | None = Field(None, gt=-(2**53), lt=2**53)
    waiting_for: str | None = None  # the scheduler's reason, which the store does not know

    @property
    def only_ended(self) -> bool:
        return bool(self.cause) or self.status in ("succeeded", "failed", "cancelled")


_c, _b, _r = containers.c, batch_counts.c, reason_counts.c


def _ended_by(cause: str | sa.ColumnElement[str], ending: sa.ColumnElement[str]) -> Condition:
    """The first release wrote its JSON with spaces."""
    compact = func.replace(func.coalesce(ending, '"cause":"cancelled"'), " ", "", type_=Text)
    return compact.contains(literal('"cause":"', Text).concat(cause).concat('"'))


_QUEUED = _c.state == State.QUEUED.value
_CANCELLED = (_c.state == State.CANCELLED.value) & _ended_by(Cause.CANCELLED.value, _c.ending)
_STATUSES: dict[Status, Condition] = {
    "running": HELD,
    "waiting": _QUEUED,
    "blocked": _QUEUED & (_c.unmet_dependencies > 0),  # these also count as waiting
    "cancelled": _CANCELLED,
    "failed": FAILED & ~_CANCELLED,
    "succeeded": _c.exit_code == 0,
}
_STATUS = case(*((condition, name) for name, condition in _STATUSES.items()))
CONTAINER_SORTS: dict[str, sa.ColumnElement[Any]] = {
    "name": func.lower(_c.name),
    "batch": func.lower(_c.batch),
    "status": _STATUS,
    "priority": _c.submitted_priority,
    "submitted": _c.id,
    "ended": _c.finished_uptime,
    "cost": select(total(attempts.c.charge)).where(attempts.c.container == _c.id).scalar_subquery(),
}


def find_containers(
    sql: Connection, wanted: ContainerListing, scope: str | None, view: records.View
) -> Record:
    conditions = [in_scope(scope), *_conditions(sql, wanted, scope)]
    search = records.SEARCH.where(*conditions).order_by(*_order(wanted), _c.id.desc())
    found = Query(search.limit(literal(PAGE, Int)).offset(literal(wanted.offset, Int)))(sql)
    horizon = wanted.offset + COUNTED_AHEAD
    some = select(_c.id).where(*conditions).limit(literal(horizon + 1, Int)).subquery()
    count = sql.execute(select(func.count()).select_from(some)).scalar_one()
    rows: list[records.Row] = []
    while len(rows) < len(found):
        rows += records.page(sql, found[len(rows) :])
    return {"items": view.records(sql, rows), "count": min(count, horizon), "more": count > horizon}


def _conditions(sql: Connection, wanted: ContainerListing, scope: str | None) -> list[Condition]:
    conditions = [_STATUSES[wanted.status]] if wanted.status else []
    if wanted.only_ended:
        conditions.append(_c.finished_uptime.is_not(None))  # which has an index
    if wanted.batch is not None:
        conditions.append(_c.batch == wanted.batch)
    if wanted.step is not None:
        named = _BY_NAME(sql, batch=wanted.batch or "", scope=scope)
        conditions.append(among(_c.name, [it for it, *_ in named if step_of(it) == wanted.step]))
    if wanted.cause:
        conditions += [FAILED, _ended_by(wanted.cause.value, _c.ending)]
    if wanted.exit_code:
        conditions.append(_c.exit_code == wanted.exit_code)
    if wanted.q:
        text = func.lower(_c.uuid.concat("\n").concat(_c.name).concat("\n").concat(_c.batch))
        conditions.append(sa.or_(*(text.contains(it, escape="\\") for it in _patterns(wanted.q))))
    return conditions


def _patterns(text: str) -> set[str]:
    """SQL's `lower` changes only ASCII, so the other letters are tried in the usual cases."""
    escaped = re.sub(r"([%_\\])", r"\\\1", text.replace("\0", "\ufffd"))
    spellings = escaped, escaped.lower(), escaped.upper(), escaped.title()
    return {it.encode().lower().decode() for it in spellings}


def _order(wanted: ContainerListing) -> list[sa.ColumnElement[Any]]:
    if wanted.sort:
        column = CONTAINER_SORTS[wanted.column]
        return [(column.desc() if wanted.descending else column.asc()).nulls_last()]
    if wanted.q:  # the shortest name that has the text in it is the nearest match
        name = func.lower(_c.name)
        in_name = sa.or_(*(name.contains(it, escape="\\") for it in _patterns(wanted.q)))
        return [case((in_name, func.length(name))).asc().nulls_last()]
    if wanted.only_ended:
        return [_c.finished_uptime.desc()]
    return []


# Counts

_BY_STATE = select(_b.team, _b.batch, _b.state, _b.failed, _b["count"]).where(
    _b["count"] > 0, in_bound_scope(_b.team)
)
_BY_REASON = select(_r.team, _r.batch, _r.reason, _r.exit_code, _r["count"]).where(
    _r["count"] > 0, in_bound_scope(_r.team)
)
_STATE_COUNTS = Query(_BY_STATE)
_REASON_COUNTS = Query(_BY_REASON.order_by(_r.latest_uptime.desc()))
_STATUS_OF_STATE = {"Queued": "waiting", "Locked": "running", "Running": "running"}


def batch_statuses(sql: Connection, scope: str | None) -> dict[tuple[str, str], Counter[str]]:
    """For each team and batch, how many containers have each status."""
    batches: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for team, batch, state, failed, count in _STATE_COUNTS(sql, scope=scope):
        status = _STATUS_OF_STATE.get(state, "failed" if failed else "succeeded")
        batches[team, batch][status] += count
    for team, batch, reason, _, count in _REASON_COUNTS(sql, scope=scope):
        if reason == BLOCKED:
            batches[team, batch]["blocked"] += count
        elif reason == Cause.CANCELLED:
            batches[team, batch].update(cancelled=count, failed=-count)
    return batches


def statuses(sql: Connection, scope: str | None) -> Counter[str]:
    counts: Counter[str] = Counter()
    for of_batch in batch_statuses(sql, scope).values():
        counts.update(of_batch)
    return counts


_NEWEST = (
    select(_c.created_at)
    .where(_c.batch == _b.batch, _c.team == _b.team)
    .order_by(_c.uuid.desc())
    .limit(1)
)
_SUBMITTED = Query(
    select(_b.team, _b.batch, _NEWEST.scalar_subquery())
    .where(_b["count"] > 0, in_bound_scope(_b.team))
    .group_by(_b.batch, _b.team)
)


def last_submitted(sql: Connection, scope: str | None) -> dict[tuple[str, str], str]:
    return {(team, batch): date for team, batch, date in _SUBMITTED(sql, scope=scope)}


_COSTS = Query(
    select(*ledger.c["part", "team", "batch"], total(ledger.c.cost))
    .where(in_bound_scope(ledger.c.team))
    .group_by(*ledger.c["part", "team", "batch"])
)


def bill(sql: Connection, scope: str | None) -> tuple[Record, dict[tuple[str, str], float]]:
    """In dollars: the parts of the whole, and what each team's batches were charged."""
    parts, batches = dict.fromkeys(PARTS, 0.0), {}
    for part, team, batch, cost in _COSTS(sql, scope=scope):
        parts[part] += max(cost, 0) / DOLLAR
        if part == "containers":
            batches[team, batch] = cost / DOLLAR
    return {"total": sum(parts.values()), **parts}, batches


_BY_NAME = Query(
    select(_c.name, _STATUS.label("status"), func.count())
    .where(_c.batch == bindparam("batch"), in_bound_scope(_c.team))
    .group_by(_c.name, "status")
    .order_by(func.min(_c.id))
    .limit(MAX_STEP_NAMES + 1)
)


def steps(sql: Connection, batch: str, scope: str | None) -> list[Record]:
    rows = _BY_NAME(sql, batch=batch, scope=scope)
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, status, count in rows if len(rows) <= MAX_STEP_NAMES else ():
        counts[step_of(name)][status] += count
    return [{"step": step, "counts": of_step} for step, of_step in counts.items()]


# Failures

_LATEST = (
    select(_r.latest_uptime + 0.001)  # a float may be rounded on its way
    .where(_r.batch == bindparam("batch"), _r.team == bindparam("team"))
    .where(_r.reason == bindparam("cause"), _r.exit_code == bindparam("code"))
    .scalar_subquery()
)
_recent = (
    select(*_c["uuid", "name", "team", "batch", "finished_at", "ending", "exit_code"])
    .where(_c.finished_uptime <= sa.cast(_LATEST, Real))
    .order_by(_c.finished_uptime.desc())
    .limit(EXAMPLES_AMONG)
    .subquery()
).c
_EXAMPLES = Query(
    select(_recent.uuid, _recent.name, _recent.finished_at)
    .where(_recent.batch == bindparam("batch"), _recent.team == bindparam("team"))
    .where(_ended_by(bindparam("cause", type_=Text), _recent.ending))
    .where(func.coalesce(_recent.exit_code, 0) == bindparam("code"))
    .order_by(_recent.finished_at.desc())
    .limit(EXAMPLES)
)


def failures(sql: Connection, scope: str | None, batch: str | None, limit: int) -> list[Record]:
    """By batch and cause. The one that has happened most lately is first."""
    rows: Sequence[Sequence[Any]] = [
        row
        for row in _REASON_COUNTS(sql, scope=scope)
        if row[2] not in (BLOCKED, Cause.CANCELLED) and batch in (None, row[1])
    ]
    return [
        {"team": team, "batch": name, "cause": cause, "exit_code": code, "count": count}
        | {"latest": _examples(sql, team=team, batch=name, cause=cause, code=code)}
        for team, name, cause, code, count in rows[:limit]
    ]


def _examples(sql: Connection, **key: object) -> list[Record]:
    return [
        {"uuid": uuid, "name": name, "finished_at": finished_at}
        for uuid, name, finished_at in _EXAMPLES(sql, **key)
    ]

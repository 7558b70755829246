"""Reading containers: a page at a time, and as the API shows them."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection, bindparam, case, func, select

from dispatch.controller.auth import Access, Caller
from dispatch.controller.costs import DOLLAR, scaled
from dispatch.controller.errors import BadRequest, NotFound
from dispatch.controller.filters import in_scope
from dispatch.controller.schema import (
    arrays,
    attempts,
    batch_costs,
    batch_counts,
    containers,
    instances,
)
from dispatch.controller.spec import Spec
from dispatch.controller.sql import Query, Statement, Text, among, encode, json_table
from dispatch.model.container import Container, State, Status
from dispatch.model.use import Use

PAGE = 1000
PAGE_BYTES = 4 * 2**20  # of specs; a page has at least one record
MAX_NAMES = 5000  # in a batch that is counted by step

Record = dict[str, Any]


class Row(NamedTuple):
    id: int
    uuid: str
    state: str
    priority: int
    lock_count: int
    revision: int
    not_before: float
    next_ram: int
    losses: int
    exit_code: int | None
    unmet_dependencies: int
    team: str
    batch: str
    created_at: str
    modified_at: str
    started_at: str | None
    finished_at: str | None
    submitted_uptime: float
    error: str
    ending: str | None
    array_index: int | None
    spec: str

    def status(self, lock_holder: str) -> Status:
        return status(self[1:9], lock_holder)

    def container(self) -> Container:
        return load_spec(self.spec).container(
            self.uuid, _moment(self.created_at), self.id, self.team
        )


def status(columns: Sequence[Any], lock_holder: str) -> Status:
    """From the values of STATUS."""
    uuid, state, priority, *numbers = columns
    state = State(state)
    return Status(uuid, state, priority, lock_holder if state.held else None, *numbers)


def load_spec(stored: str) -> Spec:
    """The result is shared, and must not be changed."""
    return _cached_spec(stored) if len(stored) < 2**14 else Spec.load(stored)


_moment = lru_cache(maxsize=16)(datetime.fromisoformat)  # a submission shares one
_cached_spec = lru_cache(maxsize=256)(Spec.load)

_c = containers.c
_WITH_ARRAYS = containers.outerjoin(arrays, arrays.c.id == _c.array_id)
_SPEC = func.coalesce(arrays.c.spec, _c.spec)
_INDEX = case((_c.array_id.is_not(None), arrays.c.first_index + _c.id - _c.array_id))

STATUS = select(*_c[*Row._fields[1:9]])
# Narrow and order this, and pass what it finds to `page`.
SEARCH = select(_c.id, func.length(_SPEC)).select_from(_WITH_ARRAYS)

_ROWS = select(*_c[*Row._fields[:-2]], _INDEX, _SPEC).select_from(_WITH_ARRAYS)
_ONE = Statement(_ROWS.where(_c.uuid == bindparam("uuid")))
_BY_ID = Query(_ROWS.where(among(_c.id, "ids")))

_a = attempts.c
_ATTEMPT: dict[str, sa.ColumnElement[Any]] = {
    "number": _a.number,
    "instance": _a.instance,
    "instance_type": instances.c.type,
    **{name: _a[name] for name in ("started_at", "finished_at", "seconds", "price")},
    "cost": scaled(_a.charge),
    **{name: _a[name] for name in ("image_digest", "output_size", "ending")},
    "vcpus": _a.millicores,
    **{name: _a[name] for name in ("ram", "size_reason", *Use._fields)},
}
_ATTEMPTS = Query(
    select(_a.container, *_ATTEMPT.values())
    .outerjoin_from(attempts, instances, _a.instance == instances.c.id)
    .where(among(_a.container, "ids"))
    .order_by(_a.container, _a.number)
)

_NOT_SHOWN = ("id", "error", "spec", "batch", "not_before", "next_ram", "losses")
FIELDS = [
    *(name for name in Row._fields if name not in _NOT_SHOWN),
    *("locked_by_uuid", "runtime_status", "cost", "attempts"),
    *Spec().record(),
]


def page(sql: Connection, found: Sequence[Sequence[int]]) -> list[Row]:
    """The first of what SEARCH found, in its order."""
    sizes_before = accumulate((size for _, size in found), initial=0)
    ids = [key for (key, _), size in zip(found, sizes_before, strict=False) if size < PAGE_BYTES]
    rows = {row.id: row for row in by_id(sql, ids)} if ids else {}
    return [rows[key] for key in ids]


def by_id(sql: Connection, ids: Sequence[int]) -> list[Row]:
    return [Row._make(row) for row in _BY_ID(sql, ids=ids)]


def one(sql: Connection, uuid: str) -> Row:
    if rows := _ONE(sql, uuid=uuid):
        return Row._make(rows[0])
    raise NotFound(uuid)


@dataclass(frozen=True, slots=True)
class View:
    """Which fields of a record to show."""

    lock_holder: str
    fields: Sequence[str]

    @classmethod
    def selecting(cls, select: Any, lock_holder: str, caller: Caller) -> "View":
        visible = [name for name in FIELDS if caller.may(Access.WRITE) or name != "environment"]
        if select is None:
            return cls(lock_holder, visible)
        if not isinstance(select, list) or not all(name in visible for name in select):
            raise BadRequest(f"select: expected a list of some of {', '.join(visible)}")
        return cls(lock_holder, [name for name in visible if name in select or name == "uuid"])

    def records(self, sql: Connection, rows: Sequence[Row]) -> list[Record]:
        by_container: defaultdict[int, list[Record]] = defaultdict(list)
        if "attempts" in self.fields or "cost" in self.fields:
            for key, *values in _ATTEMPTS(sql, ids=[row.id for row in rows]):
                by_container[key].append(dict(zip(_ATTEMPT, values, strict=True)))
        specs = {spec: load_spec(spec).record() for spec in {row.spec for row in rows}}
        return [self._record(row, specs[row.spec], by_container[row.id]) for row in rows]

    def _record(self, row: Row, spec: Record, attempts: list[Record]) -> Record:
        record = spec | row._asdict()
        record |= {
            "locked_by_uuid": self.lock_holder if State(row.state).held else None,
            "runtime_status": {"error": row.error} if row.error else {},
            "ending": row.ending and json.loads(row.ending),
            "cost": sum(attempt["cost"] for attempt in attempts) / DOLLAR,
            "attempts": [_attempt(it, spec["runtime_constraints"]) for it in attempts],
        }
        return {name: record[name] for name in self.fields}


def _attempt(stored: Record, asked: Record) -> Record:
    return stored | {
        "cost": stored["cost"] / DOLLAR,
        "ending": stored["ending"] and json.loads(stored["ending"]),
        "vcpus": stored["vcpus"] / 1000 if stored["vcpus"] else asked["vcpus"],
        "ram": stored["ram"] or asked["ram"],
    }


def check_known(sql: Connection, uuids: Sequence[str], scope: str | None) -> None:
    """Raises NotFound unless they all exist, within that scope."""
    [uuid] = json_table(sa.literal(encode([uuid] for uuid in uuids)), Text)
    known = sa.exists().where(_c.uuid == uuid, in_scope(scope))
    unknown = sql.scalar(select(uuid).where(~known).limit(1))
    if unknown is not None:
        raise NotFound(unknown)


def in_bound_scope(team: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """As `in_scope`, for a statement that is compiled once."""
    return team == func.coalesce(bindparam("scope", type_=Text), team)


_b = batch_counts.c
_COUNTS = (
    select(*_b["batch", "state", "failed", "count"])
    .where(_b["count"] > 0, in_bound_scope(_b.team))
    .order_by(_b.batch)
)
_ALL_COUNTS = Query(_COUNTS)
_BATCH_COUNTS = Query(_COUNTS.where(_b.batch == bindparam("batch")))


def batches(sql: Connection, only: str | None, scope: str | None) -> list[Record]:
    if only is None:
        return _totals("batch", _ALL_COUNTS(sql, scope=scope))
    return _totals("batch", _BATCH_COUNTS(sql, batch=only, scope=scope))


def check_former_team(sql: Connection, team: str) -> None:
    """Raises NotFound unless it has left some trace: a mistyped name must not pass for no work."""
    traces = (sa.exists().where(table.c.team == team) for table in (batch_counts, batch_costs))
    if not sql.scalar(select(sa.or_(*traces))):
        raise NotFound(team, "team")


def team_of_batch(sql: Connection, batch: str, scope: str | None) -> str:
    """Batches of one name in several teams have nothing to do with one another."""
    if scope is not None:
        return scope
    having = _b.batch == batch, _b["count"] > 0
    teams = list(sql.scalars(select(_b.team).where(*having).distinct().order_by(_b.team)))
    if len(teams) > 1:
        names = ", ".join(map(repr, teams))
        raise BadRequest(f"the teams {names} each have a batch {batch!r}: choose with --team")
    return teams[0] if teams else ""


_FAILED = func.coalesce(_c.exit_code, 1) != 0
_IN_PIPELINE = _c.array_id.is_not(None) | _c.spec.contains('"after":')
_BY_NAME = Query(
    select(_c.name, _c.state, func.count(), func.count().filter(_FAILED))
    .add_columns(func.count().filter(_IN_PIPELINE))
    .where(_c.batch == bindparam("batch"), in_bound_scope(_c.team))
    .group_by(_c.name, _c.state)
    .order_by(func.min(_c.id))
    .limit(MAX_NAMES + 1)
)


def step_of(name: str) -> str:
    """The containers whose names differ only in digits are one step."""
    return re.sub(r"\d+", "#", name)


def steps(sql: Connection, batch: str, scope: str | None) -> list[Record]:
    """Counts by step. There are none unless the batch has arrays or `after`."""
    rows = _BY_NAME(sql, batch=batch, scope=scope)
    if len(rows) > MAX_NAMES or not any(in_pipeline for *_, in_pipeline in rows):
        return []
    counts: list[Sequence[Any]] = []
    for name, state, count, unsuccessful, _ in rows:
        step, failed = step_of(name), unsuccessful * State(state).final
        counts += [(step, state, 1, failed), (step, state, 0, count - failed)]
    return _totals("step", counts)


def _totals(key: str, rows: Sequence[Sequence[Any]]) -> list[Record]:
    """From rows of a name, a state, whether they failed, and a count."""
    zeros = dict.fromkeys(["total", *(state.lower() for state in State), "failed"], 0)
    totals: defaultdict[str, dict[str, int]] = defaultdict(zeros.copy)
    for name, state, failed, count in rows:
        totals[name]["total"] += count
        totals[name][state.lower()] += count
        totals[name]["failed"] += failed * count
    return [{key: name, **counts} for name, counts in totals.items()]

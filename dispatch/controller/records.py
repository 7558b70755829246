"""Reading containers as the API shows them. SQLite builds the JSON, off the event loop."""

import json
import re
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from dispatch.controller.costs import DOLLAR, scaled
from dispatch.controller.errors import BadRequest, NotFound
from dispatch.controller.filters import COLUMNS, FAILED, HELD, Query
from dispatch.controller.spec import Spec
from dispatch.model.container import State

PAGE = 1000
PAGE_BYTES = 4 * 2**20  # of what was submitted; a page has at least one record


_ATTEMPTS = "attempts LEFT JOIN instances ON instance = instances.id WHERE container = c.id"
_COST = f"{scaled('charge')} / {DOLLAR}.0"

# Each field of a record that is not from its spec, and the SQL for it.
_SQL = {
    **{name: f"c.{name}" for name in (*COLUMNS, "submitted_uptime")},
    "locked_by_uuid": f"iif({HELD}, :identity, NULL)",
    "runtime_status": "json(iif(error = '', '{}', json_object('error', error)))",
    "ending": "json(c.ending)",
    "cost": f"(SELECT total({_COST}) FROM {_ATTEMPTS})",
    "attempts": f"""json((
        SELECT json_group_array(json_object(
            'number', number, 'instance', instance, 'instance_type', type,
            'started_at', attempts.started_at, 'finished_at', attempts.finished_at,
            'seconds', attempts.seconds, 'price', price, 'cost', {_COST},
            'image_digest', image_digest, 'output_size', output_size,
            'ending', json(attempts.ending)))
        FROM {_ATTEMPTS}))""",
}
FIELDS = list(_SQL | Spec().record())
_FOR_PLACING = "uuid", "state", "priority", "locked_by_uuid", "lock_count", "revision", "created_at"


@dataclass(frozen=True, slots=True)
class View:
    """Who reads, and which fields."""

    identity: str
    fields: Sequence[str] = _FOR_PLACING

    @classmethod
    def selecting(cls, select: Any, identity: str, *, root: bool) -> "View":
        visible = [name for name in FIELDS if root or name != "environment"]
        if select is None:
            return cls(identity, visible)
        if not isinstance(select, list) or not all(name in visible for name in select):
            raise BadRequest(f"select: expected a list of some of {', '.join(visible)}")
        return cls(identity, [name for name in visible if name in select or name == "uuid"])

    def record(self, item: dict[str, Any]) -> dict[str, Any]:
        fields = item | Spec.load(item["spec"]).record()
        return {name: fields[name] for name in self.fields}


class Page(NamedTuple):
    items: list[dict[str, Any]]  # each with its spec, as stored
    last_revision: int | None  # None if it is empty


def page(sql: sqlite3.Connection, query: Query, view: View) -> Page:
    (found,) = sql.execute(
        f"""
        SELECT json_group_array(json_array(id, revision, length(spec))) FROM (
            SELECT id, revision, spec FROM containers
            WHERE {query.where} ORDER BY {query.order} LIMIT ? OFFSET ?)
        """,
        (*query.values, query.limit, query.offset),
    ).fetchone()
    rows = json.loads(found)
    sizes_before = accumulate((size for _, _, size in rows), initial=0)
    rows = [row for row, size in zip(rows, sizes_before, strict=False) if size < PAGE_BYTES]
    record = ", ".join(f"'{name}', {_SQL[name]}" for name in view.fields if name in _SQL)
    (items,) = sql.execute(
        f"""
        SELECT json_group_array(json_object({record}, 'spec', spec))
        FROM json_each(:ids) AS wanted CROSS JOIN containers AS c ON c.id = wanted.value
        """,
        {"ids": json.dumps([row[0] for row in rows]), "identity": view.identity},
    ).fetchone()
    return Page(json.loads(items), rows[-1][1] if rows else None)


def one(sql: sqlite3.Connection, uuid: str, view: View) -> dict[str, Any]:
    found = page(sql, Query("uuid = ?", (uuid,)), view)
    if found.last_revision is None:
        raise NotFound(uuid)
    return view.record(found.items[0])


class Cursor(NamedTuple):
    """A place in the order of changes."""

    after: int
    began: int | None = None  # until it has caught up: what was final by this revision is no news

    @classmethod
    def parse(cls, text: str, revision: int) -> "Cursor":
        if not text:
            return cls(0, revision)
        if not re.fullmatch(r"[0-9]{1,18}(-[0-9]{1,18})?", text):
            raise BadRequest("cursor: expected one from an earlier reply")
        return cls(*map(int, text.split("-")))

    def __str__(self) -> str:
        return f"{self.after}" if self.began is None else f"{self.after}-{self.began}"


def changes(sql: sqlite3.Connection, cursor: Cursor, view: View) -> tuple[Page, Cursor]:
    began = cursor.began or 0
    where = "revision > ? AND (+revision > ? OR +state NOT IN ('Complete', 'Cancelled'))"
    found = page(sql, Query(where, (cursor.after, began), "revision", PAGE), view)
    if found.last_revision is None:
        return found, Cursor(max(cursor.after, began))
    return found, cursor._replace(after=found.last_revision)


def uuids(sql: sqlite3.Connection, query: Query) -> list[str]:
    (found,) = sql.execute(
        f"""
        SELECT json_group_array(uuid) FROM (
            SELECT uuid FROM containers WHERE {query.where} ORDER BY {query.order} LIMIT ?)
        """,
        (*query.values, query.limit),
    ).fetchone()
    return list(json.loads(found))


def check_known(sql: sqlite3.Connection, names: Sequence[str]) -> None:
    unknown = sql.execute(
        "SELECT value FROM json_each(?) WHERE value NOT IN (SELECT uuid FROM containers) LIMIT 1",
        (json.dumps(names),),
    ).fetchone()
    if unknown:
        raise NotFound(unknown[0])


def batches(sql: sqlite3.Connection, only: str | None) -> list[dict[str, Any]]:
    counts = ", ".join(f"sum(state = '{state}') AS {state.lower()}" for state in State)
    where, values = ("TRUE", ()) if only is None else ("batch = ?", (only,))
    rows = sql.execute(
        f"""
        SELECT batch, count(*) AS total, {counts}, sum({FAILED}) AS failed
        FROM containers WHERE {where} GROUP BY batch
        """,
        values,
    )
    return [dict(row) for row in rows]

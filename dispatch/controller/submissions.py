"""Storing new containers: all of a submission or none, and once however often it is sent."""

import asyncio
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, select

from dispatch.controller import bundles, dependencies
from dispatch.controller.admission import Entry, Submission
from dispatch.controller.database import Transaction
from dispatch.controller.schema import arrays, containers, counters, submissions
from dispatch.controller.sql import (
    Int,
    Real,
    Row,
    Text,
    Upsert,
    encode,
    json_table,
)
from dispatch.model.container import State
from dispatch.model.controller import ControllerRefused

CHUNK = 2000  # containers in one statement

_GIVEN = ("id", "uuid", "revision", "array_id", "priority", "retries", "name", "batch", "spec")
_columns = dict(
    zip(
        _GIVEN,
        json_table(bindparam("rows"), *(containers.c[name].type for name in _GIVEN)),
        strict=True,
    )
)
_columns |= {
    "submitted_priority": _columns["priority"],
    "team": bindparam("team", type_=Text),
    "created_at": bindparam("now", type_=Text),
    "modified_at": bindparam("now", type_=Text),
    "submitted_uptime": bindparam("uptime", type_=Real),
}
_INSERT = containers.insert().from_select(list(_columns), select(*_columns.values()))
_INSERT_ARRAYS = Upsert(arrays, ["id", "size", "first_index", "spec"])
_COUNTERS = select(counters.c.cluster_id, counters.c.submitted)
_COUNT_SUBMITTED = counters.update().values(submitted=bindparam("total", type_=Int))
_EARLIER = select(*submissions.c["digest", "first_id", "count"]).where(
    submissions.c.key == bindparam("key")
)
_REMEMBER = submissions.insert()


class Uuids(NamedTuple):
    """Numbers keep them in order; a suffix keeps them apart from those of a lost database."""

    pattern: str
    ids: range

    @classmethod
    def of(cls, cluster_id: str, key: str, first: int, count: int) -> "Uuids":
        suffix = hashlib.sha256(key.encode()).hexdigest()[:5]
        return cls(f"{cluster_id}-dz642-%010d{suffix}", range(first, first + count))

    async def listed(self) -> list[str]:
        uuids: list[str] = []
        while ids := self.ids[len(uuids) : len(uuids) + 10_000]:
            uuids += [self.pattern % number for number in ids]
            await asyncio.sleep(0)
        return uuids


def store(tx: Transaction, submission: Submission, key: str) -> Uuids:
    key = f"{submission.team}:{key}" if submission.team else key  # each team has its own keys
    cluster_id, submitted = tx.sql.execute(_COUNTERS).one()
    if earlier := tx.sql.execute(_EARLIER, {"key": key}).first():
        digest, first_id, count = earlier
        if digest != submission.digest:
            raise ControllerRefused("this Idempotency-Key was used for other containers")
        return Uuids.of(cluster_id, key, first_id, count)

    uuids = Uuids.of(cluster_id, key, submitted + 1, submission.count)
    _insert(tx, uuids, submission.entries(), submission.team)
    dependencies.add(tx, uuids.ids, submission.dependents, submission.team)
    bundles.use_uploads(tx, submission.team, submission.uploads, uuids.ids)
    tx.sql.execute(_COUNT_SUBMITTED, {"total": uuids.ids[-1]})
    place = {"first_id": uuids.ids.start, "count": submission.count, "uptime": tx.uptime}
    tx.sql.execute(_REMEMBER, {"key": key, "digest": submission.digest, **place})
    return uuids


def _insert(tx: Transaction, uuids: Uuids, entries: Iterable[Entry], team: str) -> None:
    first_id = uuids.ids.start
    revision_offset = tx.take_revisions(len(uuids.ids)) - first_id
    common = {"team": team, "now": tx.now, "uptime": tx.uptime}
    rows: list[Row] = []
    array_rows: list[Row] = []
    for priority, retries, name, batch, spec, size, first_index in entries:
        array_id = None
        if first_index is not None:
            array_rows.append((first_id, size, first_index, spec))
            array_id, spec = first_id, ""
        shared = array_id, priority, retries, name, batch, spec
        for key in range(first_id, first_id + size):
            rows.append((key, uuids.pattern % key, key + revision_offset, *shared))
            if len(rows) == CHUNK or key == uuids.ids[-1]:
                tx.sql.execute(_INSERT, {"rows": encode(rows), **common})
                rows.clear()
        tx.counts[team, batch, State.QUEUED, False] += size
        first_id += size
    _INSERT_ARRAYS(tx.sql, array_rows)

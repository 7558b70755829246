"""Deleting old results. Age is counted in uptime, so a wrong date cannot wipe fresh ones."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import structlog
from sqlalchemy import bindparam, exists, func, select

from dispatch.controller import budgets, bundles, reasons, schema
from dispatch.controller.containers import load_by_id
from dispatch.controller.database import Database, Transaction
from dispatch.controller.errors import StorageError
from dispatch.controller.files import FileStore
from dispatch.controller.schema import arrays, attempts, batch_counts, containers, output
from dispatch.controller.sql import Query, Row, among

log = structlog.get_logger()

# One transaction's work. Other writes wait for it, and it needs that much free space on disk.
STEP_CONTAINERS = 200
STEP_BYTES = 4 * 2**20
# A resent submission must still find its key, and a live instance its last usage.
MIN_RETENTION = 24 * 3600

_c, _a = containers.c, attempts.c
_EXPIRED = Query(
    select(_c.id, func.length(_c.spec))
    .where(_c.finished_uptime < bindparam("before"))
    .where(~among(func.coalesce(_c.array_id, _c.id), "awaited"))
    .order_by(_c.finished_uptime)
    .limit(STEP_CONTAINERS)
)
_WITH_OUTPUT = Query(
    select(_a.container, _a.number, _a.output_size).where(
        among(_a.container, "ids"), _a.output_size > 0
    )
)
_DELETE_OUTPUT = output.delete().where(
    output.c.container == bindparam("key"), output.c.attempt == bindparam("number_")
)
_CLEAR_OUTPUT_SIZE = (
    attempts.update()
    .where(_a.container == bindparam("key"), _a.number == bindparam("number_"))
    .values(output_size=0)
)
_IS_MEMBER = _c.id.between(arrays.c.id, arrays.c.id + arrays.c.size - 1)
_DELETE_EMPTY_ARRAYS = arrays.delete().where(among(arrays.c.id, "ids"), ~exists().where(_IS_MEMBER))


async def prune_forever(database: Database, retention: float, files: FileStore) -> None:
    while True:
        try:
            await prune(database, retention)
            await files.prune()
        except StorageError as error:
            log.warning("cannot prune old containers", error=str(error))
        except Exception:  # nobody awaits this task, so it must neither end nor keep quiet
            log.exception("cannot prune old containers")
        await asyncio.sleep(min(max(retention / 2, 1), 60))


async def prune(database: Database, retention: float) -> None:
    awaited = await database.read(bundles.awaited_producers)
    while await database.write(partial(_prune_step, retention=retention, awaited=awaited)):
        pass
    await database.write(partial(_prune_the_rest, retention=max(retention, MIN_RETENTION)))


def _prune_step(tx: Transaction, retention: float, awaited: list[int]) -> bool:
    """Returns whether it deleted anything."""
    found = _EXPIRED(tx.sql, before=tx.uptime - retention, awaited=awaited)
    ids = [key for key, _ in _within_step(found)]
    if not ids:
        return False
    with_output = _WITH_OUTPUT(tx.sql, ids=ids)
    if len(first := _within_step(with_output)) < len(with_output):
        keys = [{"key": key, "number_": number} for key, number, _ in first]
        tx.sql.execute(_DELETE_OUTPUT, keys)
        tx.sql.execute(_CLEAR_OUTPUT_SIZE, keys)
        return True
    expired = list(load_by_id(tx.sql, ids))
    tx.counts.subtract(
        (it.team, it.batch, it.lifecycle.state, it.lifecycle.failed) for it in expired
    )
    reasons.count(tx, ((it.team, it.batch, it.lifecycle, -1) for it in expired))
    tx.sql.execute(containers.delete().where(among(_c.id, ids)))
    tx.sql.execute(_DELETE_EMPTY_ARRAYS, {"ids": list({it.array_id for it in expired} - {None})})
    return True


def _within_step(rows: Sequence[Row]) -> list[Row]:
    """The first rows, up to the one whose last column brings the sum to STEP_BYTES."""
    sizes_before = accumulate((row[-1] for row in rows), initial=0)
    return [row for row, size in zip(rows, sizes_before, strict=False) if size < STEP_BYTES]


def _prune_the_rest(tx: Transaction, retention: float) -> None:
    before = tx.uptime - retention
    tx.sql.execute(schema.submissions.delete().where(schema.submissions.c.uptime < before))
    for counts in batch_counts, schema.reason_counts:
        tx.sql.execute(counts.delete().where(counts.c["count"] == 0))
    tx.sql.execute(schema.instances.delete().where(schema.instances.c.heard_uptime < before))
    budgets.forget_unused(tx)
    tx.sql.execute(schema.profiles.delete().where(schema.profiles.c.heard_uptime < before))

"""The built-in controller, as the dispatcher in the same process uses it."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from dispatch.config.settings import Settings
from dispatch.controller import containers, metering, records, rules
from dispatch.controller.database import Database, StorageError, open_database
from dispatch.controller.errors import NotFound
from dispatch.controller.filters import HELD, Query
from dispatch.controller.notifier import ANY_CHANGE, ChangeNotifier
from dispatch.controller.pruning import prune_forever
from dispatch.controller.spec import Spec
from dispatch.model.clock import Clock
from dispatch.model.container import Container, Job, State, Status
from dispatch.model.controller import (
    Changes,
    Charge,
    ControllerRefused,
    ControllerUnavailable,
    Progress,
    Receipt,
    Usage,
)

DATABASE = "controller.db"  # in StateDirectory
TIMEOUT = 60.0
MAX_POLL = 20.0
MAX_PRICE = 10**4
MAX_SECONDS = 10**9
MAX_COUNT = 2**53

T = TypeVar("T")


class Store:
    """A BuiltinController."""

    overloaded_at: float | None = None

    def __init__(self, database: Database, notifier: ChangeNotifier, settings: Settings) -> None:
        section = settings.containers
        self.database = database
        self.notifier = notifier
        self.lock_holder = f"{database.cluster_id}-gj3su-{0:015}"
        self.limits = rules.Limits(section.max_dispatch_attempts, section.max_retry_attempts)
        self._poll_seconds = min(section.cloud_vms.poll_interval, MAX_POLL)

    async def identity(self) -> str:
        return self.lock_holder

    async def held(self, after: str) -> Sequence[Status]:
        return await self._statuses(Query(f"{HELD} AND +uuid > ?", (after,), "+uuid"))

    async def waiting(self, after: Status | None) -> Sequence[Status]:
        wanted, order = "state = 'Queued' AND priority > 0", "priority DESC, uuid"
        if after is None:
            return await self._statuses(Query(wanted, (), order))
        same = Query("state = 'Queued' AND priority = ? AND uuid > ?", (after.priority, after.uuid))
        lower = Query(f"{wanted} AND priority < ?", (after.priority,), order)
        return await self._statuses(same) or await self._statuses(lower)

    async def statuses(self, uuids: Sequence[str]) -> Sequence[Status]:
        return await self._statuses(_named(uuids))

    async def describe(self, uuids: Sequence[str]) -> Sequence[Container]:
        view = records.View(self.lock_holder)
        read = self.database.read(partial(records.page, query=_named(uuids), view=view))
        return list(map(_container, (await _answer(read)).items))

    async def changes(self, cursor: str) -> Changes:
        start = records.Cursor.parse(cursor, self.database.revision)

        def read(sql: sqlite3.Connection) -> Changes:
            page, following = records.changes(sql, start, records.View(self.lock_holder))
            changed = [(_status(it), _container(it)) for it in page.items]
            return Changes(changed, str(following))

        return await self.notifier.poll(
            ANY_CHANGE,
            # A reader that is catching up must learn at once that it has.
            self._poll_seconds if start.began is None else 0,
            lambda: _answer(self.database.read(read)),
            enough=lambda changes: bool(changes.records),
        )

    async def lock(self, uuid: str) -> Status:
        return await self._apply(uuid, rules.lock)

    async def unlock(self, uuid: str) -> Status:
        return await self._apply(uuid, partial(rules.unlock, limits=self.limits))

    async def cancel(self, uuid: str) -> Status:
        return await self._apply(uuid, rules.set_cancelled)

    async def set_error(self, uuid: str, error: str) -> None:
        await self._apply(uuid, partial(rules.set_error, error=error))

    async def job(self, uuid: str) -> Job:
        return await _answer(self.database.read(partial(containers.job, uuid=uuid)))

    async def report(self, progress: Progress) -> Receipt:
        _check_progress(progress)
        if ending := progress.ending:
            # A VM's words may hold a file name that is not UTF-8, and the ending must get through.
            detail = ending.detail.encode(errors="replace").decode()
            progress = replace(progress, ending=replace(ending, detail=detail))
        change = partial(containers.report, progress=progress, limits=self.limits)
        stored, output_size = await _answer(self.database.write(change))
        return Receipt(stored.status(self.lock_holder), output_size)

    async def record_usage(self, usage: Sequence[Usage]) -> None:
        for each in usage:
            _check(MAX_PRICE, price=each.price)
            _check(MAX_SECONDS, seconds=each.seconds, boot_seconds=each.boot_seconds or 0)
            for charge in each.charges:
                _check_charge(charge)
        await _answer(self.database.write(partial(metering.record_usage, usages=usage)))

    async def _apply(self, uuid: str, rule: containers.Rule) -> Status:
        stored = await _answer(self.database.write(partial(containers.apply, uuid=uuid, rule=rule)))
        return stored.status(self.lock_holder)

    async def _statuses(self, query: Query) -> list[Status]:
        fields = "uuid", "state", "priority", "locked_by_uuid", "lock_count", "revision"
        view, query = records.View(self.lock_holder, fields), query._replace(limit=records.PAGE)
        page = await _answer(self.database.read(partial(records.page, query=query, view=view)))
        return list(map(_status, page.items))


@asynccontextmanager
async def open_store(
    settings: Settings, clock: Clock, *, read_only: bool = False
) -> AsyncIterator[Store]:
    """Raises StorageError if the database cannot be used. Leaving ends the long polls."""
    path, notifier = settings.dispatch.state_directory / DATABASE, ChangeNotifier()
    async with open_database(
        path, settings.cluster_id, clock, notifier.notify, read_only=read_only
    ) as database:
        retention = settings.dispatch.retention
        pruning = None if read_only else asyncio.create_task(prune_forever(database, retention))
        try:
            yield Store(database, notifier, settings)
        finally:
            notifier.close()
            if pruning:
                pruning.cancel()
                await asyncio.wait([pruning])


async def _answer(call: Awaitable[T]) -> T:
    """As the Controller interface demands: in bounded time, and with its errors alone."""
    try:
        async with asyncio.timeout(TIMEOUT):
            return await call
    except NotFound as error:
        raise ControllerRefused(str(error)) from None
    except StorageError as error:
        raise ControllerUnavailable(str(error)) from None
    except TimeoutError:
        raise ControllerUnavailable(f"the database gave no answer in {TIMEOUT:g}s") from None


def _named(uuids: Sequence[str]) -> Query:
    listed = json.dumps(list(uuids))
    return Query("uuid IN (SELECT value FROM json_each(?))", (listed,), limit=records.PAGE)


def _status(record: dict[str, Any]) -> Status:
    return Status(
        record["uuid"],
        State(record["state"]),
        record["priority"],
        record["locked_by_uuid"],
        record["lock_count"],
        record["revision"],
    )


def _container(item: dict[str, Any]) -> Container:
    return Spec.load(item["spec"]).container(
        item["uuid"], datetime.fromisoformat(item["created_at"])
    )


def _check_progress(progress: Progress) -> None:
    """The numbers come from a VM, and must not be able to overflow a column."""
    exit_code = progress.ending and progress.ending.exit_code
    _check(MAX_COUNT, attempt=progress.attempt.number, offset=progress.offset)
    _check(MAX_COUNT, exit_code=abs(exit_code or 0))
    if progress.charge:
        _check_charge(progress.charge)


def _check_charge(charge: Charge) -> None:
    _check(MAX_COUNT, attempt=charge.attempt.number)
    _check(MAX_PRICE, price=charge.price)
    _check(MAX_SECONDS, seconds=charge.seconds)


def _check(maximum: int, **numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 <= number <= maximum:
            raise ControllerRefused(f"{name}: expected a number from 0 to {maximum}")

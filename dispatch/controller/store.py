"""The built-in controller, as the dispatcher in the same process uses it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, bindparam, select

from dispatch.config import credentials
from dispatch.config.settings import Settings
from dispatch.controller import attempts, backup, containers, costs, records, rules, schema, sizes
from dispatch.controller.admission import engine_fault
from dispatch.controller.database import Database, Transaction, open_database
from dispatch.controller.engines import engine_of
from dispatch.controller.errors import NotFound, StorageError
from dispatch.controller.file_streams import packed
from dispatch.controller.files import FileStore, with_producers
from dispatch.controller.filters import HELD, NOT_FINAL
from dispatch.controller.notifier import ANY_CHANGE, ChangeNotifier
from dispatch.controller.pruning import prune_forever
from dispatch.controller.records import PAGE, SEARCH, STATUS
from dispatch.controller.sql import Int, Query, Statement, among, unindexed
from dispatch.controller.tokens import Tokens
from dispatch.model.clock import Clock
from dispatch.model.container import Attempt, Container, Job, State, Status
from dispatch.model.controller import (
    Changes,
    Charge,
    ControllerRefused,
    ControllerUnavailable,
    Progress,
    Receipt,
    Usage,
)
from dispatch.model.sizing import Profile, Size
from dispatch.runner.file_names import BadFile
from dispatch.runner.wire import OUTPUT_PIECE

TIMEOUT = 60.0
MAX_POLL = 20.0
PREVIEW = 32
MAX_PRICE = 10**4
MAX_SECONDS = 10**9
MAX_COUNT = 2**53

T = TypeVar("T")

_c = schema.containers.c
_NAMED = among(_c.uuid, "uuids")
_READY = _c.unmet_dependencies == 0  # the dispatcher must not buy VMs for the others
_HELD = Query(
    STATUS.where(HELD, unindexed(_c.uuid) > bindparam("after"))
    .order_by(unindexed(_c.uuid))
    .limit(PAGE)
)
_WAITING = (
    STATUS.where(_c.state == State.QUEUED.value, _READY, _c.priority > 0)
    .order_by(_c.priority.desc(), _c.uuid)
    .limit(PAGE)
)
_FIRST_WAITING = Query(_WAITING)
_SAME_PRIORITY = Query(
    _WAITING.where(_c.priority == bindparam("priority"), _c.uuid > bindparam("after"))
)
_LOWER_PRIORITY = Query(_WAITING.where(_c.priority < bindparam("priority")))
_STATUSES = Query(STATUS.where(_NAMED))
_DESCRIBED = Query(SEARCH.where(_NAMED).order_by(_c.uuid))
_CHANGES = SEARCH.where(
    _c.revision > bindparam("after"),
    _c.unmet_dependencies + 0 == 0,
    NOT_FINAL | (_c.revision + 0 > bindparam("began", type_=Int)),
)
_CHANGED = Query(_CHANGES.order_by(_c.revision).limit(PAGE))
_LATEST = select(_c.id).order_by(_c.revision.desc())
_PREVIEWS = [
    Query(
        SEARCH.where(
            _c.id.in_(ids.limit(PREVIEW).correlate(None)),
            _c.revision + 0 > bindparam("after", type_=Int),
            _c.unmet_dependencies + 0 == 0,
        )
    )
    for ids in (_WAITING.with_only_columns(_c.id), _LATEST)
]
_REVISION = Statement(select(schema.counters.c.revision))


class Cursor(NamedTuple):
    """A position in the order of changes."""

    after: int
    # Set until the reader has caught up: it skips what was already final at this revision.
    began: int | None = None

    @classmethod
    def parse(cls, text: str, revision: int) -> "Cursor":
        return cls(*map(int, text.split("-"))) if text else cls(0, revision)

    def __str__(self) -> str:
        return f"{self.after}" if self.began is None else f"{self.after}-{self.began}"


class Store:
    """A BuiltinController."""

    overloaded_at: float | None = None

    def __init__(self, database: Database, notifier: ChangeNotifier, settings: Settings) -> None:
        section = settings.containers
        self.database = database
        self.notifier = notifier
        self.files = FileStore(database, settings)
        self.tokens = Tokens(database)
        self.lock_holder = f"{database.cluster_id}-gj3su-{0:015}"
        self.limits = rules.Limits(section.max_dispatch_attempts, section.max_retry_attempts)
        self._engine = section.runtime_engine
        self._poll_seconds = min(section.cloud_vms.poll_interval, MAX_POLL)

    async def identity(self) -> str:
        return self.lock_holder

    async def held(self, after: str) -> Sequence[Status]:
        return await self._statuses(_HELD, after=after)

    async def waiting(self, after: Status | None) -> Sequence[Status]:
        if after is None:
            # A queue whose changes cannot be stored is not to be trusted, and health must say so.
            await answer(self.database.check_health())
            return await self._statuses(_FIRST_WAITING)
        same = await self._statuses(_SAME_PRIORITY, priority=after.priority, after=after.uuid)
        return same or await self._statuses(_LOWER_PRIORITY, priority=after.priority)

    async def statuses(self, uuids: Sequence[str]) -> Sequence[Status]:
        return await self._statuses(_STATUSES, uuids=uuids[:PAGE])

    async def describe(self, uuids: Sequence[str]) -> Sequence[Container]:
        rows = await self._read(lambda sql: records.page(sql, _DESCRIBED(sql, uuids=uuids[:PAGE])))
        return [self._container(row) for row in rows]

    async def changes(self, cursor: str) -> Changes:
        start = Cursor.parse(cursor, self.database.revision)

        def read(sql: Connection) -> Changes:
            found = _CHANGED(sql, after=start.after, began=start.began or 0)
            if not (rows := records.page(sql, found)):
                return Changes([], str(Cursor(_REVISION(sql)[0][0])))
            after, ahead = rows[-1].revision, []
            if len(found) == PAGE or len(rows) < len(found):
                ahead = [row for it in _PREVIEWS for row in records.page(sql, it(sql, after=after))]
            cursor = str(start._replace(after=after))
            return Changes([*map(self._change, rows)], cursor, [*map(self._change, ahead)])

        return await self.notifier.poll(
            ANY_CHANGE,
            # A reader that is catching up must learn at once that it has.
            self._poll_seconds if start.began is None else 0,
            lambda: self._read(read),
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
        row = await self._read(partial(records.one, uuid=uuid))
        if row.state != State.LOCKED:
            raise ControllerRefused(f"the container is {row.state}, not Locked")
        job = records.load_spec(row.spec).job(Attempt(uuid, row.lock_count), row.array_index)
        if not job.inputs:
            return job
        job = replace(job, team=row.team, submitted_at=row.created_at)
        return await self._read(partial(with_producers, row=row, job=job))

    async def read_input(self, uuid: str, number: int) -> AsyncIterator[bytes]:
        with _as_controller_errors():
            async for piece in packed(self.files.read_input(uuid, number), OUTPUT_PIECE):
                yield piece

    async def keep_outputs(self, attempt: Attempt, parcel: AsyncIterator[bytes]) -> str:
        try:
            with _as_controller_errors():
                await self.files.keep_outputs(attempt, parcel)
        except BadFile as error:
            return str(error)
        return ""

    async def report(self, progress: Progress) -> Receipt:
        _check_progress(progress)
        if ending := progress.ending:
            # The detail may hold a file name that is not UTF-8, and the ending must get through.
            detail = ending.detail.encode(errors="replace").decode()
            progress = replace(progress, ending=replace(ending, detail=detail))
        change = partial(attempts.report, progress=progress, limits=self.limits)
        stored, output_size, learned = await answer(self.database.write(change))
        return Receipt(stored.status(self.lock_holder), output_size, learned)

    async def learned_sizes(self) -> Mapping[Profile, Size]:
        return await self._read(sizes.learned)

    async def record_usage(self, usage: Sequence[Usage]) -> None:
        for each in usage:
            _check(MAX_PRICE, price=each.price)
            _check(MAX_SECONDS, seconds=each.seconds, boot_seconds=each.boot_seconds or 0)
            for charge in each.charges:
                _check_charge(charge)
        charges = [charge for each in usage for charge in each.charges]
        await answer(self.database.write(partial(costs.record, charges=charges, usages=usage)))

    def _change(self, row: records.Row) -> tuple[Status, Container]:
        status = row.status(self.lock_holder)
        return status, Container(row.uuid) if status.state.final else self._container(row)

    def _container(self, row: records.Row) -> Container:
        """RuntimeEngine may have changed since it was submitted."""
        container, fault = row.container(), engine_fault(records.load_spec(row.spec), self._engine)
        return replace(container, fault=fault) if fault else container

    async def _apply(self, uuid: str, rule: containers.Rule) -> Status:
        stored = await answer(self.database.write(partial(containers.apply, uuid=uuid, rule=rule)))
        return stored.status(self.lock_holder)

    async def _read(self, query: Callable[[Connection], T]) -> T:
        return await answer(self.database.read(query))

    async def _statuses(self, query: Query, **parameters: Any) -> list[Status]:
        rows = await self._read(partial(query, **parameters))
        return [records.status(row, self.lock_holder) for row in rows]


@asynccontextmanager
async def open_store(
    settings: Settings, clock: Clock, *, read_only: bool = False
) -> AsyncIterator[Store]:
    """Raises StorageError if the database cannot be used. Leaving ends the long polls."""
    engine, notifier = engine_of(settings), ChangeNotifier()
    await asyncio.to_thread(backup.check_not_lost, settings, engine)
    async with open_database(
        engine, settings.cluster_id, clock, notifier.notify, read_only=read_only
    ) as database:
        store, pruning = Store(database, notifier, settings), None
        await store.tokens.load()
        if not read_only:
            backup.mark_in_use(settings, engine)
            if settings.database_url:
                await database.write(partial(_share_credentials, settings=settings))
            pruning = asyncio.create_task(
                prune_forever(database, settings.dispatch.retention, store.files)
            )
        try:
            yield store
        finally:
            notifier.close()
            if pruning:
                pruning.cancel()
                await asyncio.wait([pruning])


def _share_credentials(tx: Transaction, settings: Settings) -> None:
    """A standby needs the same instance set id, tokens and SSH key. The database's copy wins."""
    path = settings.dispatch.state_directory / credentials.FILE_NAME
    shared, own = tx.sql.scalar(select(schema.credentials)), credentials.read_file(settings)
    if shared is None:
        credentials.ensure_credentials(settings)
        tx.sql.execute(schema.credentials.insert(), {"content": credentials.read_file(settings)})
    elif own is None:
        credentials.create_whole(path, shared)
    elif own != shared:
        raise StorageError(
            f"{path} differs from the copy in the database, so it may belong to another pool. "
            "To join the database's pool, move that file away"
        )


async def answer(call: Awaitable[T]) -> T:
    """Keeps to the Controller interface: it ends in bounded time, and raises only its errors."""
    with _as_controller_errors():
        async with asyncio.timeout(TIMEOUT):
            return await call


@contextmanager
def _as_controller_errors() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise ControllerRefused(str(error)) from None
    except StorageError as error:
        raise ControllerUnavailable(str(error)) from None
    except TimeoutError:
        raise ControllerUnavailable(f"the database gave no answer in {TIMEOUT:g}s") from None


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

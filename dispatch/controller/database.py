"""The database, off the event loop: one thread writes, one reads, and one serves the dashboard.

Writes that arrive while a commit is under way share the next commit, and so its fsync.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from sqlalchemy import Connection, select

from dispatch.controller.engines import Engine
from dispatch.controller.errors import Damaged, Disconnected, StorageError, Unavailable
from dispatch.controller.notifier import ANY_CHANGE
from dispatch.controller.schema import batch_counts, counters
from dispatch.controller.sql import DRIVER_ERRORS, Statement, Upsert, driver
from dispatch.model.clock import Clock
from dispatch.model.turns import in_turns

MAX_GROUP = 200  # writes in one commit
MAX_WOKEN = 25  # callers that resume in one iteration of the event loop
HEARTBEAT = 1.0
T = TypeVar("T")

_SAVE_COUNTERS = Statement(counters.update())
_ADD_COUNTS = Upsert(batch_counts, ["team", "batch", "state", "failed", "count"], add=True)


@dataclass
class Transaction:
    sql: Connection
    now: str  # the date, for showing
    uptime: float  # for durations
    revision: int
    touched: set[str] = field(default_factory=set)  # topics for the change notifier
    # What to add to batch_counts at the commit, by team, batch, state and whether they failed.
    counts: Counter[tuple[str, str, str, bool]] = field(default_factory=Counter)

    def take_revisions(self, count: int = 1) -> int:
        """The first of `count` numbers that no other change has."""
        self.revision += count
        self.touched.add(ANY_CHANGE)
        return self.revision - count + 1


Write = Callable[[Transaction], Any]
OnCommit = Callable[[set[str]], None]  # gets the topics that have changed


class Database:
    def __init__(
        self,
        engine: Engine,
        cluster_id: str,
        clock: Clock,
        opened_at: float,
        on_commit: OnCommit,
        read_only: bool,
    ) -> None:
        """Blocks while it connects and upgrades."""
        self._engine = engine
        self.clock = clock
        self._on_commit = on_commit
        with engine.errors("open"), ExitStack() as on_failure:
            self._writer = on_failure.enter_context(
                engine.connect(write=False) if read_only else engine.open_for_writing(cluster_id)
            )
            self._reader = on_failure.enter_context(engine.connect(write=False))
            self._browser = on_failure.enter_context(engine.connect(write=False))
            with self._reader.begin():
                engine.check_version(self._reader)
                stored = self._reader.execute(select(counters)).one()
            on_failure.pop_all()
        self.cluster_id: str = stored.cluster_id
        self.revision: int = stored.revision
        self._uptime_at_open: float = stored.uptime
        self._opened_at = opened_at
        self._writing = ThreadPoolExecutor(1, "database-writer")
        self._reading = ThreadPoolExecutor(1, "database-reader")
        self._browsing = ThreadPoolExecutor(1, "database-browser")
        self._pending: list[tuple[Write, asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._closed = False
        self._write_failed = False
        self._fatal: StorageError | None = None

    def uptime(self) -> float:
        return self._uptime_at_open + self.clock.now() - self._opened_at

    async def read(self, query: Callable[[Connection], T]) -> T:
        """Runs `query` on one snapshot, which has every write that was acknowledged."""
        return await self._read(self._reading, self._reader, query)

    async def browse(self, query: Callable[[Connection], T]) -> T:
        """As `read`, for a query that may be slow. The dispatcher's reads do not wait for it."""
        return await self._read(self._browsing, self._browser, query)

    async def write(self, change: Callable[[Transaction], T]) -> T:
        """Returns once `change` is on disk. If it raises, nothing of it is kept."""
        self._check_open()
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending.append((change, outcome))
        if not self._committer or self._committer.done():
            self._committer = asyncio.create_task(self._commit_pending(), name="database-commit")
        return await outcome

    async def check_health(self) -> None:
        """Raises StorageError if it was found to be damaged, or if writes still fail."""
        if self._fatal:
            raise StorageError(str(self._fatal))
        if self._write_failed:
            await self.write(lambda tx: None)

    async def keep_alive(self) -> NoReturn:
        """Keeps PostgreSQL from ending the session, and raises Disconnected once it has ended."""
        while not isinstance(self._fatal, Disconnected):
            await asyncio.sleep(HEARTBEAT)
            with suppress(StorageError):
                await self.write(lambda tx: None)
        raise self._fatal

    async def close(self) -> None:
        self._closed = True
        if self._committer:
            await self._committer
        for thread, connection in (
            (self._browsing, self._browser),
            (self._reading, self._reader),
            (self._writing, self._writer),
        ):
            await asyncio.wrap_future(thread.submit(connection.close))
            thread.shutdown()

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("the service is shutting down")

    async def _read(
        self, thread: ThreadPoolExecutor, sql: Connection, query: Callable[[Connection], T]
    ) -> T:
        def run() -> T:
            with sql.begin():
                return query(sql)

        self._check_open()
        try:
            return await asyncio.wrap_future(thread.submit(run))
        except DRIVER_ERRORS as error:
            raise self._failure("read", error) from error

    async def _commit_pending(self) -> None:
        while self._pending:
            group, self._pending = self._pending[:MAX_GROUP], self._pending[MAX_GROUP:]
            results = await self._commit_group([change for change, _ in group])
            async for chunk in in_turns(zip(group, results, strict=True), MAX_WOKEN):
                for (_, outcome), result in chunk:
                    self._resolve(outcome, result)

    async def _commit_group(self, changes: list[Write]) -> list[Any]:
        # SQLAlchemy would connect again. But a standby may have held the lock in between.
        if isinstance(self._fatal, Disconnected):
            return [Unavailable(str(self._fatal))] * len(changes)
        transaction = Transaction(
            self._writer,
            now=f"{self.clock.wall():%Y-%m-%dT%H:%M:%S.%fZ}",
            uptime=self.uptime(),
            revision=self.revision,
        )
        try:
            results = await asyncio.wrap_future(self._writing.submit(_commit, transaction, changes))
        except Exception as error:
            if self._writer.invalidated:
                self._fatal = Disconnected(str(self._engine.failure("write to", error)))
            self._write_failed = True
            return [error] * len(changes)
        self._write_failed = False
        self.revision = transaction.revision
        self._on_commit(transaction.touched)
        return results

    def _resolve(self, outcome: asyncio.Future[Any], result: Any) -> None:
        if isinstance(result, DRIVER_ERRORS):
            result, self._write_failed = self._failure("write to", result), True
        if outcome.cancelled():
            return
        if isinstance(result, Exception):
            outcome.set_exception(result)
        else:
            outcome.set_result(result)

    def _failure(self, action: str, error: Exception) -> StorageError:
        failure = self._engine.failure(action, error)
        if isinstance(failure, Damaged):
            self._fatal = failure
        return failure


@asynccontextmanager
async def open_database(
    engine: Engine, cluster_id: str, clock: Clock, on_commit: OnCommit, *, read_only: bool = False
) -> AsyncIterator[Database]:
    database = await asyncio.to_thread(
        Database, engine, cluster_id, clock, clock.now(), on_commit, read_only
    )
    try:
        yield database
    finally:
        await database.close()


def _commit(tx: Transaction, changes: list[Write]) -> list[Any]:
    with tx.sql.begin():
        results = [_attempt(tx, change) for change in changes]
        counts = [(*key[:3], int(key[3]), count) for key, count in tx.counts.items() if count]
        _ADD_COUNTS(tx.sql, counts)
        _SAVE_COUNTERS(tx.sql, revision=tx.revision, uptime=tx.uptime)
    return results


def _attempt(tx: Transaction, change: Write) -> Any:
    """What `change` returns, or else what it raises: one refusal must not fail its whole group."""
    counts, execute = tx.counts.copy(), driver(tx.sql).execute
    execute("SAVEPOINT change")
    try:
        result = change(tx)
    except Exception as error:
        try:
            execute("ROLLBACK TO SAVEPOINT change")
        except Exception:  # the whole transaction has been undone, as happens on a full disk
            raise error from None
        result, tx.counts = error, counts
    execute("RELEASE SAVEPOINT change")
    return result

"""SQLite off the event loop: one thread writes and one reads.

Writes that arrive while a commit is under way share the next one, and so its fsync.

Python's sqlite3 gives up the interpreter lock for each row, and may wait 5 ms to get it back from
a busy loop. So the modules here pass many rows at once as one JSON value.
"""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from dispatch.controller.notifier import ANY_CHANGE
from dispatch.controller.upgrade import upgrade
from dispatch.model.clock import Clock
from dispatch.model.turns import in_turns

VERSION = 2
MAX_GROUP = 200  # writes in one commit
WOKEN_AT_ONCE = 25  # writers, who all take their next step in one turn of the loop
T = TypeVar("T")


class StorageError(Exception):
    """The database cannot be used, for now or at all. Nothing that was acknowledged is lost."""


class Closed(StorageError):
    pass


@dataclass
class Transaction:
    sql: sqlite3.Connection
    now: str  # the date, for showing
    uptime: float  # for durations
    revision: int
    touched: set[str] = field(default_factory=set)  # topics for the change notifier

    def take_revisions(self, count: int = 1) -> int:
        """The first of `count` numbers that no other change has."""
        self.revision += count
        self.touched.add(ANY_CHANGE)
        return self.revision - count + 1


def rows(*columns: str) -> str:
    """SQL that makes the table `given` of parameter 1, a JSON list of lists."""
    values = ", ".join(f"json_extract(value, '$[{n}]') AS {c}" for n, c in enumerate(columns))
    return f"WITH given AS (SELECT {values} FROM json_each(?1))"


Write = Callable[[Transaction], Any]
OnCommit = Callable[[set[str]], None]  # gets the topics that have changed


class Database:
    def __init__(
        self, path: Path, writer: sqlite3.Connection, clock: Clock, on_commit: OnCommit
    ) -> None:
        self._path = path
        self._clock = clock
        self._on_commit = on_commit
        self._writer = writer
        self._reader = _open_for_reading(path)
        self._writing = ThreadPoolExecutor(1, "database-writer")
        self._reading = ThreadPoolExecutor(1, "database-reader")
        self._pending: list[tuple[Write, asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._closed = False
        self.cluster_id, self.revision, uptime = writer.execute(
            "SELECT cluster_id, revision, uptime FROM counters"
        ).fetchone()
        self._epoch = clock.now() - uptime

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """Runs `query` on one snapshot, which has every write that was acknowledged."""
        self._check_open()
        return await asyncio.get_running_loop().run_in_executor(self._reading, self._read, query)

    async def write(self, change: Callable[[Transaction], T]) -> T:
        """Returns once `change` is on disk. If it raises, nothing of it is kept."""
        self._check_open()
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending.append((change, outcome))
        if not self._committer or self._committer.done():
            self._committer = asyncio.create_task(self._commit_pending(), name="database-commit")
        return await outcome

    async def close(self) -> None:
        self._closed = True
        if self._committer:
            await self._committer
        for thread, connection in (self._reading, self._reader), (self._writing, self._writer):
            await asyncio.wrap_future(thread.submit(connection.close))
            thread.shutdown()

    def _check_open(self) -> None:
        if self._closed:
            raise Closed("the service is shutting down")

    def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self._reader:
                self._reader.execute("BEGIN")
                return query(self._reader)
        except sqlite3.Error as error:
            raise StorageError(f"cannot read {self._path}: {error}") from error

    async def _commit_pending(self) -> None:
        while self._pending:
            group, self._pending = self._pending[:MAX_GROUP], self._pending[MAX_GROUP:]
            transaction = self._begin()
            try:
                results = await asyncio.wrap_future(
                    self._writing.submit(_commit, transaction, [change for change, _ in group])
                )
            except Exception as error:
                results = [error] * len(group)
            else:
                self.revision = transaction.revision
                self._on_commit(transaction.touched)
            async for piece in in_turns(zip(group, results, strict=True), WOKEN_AT_ONCE):
                for (_, outcome), result in piece:
                    self._settle(outcome, result)

    def _settle(self, outcome: asyncio.Future[Any], result: Any) -> None:
        if outcome.cancelled():
            return
        if isinstance(result, sqlite3.Error):
            outcome.set_exception(StorageError(f"cannot write to {self._path}: {result}"))
        elif isinstance(result, Exception):
            outcome.set_exception(result)
        else:
            outcome.set_result(result)

    def _begin(self) -> Transaction:
        return Transaction(
            self._writer,
            now=f"{self._clock.wall():%Y-%m-%dT%H:%M:%S.%fZ}",
            uptime=self._clock.now() - self._epoch,
            revision=self.revision,
        )


@asynccontextmanager
async def open_database(
    path: Path, cluster_id: str, clock: Clock, on_commit: OnCommit, *, read_only: bool = False
) -> AsyncIterator[Database]:
    try:
        if read_only:
            writer = _open_for_reading(path)
        else:
            writer = await asyncio.to_thread(_open_for_writing, path, cluster_id)
        database = Database(path, writer, clock, on_commit)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot open {path}: {error}") from error
    try:
        yield database
    finally:
        await database.close()


def _commit(transaction: Transaction, changes: list[Write]) -> list[Any]:
    with transaction.sql as sql:
        sql.execute("BEGIN IMMEDIATE")
        results = [_attempt(transaction, change) for change in changes]
        sql.execute(
            "UPDATE counters SET revision = ?, uptime = ?",
            (transaction.revision, transaction.uptime),
        )
    return results


def _attempt(transaction: Transaction, change: Write) -> Any:
    """What `change` returns, or else what it raises: one refusal must not fail its whole group."""
    transaction.sql.execute("SAVEPOINT change")
    try:
        result = change(transaction)
    except Exception as error:
        if not transaction.sql.in_transaction:  # SQLite has undone it all, as a full disk may
            raise
        transaction.sql.execute("ROLLBACK TO change")
        result = error
    transaction.sql.execute("RELEASE change")
    return result


def _open_for_reading(path: Path) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode=ro"
    sql = sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)
    sql.row_factory = sqlite3.Row
    return sql


def _open_for_writing(path: Path, cluster_id: str) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(0o600)  # SQLite gives its other files the same mode
    with ExitStack() as on_failure:
        sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        on_failure.enter_context(closing(sql))
        (version,) = sql.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StorageError(
                f"{path} has format version {version}, and this release knows only {VERSION}: "
                "run the newer release that wrote it"
            )
        sql.row_factory = sqlite3.Row
        sql.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
            f"PRAGMA journal_size_limit = {2**25}; PRAGMA temp_store = MEMORY"
        )
        if version == 0:
            with sql:
                schema = files(__package__).joinpath("schema.sql").read_text("utf-8")
                sql.executescript(f"BEGIN; {schema}; PRAGMA user_version = 1")
                sql.execute("INSERT INTO counters (cluster_id) VALUES (?)", (cluster_id,))
        if version < 2:
            upgrade(sql)
        on_failure.pop_all()
    return sql

"""Connecting to SQLite or PostgreSQL, and bringing the tables up to date."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from dispatch.config.settings import Settings
from dispatch.controller import schema
from dispatch.controller.errors import Damaged, InUse, StorageError, Unavailable
from dispatch.controller.sql import DRIVER_ERRORS

SQLITE_FILE = "controller.db"  # in StateDirectory
ADVISORY_LOCK = 10006
# PostgreSQL ends the session that holds the lock once it has been silent for this many seconds.
LEASE = 12


class Engine(ABC):
    kind: str
    name: str  # for messages: it holds no password

    @abstractmethod
    def connect(self, *, write: bool) -> Connection:
        """Each transaction of a connection that only reads sees one snapshot."""

    def version(self, sql: Connection) -> int:
        """The format version; 0 if there are no tables."""
        if not sa.inspect(sql).has_table(schema.alembic_version.name):
            return 0
        return int(sql.execute(sa.select(schema.alembic_version)).scalar_one())

    def exists(self) -> bool:
        with self.errors("open"), self.connect(write=False) as sql:
            return self.version(sql) > 0

    def open_for_writing(self, cluster_id: str) -> Connection:
        """Creates or upgrades the tables, in one transaction."""
        with self.errors("open"), ExitStack() as on_failure:
            sql = on_failure.enter_context(self.connect(write=True))
            with sql.begin():
                self._prepare(sql, cluster_id)
            on_failure.pop_all()
        return sql

    def check_version(self, sql: Connection) -> None:
        """For a reader, which cannot upgrade it."""
        version = self.version(sql)
        self.refuse_newer(version)
        if version < schema.VERSION:
            state = "has an older format" if version else "is empty"
            raise StorageError(f"{self.name} {state}: run this release's `dispatch serve` first")

    @contextmanager
    def errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except (*DRIVER_ERRORS, OSError) as error:
            raise self.failure(action, error) from error

    def failure(self, action: str, error: Exception) -> StorageError:
        # SQLAlchemy's own text quotes the statement, and PostgreSQL's later lines may quote a row.
        cause = error.orig if isinstance(error, DBAPIError) else error
        message = f"cannot {action} {self.name}: " + str(cause).partition("\n")[0]
        if getattr(cause, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return Damaged(f"{message}; stop the service, and use `dispatch restore`")
        never_connected = isinstance(cause, psycopg.OperationalError) and not cause.sqlstate
        if never_connected or getattr(error, "connection_invalidated", False):
            return Unavailable(message)
        return StorageError(message)

    def _prepare(self, sql: Connection, cluster_id: str) -> None:
        version = self.version(sql)
        self.refuse_newer(version)
        if version == 0:
            schema.metadata.create_all(sql, checkfirst=False)
            sql.execute(schema.alembic_version.insert(), {"version_num": str(schema.VERSION)})
            sql.execute(schema.counters.insert(), {"cluster_id": cluster_id})
        elif version < schema.VERSION:
            _migrate(sql, version)

    def refuse_newer(self, version: int) -> None:
        if version > schema.VERSION:
            raise StorageError(
                f"{self.name} has format version {version}, and this release knows only "
                f"{schema.VERSION}: run the newer release that wrote it"
            )


class Sqlite(Engine):
    kind = "SQLite"

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.name = str(path)

    def connect(self, *, write: bool) -> Connection:
        engine = _create_engine("sqlite://", self._writer if write else self.connect_read_only)
        begin = "BEGIN IMMEDIATE" if write else "BEGIN"
        sa.event.listen(engine, "begin", lambda sql: sql.exec_driver_sql(begin))
        return engine.connect()

    def version(self, sql: Connection) -> int:
        """The first release looks here, and refuses a version that it does not know."""
        return int(sql.exec_driver_sql("PRAGMA user_version").scalar_one())

    def exists(self) -> bool:
        # Without opening it: beside an empty file, SQLite would delete what is left in the log.
        with self.errors("open"):
            return self.path.exists() and self.path.stat().st_size > 0

    def _prepare(self, sql: Connection, cluster_id: str) -> None:
        super()._prepare(sql, cluster_id)
        if self.version(sql) != schema.VERSION:  # so that it can still start on a full disk
            sql.exec_driver_sql(f"PRAGMA user_version = {schema.VERSION}")

    def connect_read_only(self) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode=ro"
        return sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)

    def _writer(self) -> sqlite3.Connection:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)  # SQLite gives its other files the same mode
        connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            self.refuse_newer(version)
            if not version:
                connection.execute("PRAGMA auto_vacuum = FULL")  # pruning shrinks the file
            # Some builds overwrite all that is deleted, so that pruning would need free space.
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;"
                f"PRAGMA journal_size_limit = {2**25}; PRAGMA temp_store = MEMORY;"
                "PRAGMA secure_delete = FAST"
            )
            on_failure.pop_all()
        return connection


class Postgres(Engine):
    """The one connection that writes also holds the lock, so losing the lock ends its writes."""

    kind = "PostgreSQL"

    def __init__(self, url: str) -> None:
        given: dict[str, Any] = conninfo_to_dict(url)
        self.name = (
            f"PostgreSQL database {given.get('dbname', '')} at {given.get('host', 'localhost')}"
        )
        self._options = {"application_name": "dispatch", "connect_timeout": 5, **given}
        # We must notice a broken network before the server gives the lock to a standby.
        self._options |= {
            "client_encoding": "utf8",
            "keepalives_idle": 2,
            "keepalives_interval": 1,
            "tcp_user_timeout": 1000 * LEASE // 2,
        }

    def connect(self, *, write: bool) -> Connection:
        engine = _create_engine("postgresql+psycopg://", lambda: self._connect(write))
        return engine.connect()

    def _connect(self, write: bool) -> psycopg.Connection[Any]:
        settings = {"jit": "off", "idle_session_timeout": "0"}
        if write:
            settings["idle_session_timeout"] = f"{LEASE}s"
            settings["idle_in_transaction_session_timeout"] = f"{LEASE}s"
        else:
            settings["default_transaction_isolation"] = "repeatable read"
            settings["default_transaction_read_only"] = "on"
        # A prepared statement would keep a plan that was made while the tables were small.
        connection = psycopg.connect(**self._options, prepare_threshold=None)
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            for setting in settings.items():
                connection.execute("SELECT set_config(%s, %s, false)", setting)
            take_lock = f"SELECT pg_try_advisory_lock({ADVISORY_LOCK})"
            if write and connection.execute(take_lock).fetchone() != (True,):
                raise InUse(f"another service is using {self.name}")
            connection.commit()
            on_failure.pop_all()
        return connection


def engine_of(settings: Settings) -> Engine:
    if url := settings.database_url:
        return Postgres(url)
    return Sqlite(settings.dispatch.state_directory / SQLITE_FILE)


def _create_engine(url: str, connect: Callable[[], Any]) -> sa.Engine:
    return sa.create_engine(url, creator=connect, poolclass=sa.NullPool, hide_parameters=True)


def _migrate(sql: Connection, version: int) -> None:
    from alembic import command, config  # slow to import, and seldom needed

    alembic = config.Config(attributes={"connection": sql})
    alembic.set_main_option("script_location", "dispatch.controller:migrations")
    command.stamp(alembic, str(version), purge=True)  # the first releases did not use Alembic
    command.upgrade(alembic, "head")

"""Backing up and restoring, and noticing a database that has gone.

A backup is a SQLite database with a copy of credentials.json in it, whichever kind it came from.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from sqlalchemy import Connection, select

from dispatch.config import credentials
from dispatch.config.settings import Settings
from dispatch.controller import schema
from dispatch.controller.engines import SQLITE_FILE, Engine, Sqlite, engine_of
from dispatch.controller.errors import StorageError

MARKER = "database-kind"  # in StateDirectory, once a database has been used with it
SQLITE_FILES = (SQLITE_FILE, f"{SQLITE_FILE}-wal", f"{SQLITE_FILE}-shm")
SQLITE_HEADER = b"SQLite format 3\0"
COPY_ROWS = 100  # at a time; a row may hold a megabyte


def check_not_lost(settings: Settings, engine: Engine) -> None:
    """On a new database, the dispatcher would stop every running container as unknown."""
    directory = settings.dispatch.state_directory
    marker, sqlite = directory / MARKER, Sqlite(directory / SQLITE_FILE)
    with engine.errors("open"):
        if marker.exists():
            previous, evidence = marker.read_text("utf-8", "replace").strip(), marker
        elif sqlite.exists():
            previous, evidence = sqlite.kind, sqlite.path
        else:
            return
    if previous != engine.kind:
        problem = (
            f"this service has kept its queue in {previous}, and is now set to {engine.kind}. "
            "Undo the change to Dispatch.Database, or move the queue with `dispatch backup` "
            "under the old setting and `dispatch restore` under the new one"
        )
    elif not engine.exists():
        problem = (
            f"{engine.name} is missing or empty, but this service has run before. "
            "Put it back, or use `dispatch restore`"
        )
    else:
        return
    raise StorageError(
        f"{problem}. To start without the old queue, which stops any container that still runs, "
        f"move {evidence} away"
    )


def mark_in_use(settings: Settings, engine: Engine) -> None:
    marker = settings.dispatch.state_directory / MARKER
    with engine.errors("open"):
        if not marker.exists():
            marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            credentials.create_whole(marker, f"{engine.kind}\n")


def back_up(settings: Settings, path: Path) -> None:
    """From one snapshot, so the service may be running. The file appears whole or not at all."""
    directory, source = settings.dispatch.state_directory, engine_of(settings)
    if not source.exists():
        raise StorageError(f"{source.name} is missing or empty")
    own_files = (*SQLITE_FILES, credentials.FILE_NAME, MARKER)
    if any(path.resolve() == (directory / name).resolve() for name in own_files):
        raise StorageError(f"{path} is one of the service's own files")
    with _draft_in(path.parent) as draft:
        _check_may_replace(path)
        with source.errors(f"write {path} from"):
            _snapshot(source, draft, settings)
            if content := credentials.read_file(settings):
                with draft.open_for_writing(settings.cluster_id) as sql, sql.begin():
                    sql.execute(schema.credentials.delete())
                    sql.execute(schema.credentials.insert(), {"content": content})
        _move(draft.path, path)


def restore(settings: Settings, path: Path) -> Path | None:
    """Returns the directory to which it moved what was there. The caller holds the file lock."""
    directory, target = settings.dispatch.state_directory, engine_of(settings)
    source = Sqlite(path)
    with _draft_in(directory) as draft, target.errors(f"restore {path} to"):
        _check_is_backup(source)
        _snapshot(source, draft, settings)
        with draft.open_for_writing(settings.cluster_id) as sql, sql.begin():
            content = sql.scalar(select(schema.credentials))
            if isinstance(target, Sqlite):
                sql.execute(schema.credentials.delete())
        stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        replaced = Path(mkdtemp(prefix=f"replaced-{stamp}-", dir=directory))
        try:
            if isinstance(target, Sqlite):
                _set_aside(directory, SQLITE_FILES, replaced)
                _move(draft.path, target.path)
            else:
                _replace_tables(settings, draft, target, replaced / "backup.db")
            if content and content != credentials.read_file(settings):
                _set_aside(directory, (credentials.FILE_NAME,), replaced)
                credentials.create_whole(directory / credentials.FILE_NAME, content)
            (directory / MARKER).unlink(missing_ok=True)
            mark_in_use(settings, target)
        finally:
            if not any(replaced.iterdir()):
                replaced.rmdir()
    return replaced if replaced.exists() else None


def _check_may_replace(path: Path) -> None:
    """An earlier backup may be replaced, but not the config that was meant for --config."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(SQLITE_HEADER)) in (SQLITE_HEADER, b""):
                return
    if path.exists():
        raise StorageError(f"{path} is not a backup, so it will not be replaced")


def _check_is_backup(source: Sqlite) -> None:
    try:
        with closing(source.connect_read_only()) as sql:
            sql.execute("SELECT cluster_id, submitted, revision FROM counters").fetchone()
            (version,) = sql.execute("PRAGMA user_version").fetchone()
            (verdict,) = sql.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        verdict = str(error)
    if verdict != "ok":
        raise StorageError(f"{source.name} is not a backup, or is damaged: {verdict}")
    source.refuse_newer(version)


def _replace_tables(settings: Settings, source: Engine, target: Engine, old_copy: Path) -> None:
    had_tables = target.exists()
    with target.open_for_writing(settings.cluster_id) as sql:
        with sql.begin():  # a large copy takes longer than the lock is normally kept in silence
            sql.exec_driver_sql("SET idle_session_timeout = 0")
            sql.exec_driver_sql("SET idle_in_transaction_session_timeout = 0")
        if had_tables:
            back_up(settings, old_copy)
        _copy_tables(source, sql)


def _snapshot(source: Engine, draft: Sqlite, settings: Settings) -> None:
    if not isinstance(source, Sqlite):
        with draft.open_for_writing(settings.cluster_id) as sql:
            _copy_tables(source, sql)
        return
    draft.path.touch(0o600)
    with source.errors("copy"), closing(source.connect_read_only()) as sqlite:
        sqlite.execute("VACUUM INTO ?", (str(draft.path),))


def _copy_tables(source: Engine, target: Connection) -> None:
    """In one transaction, which replaces all that the target has."""
    with source.connect(write=False) as sql, sql.begin(), target.begin():
        source.check_version(sql)
        for table in reversed(schema.metadata.sorted_tables):
            target.execute(table.delete())
        for table in schema.metadata.sorted_tables:
            rows = sql.execute(select(table).execution_options(yield_per=COPY_ROWS))
            for chunk in rows.mappings().partitions():
                target.execute(table.insert(), [dict(row) for row in chunk])


@contextmanager
def _draft_in(directory: Path) -> Iterator[Sqlite]:
    try:
        with TemporaryDirectory(prefix=".dispatch-", dir=directory) as temporary:
            yield Sqlite(Path(temporary, "draft.db"))
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot write in {directory}: {error}") from None


def _set_aside(directory: Path, names: tuple[str, ...], destination: Path) -> None:
    for name in names:
        if (directory / name).exists():
            (directory / name).rename(destination / name)


def _move(draft: Path, path: Path) -> None:
    # Out of WAL mode, a database is one file, which can be read where nothing can be written.
    with closing(sqlite3.connect(draft)) as sql:
        sql.execute("PRAGMA journal_mode = DELETE")
        if sql.execute("PRAGMA auto_vacuum").fetchone() == (0,):  # as the first release made it
            sql.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""One dispatcher at a time. Two would each run the queue, and destroy the other's new VMs."""

import asyncio
import fcntl
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psycopg
import structlog
from psycopg.conninfo import make_conninfo

from dispatch.config.errors import ConfigError
from dispatch.config.settings import Settings

LOCK_FILE = "dispatch.lock"
ADVISORY_LOCK = 10005  # the one that arvados-dispatch-cloud takes
RETRY_SECONDS = 5.0
CHECK_SECONDS = 2.0
ANSWER_SECONDS = 10.0
CONNECT_TIMEOUT = 2.0

TAKE = f"SELECT pg_try_advisory_lock({ADVISORY_LOCK})"
# A connection pooler can swap our session, so a live connection does not prove that we hold it.
STILL_HELD = f"""
    SELECT count(*) > 0 FROM pg_locks
    WHERE locktype = 'advisory' AND objid = {ADVISORY_LOCK} AND pid = pg_backend_pid() AND granted
"""
# If our host vanishes, the server frees the lock after a minute instead of hours. That is still
# long after this process would have noticed the loss and stopped.
KEEP_ALIVE = """
    SELECT set_config('tcp_keepalives_idle', '30', false),
           set_config('tcp_keepalives_interval', '10', false),
           set_config('tcp_keepalives_count', '3', false)
"""

Connection = psycopg.AsyncConnection[Any]

log = structlog.get_logger()


class AlreadyRunning(Exception):
    """Another process holds the file lock."""


class LockLost(Exception):
    """Another dispatcher may be running by now."""


@asynccontextmanager
async def sole_dispatcher(settings: Settings) -> AsyncIterator[None]:
    """Runs the body while this is the only dispatcher.

    With Arvados's database, waits its turn; if the lock is then lost, cancels the body and raises
    LockLost. With none, raises AlreadyRunning if another process uses the StateDirectory.
    """
    if settings.standalone and settings.database_url:
        yield  # the store takes a lock in its own database
    elif settings.standalone or not settings.postgresql.connection:
        with file_lock(settings):
            yield
    else:
        connection = await _take_lock(_conninfo(settings))
        async with _guarded_by(connection):
            yield


@contextmanager
def file_lock(settings: Settings) -> Iterator[None]:
    path = settings.dispatch.state_directory / LOCK_FILE
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)  # closed on exec
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}"
        raise ConfigError(
            settings.locations.fault(("Dispatch", "StateDirectory"), problem)
        ) from None
    try:
        _flock(descriptor, path)
        yield
    finally:
        # The file stays: deleting it would let two processes lock two files of one name.
        os.close(descriptor)


def _flock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pid = os.pread(descriptor, 20, 0).strip()
        holder = f"pid {int(pid)}" if pid.isdigit() else "another process"
        raise AlreadyRunning(f"a dispatcher is already running: {holder} holds {path}") from None
    with suppress(OSError):  # the pid is only for that message, and the disk may be full
        os.ftruncate(descriptor, 0)
        os.write(descriptor, b"%d\n" % os.getpid())


def _conninfo(settings: Settings) -> str:
    given = {key: value.get_secret_value() for key, value in settings.postgresql.connection.items()}
    # Arvados's driver sends other keys to the server as session settings. A lock needs none.
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    keywords = {key: value for key, value in given.items() if key in known}
    if not (keywords.keys() & {"host", "hostaddr", "service"} or "PGHOST" in os.environ):
        keywords["host"] = "localhost"  # as in Arvados; libpq would look for a Unix socket
    return make_conninfo(**{"application_name": "dispatch", **keywords})


async def _take_lock(conninfo: str) -> Connection:
    last_reason = ""
    while True:
        try:
            if connection := await _try_lock(conninfo):
                log.info("acquired the dispatcher lock", ID=ADVISORY_LOCK)
                return connection
            level, reason = log.info, "another dispatcher holds it"
        except (psycopg.Error, TimeoutError) as error:
            level, reason = log.warning, _explain(error)
        if reason != last_reason:
            level("waiting for the dispatcher lock", ID=ADVISORY_LOCK, reason=reason)
            last_reason = reason
        await asyncio.sleep(RETRY_SECONDS)


async def _try_lock(conninfo: str) -> Connection | None:
    async with asyncio.timeout(ANSWER_SECONDS):
        connection = await psycopg.AsyncConnection.connect(conninfo, autocommit=True)
    taken = False
    try:
        await _query(connection, KEEP_ALIVE)
        taken = await _query(connection, TAKE)
    finally:
        if not taken:
            await connection.close()
    return connection if taken else None


@asynccontextmanager
async def _guarded_by(connection: Connection) -> AsyncIterator[None]:
    """Cancels the body when the lock is lost, by expiring a timeout that had no deadline."""
    scope = asyncio.timeout(None)

    async def guard() -> str:
        try:
            return await _until_lost(connection)
        finally:
            if not leaving:
                scope.reschedule(0)

    leaving = False
    try:
        async with scope:
            watcher = asyncio.create_task(guard(), name="dispatcher lock")
            try:
                yield
            finally:
                leaving = True
    except TimeoutError:
        if not scope.expired():
            raise
    finally:
        _hang_up(connection)  # which ends the watcher too
        try:
            reason = await watcher
        finally:
            await connection.close()
    if scope.expired():
        raise LockLost(f"lost the dispatcher lock: {reason}")


async def _until_lost(connection: Connection) -> str:
    try:
        while await _query(connection, STILL_HELD):
            # No notification will come. Unlike a sleep, this ends as soon as the server hangs up.
            async for _ in connection.notifies(timeout=CHECK_SECONDS):
                pass
    except (psycopg.Error, TimeoutError) as error:
        return _explain(error)
    return "the database no longer lists it as ours"


async def _query(connection: Connection, query: str) -> bool:
    # Cancelling would not do: psycopg then waits for the frozen server to cancel the query.
    loop = asyncio.get_running_loop()
    deadline = loop.call_later(ANSWER_SECONDS, _hang_up, connection)
    try:
        row = await (await connection.execute(query)).fetchone()
    except psycopg.Error:
        if loop.time() >= deadline.when():
            raise TimeoutError from None
        raise
    finally:
        deadline.cancel()
    return bool(row and row[0])


def _hang_up(connection: Connection) -> None:
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"the database did not answer in {ANSWER_SECONDS:g}s"
    return " ".join(str(error).split())


def service_is_running(settings: Settings) -> bool:
    """For commands that go straight to the cloud or the database."""
    if settings.standalone and not settings.dispatch.database:
        return _is_locked(settings)
    # With PostgreSQL it may be on another machine, and listens only while it holds the lock.
    return any(map(_is_listening, settings.services.dispatch_cloud.internal_urls))


def _is_locked(settings: Settings) -> bool:
    try:
        with (settings.dispatch.state_directory / LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_listening(url: str) -> bool:
    parts = urlsplit(url)
    address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
    with suppress(OSError), socket.create_connection(address, CONNECT_TIMEOUT):
        return True
    return False

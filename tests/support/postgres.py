"""A real PostgreSQL server, and fixtures for a database of either kind."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import psycopg
import pytest

from tests.support.programs import free_port, require
from tests.support.waiting import until

PASSWORD = "pass word'with\\quotes"


class Postgres:
    def __init__(self, port, spawn):
        self.port = port
        self._spawn = spawn

    def start(self):
        self._process = self._spawn()
        until(lambda: self._process.poll() is not None or self.answers())
        assert self._process.poll() is None, "PostgreSQL did not start"

    def crash(self):
        """It stops at once, and must recover from its log when it next starts."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    @property
    def connection(self):
        """For PostgreSQL.Connection."""
        return {
            "host": "127.0.0.1",
            "port": str(self.port),
            "user": "arvados",
            "password": PASSWORD,
            "dbname": "postgres",
        }

    def connect(self):
        return psycopg.connect(**self.connection, autocommit=True)

    def new_database(self):
        """Returns its URL."""
        name = f"test_{uuid4().hex}"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://arvados:{quote(PASSWORD)}@127.0.0.1:{self.port}/{name}"

    def query(self, sql):
        with self.connect() as connection:
            return connection.execute(sql).fetchall()

    def lock_holder(self):
        """The pid of the server process that holds the dispatcher's lock, if any does."""
        rows = self.query("SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 10005")
        return rows[0][0] if rows else None

    def answers(self):
        try:
            return self.query("SELECT 1")
        except psycopg.OperationalError:
            return False


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    """A value for Dispatch.Database."""
    if request.param == "sqlite":
        yield ""
        return
    postgres = request.getfixturevalue("postgres")
    yield (url := postgres.new_database())
    with postgres.connect() as connection:
        connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@contextmanager
def postgres_server():
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    programs = Path(require("initdb", "postgresql", *versions)).parent
    # It refuses to run as root, and no other user can enter pytest's directories.
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="dispatch-postgres-", dir="/tmp") as home:
        Path(home, "password").write_text(PASSWORD)
        if user:
            for path in (home, Path(home, "password")):
                shutil.chown(path, **user)
        initdb = (
            "-D data -U arvados -A scram-sha-256 --pwfile password --no-sync --no-locale -E UTF8"
        )
        subprocess.run(
            [programs / "initdb", *initdb.split()],
            cwd=home,
            check=True,
            stdout=subprocess.DEVNULL,
            **user,
        )
        port = free_port()
        command = [programs / "postgres", *f"-D data -F -h 127.0.0.1 -p {port} -k {home}".split()]
        server = Postgres(port, partial(subprocess.Popen, command, cwd=home, **user))
        try:
            server.start()
            yield server
        finally:
            server.crash()

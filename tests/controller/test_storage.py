"""What is acknowledged is kept: through a crash, a full disk and an upgrade."""

import asyncio
import itertools
import resource
import shutil
import sqlite3
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from subprocess import PIPE

import aiohttp
import pytest

from dispatch.controller.database import open_database
from dispatch.controller.engines import SQLITE_FILE, Postgres, Sqlite
from dispatch.controller.errors import InUse, StorageError
from dispatch.controller.pruning import prune
from dispatch.model.clock import Clock
from dispatch.model.controller import ControllerUnavailable
from tests.support.controller import TRUE, MovableClock, Served, serve_controller
from tests.support.waiting import eventually

TESTS = Path(__file__).parents[1]


@asynccontextmanager
async def controller_process(directory, database=""):
    command = sys.executable, "-m", "tests.controller.serve", directory, database
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, cwd=TESTS.parent
    )
    try:
        url = (await process.stdout.readline()).decode().strip()
        async with aiohttp.ClientSession(url) as session:
            yield process, Served(url, None, session)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def lock_is_free(url):
    with suppress(InUse):
        return not url or Postgres(url).connect(write=True).close() is None


async def test_acknowledged_submissions_survive_kill_9_and_none_is_kept_in_part(tmp_path, database):
    acknowledged = []

    async def keep_submitting(controller):
        with suppress(aiohttp.ClientError):
            while True:
                acknowledged.extend(await controller.submit(TRUE, TRUE, TRUE))

    async with controller_process(tmp_path, database) as (process, controller):
        users = asyncio.gather(*(keep_submitting(controller) for _ in range(8)))
        await eventually(lambda: len(acknowledged) > 100)
        process.kill()
        await users

    await eventually(lambda: lock_is_free(database))
    async with serve_controller(tmp_path, database=database) as controller:
        [counts] = (await controller.get("/dispatch/v1/batches"))["items"]
        assert counts["total"] % 3 == 0
        assert await controller.post("cancel", uuids=acknowledged) == {"changed": len(acknowledged)}


async def test_a_full_disk_refuses_writes_clearly_and_loses_nothing(tmp_path):
    large, acknowledged = {"command": ["echo", "x" * 50_000]}, []
    async with controller_process(tmp_path) as (process, controller):
        roomy = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2**20, roomy[1]))
        while (answer := await controller.try_submit(large))[0] == 200:
            acknowledged += answer[1]["uuids"]

        assert answer[0] == 507
        assert f"cannot write to {tmp_path / SQLITE_FILE}" in answer[1]["errors"][0]
        assert await controller.uuids() == acknowledged != []

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, roomy)
        acknowledged += await controller.submit(large)
    async with serve_controller(tmp_path) as controller:
        assert await controller.uuids() == acknowledged


async def test_writes_share_a_commit_and_one_that_fails_is_undone_alone(tmp_path, database):
    engine = Postgres(database) if database else Sqlite(tmp_path / "db")
    commits = itertools.count()

    def count(tx):
        tx.sql.exec_driver_sql("UPDATE counters SET submitted = submitted + 1")

    def count_and_fail(tx):
        count(tx)
        raise KeyError

    async with open_database(engine, "zzzzz", Clock(), lambda *_: next(commits)) as db:
        writes = map(db.write, [count, count_and_fail, count])
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        kept = await db.read(
            lambda sql: sql.exec_driver_sql("SELECT submitted FROM counters").one()
        )
    assert [type(outcome) for outcome in outcomes] == [type(None), KeyError, type(None)]
    assert (kept[0], next(commits)) == (2, 1)


def test_sqlite_syncs_every_commit(tmp_path):
    with Sqlite(tmp_path / "db").open_for_writing("zzzzz") as sql:
        assert sql.exec_driver_sql("PRAGMA synchronous").scalar() == 2


async def test_only_its_owner_can_read_the_files(controller, tmp_path):
    await controller.submit_one()
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def newer_database(path):
    shutil.copy(TESTS / "data/controller-v1.db", path)
    with closing(sqlite3.connect(path)) as sql:
        sql.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (newer_database, "has format version 99"),
        (lambda path: path.write_text("my notes\n" * 100), "not a database"),
    ],
)
async def test_a_file_that_it_cannot_read_is_refused_and_left_untouched(tmp_path, make, words):
    make(path := tmp_path / SQLITE_FILE)
    before = path.read_bytes()
    with pytest.raises(StorageError, match=words):
        async with serve_controller(tmp_path):
            pass
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


async def test_a_database_of_version_1_opens_whole_and_goes_on(tmp_path):
    shutil.copy(TESTS / "data/controller-v1.db", tmp_path / SQLITE_FILE)
    async with serve_controller(tmp_path, cluster_id="aaaaa") as controller:
        records = (await controller.get("/arvados/v1/containers"))["items"]
        assert [
            (each["name"], each["state"], each["exit_code"], len(each["attempts"]), each["cost"])
            for each in records
        ] == [
            ("done", "Complete", 0, 1, 0.02),
            ("failed", "Complete", 3, 2, 0.03),
            ("cancelled", "Cancelled", None, 0, 0),
            ("running", "Running", None, 1, 0.005),
            ("queued", "Queued", None, 0, 0),
        ]
        done, failed, _, running, queued = (record["uuid"] for record in records)
        output = "/dispatch/v1/containers/{}/output".format
        assert await controller.get(output(done)) == b"hello\n"
        assert await controller.get(output(failed), attempt=1) == b"first\n"
        cost = await controller.cost()
        assert (cost["total"], cost["boot"], cost["idle"]) == (0.2, 0.02, 0.105)
        assert cost["by_batch"] == {"sample": 0.055, "pruned": 0.02}
        assert await controller.uuids(["name", "=", "failed"]) == [failed]
        [counts] = (await controller.get("/dispatch/v1/batches", batch="sample"))["items"]
        assert list(counts.values()) == ["sample", 5, 1, 0, 1, 2, 1, 2]
        assert [status.uuid for status in await controller.store.held("")] == [running]

        await controller.store.lock(queued)
        job = await controller.store.job(queued)
        assert (job.environment, job.mounts, job.time_limit) == ({"K": "V"}, (("/a", "/b"),), 60)
        assert await controller.submit_one() > queued


def layout(path):
    """Each table's columns, foreign keys and indexes."""
    queries = [
        "SELECT m.name, p.name, p.type, pk, pk OR `notnull`, trim(dflt_value, '''')"
        " FROM sqlite_master m, pragma_table_info(m.name) p",
        "SELECT m.name, `from`, `table`, on_delete"
        " FROM sqlite_master m, pragma_foreign_key_list(m.name)",
        "SELECT m.name, seqno, p.name, `desc`"
        " FROM sqlite_master m, pragma_index_xinfo(m.name) p WHERE m.type = 'index'",
        "SELECT * FROM alembic_version",
    ]
    with Sqlite(path).open_for_writing("zzzzz") as sql:
        return [set(sql.exec_driver_sql(query)) for query in queries]


def test_the_migrations_lead_to_the_same_tables_as_a_new_database_has(tmp_path):
    shutil.copy(TESTS / "data/controller-v1.db", tmp_path / "old")
    assert layout(tmp_path / "old") == layout(tmp_path / "new")


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")])
async def test_a_lost_database_is_refused_until_the_operator_gives_it_up(tmp_path, lose):
    async with serve_controller(tmp_path) as controller:
        await controller.submit_one()
    lose(tmp_path / SQLITE_FILE)
    (log := tmp_path / f"{SQLITE_FILE}-wal").write_text("may still be of use")

    with pytest.raises(StorageError, match=r"missing or empty.*dispatch restore") as refusal:
        async with serve_controller(tmp_path):
            pass

    assert log.read_text() == "may still be of use"
    Path(str(refusal.value).split()[-2]).unlink()
    async with serve_controller(tmp_path) as controller:
        assert await controller.uuids() == []


async def test_a_change_of_database_that_would_lose_the_queue_is_refused(tmp_path, postgres):
    shutil.copy(TESTS / "data/controller-v1.db", tmp_path / SQLITE_FILE)
    with pytest.raises(StorageError, match="in SQLite, and is now set to PostgreSQL"):
        async with serve_controller(tmp_path, database=postgres.new_database()):
            pass

    async with serve_controller(tmp_path / "other", database=postgres.new_database()):
        pass
    for url, words in ("", "now set to SQLite"), (postgres.new_database(), "missing or empty"):
        with pytest.raises(StorageError, match=words):
            async with serve_controller(tmp_path / "other", database=url):
                pass


async def test_the_dispatcher_is_told_for_as_long_as_writes_fail(tmp_path):
    async with serve_controller(tmp_path) as controller:
        uuid, roomy = await controller.submit_one(), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, roomy[1]))
        try:
            outcomes = [
                *await asyncio.gather(controller.store.lock(uuid), return_exceptions=True),
                *await asyncio.gather(controller.store.waiting(None), return_exceptions=True),
            ]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, roomy)
        assert [str(it).startswith("cannot write to") for it in outcomes] == [True, True]
        assert [status.uuid for status in await controller.store.waiting(None)] == [uuid]


async def test_the_dispatcher_is_told_of_damage_that_any_request_has_found(tmp_path):
    async with serve_controller(tmp_path) as controller:
        await controller.run(uuid := await controller.submit_one(), output=b"hello")
    with closing(sqlite3.connect(path := tmp_path / SQLITE_FILE)) as sql:
        [page] = sql.execute("SELECT rootpage FROM sqlite_master WHERE name = 'output'").fetchone()
    with path.open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(b"\xff" * 4096)

    async with serve_controller(tmp_path) as controller:
        status, _ = await controller.send("GET", f"/dispatch/v1/containers/{uuid}/output")
        assert status == 507
        with pytest.raises(ControllerUnavailable, match=r"malformed.*dispatch restore"):
            await controller.store.waiting(None)


async def test_pruning_needs_little_space_and_gives_it_back(tmp_path):
    clock, mebibyte = MovableClock(), b"x" * 2**20
    async with serve_controller(tmp_path, clock) as controller:
        for uuid in await controller.submit(*[TRUE] * 20):
            await controller.run(uuid, output=mebibyte * 3)
        clock.elapsed += 10
        kept = await controller.submit_one()
    assert (tmp_path / SQLITE_FILE).stat().st_size > 60 * 2**20

    async with serve_controller(tmp_path, clock) as controller:
        await prune(controller.store.database, retention=5)
        assert await controller.uuids() == [kept]
        assert (tmp_path / f"{SQLITE_FILE}-wal").stat().st_size < 20 * 2**20
        [counts] = (await controller.get("/dispatch/v1/batches"))["items"]
        assert counts["total"] == 1
    assert (tmp_path / SQLITE_FILE).stat().st_size < 2**20


async def test_one_that_has_lost_the_lock_writes_nothing_more(tmp_path, postgres):
    url = postgres.new_database()
    async with serve_controller(tmp_path / "first", database=url) as first:
        uuid = await first.submit_one()
        with pytest.raises(InUse):
            async with serve_controller(tmp_path / "second", database=url):
                pass

        postgres.query("SELECT pg_terminate_backend(pid, 10000) FROM pg_locks WHERE objid = 10006")
        async with serve_controller(tmp_path / "second", database=url) as second:
            assert (await first.try_submit(TRUE))[0] == 503
            await second.store.lock(uuid)
        assert (await first.try_submit(TRUE))[0] == 503
        assert await first.uuids() == [uuid]
    copies = {path.read_text() for path in tmp_path.glob("*/credentials.json")}
    assert len(copies) == 1

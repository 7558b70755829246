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

from dispatch.controller.database import StorageError, open_database
from dispatch.controller.store import DATABASE
from dispatch.model.clock import Clock
from tests.support.controller import TRUE, Served, serve_controller
from tests.support.waiting import eventually

TESTS = Path(__file__).parents[1]


@asynccontextmanager
async def controller_process(directory):
    command = sys.executable, "-m", "tests.controller.serve", directory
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


async def test_acknowledged_submissions_survive_kill_9_and_none_is_kept_in_part(tmp_path):
    acknowledged = []

    async def keep_submitting(controller):
        with suppress(aiohttp.ClientError):
            while True:
                acknowledged.extend(await controller.submit(TRUE, TRUE, TRUE))

    async with controller_process(tmp_path) as (process, controller):
        users = asyncio.gather(*(keep_submitting(controller) for _ in range(8)))
        await eventually(lambda: len(acknowledged) > 100)
        process.kill()
        await users

    async with serve_controller(tmp_path) as controller:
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
        assert f"cannot write to {tmp_path / DATABASE}" in answer[1]["errors"][0]
        assert await controller.uuids() == acknowledged != []

        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, roomy)
        acknowledged += await controller.submit(large)
    async with serve_controller(tmp_path) as controller:
        assert await controller.uuids() == acknowledged


async def test_writes_share_a_commit_and_one_that_fails_is_undone_alone(tmp_path):
    commits = itertools.count()

    def count(tx):
        tx.sql.execute("UPDATE counters SET submitted = submitted + 1")

    def count_and_fail(tx):
        count(tx)
        raise KeyError

    async with open_database(tmp_path / "db", "zzzzz", Clock(), lambda *_: next(commits)) as db:
        writes = map(db.write, [count, count_and_fail, count])
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        kept = await db.read(lambda sql: sql.execute("SELECT submitted FROM counters").fetchone())
        sync = await db.write(lambda tx: tx.sql.execute("PRAGMA synchronous").fetchone())
    assert [type(outcome) for outcome in outcomes] == [type(None), KeyError, type(None)]
    assert (kept[0], sync[0], next(commits)) == (2, 2, 2)


async def test_only_its_owner_can_read_the_files(controller, tmp_path):
    await controller.submit_one()
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 3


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
    make(path := tmp_path / DATABASE)
    before = path.read_bytes()
    with pytest.raises(StorageError, match=words):
        async with serve_controller(tmp_path):
            pass
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


async def test_a_database_of_version_1_opens_whole_and_goes_on(tmp_path):
    shutil.copy(TESTS / "data/controller-v1.db", tmp_path / DATABASE)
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
        assert [status.uuid for status in await controller.store.held("")] == [running]

        await controller.store.lock(queued)
        job = await controller.store.job(queued)
        assert (job.environment, job.mounts, job.time_limit) == ({"K": "V"}, (("/a", "/b"),), 60)
        assert await controller.submit_one() > queued

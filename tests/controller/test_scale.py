"""Work is counted in SQLite's steps or PostgreSQL's rows, which do not vary with the load."""

import asyncio
import sqlite3

import psycopg
import pytest

from dispatch.model.controller import Charge, Usage
from tests.support.controller import TRUE, serve_controller
from tests.support.waiting import eventually


async def one_life(controller, batch):
    uuid, _ = await controller.submit(
        TRUE | {"name": "first"}, TRUE | {"after": "first"}, params={"batch": batch}
    )
    attempt = await controller.start(uuid, b"output")
    await controller.store.held("")
    await controller.store.waiting(None)
    charges = [Charge(attempt, "vm-1", 1, 1)]
    await controller.store.record_usage([Usage("vm-1", "big", 1, 100, 0, charges)])
    ended = await controller.end(attempt, exit_code=1)
    await controller.store.changes(str(ended.revision - 1))
    await controller.record(uuid)
    await controller.get(f"/dispatch/v1/containers/{uuid}/output")
    await controller.get("/dispatch/v1/batches")
    await controller.post("retry", batch=batch)
    await controller.post("cancel", uuids=[uuid])


async def add_blocked(controller, count):
    """Half of them wait for one that runs, and half have been cancelled."""
    await controller.start(running := await controller.submit_one())
    array = TRUE | {"array": f"1-{count // 2}", "after": running}
    await controller.submit(array, array | {"batch": "old"})
    await controller.post("cancel", batch="old")


async def test_a_containers_life_costs_the_same_however_long_the_history(tmp_path, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting_connect(*args, **options):
        connection = connect(*args, **options)
        connection.set_progress_handler(lambda: steps.append(1), 10)
        return connection

    async def steps_of_one_life(batch):
        before = len(steps)
        await one_life(controller, batch)
        return len(steps) - before

    monkeypatch.setattr(sqlite3, "connect", counting_connect)
    async with serve_controller(tmp_path) as controller:
        await steps_of_one_life("a")
        at_first = await steps_of_one_life("b")
        history = await controller.submit(*[TRUE] * 1000)
        await asyncio.gather(*(controller.run(uuid, output=b"x", vm=uuid) for uuid in history))
        await add_blocked(controller, 2000)
        assert 0 < await steps_of_one_life("c") < at_first * 1.3


@pytest.mark.parametrize("analyzed", [False, True])
async def test_in_postgresql_it_reads_few_rows_of_a_long_history(tmp_path, postgres, analyzed):
    url = postgres.new_database()

    async def rows_read():
        """A session reports its counts as it ends."""
        others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'dispatch'"
        await eventually(lambda: not sql.execute(others).fetchall())
        counts = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables"
        return sql.execute(counts).fetchone()[0]

    with psycopg.connect(url, autocommit=True) as sql:
        async with serve_controller(tmp_path, database=url) as controller:
            sql.execute("ALTER TABLE containers SET (autovacuum_enabled = false)")
            await add_blocked(controller, 10_000)
        if analyzed:
            sql.execute("ANALYZE")
        before = await rows_read()
        async with serve_controller(tmp_path, database=url) as controller:
            await one_life(controller, "new")
        assert 0 < await rows_read() - before < 1000

"""Work is counted in steps of SQLite's virtual machine, which do not vary with the load."""

import asyncio
import sqlite3

from dispatch.model.controller import Charge, Usage
from tests.support.controller import TRUE, serve_controller


async def test_a_containers_life_costs_the_same_however_long_the_history(tmp_path, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting_connect(*args, **options):
        connection = connect(*args, **options)
        connection.set_progress_handler(lambda: steps.append(1), 10)
        return connection

    async def steps_of_one_life():
        before = len(steps)
        uuid = await controller.submit_one(batch=f"from step {before}")
        attempt = await controller.start(uuid, b"output")
        await controller.store.held("")
        await controller.store.waiting(None)
        charges = [Charge(attempt, "vm-1", 1, 1)]
        await controller.store.record_usage([Usage("vm-1", "big", 1, before, 0, charges)])
        ended = await controller.end(attempt, exit_code=1)
        await controller.store.changes(str(ended.revision - 1))
        await controller.record(uuid)
        await controller.get(f"/dispatch/v1/containers/{uuid}/output")
        await controller.get("/dispatch/v1/batches", batch=f"from step {before}")
        await controller.post("retry", batch=f"from step {before}")
        await controller.post("cancel", uuids=[uuid])
        return len(steps) - before

    monkeypatch.setattr(sqlite3, "connect", counting_connect)
    async with serve_controller(tmp_path) as controller:
        await steps_of_one_life()
        at_first = await steps_of_one_life()
        history = await controller.submit(*[TRUE] * 1000)
        await asyncio.gather(*(controller.run(uuid, output=b"x", vm=uuid) for uuid in history))
        assert 0 < await steps_of_one_life() < at_first * 1.3

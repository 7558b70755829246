"""What the controller keeps and learns of attempts' use."""

import pytest

from dispatch.model.container import Cause, Ending, State
from dispatch.model.controller import Charge, Progress, Usage
from dispatch.model.sizing import Profile, Size
from dispatch.model.use import Use
from tests.support.controller import TRUE

GIB = 2**30
ALIGN = TRUE | {"name": "align-1", "vcpus": 4, "ram": "8GiB"}
USE = Use(GIB, 9.5, 7, run_seconds=10)
TEAMS = {"Teams": {"lab": {}, "other": {}}}


async def succeed(controller, uuid, use=USE):
    attempt = await controller.start(uuid)
    charge = Charge(attempt, "vm-1", 3.6, 10, use)
    return await controller.store.report(Progress(attempt, charge, ending=Ending(Cause.EXIT, 0)))


async def test_use_shows_while_it_runs(controller):
    uuid = await controller.submit_one()
    charge = Charge(await controller.start(uuid), "vm-1", 3.6, 10, USE)

    await controller.store.record_usage([Usage("vm-1", "small", 3.6, 70, 60, [charge])])

    (attempt,) = (await controller.record(uuid))["attempts"]
    assert attempt.items() >= (USE._asdict() | {"vcpus": 1, "ram": 256 << 20}).items()


async def test_runs_too_brief_to_time_are_learned_from(controller):
    for uuid in await controller.submit(ALIGN, ALIGN, ALIGN):
        await succeed(controller, uuid, Use(GIB, 0.004, 0, run_seconds=0.0))

    (item,) = (await controller.get("/dispatch/v1/sizes"))["items"]
    assert (item["containers"], item["suggested"]) == (3, {"vcpus": 0.1, "ram": 2 * GIB})


async def test_what_is_learned_is_stored_and_reported_to_its_own_team(open_controller):
    async with open_controller(Dispatch=TEAMS) as controller:
        lab, other = await controller.token("lab"), await controller.token("other")
        batched = ALIGN | {"batch": "b"}
        for uuid in await controller.submit(TRUE, ALIGN, batched, batched, token=lab):
            receipt = await succeed(controller, uuid)

    async with open_controller(Dispatch=TEAMS) as controller:
        learned = await controller.store.learned_sizes()
        (item,) = (await controller.get("/dispatch/v1/sizes", lab, batch="b"))["items"]
        assert await controller.get("/dispatch/v1/sizes", other) == {"items": []}

    size = Size(1000, 2 * GIB, "its kind needed 0.95 vCPUs and 1GiB in 3 runs")
    assert learned == dict([receipt.learned]) == {Profile("lab", "align-", 4000, 8 * GIB): size}
    assert (item["asked"], item["used"], item["suggested"]) == (
        {"vcpus": 4, "ram": 8 * GIB},
        {"vcpus": 0.95, "ram": GIB},
        {"vcpus": 1, "ram": 2 * GIB},
    )
    assert (item["containers"], item["cost"], item["saving"]) == pytest.approx((2, 0.02, 0.015))


async def test_each_setback_of_size_costs_no_retry(controller):
    (uuid,) = await controller.submit(ALIGN | {"max_ram": "12GiB"})

    async def fail(size, cause):
        attempt = await controller.start(uuid)
        await controller.store.report(Progress(attempt, size=size))
        await controller.end(attempt, 137, cause)
        (status,) = await controller.store.statuses([uuid])
        return status.state, status.next_ram // GIB

    assert await fail(Size(500, GIB, "learned"), Cause.EXIT) == (State.QUEUED, 8)
    assert await fail(Size(4000, 8 * GIB), Cause.OUT_OF_MEMORY) == (State.QUEUED, 12)
    assert await fail(Size(4000, 12 * GIB), Cause.OUT_OF_MEMORY) == (State.COMPLETE, 12)
    first = (await controller.record(uuid))["attempts"][0]
    assert (first["vcpus"], first["ram"], first["size_reason"]) == (0.5, GIB, "learned")


async def test_max_ram_below_ram_is_refused(controller):
    status, reply = await controller.try_submit(ALIGN | {"max_ram": "1GiB"})

    assert (status, reply["errors"]) == (400, ["line 1: max_ram: expected at least its ram, 8GiB"])

import random
from datetime import timedelta

import pytest

from dispatch.model.controller import Charge, Usage
from tests.support.controller import TRUE, MovableClock
from tests.support.waiting import eventually

PRICE = 3.6  # a tenth of a cent a second
DAY = 24 * 3600


async def meter(controller, seconds, boot=10, price=PRICE, charges=(), vm="vm-1", kind="big"):
    await controller.store.record_usage([Usage(vm, kind, price, seconds, boot, charges)])


def parts(cost):
    return cost["total"], cost["containers"], cost["boot"], cost["idle"]


def assert_adds_up(cost):
    def units(*amounts):
        assert min(amounts, default=0) >= 0
        return sum(round(amount * 10**9) for amount in amounts)

    for each in cost, *cost["by_type"].values():
        assert units(each["total"]) == units(*parts(each)[1:])
    assert units(cost["total"]) == units(*(each["total"] for each in cost["by_type"].values()))
    assert units(cost["containers"]) == units(*cost["by_batch"].values())


async def test_every_second_goes_to_a_container_to_boot_or_to_idle(controller):
    a, b = await controller.submit(TRUE | {"batch": "a"}, TRUE | {"batch": "b"})
    await controller.run(a, seconds=30)
    running = await controller.start(b)
    await meter(controller, 100, charges=[Charge(running, "vm-1", PRICE / 2, 40)])
    await meter(controller, 5, boot=5, vm="vm-2", kind="small")

    cost = await controller.cost()
    assert parts(cost) == (0.105, 0.05, 0.015, 0.04)
    assert cost["by_batch"] == {"a": 0.03, "b": 0.02}
    assert parts(cost["by_type"]["small"]) == (0.005, 0, 0.005, 0)
    assert parts(await controller.cost(batch="b")) == (0.02, 0.02, 0, 0)


async def test_the_bill_goes_on_across_a_restart_and_a_change_of_price(open_controller):
    async with open_controller() as controller:
        await meter(controller, 100)
    async with open_controller() as controller:
        await meter(controller, 90, boot=None)
        for _ in range(2):
            await meter(controller, 150, boot=None, price=2 * PRICE)
        assert parts(await controller.cost()) == (0.2, 0, 0.01, 0.19)


async def test_a_result_has_its_cost_before_the_next_usage_comes(controller):
    await meter(controller, 10)
    await controller.run(uuid := await controller.submit_one(), seconds=4)
    assert (await controller.record(uuid))["cost"] == 0.004
    assert parts(await controller.cost()) == (0.014, 0.004, 0.01, 0)


async def test_a_vm_whose_clock_runs_fast_cannot_raise_the_bill(controller):
    await controller.run(uuid := await controller.submit_one(), seconds=10**6)
    await meter(controller, 100)
    assert parts(await controller.cost()) == (0.1, 0.09, 0.01, 0)
    assert (await controller.record(uuid))["cost"] == 0.09


async def test_a_charge_that_was_overtaken_by_the_ending_takes_nothing_back(controller):
    attempt = await controller.start(await controller.submit_one())
    await controller.end(attempt, seconds=30)
    await meter(controller, 100, charges=[Charge(attempt, "vm-1", PRICE, 25)])
    assert (await controller.cost())["containers"] == 0.03


@pytest.mark.parametrize("seed", range(3))
async def test_the_parts_add_up_whatever_is_reported_and_after_pruning(open_controller, seed):
    chance, clock = random.Random(seed), MovableClock()
    async with open_controller(clock, Dispatch={"Retention": "1s"}) as controller:
        uuids = await controller.submit(*(TRUE | {"batch": batch} for batch in "aabbcc"))
        attempts = {await controller.start(uuid): chance.choice("xyz") for uuid in uuids}
        for _ in range(30):
            attempt, vm = chance.choice(list(attempts.items()))
            charge = Charge(attempt, vm, chance.random(), chance.uniform(0, 900))
            seconds, boot = chance.uniform(0, 999), chance.choice([None, chance.uniform(0, 99)])
            await meter(controller, seconds, boot, chance.random(), [charge], vm, f"type-{vm}")
            assert_adds_up(await controller.cost())
        for attempt, vm in attempts.items():
            await controller.end(attempt, seconds=chance.uniform(0, 99), vm=vm)
        assert_adds_up(before := await controller.cost())

        async def all_pruned():
            return not await controller.uuids()

        clock.elapsed += 2 * DAY
        await eventually(all_pruned)
        await controller.submit_one()  # a write waits its turn behind the pruning of instances
        assert await controller.cost() == before


async def test_only_results_older_than_retention_go_whatever_the_date_does(open_controller):
    clock, sections = MovableClock(), {"Dispatch": {"Retention": "24h"}}
    async with open_controller(clock, **sections) as controller:
        old, fresh, queued = await controller.submit(TRUE, TRUE, TRUE)
        await controller.run(old, output=b"old")
        clock.elapsed += 2 * DAY
        attempt = await controller.start(fresh)
        clock.date_error = timedelta(days=-730)
        await controller.end(attempt, seconds=5)

    clock.date_error = timedelta(days=730)
    async with open_controller(clock, **sections) as controller:

        async def old_is_pruned():
            return old not in await controller.uuids()

        await eventually(old_is_pruned)
        assert await controller.uuids() == [fresh, queued]
        [attempt] = (await controller.record(fresh))["attempts"]
        assert attempt["seconds"] == 5
        assert attempt["started_at"] <= attempt["finished_at"]
        assert await controller.submit_one() > queued

"""Spot VMs: notices, falling back to on demand, and today's prices."""

import pytest

from dispatch.model.cloud import CloudError, NoCapacity
from dispatch.model.container import State
from dispatch.service.spot_prices import run_at_spot_prices
from tests.support.settings import make_settings
from tests.support.world import World, story

SIZE = {"VCPUs": 2, "RAM": "8GB"}
MENU = {
    "spot": SIZE | {"Price": 0.03, "Preemptible": True},
    "regular": SIZE | {"Price": 0.1},
}


@story
async def test_a_replacement_boots_while_the_container_checkpoints():
    world = World(MENU, dispatch={"Policy": "pack"})
    world.submit("a", preemptible=True, seconds_to_stop=110)
    await world.running("a")
    doomed, noticed_at = world.machine_of("a"), world.clock.now()

    doomed.give_spot_notice()
    await world.until(lambda: len(world.starts) == 2)

    _, replacement = world.bought
    assert replacement.ordered_at == noticed_at
    assert world.starts[1][1].started_at == world.starts[0][1].ended_at == noticed_at + 110
    await world.until(lambda: doomed.destroyed_at, within=5)
    assert world.state("a") is State.RUNNING


@story
async def test_a_vm_under_notice_takes_no_work_and_is_not_replaced_if_empty():
    world = World(MENU)
    world.submit("a", 1, preemptible=True)
    await world.until(lambda: world.state("a") is State.COMPLETE)

    world.bought[0].give_spot_notice()

    await world.drained(within=5)
    assert len(world.bought) == 1


@pytest.mark.parametrize("policy", ["pack", "arvados"])
@story
async def test_with_fallback_it_goes_on_demand_once_it_has_been_reclaimed_twice(policy):
    world = World(MENU, dispatch={"Policy": policy})
    world.submit("a", preemptible=True, spot_fallback=True, seconds_to_stop=20)
    for starts in (1, 2):
        await world.until(lambda: len(world.starts) == starts)  # noqa: B023
        await world.wait(2000)  # so that the type is not set aside
        world.machine_of("a").give_spot_notice()
    await world.until(lambda: len(world.starts) == 3)

    assert [it.type.name for it in world.bought] == ["spot", "spot", "regular"]


@pytest.mark.parametrize("policy", ["pack", "arvados"])
@story
async def test_with_fallback_on_demand_is_bought_only_while_there_is_no_spot(policy):
    world = World(MENU | {"spot": MENU["spot"] | {"Price": 0.1}}, dispatch={"Policy": policy})
    create = world.cloud.create

    async def no_spot(order):
        if order.type.preemptible:
            raise NoCapacity("none left")
        return await create(order)

    world.cloud.create = no_spot
    world.submit("falls back", vcpus=2, preemptible=True, spot_fallback=True)
    world.submit("waits", vcpus=2, preemptible=True)
    await world.running("falls back", within=70)
    assert world.state("waits") is State.QUEUED

    world.cloud.create = create
    await world.running("waits")
    world.submit("later", vcpus=2, preemptible=True, spot_fallback=True)
    await world.running("later")
    assert [it.type.name for it in world.bought] == ["regular", "spot", "spot"]


@story
async def test_fallback_needs_no_spot_type():
    world = World({"regular": MENU["regular"]})
    world.submit("a", preemptible=True, spot_fallback=True)

    await world.running("a")


@story
async def test_the_cheapest_at_todays_prices_is_bought_and_the_cap_counts_its_bid():
    types = {name: SIZE | {"Price": 0.1, "Preemptible": True} for name in ("x", "y")}
    world = World(types, dispatch={"MaxPricePerHour": 0.25}, start=False)
    answers = [{"x": 0.05, "y": 0.02}, CloudError("down"), {"x": 0.01, "y": 0.02}]

    async def spot_prices(types):
        answer = answers.pop(0) if answers[1:] else answers[0]
        if isinstance(answer, CloudError):
            raise answer
        return answer

    world.cloud.spot_prices = spot_prices
    world.submit("a", vcpus=2, preemptible=True)
    world.run = lambda: run_at_spot_prices(world.dispatcher)
    world.start()
    await world.wait(25 * 3600)
    for uuid in "bc":
        world.submit(uuid, vcpus=2, preemptible=True)
    await world.wait(600)

    bought = [(it.type.name, it.type.price, it.type.bid) for it in world.bought]
    assert bought == [("y", 0.02, 0.1), ("x", 0.01, 0.1)]
    assert "MaxPricePerHour" in world.why("c")


def test_new_prices_do_not_read_secrets_again(tmp_path):
    (tmp_path / "key").write_text("first")
    settings = make_settings(
        InstanceTypes=MENU, Dispatch={"Secrets": {"K": f"file://{tmp_path}/key"}}
    )
    assert (settings.secrets["K"], settings.instance_types["spot"].price) == ("first", 0.03)
    (tmp_path / "key").unlink()

    repriced = settings.with_spot_prices({"spot": 0.02, "regular": 0.02})

    assert repriced.secrets["K"] == "first"
    assert [it.price for it in repriced.instance_types.values()] == [0.02, 0.1]

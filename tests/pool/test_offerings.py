"""What is bought when a quota refuses a type, or its VMs prove useless."""

from dataclasses import replace

import pytest

from dispatch.model.cloud import DiskQuotaExceeded, FamilyQuotaExceeded, Power, VcpuQuotaExceeded
from dispatch.model.container import Cause, Ending, State
from tests.support.world import MENU, World, story

GIB = 2**30
NEW_ACCOUNT_MENU = {
    "small": {"ProviderType": "m.s", "VCPUs": 2, "RAM": "8GB", "AddedScratch": "50GiB", "Price": 1},
    "big": {"ProviderType": "m.b", "VCPUs": 16, "RAM": "64GB", "AddedScratch": "1TiB", "Price": 4},
}


def set_quota(world, error, most, units=lambda it: it.vcpus):
    """Returns the types that the cloud has refused."""
    create, refused = world.cloud.create, []

    async def within_quota(order):
        used = sum(units(machine.type) for machine in world.cloud.machines.values())
        if units(order.type) and used + units(order.type) > most:
            refused.append(order.type.name)
            raise error("over the limit")
        return await create(order)

    world.cloud.create = within_quota
    return refused


def break_new_vms(world, why):
    make = world.cloud.make_machine
    world.cloud.make_machine = lambda *args: replace(make(*args), broken=why)


@pytest.mark.parametrize("policy", ["arvados", "pack"])
@story
async def test_an_image_with_no_engine_backs_off_as_failed_boots_do(policy):
    world = World(dispatch={"Policy": policy})
    break_new_vms(world, "docker is not installed")
    for number in range(10):
        world.submit(f"c{number}", 5, vcpus=2)

    await world.wait(3600)

    assert len(world.bought) < 40
    assert "docker is not installed" in world.why("c9")
    assert set(world.pool.stats.boot_outcomes) == {"failure"}
    del world.cloud.make_machine
    await world.drained()


@pytest.mark.parametrize(
    ("error", "most", "units"),
    [
        (FamilyQuotaExceeded, 5, lambda it: it.vcpus),
        (VcpuQuotaExceeded, 4, lambda it: it.vcpus),
        (DiskQuotaExceeded, 250 * GIB, lambda it: 10 * GIB + it.added_scratch),
    ],
)
@story
async def test_a_quota_that_refuses_a_large_type_leaves_the_smaller_ones(error, most, units):
    world = World(NEW_ACCOUNT_MENU, {"Policy": "pack"})
    refused = set_quota(world, error, most, units)
    world.submit("needs big", vcpus=16, priority=900)
    for number in range(100):
        world.submit(f"c{number}", 10)

    await world.until(lambda: world.state("c99") is State.COMPLETE, within=400)

    assert refused[0] == "big"
    assert "quota has no room for big: " in world.why("needs big")
    assert "over the limit" in world.why("needs big")


@story
async def test_small_vms_make_way_for_one_that_needs_all_the_quota_that_they_have_held():
    menu = {
        "medium": {"VCPUs": 4, "RAM": "16GB", "Price": 1},
        "large": {"VCPUs": 8, "RAM": "32GB", "Price": 4},
    }
    world = World(menu, MaxInstances=2)
    set_quota(world, VcpuQuotaExceeded, 8)
    for number in range(600):
        world.submit(f"c{number}", 40 + number % 7, vcpus=2)
    await world.wait(100)

    world.submit("whole", vcpus=8, priority=900)

    await world.running("whole", within=500)


@pytest.mark.parametrize("policy", ["arvados", "pack"])
@story
async def test_a_spot_quota_of_nothing_pauses_only_spot(policy):
    spot = {"spot": MENU["small"] | {"ProviderType": "small", "Preemptible": True}}
    world = World(MENU | spot, {"Policy": policy})
    set_quota(world, FamilyQuotaExceeded, 0, lambda it: it.vcpus * it.preemptible)
    world.submit("spot", preemptible=True, priority=900)
    for name in "abcde":
        world.submit(name)

    await world.running(*"abcde", within=65)

    assert "quota has no room for spot" in world.why("spot")


@story
async def test_a_broken_image_costs_no_more_for_a_long_menu():
    menu = {f"t{n}": {"VCPUs": 2, "RAM": "8GB", "Price": 1 + n / 100} for n in range(12)}
    world = World(menu)
    break_new_vms(world, "docker is not installed")
    world.submit("a", 5, vcpus=2)
    await world.wait(3 * 3600)
    bought = len(world.bought)

    await world.wait(3600)

    assert len(world.bought) - bought <= 24
    await world.until(lambda: "docker is not installed" in world.why("a"))


@story
async def test_vms_that_boot_and_then_fail_every_start_are_bought_ever_more_slowly():
    world = World({"small": MENU["small"]}, sections={"Containers": {"MaxDispatchAttempts": 1000}})
    for number in range(10):
        world.submit(f"c{number}", ending=Ending(Cause.START_FAILED, detail="no runc"), vcpus=2)

    await world.wait(3600)

    assert len(world.bought) < 25


@story
async def test_the_cloud_s_reason_for_ending_a_launch_is_passed_on():
    world = World({"small": MENU["small"]})
    world.submit("a")
    await world.wait(5)

    vm = world.bought[0].vm
    world.bought[0].vm = replace(vm, power=Power.TERMINATED, state_reason="invalid KMS key")

    await world.until(lambda: "the cloud has terminated it (invalid KMS key)" in world.why("a"))

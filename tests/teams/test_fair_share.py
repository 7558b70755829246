from collections import Counter

import pytest

from tests.support.world import MENU, World, story

policies = pytest.mark.parametrize("policy", ["arvados", "pack"])


def world_of(policy, most, types=None, **shares):
    teams = {name: {"Share": share} for name, share in ({"a": 1, "b": 1} | shares).items()}
    types = types or {"small": MENU["small"]}
    return World(types, {"Policy": policy, "Teams": teams}, MaxInstances=most)


def sweep(world, team, count, seconds=60, **more):
    uuids = [f"{team}-{len(world.programs) + number}" for number in range(count)]
    for uuid in uuids:
        world.submit(uuid, seconds, team=team, **more)
    return uuids


def order(world):
    return [task.launch.attempt.uuid for _, task in world.starts]


async def first_starts(world, count):
    await world.until(lambda: len(world.starts) >= count, within=10**5)
    return Counter(uuid[0] for uuid in order(world)[:count])


@policies
@story
async def test_a_second_team_goes_next_whatever_the_first_ones_priority(policy):
    world = world_of(policy, 2)
    sweep(world, "a", 100, priority=10**9)
    await first_starts(world, 4)
    late = sweep(world, "b", 2, priority=1)

    await first_starts(world, 8)
    assert set(late) <= set(order(world)[4:8])


@policies
@pytest.mark.parametrize("most", [1, 4])
@story
async def test_teams_get_the_pool_in_proportion_to_their_shares(policy, most):
    world = world_of(policy, most, a=3)
    sweep(world, "b", 100, vcpus=2)
    sweep(world, "a", 100, vcpus=2)

    assert (await first_starts(world, 80))["a"] == pytest.approx(60, abs=3)


@policies
@story
async def test_it_is_cost_that_is_shared_and_not_the_number_of_containers(policy):
    world = world_of(policy, 1)
    sweep(world, "a", 100, 240, vcpus=2)
    sweep(world, "b", 100, 60, vcpus=2)

    assert (await first_starts(world, 50))["a"] == pytest.approx(10, abs=2)


@policies
@story
async def test_priority_orders_a_teams_own_containers(policy):
    world = world_of(policy, 1)
    low, high = (sweep(world, "a", 2, vcpus=2, priority=it) for it in (1, 2))
    sweep(world, "b", 4, vcpus=2)
    await world.drained()

    assert [uuid for uuid in order(world) if uuid[0] == "a"] == high + low


@policies
@story
async def test_a_sweep_does_not_buy_up_the_pool_before_a_team_that_needs_another_type(policy):
    world = world_of(policy, 4, MENU)
    sweep(world, "a", 200, 10**6)
    await world.running(*sweep(world, "b", 1, 10**6, vcpus=8), within=600)


@policies
@story
async def test_teams_take_turns_on_instances_that_cost_nothing(policy):
    world = world_of(policy, 1, {"free": MENU["small"] | {"Price": 0}})
    sweep(world, "a", 20, vcpus=2)
    sweep(world, "b", 20, vcpus=2)

    assert (await first_starts(world, 10))["a"] == 5

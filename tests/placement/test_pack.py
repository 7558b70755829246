"""What is particular to Policy: pack, in virtual time."""

from math import ceil
from pathlib import Path

import pytest

from dispatch.config.load import load_settings
from dispatch.model.container import Container, State
from dispatch.model.resources import Request, Resources
from dispatch.placement.capacity import Shape
from dispatch.placement.fleet import Availability, Fleet
from dispatch.placement.history import MAX_KINDS, History
from dispatch.placement.pending import MAX_EXACT_GROUPS, Pending, PendingQueue
from dispatch.placement.planner import ENOUGH_TO_PACK
from dispatch.sim.cloud import BOOT_SECONDS
from dispatch.sim.machine import Program
from tests.support.planning import Table
from tests.support.world import FOREVER, GB, MENU, World, story

SMALL = {"small": MENU["small"]}


def packing(types=SMALL, patience="0s", **cloud_vms):
    return World(types, {"Policy": "pack", "Patience": patience}, **cloud_vms)


def submit(world, kind, seconds, count=1, vcpus=2, priority=500):
    uuids = [f"{kind}{len(world.programs) + number}" for number in range(count)]
    for uuid in uuids:
        world.programs[uuid] = Program(seconds)
        world.controller.submit(Container(uuid, Request(vcpus * 1000, GB), kind=kind), priority)
    return uuids


async def learn(world, kind, seconds):
    """Leaves one VM, which is busy with one more of the kind that will never end."""
    (uuid,) = submit(world, kind, seconds)
    await world.until(lambda: world.state(uuid) is State.COMPLETE)
    (endless,) = submit(world, kind, FOREVER)
    await world.running(endless)


def start_of(world, uuid):
    return world.starts_of(uuid)[0][1].started_at


@story
async def test_with_nothing_learned_it_buys_for_everyone_at_once():
    world = packing()
    submit(world, "new", 5, count=6)

    await world.wait(0.1)

    assert len(world.bought) == 6


@story
async def test_a_backlog_buys_the_type_that_is_cheapest_for_each_container():
    world = packing(MENU | {"large": MENU["large"] | {"Price": 0.2}})
    uuids = submit(world, "job", FOREVER, count=9)

    await world.running(*uuids, within=61)

    assert [vm.type.name for vm in world.bought] == ["large", "large", "small"]


@pytest.mark.parametrize(("vcpus", "gib"), [(1, 2), (1, 4), (1, 8), (2, 8), (2, 16), (4, 16)])
def test_the_room_that_it_has_bought_is_not_refused_in_the_next_pass(vcpus, gib):
    table = Table("pack", MENU)
    table.use(load_settings([Path(__file__).parents[2] / "examples/aws-menu.yml"]))
    for number in range(20):
        table.wait(str(number), vcpus, ram=gib * 2**30)
        table.fleet = Fleet()
        table.decide()
        for name in table.bought:
            table.instance(name, Availability.COMING)

        table.decide()

        assert not table.bought


def test_a_backlog_that_is_bought_for_in_parts_gets_no_more_instances_than_it_fills():
    table = Table("pack", {"large": {"VCPUs": 128, "RAM": "512GB", "Price": 1}})
    for number in range(3 * ENOUGH_TO_PACK):
        table.wait(str(number), priority=1 + number % 7)

    table.decide()

    assert len(table.bought) == ceil(3 * ENOUGH_TO_PACK / 128)


@story
async def test_when_few_instances_may_be_bought_they_are_large_enough():
    world = packing(MENU, MaxInstances=3)
    uuids = submit(world, "a", FOREVER, count=6) + submit(world, "b", FOREVER, count=12, vcpus=1)

    await world.running(*uuids, within=61)

    assert [vm.type.name for vm in world.bought] == ["large"] * 3


@story
async def test_a_small_container_joins_a_large_one_but_does_not_keep_its_idle_vm():
    world = packing(MENU, TimeoutIdle="10m")
    (big,) = submit(world, "big", 300, vcpus=6)
    await world.running(big)
    (beside,) = submit(world, "brief", 200, vcpus=1)
    await world.running(beside, within=1)
    await world.wait(310)

    (alone,) = submit(world, "long", FOREVER, vcpus=1)
    await world.running(alone)

    assert world.machine_of(alone).type.name == "small"


@pytest.mark.parametrize(("count", "kind"), [(5, "small"), (8, "large")])
@story
async def test_small_containers_take_an_idle_large_vm_only_if_they_nearly_fill_it(count, kind):
    world = packing(MENU, TimeoutIdle="10m")
    submit(world, "big", 1000, vcpus=8)
    await world.wait(1100)

    uuids = submit(world, "long", FOREVER, count=count, vcpus=1)

    await world.running(*uuids)
    assert {world.machine_of(uuid).type.name for uuid in uuids} == {kind}


@pytest.mark.parametrize("boot", [60, 180])
@story
async def test_it_waits_for_expected_room_but_not_for_long_if_that_was_wrong(boot):
    world = packing(TimeoutIdle="5m")
    world.cloud.boot_seconds = boot
    await learn(world, "step", boot / 6)
    await world.wait(boot / 12)
    (held,), since = submit(world, "step", 1), world.clock.now()

    await world.wait(1)
    assert "for room that is about to be freed" in world.why(held)
    await world.running(held)

    assert boot < start_of(world, held) - since < 2 * boot


@story
async def test_where_boots_are_instant_nothing_is_held_back():
    world = packing()
    world.cloud.boot_seconds = 0.3
    await learn(world, "step", 10)

    await world.running(*submit(world, "step", 10, count=5), within=1)


@story
async def test_patience_runs_many_in_turn_on_few_vms():
    world = packing(patience="5m")
    uuids = submit(world, "job", 20, count=40)

    await world.drained()

    assert len(world.bought) < len(uuids) / 2
    assert max(start_of(world, uuid) for uuid in uuids) <= 300 + 120


@story
async def test_short_work_goes_first_but_not_before_a_higher_priority_or_for_ever():
    world = packing(MaxInstances=1, TimeoutIdle="1h")
    submit(world, "long", 30), submit(world, "short", 2)
    await world.wait(200)
    (long,), since = submit(world, "long", 30), world.clock.now()
    shorts = submit(world, "short", 2, count=100)
    (urgent,) = submit(world, "long", 20, priority=900)

    await world.running(long)

    assert start_of(world, urgent) == since
    assert start_of(world, long) == since + BOOT_SECONDS
    assert {world.state(uuid) for uuid in shorts} == {State.COMPLETE, State.QUEUED}


@story
async def test_runs_of_several_boots_go_by_age_whichever_is_shorter():
    world = packing(MaxInstances=1, TimeoutIdle="1h")
    submit(world, "longer", 900), submit(world, "long", 600)
    await world.wait(2000)
    submit(world, "blocker", 5)
    await world.wait(1)

    (older,), (younger,) = submit(world, "longer", 900), submit(world, "long", 600)

    await world.running(younger)
    assert start_of(world, older) < start_of(world, younger)


@story
async def test_spares_are_kept_for_bursts_that_recur_and_go_soon_after_the_last():
    world = packing()
    for _ in range(12):
        uuids, since = submit(world, "burst", 45, count=20), world.clock.now()
        await world.wait(130)
    await world.drained()

    assert start_of(world, uuids[0]) == since  # TimeoutIdle alone would have left no VM
    last_end = max(task.ended_at for _, task in world.starts)
    assert max(vm.destroyed_at for vm in world.bought) <= last_end + 5 * 60


@pytest.mark.parametrize(("timeout", "kept"), [("5s", 5), ("60s", 15), ("10m", 540)])
@story
async def test_a_lone_vm_is_kept_for_a_moment_or_for_timeout_idle_less_a_boot(timeout, kept):
    world = packing(TimeoutIdle=timeout)
    submit(world, "job", 1000)

    await world.drained()

    assert world.bought[0].destroyed_at == pytest.approx(1060 + kept)


def test_kinds_without_number_cost_neither_groups_nor_memory():
    pending, history, shape = PendingQueue(), History(), Shape(Resources(1000))
    names = [str(number) for number in range(MAX_KINDS + 1)]
    for serial, name in enumerate(names):
        pending.put(Pending(0, serial, name, 0, shape, kind=name))
        history.record_run(name, 5)
    assert len(pending.groups) == MAX_EXACT_GROUPS + 1
    for name in names:
        pending.remove(name)

    assert not pending.groups
    assert (history.knows(names[0]), history.knows(names[-1])) == (False, True)


@pytest.mark.parametrize("patience", ["0s", "2m"])
@story
async def test_a_stream_of_short_containers_does_not_starve_a_large_one_of_their_priority(patience):
    world = packing(MENU, patience, MaxInstances=1)
    submit(world, "short", 7, count=8, vcpus=1)
    await world.wait(61)
    (whole,) = submit(world, "whole", 1000, vcpus=8)

    while world.state(whole) is State.QUEUED:
        submit(world, "short", 7, count=2, vcpus=1)
        await world.wait(2)
        assert world.clock.now() < 61 + world.settings.dispatch.patience + 2 * BOOT_SECONDS + 15

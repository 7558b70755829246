"""Services on the real dispatcher, in virtual time."""

from itertools import pairwise

import pytest

from dispatch.controller.services.rules import is_listed
from dispatch.model.cloud import NoCapacity
from dispatch.model.container import Cause, Ending, State
from dispatch.model.host import Health
from dispatch.model.resources import Port
from dispatch.pool.instance import IdleBehavior
from tests.support.services import ServiceWorld
from tests.support.world import story

TYPES = {
    "small": {"VCPUs": 2, "RAM": "8GB", "Price": 0.1},
    "huge": {"VCPUs": 32, "RAM": "128GB", "Price": 1.6},
}
HTTP = [Port(80)]
CRASH = {"ready": None, "lasts": 1, "ending": Ending(Cause.EXIT, 3)}


async def running(types=TYPES, cloud_vms=None, **fields):
    world = ServiceWorld(types, {"Policy": "pack"}, **cloud_vms or {})
    await world.deploy(**{"replicas": 3} | fields)
    await world.settled()
    world.history.clear()
    return world


def listed(world):
    replicas = world.services.services["web"].replicas
    return {it.uuid for it in replicas if is_listed(it, world.services.observe(it))}


def versions(world):
    return sorted(uuid.split("-")[1] for uuid in world.working())


def fewest(world):
    return min(working for working, _ in world.history)


@pytest.mark.parametrize("mishap", ["exits", "is unhealthy", "loses its VM", "is cancelled"])
@story
async def test_a_replica_is_replaced_when_it(mishap):
    world = await running()
    uuid, (machine, task) = next(iter(world.working().items()))

    {
        "exits": lambda: machine.end(task, Ending(Cause.EXIT, 0)),
        "is unhealthy": lambda: machine.set_health(task, Health.FAILED),
        "loses its VM": lambda: world.cloud.terminate(machine.vm.id),
        "is cancelled": lambda: world.cancel(uuid),
    }[mishap]()
    await world.until(lambda: uuid not in listed(world), within=150)
    await world.settled()
    await world.until(lambda: world.state(uuid).final)

    assert len(world.working()) == 3 and set(world.working()) == listed(world)
    assert len(world.hosts()) >= 2


@story
async def test_a_replica_on_a_silent_vm_has_a_successor_long_before_timeout_probe():
    world = await running(ports=HTTP)
    uuid, (machine, _) = next(iter(world.working().items()))

    machine.reachable = False

    await world.until(lambda: uuid not in listed(world) and len(listed(world)) == 3, within=240)


@story
async def test_nothing_changes_while_no_vm_can_be_reached():
    world = await running(ports=HTTP)
    before = listed(world)

    for machine in world.cloud.machines.values():
        machine.reachable = False
    await world.wait(500)

    assert listed(world) == before and len(world.controller.records) == 3


@story
async def test_a_crash_loop_slows_down_to_one_start_in_five_minutes():
    world = await running(replicas=1, lasts=20)
    await world.wait(1700)

    gaps = [b.accepted_at - a.ended_at for (_, a), (_, b) in pairwise(world.starts)]

    assert gaps[0] < 5 and 32 <= gaps[5] < 40 and 300 <= gaps[-1] < 400


@pytest.mark.parametrize(("surge", "unavailable"), [(1, 0), (0, 1), (2, 1), (5, 0)])
@pytest.mark.parametrize("ports", [[], HTTP])
@story
async def test_a_deploy_keeps_within_its_bounds_through_restarts(surge, unavailable, ports):
    fields = {"replicas": 4, "max_surge": surge, "max_unavailable": unavailable, "ports": ports}
    world = await running(**fields)

    await world.deploy(output=b"new", **fields)
    for _ in range(8):
        await world.wait(9)
        await world.restart()
    await world.settled()

    assert versions(world) == ["v2"] * 4 and len(world.controller.records) == 8
    assert fewest(world) == 4 - unavailable
    assert max(run for _, run in world.history) <= 4 + surge
    assert len(world.hosts()) >= 2


@story
async def test_a_replica_leaves_the_list_well_before_it_gets_term():
    world = await running(replicas=1, deregistration_delay=20)
    [old] = listed(world)

    await world.services.undeploy("", "web")
    await world.until(lambda: not listed(world))
    await world.wait(19)

    assert old in world.working()
    await world.drained()
    assert not world.store.stored


@pytest.mark.parametrize(
    ("broken", "starts", "reason"),
    [
        (CRASH, 3, "3 starts failed; last, a replica ended (exit code 3)"),
        ({"ready": None}, 1, "a replica was not ready in 5m"),
        ({"vcpus": 64}, 3, "unsatisfiable"),
    ],
)
@story
async def test_a_version_that_never_becomes_ready_is_undone(broken, starts, reason):
    world = await running()
    before = listed(world)

    await world.deploy(replicas=3, **broken)
    await world.settled()

    assert reason in world.service().undone.reason
    assert len(world.controller.records) == 3 + starts
    assert listed(world) == set(world.tasks()) == before


@story
async def test_a_version_that_fails_half_way_is_rolled_back():
    world = await running(replicas=6)

    await world.deploy(replicas=6, lasts=15, ending=Ending(Cause.EXIT, 1))
    await world.until(lambda: world.service().undone)
    await world.settled()

    assert versions(world) == ["v1"] * 6


@story
async def test_a_leaving_replica_is_listed_again_if_its_successor_fails():
    world = await running(replicas=1, deregistration_delay=30)
    before = listed(world)

    await world.deploy(lasts=10, deregistration_delay=30)
    await world.until(lambda: world.service().undone)

    assert listed(world) == before and fewest(world) == 1


@story
async def test_a_deploy_that_has_no_room_says_why_and_is_undone_in_the_end():
    world = await running(ports=HTTP, cloud_vms={"MaxInstances": 3})

    await world.deploy(replicas=3, ports=HTTP, output=b"new")
    await world.settled()

    assert "port 80/tcp" in world.service().undone.reason
    assert "MaxInstances" in world.service().undone.reason and versions(world) == ["v1"] * 3


@story
async def test_a_first_version_that_is_partly_ready_is_kept():
    world = ServiceWorld(TYPES, MaxInstances=2)

    await world.deploy(replicas=3, ports=HTTP)
    await world.wait(1000)

    assert len(listed(world)) == 2 and not world.service().undone


@story
async def test_another_count_keeps_the_replicas_and_the_spread():
    world = await running(replicas=2, vcpus=0.25)
    first = listed(world)

    await world.deploy(replicas=6, vcpus=0.25)
    await world.settled()
    assert first < listed(world) and versions(world) == ["v1"] * 6

    await world.deploy(replicas=2, vcpus=0.25)
    await world.settled()
    assert len(world.working()) == len(world.hosts()) == 2


@story
async def test_a_deploy_finishes_around_replicas_that_take_an_hour_to_stop():
    world = await running(ports=HTTP, stop=3600)
    old = listed(world)

    await world.deploy(replicas=3, ports=HTTP)
    await world.settled(within=400)

    assert versions(world) == ["v2"] * 3
    assert {world.state(uuid) for uuid in old} == {State.RUNNING}


@story
async def test_a_drain_moves_replicas_without_a_gap():
    world = await running()
    machine, _ = next(iter(world.working().values()))

    world.set_behavior(machine.vm.id, IdleBehavior.DRAIN)
    await world.until(lambda: machine.destroyed_at, within=400)

    assert fewest(world) == 3


@pytest.mark.parametrize("boot", [60, 200])
@story
async def test_replicas_serve_through_a_spot_notice_and_leave_the_list_before_term(boot):
    world = await running(
        {"spot": TYPES["small"] | {"Preemptible": True}}, replicas=4, preemptible=True, ready=20
    )
    world.cloud.boot_seconds = boot
    doomed = world.bought[0]
    old = {attempt.uuid for attempt in doomed.tasks}
    assert len(old) == 2

    doomed.give_spot_notice()
    await world.until(lambda: not old & listed(world), within=100)

    assert old <= set(world.tasks())
    await world.settled()
    assert len(world.controller.records) == 6 and len(world.bought) == 3
    assert fewest(world) == (4 if boot == 60 else 2)


async def left_on_a_huge_vm(fields=None, **cloud_vms):
    world = ServiceWorld(TYPES, {"Policy": "pack"}, PollInterval="50s", **cloud_vms)
    world.submit("batch", 200, vcpus=30)
    await world.running("batch")
    await world.deploy(**fields or {})
    await world.settled()
    world.history.clear()
    assert world.hosts() == ["huge"]
    return world


@story
async def test_a_replica_moves_off_a_huge_vm_once_batch_work_has_left_and_then_stays():
    world = await left_on_a_huge_vm()
    await world.until(lambda: world.state("batch").final)
    assert len(world.starts) == 2 and world.lifecycle("batch").succeeded

    await world.wait(3600)

    assert [it.type.name for it in world.cloud.machines.values()] == ["small"]
    assert fewest(world) == 1 and len(world.starts) == 3


@story
async def test_a_replica_that_is_stopped_only_to_come_back_is_moved_ever_more_rarely():
    async def sold_out(order):
        raise NoCapacity("sold out")

    world = await left_on_a_huge_vm({"max_surge": 0, "max_unavailable": 1})
    world.cloud.create = sold_out
    await world.wait(3600)

    first, second, third = (task.accepted_at for _, task in world.starts[2:])
    assert second - first > 600 and third - second > 1200 and world.hosts() == ["huge"]


@story
async def test_no_move_begins_if_the_cheaper_vm_cannot_be_bought():
    world = await left_on_a_huge_vm(MaxInstances=1)
    await world.wait(3600)

    assert len(world.controller.records) == 2


@story
async def test_a_move_that_fails_is_tried_again_ever_more_rarely():
    world = await left_on_a_huge_vm()
    world.store.spoil()
    await world.wait(3600)

    first, second, third = (task.accepted_at for _, task in world.starts[2:])
    assert second - first > 600 and third - second > 1200 and fewest(world) == 1


@story
async def test_consolidation_leaves_two_vms():
    world = ServiceWorld({"small": TYPES["small"]}, {"Policy": "pack"}, PollInterval="50s")
    for number in range(4):
        world.submit(f"batch{number}", 300, vcpus=1.5)
    await world.running(*world.programs)
    await world.deploy(replicas=4, vcpus=0.25)
    await world.settled()
    assert len(world.hosts()) == 4
    world.history.clear()

    await world.wait(3600)

    assert len(world.cloud.machines) == len(world.hosts()) == 2
    assert fewest(world) == 4 and len(world.starts) <= 4 + 4 + 3

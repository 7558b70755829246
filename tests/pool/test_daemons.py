"""Daemons come first on every host, change a host at a time, and stop last."""

import pytest

from dispatch.model.container import State
from dispatch.sim.machine import DaemonProgram
from tests.support.world import GB, MENU, World, story

SMALL = {"small": MENU["small"]}


def logs(version, **more):
    return {"logs": {"Command": [version], "RAM": "1GB", **more}}


async def busy_world(hosts=3, **needs):
    world = World(SMALL, {"Daemons": logs("v1")})
    world.daemon_programs = {
        "v1": DaemonProgram(20, seconds_to_stop=10),
        "v2": DaemonProgram(20),
        "broken": DaemonProgram(20, is_broken=True),
    }
    for number in range(hosts):
        world.submit(f"c{number}", vcpus=2, **needs)
    await world.running(*world.programs)
    return world


def versions(world):
    return [machine.daemons["logs"].version for machine in world.cloud.machines.values()]


def record_unready(world):
    """The set of hosts whose daemon is not ready, after each change."""
    history = []

    def watch(event, machine, task):
        world.watch(event, machine, task)
        machines = world.cloud.machines.values()
        history.append({it.vm.id for it in machines if not it.daemons["logs"].ready})

    world.software.watch = watch
    return history


@story
async def test_no_start_is_even_sent_before_the_daemon_is_ready():
    world = await busy_world(hosts=20)

    assert {task.accepted_at for _, task in world.starts} == {80}


@story
async def test_a_daemon_s_room_is_set_aside():
    world = World(SMALL, {"Daemons": logs("v1", CPU=0.5)})
    world.submit("a")
    world.submit("b")
    world.submit("whole", vcpus=2)

    await world.running("a", "b")

    assert len(world.bought) == 2
    assert "only 1.5 vCPUs beside its daemons" in world.lifecycle("whole").ending.detail


@story
async def test_a_daemon_is_stopped_before_its_vm_goes_and_keeps_no_vm_alive():
    world = await busy_world(hosts=1)
    seen = []
    world.software.watch = lambda event, machine, _: seen.append((event, bool(machine.daemons)))
    cancelled = world.clock.now()

    world.cancel("c0")
    await world.drained()

    assert ("destroyed", False) in seen
    assert world.bought[0].destroyed_at == cancelled + 60 + 10


@story
async def test_a_daemon_that_never_becomes_ready_is_a_boot_failure():
    world = World(SMALL, {"Daemons": logs("broken")})
    world.daemon_programs["broken"] = DaemonProgram(is_broken=True)
    world.submit("a")

    await world.until(lambda: "daemon logs is not ready" in world.why("a"))

    assert not world.starts


@story
async def test_a_host_takes_no_work_while_its_daemon_is_down():
    world = World(SMALL, {"Daemons": logs("v1")})
    world.daemon_programs["v1"] = DaemonProgram(20)
    world.submit("a")
    await world.running("a")
    crashed = world.clock.now()

    world.bought[0].crash_daemon("logs")
    await world.wait(1)
    world.submit("b")
    await world.running("b")

    assert world.starts_of("b")[0][1].accepted_at == crashed + 20
    assert (world.state("a"), len(world.bought)) == (State.RUNNING, 1)


@pytest.mark.parametrize("restart", [False, True])
@story
async def test_a_new_version_reaches_every_host_one_at_a_time(restart):
    world = await busy_world()
    history = record_unready(world)

    await world.reconfigure(Daemons=logs("v2"))
    if restart:
        await world.wait(5)
        await world.kill()
        world.start()
    await world.wait(100)

    assert versions(world) == [world.settings.daemons[0].version] * 3
    assert max(map(len, history)) == 1
    assert len(world.bought) == len(world.starts) == 3
    assert all(task.ending is None for _, task in world.starts)


@story
async def test_a_broken_version_stops_at_the_first_host_and_new_hosts_get_the_old_one():
    world = await busy_world()
    old = world.settings.daemons[0].version
    history = record_unready(world)

    await world.reconfigure(Daemons=logs("broken"))
    await world.wait(600)
    assert len(set().union(*history)) == 1
    world.software.watch = world.watch
    world.submit("later", vcpus=2)
    await world.running("later")
    assert versions(world) == [old] * 4

    await world.reconfigure(Daemons=logs("v2"))
    await world.wait(600)
    assert versions(world) == [world.settings.daemons[0].version] * 4


@story
async def test_a_daemon_that_grew_gets_the_next_freed_room():
    world = World(SMALL, {"Daemons": logs("v1")}, MaxInstances=1)
    world.submit("stays", ram=3 * GB)
    world.submit("ends", 500, ram=3 * GB)
    world.submit("next", ram=3 * GB, priority=1)
    await world.running("stays", "ends")

    await world.reconfigure(Daemons=logs("v2", RAM="3GB"))
    await world.wait(400)
    assert world.bought[0].daemons["logs"].claim.ram == GB
    await world.wait(200)

    assert world.bought[0].daemons["logs"].claim.ram == 3 * GB
    assert world.state("next") is State.QUEUED


@story
async def test_a_daemon_that_is_taken_out_stops_and_frees_its_room():
    world = await busy_world(hosts=1)
    world.sections["Dispatch"]["Daemons"] = {}

    await world.reconfigure()
    await world.wait(30)

    (instance,) = world.pool.instances.values()
    assert not world.bought[0].daemons
    assert len(instance.claims) == 1


@story
async def test_going_back_from_a_broken_version_waits_for_room_like_any_other_growth():
    world = World(MENU, {"Daemons": logs("v1", CPU=0.5, InstanceTypes=["large"])})
    world.daemon_programs["broken"] = DaemonProgram(20, is_broken=True)
    world.submit("fills small", vcpus=2)
    world.submit("on large", vcpus=7)
    await world.running("fills small", "on large")
    world.sections["Dispatch"]["Daemons"] = {}

    await world.reconfigure(Daemons=logs("broken"))
    await world.wait(100)

    assert "logs" in world.pool.rollout.halted
    assert world.machine_of("fills small").daemons["logs"].claim.millicores == 0


@story
async def test_while_a_roll_out_is_halted_no_vm_is_bought_that_the_old_version_would_crowd():
    world = World(MENU, {"Daemons": logs("v1", CPU=0.5), "Policy": "pack"}, MaxInstances=20)
    world.daemon_programs["broken"] = DaemonProgram(20, is_broken=True)
    world.submit("first")
    await world.running("first")
    await world.reconfigure(Daemons=logs("broken", CPU=0))
    await world.until(lambda: world.pool.rollout.halted)

    world.submit("whole", vcpus=2)
    await world.wait(600)
    assert len(world.bought) == 1
    assert "the daemons in force leave too little" in world.why("whole")

    await world.reconfigure(Daemons=logs("v2", CPU=0))
    await world.running("whole")

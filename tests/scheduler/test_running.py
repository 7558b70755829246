"""Containers from the queue to their end, over the in-memory adapters."""

from dispatch.backends.native.backend import OUTPUT_LOST
from dispatch.model.container import Cause, Ending, State
from dispatch.model.controller import ControllerRefused, ControllerUnavailable
from dispatch.model.host import HostUnreachable
from dispatch.model.resources import GpuRequest, Port
from dispatch.sim.host import MemoryHost
from dispatch.sim.machine import Program
from tests.support.world import GB, MENU, World, story

GPU_TYPE = {"VCPUs": 8, "RAM": "32GB", "Price": 2, "GPU": {"Stack": "cuda", "DeviceCount": 2}}
ONE_GPU = GpuRequest("cuda", count=1)
LARGE = {"large": MENU["large"]}


@story
async def test_a_container_runs_once_and_its_vm_goes():
    world = World()
    world.submit("a", 30, output=b"x" * 200_000)

    await world.drained()

    ((machine, task),) = world.starts
    assert (machine.type.name, task.started_at, machine.destroyed_at) == ("small", 60, 150)
    assert world.lifecycle("a").exit_code == 0
    assert world.controller.records["a"].output == {1: b"x" * 200_000}
    usage = world.controller.usage[machine.vm.id]
    assert (usage.seconds, usage.boot_seconds) == (150, 60)
    assert world.controller.charges["a", 1].seconds == 30


@story
async def test_containers_that_are_starting_do_not_also_count_as_waiting():
    world = World({"four": {"VCPUs": 4, "RAM": "32GB", "Price": 1}})
    for number in range(48):
        world.submit(f"c{number}")

    await world.running(*world.programs)

    assert len(world.bought) == 12


@story
async def test_whoever_is_first_in_line_when_the_vm_is_ready_gets_it():
    world = World(MaxInstances=1)
    world.submit("early", vcpus=2)
    await world.wait(30)
    assert world.why("early") == "waiting for an instance of type small to become ready"
    world.submit("urgent", vcpus=2, priority=900)

    await world.running("urgent")

    assert world.lifecycle("early").lock_count == 0
    assert world.why("early") == "no instance has room, and the pool is at MaxInstances (1)"


@story
async def test_a_stopping_container_holds_its_own_room_and_no_more():
    world = World(LARGE, MaxInstances=1)
    world.submit("slow", ram=10 * GB, seconds_to_stop=7200)
    await world.running("slow")
    world.cancel("slow")
    await world.wait(1)
    assert world.dispatcher.scheduler.phase("slow") == "stopping"
    for name in "abc":
        world.submit(name, ram=10 * GB)

    await world.running("a", "b", within=1)
    await world.running("c", within=7300)

    assert world.starts_of("c")[0][1].started_at == world.starts_of("slow")[0][1].ended_at
    assert world.state("slow") is State.CANCELLED


@story
async def test_avoid_stopping_buys_rather_than_run_beside_one():
    world = World(LARGE)
    world.submit("slow", seconds_to_stop=7200)
    await world.running("slow")
    world.cancel("slow")
    await world.wait(1)
    world.submit("wary", avoid_stopping=True)

    await world.running("wary")

    assert world.machine_of("wary") is not world.machine_of("slow")


@story
async def test_a_restart_collects_what_ended_and_leaves_the_rest_its_claims():
    world = World({"gpu": GPU_TYPE}, MaxInstances=1)
    world.submit("stays", gpu=ONE_GPU, ports=frozenset({Port(80)}))
    world.submit("ends", 100, gpu=ONE_GPU, ports=frozenset({Port(81)}), output=b"done")
    await world.running("stays", "ends")
    await world.kill()
    await world.wait(500)
    world.submit("clashes", gpu=ONE_GPU, ports=frozenset({Port(80)}), priority=100)
    world.submit("next", gpu=ONE_GPU, ports=frozenset({Port(81)}))

    world.start()
    await world.running("next")

    claims = {task.launch.attempt.uuid: task.launch.claim for _, task in world.starts}
    assert claims["next"].gpus == claims["ends"].gpus != claims["stays"].gpus
    assert len(world.starts) == 3
    assert world.controller.records["ends"].output == {1: b"done"}
    assert (world.state("stays"), world.state("clashes")) == (State.RUNNING, State.QUEUED)


@story
async def test_a_stream_of_small_containers_does_not_starve_a_large_one():
    world = World(LARGE, MaxInstances=2)
    for number in range(600):
        world.submit(f"small{number}", 20 + number % 7)
    await world.wait(100)
    world.submit("whole", 10, vcpus=8, priority=900)

    await world.running("whole", within=30)

    other = next(vm for vm in world.bought if vm is not world.machine_of("whole"))
    assert sum(task.ending is None for task in other.tasks.values()) == 8


@story
async def test_a_small_vm_is_emptied_to_free_quota_for_a_large_container():
    world = World(MaxInstances=2)
    for number in range(600):
        world.submit(f"small{number}", 20 + number % 7)
    await world.wait(100)
    world.submit("whole", 10, vcpus=8, priority=900)

    await world.running("whole", within=100)

    assert [machine.type.name for machine in world.bought] == ["small", "small", "large"]
    assert all(task.ending is None or task.ending.exit_code == 0 for _, task in world.starts)


@story
async def test_a_lost_vm_s_container_runs_again():
    world = World()
    world.submit("a", 500)
    await world.running("a")

    world.cloud.terminate(world.machine_of("a").vm.id)
    await world.drained()

    assert (len(world.starts), world.lifecycle("a").exit_code) == (2, 0)


@story
async def test_a_vm_lost_while_the_dispatcher_was_down():
    world = World()
    world.submit("a", 500)
    await world.running("a")
    await world.kill()
    world.cloud.terminate(world.machine_of("a").vm.id)

    world.start()
    await world.drained()

    assert (len(world.starts), world.lifecycle("a").losses) == (2, 1)


@story
async def test_a_vm_that_fails_every_start_drains_and_its_containers_run_elsewhere():
    world = World()
    failure = Program(0, Ending(Cause.START_FAILED, detail="the engine is down"))
    world.software.program = lambda vm, _: failure if vm is world.bought[0] else Program(5)
    for name in "ab":
        world.submit(name)

    await world.drained()

    assert [world.lifecycle(name).exit_code for name in "ab"] == [0, 0]
    assert world.bought[0].destroyed_at < 70


@story
async def test_a_bad_image_drains_no_vm_and_buys_no_second():
    world = World(MaxInstances=1)
    for number in range(10):
        world.submit(f"bad{number}", ending=Ending(Cause.BAD_IMAGE))
    world.submit("good", 5)

    await world.drained()

    assert (len(world.bought), world.lifecycle("good").exit_code) == (1, 0)


@story
async def test_a_cancel_waits_for_an_unreachable_vm_which_is_then_used_again():
    world = World(MaxInstances=1)
    world.submit("a", vcpus=2)
    await world.running("a")
    machine = world.machine_of("a")
    machine.reachable = False
    world.cancel("a")
    world.submit("b", vcpus=2)
    await world.wait(400)
    assert world.state("a") is State.RUNNING

    machine.reachable = True
    await world.running("b", within=30)

    assert (world.state("a"), world.machine_of("b")) == (State.CANCELLED, machine)


@story
async def test_a_start_that_was_lost_is_sent_again_as_the_same_attempt(monkeypatch):
    world, start, losses = World(), MemoryHost.start, [HostUnreachable("cut")]

    async def lossy(host, launch):
        if losses:
            raise losses.pop()
        await start(host, launch)

    monkeypatch.setattr(MemoryHost, "start", lossy)
    world.submit("a", 5)

    await world.drained()

    assert (len(world.starts), world.lifecycle("a").lock_count) == (1, 1)


@story
async def test_a_lock_whose_reply_is_lost_is_read_and_not_sent_again():
    world = World()
    lock = world.controller.lock

    async def unanswered(uuid):
        await lock(uuid)
        raise ControllerUnavailable("no answer")

    world.controller.lock = unanswered
    world.submit("a", 5)

    await world.drained()

    assert (world.lifecycle("a").exit_code, world.lifecycle("a").lock_count) == (0, 1)


@story
async def test_little_is_bought_while_locks_fail():
    world, tries = World(), []

    async def refuse(uuid):
        tries.append(uuid)
        raise ControllerRefused("403")

    world.controller.lock = refuse
    world.submit("first")
    await world.wait(70)
    for number in range(100):
        world.submit(f"c{number}", vcpus=2)
    await world.wait(1800)

    assert len(world.bought) <= 4  # a trial now and then, for a backlog that wants a hundred
    assert len(tries) < 100
    assert "cannot be locked: 403" in world.why("c99")


@story
async def test_nothing_is_bought_while_the_queue_cannot_be_read():
    world = World()

    async def down(after):
        raise ControllerUnavailable("502")

    world.controller.held = down
    world.submit("a")
    await world.wait(600)
    assert not world.bought
    assert "the queue cannot be read" in world.why("a")

    del world.controller.held
    await world.running("a")


@story
async def test_an_earlier_run_s_lock_waits_for_every_unprobed_instance():
    world = World(TimeoutProbe="1h")
    world.submit("there")
    await world.running("there")
    await world.kill()
    world.submit("locked", 5)
    await world.controller.lock("locked")
    world.bought[0].reachable = False

    world.start()
    await world.wait(1800)
    assert (world.state("there"), world.state("locked")) == (State.RUNNING, State.LOCKED)
    assert world.bought[0].destroyed_at is None

    world.bought[0].reachable = True
    await world.until(lambda: world.state("locked") is State.COMPLETE)
    assert len(world.starts_of("there")) == 1


@story
async def test_a_result_says_so_if_its_vm_was_lost_before_its_output_was_read():
    world = World()
    world.submit("earlier", 5)
    await world.running("earlier")
    (instance,) = world.pool.instances.values()

    async def unanswered(attempt, offset):
        raise HostUnreachable("no answer")

    instance.host.output = unanswered
    world.submit("a", 10, output=b"the answer")
    await world.wait(30)
    world.cloud.terminate(instance.id)
    await world.drained()

    assert len(world.starts_of("a")) == 1
    assert world.lifecycle("a").ending == Ending(Cause.EXIT, 0, OUTPUT_LOST)


@story
async def test_a_container_that_ended_by_itself_is_never_shown_as_stopping():
    world = World()
    world.submit("a", 30)
    await world.running("a")

    async def down(progress):
        raise ControllerUnavailable("503")

    world.controller.report = down
    await world.wait(60)

    assert world.starts[0][1].ending
    assert world.dispatcher.scheduler.phase("a") == "running"

"""What the simulation has found, each as a short story."""

import asyncio

from dispatch.model.container import State
from dispatch.model.controller import ControllerUnavailable
from dispatch.model.host import HostUnreachable
from dispatch.placement.fleet import Availability
from dispatch.pool.events import Killed, StopWanted
from dispatch.pool.instance import IdleBehavior
from dispatch.sim.machine import DaemonProgram
from tests.faults.diary import later
from tests.faults.machines import NEVER, CrunchRunHost, RunnerMachine
from tests.support.arvados_world import ArvadosWorld
from tests.support.planning import Table
from tests.support.world import MENU, World, story

LARGE = {"large": MENU["large"]}
GREEDY_DAEMON = {"logs": {"Command": ["logs"], "CPU": 1}}


def lands_late(monkeypatch, owner, name, error, seconds):
    """The next such call gets no answer, and takes effect after `seconds`."""
    real = getattr(owner, name)

    async def unanswered(*args):
        monkeypatch.setattr(owner, name, real)
        later(seconds, asyncio.create_task, quietly(real(*args)))
        raise error("no answer")

    async def quietly(call):
        await asyncio.gather(call, return_exceptions=True)

    monkeypatch.setattr(owner, name, unanswered)


def slowed(call, seconds):
    async def slow(*args):
        await asyncio.sleep(seconds)
        return await call(*args)

    return slow


@story
async def test_a_vm_with_a_process_that_will_not_die_goes_once_its_last_result_is_collected():
    world = World(LARGE)
    world.cloud.make_machine = RunnerMachine
    world.submit("stuck", seconds_to_stop=NEVER)
    world.submit("last", 100)
    await world.running("stuck", "last")
    host = world.pool.instances[0].host
    host.collect = slowed(host.collect, 1)

    world.cancel("stuck")

    await world.drained()
    assert world.state("last") is State.COMPLETE


@story
async def test_nothing_is_sent_to_a_vm_whose_daemon_died_while_the_lock_was_under_way():
    world = World(LARGE, {"Daemons": {"logs": {"Command": ["logs"]}}}, TimeoutIdle="10m")
    lock = world.controller.lock

    async def slow_lock(uuid):
        world.controller.lock = lock
        world.daemon_programs["logs"] = DaemonProgram(seconds_to_ready=30)
        world.bought[0].crash_daemon("logs")
        await asyncio.sleep(1)
        return await lock(uuid)

    world.controller.lock = slow_lock
    world.submit("a")

    await world.running("a")

    ((_, task),) = world.starts
    assert task.accepted_at == task.started_at == 90


@story
async def test_an_unlock_that_lands_late_does_not_undo_the_next_lock(monkeypatch):
    world = World(LARGE, start=False)
    world.submit("a")
    await world.controller.lock("a")
    world.controller.report = slowed(world.controller.report, 30)  # so that it stays Locked
    for call in ("unlock", "report"):  # whichever gives the lock back
        lands_late(monkeypatch, world.controller, call, ControllerUnavailable, 70)

    world.start()

    await world.wait(400)

    assert [task.ending for _, task in world.starts] == [None]


@story
async def test_crunch_runs_container_stays_locked_while_its_start_may_yet_land(monkeypatch):
    world = ArvadosWorld()
    lands_late(monkeypatch, CrunchRunHost, "start", HostUnreachable, 100)
    world.submit("a")
    await world.until(lambda: world.state("a") is State.LOCKED)

    world.controller.set_priority("a", 0)

    await world.wait(95)
    assert world.state("a") is State.LOCKED
    await world.until(lambda: world.state("a") is not State.LOCKED and not world.pool.runs)
    assert not world.bought[0].live_tasks


@story
async def test_a_stop_that_lands_late_does_not_kill_crunch_runs_next_attempt(monkeypatch):
    world = ArvadosWorld(TimeoutIdle="10m")
    world.submit("a")
    await world.until(lambda: world.state("a") is State.LOCKED)
    lands_late(monkeypatch, CrunchRunHost, "stop", HostUnreachable, 110)

    (run,) = world.pool.runs["a"]
    world.pool.handle(run.instance, StopWanted(run, "an operator says so"))

    await world.wait(1000)
    assert world.state("a") is State.RUNNING


@story
async def test_one_listing_does_not_show_that_a_dying_vm_has_stopped_running_its_container():
    world = World(LARGE)
    world.cloud.listing_lag = 60
    world.submit("a")
    await world.running("a")
    machine, listing = world.machine_of("a"), world.cloud.list

    async def destroy_slowly(name):
        later(40, world.cloud.terminate, name)

    async def list_without_it():
        return [vm for vm in await listing() if vm.id != machine.vm.id]

    world.cloud.destroy, world.cloud.list, machine.reachable = (
        destroy_slowly,
        list_without_it,
        False,
    )
    world.pool.handle(world.pool.find(machine.vm.id), Killed("an operator says so"))

    await world.until(lambda: world.state("a") is State.QUEUED)
    assert machine.destroyed_at


@story
async def test_a_listings_lag_counts_from_its_answer_since_it_may_have_been_made_that_late():
    world = World(LARGE)
    world.cloud.listing_lag = 60
    world.submit("a")
    await world.running("a")
    await world.kill()
    listing, hidden_until = world.cloud.list, world.clock.now() + 30 + 59

    async def lagging():
        return await listing() if world.clock.now() >= hidden_until else []

    async def slow_at_first():
        world.cloud.list = lagging
        return await slowed(lagging, 30)()

    world.cloud.list = slow_at_first
    world.start()

    await world.wait(300)
    assert (world.state("a"), world.lifecycle("a").lock_count) == (State.RUNNING, 1)


@story
async def test_the_time_for_which_no_vm_answered_is_not_held_against_one_that_was_on_hold():
    world = World(LARGE)
    for name in "ab":
        world.submit(name, vcpus=8)
    await world.running("a", "b")
    held = world.pool.find(world.machine_of("a").vm.id)
    world.set_behavior(held.id, IdleBehavior.HOLD, "an operator says so")
    for machine in world.bought:
        machine.reachable = False
    await world.wait(3600)
    world.machine_of("b").reachable = True
    await world.wait(30)

    world.set_behavior(held.id, IdleBehavior.RUN, "an operator says so")

    await world.wait(60)
    assert world.machine_of("a").destroyed_at is None


@story
async def test_a_new_daemon_does_not_take_the_room_of_a_container_that_is_not_described_yet():
    world = ArvadosWorld()
    world.submit("whole", vcpus=8)
    await world.running("whole")
    await world.kill()
    await world.reconfigure(Daemons=GREEDY_DAEMON)
    world.controller.describe = slowed(world.controller.describe, 5)

    world.start()

    await world.wait(600)
    assert world.state("whole") is State.RUNNING
    assert not world.machine_of("whole").daemons


def test_nothing_is_bought_for_a_shape_whose_room_a_new_daemon_has_taken():
    table = Table("pack", LARGE)
    table.wait("whole", vcpus=8)
    table.configure(LARGE, Daemons=GREEDY_DAEMON)

    table.decide()

    assert not table.plan.actions


@story
async def test_a_container_that_was_deleted_does_not_hold_up_the_locks_of_others():
    world = ArvadosWorld(PollInterval="10m", MaxRunningContainersPerInstance=1, MaxInstances=1)
    world.submit("deleted")
    world.submit("next")
    await world.until(lambda: world.bought)

    world.controller.delete("deleted")

    await world.until(lambda: world.state("next") is State.LOCKED)
    assert world.clock.now() <= world.bought[0].booted_at + 0.5
    assert "deleted" not in world.dispatcher.mirror.entries


@story
async def test_a_probe_that_is_slow_to_show_a_stop_does_not_get_the_vm_destroyed():
    world = World(LARGE, TimeoutTERM="1m")
    world.submit("a", seconds_to_stop=600)
    await world.running("a")
    host = world.pool.instances[0].host
    host.probe = slowed(host.probe, 100)

    world.cancel("a")

    await world.wait(500)
    assert world.bought[0].destroyed_at is None
    assert world.pool.instances[0].idle_behavior is IdleBehavior.RUN


def test_an_order_that_a_reservation_left_room_for_is_not_cancelled_for_it():
    types = {
        "small": {"VCPUs": 2, "RAM": "8GB", "Price": 0.1},
        "medium": {"VCPUs": 4, "RAM": "16GB", "Price": 0.3},
        "large": {"VCPUs": 8, "RAM": "32GB", "Price": 0.35},
    }
    table = Table("arvados", types)
    table.use(table.settings.with_dispatch(max_price_per_hour=0.5))
    table.instance("medium", busy=4)
    table.wait("blocked", vcpus=8, priority=9)
    table.wait("little")
    table.decide()
    assert table.bought == ["small"]

    key = table.instance("small", Availability.COMING)
    table.fleet.put(table.fleet.views[key]._replace(unsent=True, idle_since=-60.0))
    table.decide()

    assert not table.plan.actions


def test_an_order_is_not_cancelled_in_the_moment_that_it_was_placed():
    table = Table("pack", LARGE)
    order = table.fleet.views[table.instance("large", Availability.COMING)]._replace(unsent=True)

    table.fleet.put(order._replace(idle_since=0.0))
    table.decide()
    assert (table.retired, table.plan.review_at) == ([], 1)

    table.fleet.put(order._replace(idle_since=-1.0))
    table.decide()
    assert table.retired == [order.key]


@story
async def test_virtual_time_reaches_a_timer_that_is_due_within_the_loops_resolution():
    loop, seen = asyncio.get_running_loop(), []
    loop.call_at(1e-9, lambda: seen.append(loop.time()))

    await asyncio.sleep(0)
    await asyncio.sleep(0)

    assert seen == [1e-9]


@story
async def test_a_daemon_that_is_removed_while_it_is_being_sent_keeps_its_room_until_it_has_gone():
    world = World(LARGE, {"Daemons": GREEDY_DAEMON})
    world.submit("a")
    await world.wait(10)
    instance = world.pool.instances[0]
    instance.host.run_daemon = slowed(instance.host.run_daemon, 60)
    await world.wait(60)

    world.pool.configure([])

    await world.wait(10)
    assert "logs" in instance.claims
    await world.wait(100)
    assert "logs" not in instance.claims and not world.bought[0].daemons

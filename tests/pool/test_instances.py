"""Instances in a cloud that lags, runs out, refuses and loses them."""

from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from dispatch.cloud.orders import Tagging
from dispatch.model.cloud import (
    BadCredentials,
    BadRequest,
    CloudError,
    FamilyQuotaExceeded,
    NoCapacity,
    Power,
    QuotaExceeded,
    RateLimited,
)
from dispatch.model.container import State
from dispatch.pool.instance import IdleBehavior
from tests.support.world import MENU, World, story

SIMILAR = {
    name: {"ProviderType": name, "VCPUs": 1, "RAM": "8GB", "Price": price}
    for name, price in {"a1": 0.10, "a2": 0.11, "b1": 0.12}.items()
}


def refuse_creates(world, error, when=lambda order: True):
    """Returns the times of the refusals."""
    create, refusals = world.cloud.create, []

    async def refusing(order):
        if when(order):
            refusals.append(world.clock.now())
            raise error
        return await create(order)

    world.cloud.create = refusing
    return refusals


def fail_always(world, *operations):
    async def fail(*_):
        raise CloudError("no route to host")

    for operation in operations:
        setattr(world.cloud, operation, fail)


async def plant(world, set_id="ours", **tags):
    """A VM that was there before the dispatcher."""
    order = Tagging(world.settings, set_id).order(
        world.settings.instance_types["small"], "", world.rng
    )
    vm = await world.cloud.create(replace(order, tags={**order.tags, **tags}))
    return world.cloud.machines[vm.id]


@story
async def test_a_vm_that_listings_omit_and_then_show_with_no_address_is_simply_booting():
    world = World(SyncInterval="5s")
    create, listing = world.cloud.create, world.cloud.list
    world.cloud.listing_lag = 30

    async def without_address(order):
        return replace(await create(order), address="")

    async def lagging():
        now = world.clock.now()
        vms = [] if now < 30 else await listing()
        return [replace(vm, address="") if now < 90 else vm for vm in vms]

    world.cloud.create, world.cloud.list = without_address, lagging
    world.submit("a", 5)

    await world.drained()

    assert len(world.bought) == 1
    assert world.pool.stats.boot_outcomes == {"success": 1}


@pytest.mark.parametrize("landed", [True, False])
@story
async def test_an_unanswered_create_makes_one_vm(landed):
    world = World()
    create, losses = world.cloud.create, [CloudError("timed out")]

    async def lossy(order):
        vm = await create(order) if landed or not losses else None
        if losses:
            raise losses.pop()
        return vm

    world.cloud.create = lossy
    world.submit("a", 5)

    await world.drained(within=200)

    assert len(world.bought) == 1


@story
async def test_a_failed_listing_takes_no_vm_for_gone():
    world = World()
    world.submit("a")
    await world.running("a")

    fail_always(world, "list")
    await world.wait(3600)

    assert (world.state("a"), len(world.pool.instances)) == (State.RUNNING, 1)


@story
async def test_a_vm_that_answers_is_kept_though_listings_omit_it():
    world = World()
    world.submit("a")
    await world.running("a")

    world.cloud.set_id = "nobody's"
    await world.wait(3600)

    assert (len(world.starts), len(world.cloud.machines)) == (1, 1)


@story
async def test_a_stopped_vm_is_deleted_and_its_container_runs_again():
    world = World()
    world.submit("a", 500)
    await world.running("a")
    machine = world.machine_of("a")

    machine.vm = replace(machine.vm, power=Power.OFF)
    machine.lose_processes("preempted")
    await world.drained()

    assert (world.lifecycle("a").losses, world.lifecycle("a").exit_code) == (1, 0)


@story
async def test_work_on_a_stopped_vm_does_not_wait_out_the_listing_lag():
    world = World()
    world.cloud.listing_lag = 600
    world.submit("a")
    await world.running("a")
    machine = world.machine_of("a")

    machine.vm = replace(machine.vm, power=Power.OFF)

    await world.until(lambda: len(world.starts_of("a")) == 2, within=300)


@pytest.mark.parametrize(("vms", "cloud_is_down"), [(1, True), (3, True), (3, False)])
@story
async def test_when_our_own_network_is_down_every_vm_keeps_its_work(vms, cloud_is_down):
    world = World()
    for number in range(vms):
        world.submit(f"c{number}", vcpus=2)
    await world.running(*world.programs)
    for machine in world.bought:
        machine.reachable = False
    if cloud_is_down:
        fail_always(world, "list", "destroy")
    await world.wait(7200)

    vars(world.cloud).pop("list", None)
    vars(world.cloud).pop("destroy", None)
    for machine in world.bought:
        machine.reachable = True
    await world.wait(3600)

    assert len(world.starts) == len(world.cloud.machines) == vms


@story
async def test_a_vm_that_alone_is_unreachable_goes_after_timeout_probe():
    world = World()
    for name in "abc":
        world.submit(name, vcpus=2)
    await world.running(*"abc")
    machine, since = world.machine_of("a"), world.clock.now()

    machine.reachable = False
    await world.until(lambda: len(world.starts_of("a")) == 2)

    assert 600 <= machine.destroyed_at - since < 620


async def seldom_probed_pool():
    """Each of its VMs is probed less often than TimeoutProbe, as 10,000 are by default."""
    world = World({"small": MENU["small"]}, MaxProbesPerSecond=1, TimeoutProbe="15s")
    for number in range(40):
        world.submit(f"c{number}", vcpus=2)
        await world.wait(1.37)
    await world.running(*(f"c{number}" for number in range(40)))
    return world


@pytest.mark.parametrize("seconds", [100, 125, 150])
@story
async def test_no_vm_that_answers_again_after_an_outage_is_destroyed_unprobed(seconds):
    world = await seldom_probed_pool()
    for machine in world.bought:
        machine.reachable = False
    await world.wait(seconds)
    survivors = list(world.cloud.machines.values())

    for machine in survivors:
        machine.reachable = True
    await world.wait(300)

    assert len(survivors) >= 20 and all(it.destroyed_at is None for it in survivors)


@story
async def test_one_failed_probe_is_retried_soon_however_large_the_pool():
    world = await seldom_probed_pool()
    machine, instance = world.machine_of("c0"), world.pool.runs["c0"][0].instance
    machine.reachable = False
    await world.until(lambda: instance.failing_since)

    machine.reachable = True

    await world.until(lambda: instance.failing_since is None, within=3)


@story
async def test_an_outage_of_every_vm_brings_no_storm_of_probes():
    world = await seldom_probed_pool()
    before = world.pool.stats.failed_probes.count

    for machine in world.bought:
        machine.reachable = False
    await world.wait(120)

    assert 40 <= world.pool.stats.failed_probes.count - before <= 2 * 120


@story
async def test_a_vm_that_answers_before_it_could_be_destroyed_keeps_its_work():
    world = World()
    world.submit("a")
    await world.running("a")
    fail_always(world, "destroy")
    world.bought[0].reachable = False
    await world.wait(900)

    world.bought[0].reachable = True
    await world.wait(30)
    del world.cloud.destroy
    await world.wait(900)

    assert (len(world.starts), world.bought[0].destroyed_at) == (1, None)


@story
async def test_a_new_vm_at_an_old_address_inherits_nothing():
    world = World()
    create = world.cloud.create

    async def same_address(order):
        machine = world.cloud.machines[(await create(order)).id]
        machine.vm = replace(machine.vm, address="127.0.0.9")
        return machine.vm

    world.cloud.create = same_address
    world.submit("a", vcpus=2)
    await world.running("a")
    (old,) = world.pool.instances.values()

    world.cloud.terminate(old.id)
    await world.until(lambda: len(world.starts) == 2)

    (new,) = world.pool.instances.values()
    assert new.host is not old.host
    assert new.secret != old.secret
    assert len(new.claims) == 1


@story
async def test_a_vm_with_no_type_drains_and_one_that_will_not_go_delays_nothing():
    world = World(start=False)
    untyped, stubborn = await plant(world, ArvadosInstanceType=""), await plant(world)
    destroy, tries = world.cloud.destroy, []

    async def refusing(vm_id):
        if vm_id == stubborn.vm.id:
            tries.append(world.clock.now())
            raise CloudError("protected")
        await destroy(vm_id)

    world.cloud.destroy = refusing
    world.start()
    await world.wait(600)
    world.submit("a", 5)
    await world.wait(3000)

    assert untyped.destroyed_at < 70
    assert world.state("a") is State.COMPLETE
    assert 5 < len(tries) < 30
    assert list(world.cloud.machines) == [stubborn.vm.id]


@story
async def test_another_set_s_vms_are_counted_and_never_touched():
    world = World(start=False)
    stranger = await plant(world, "theirs")

    with capture_logs() as logs:
        world.start()
        await world.wait(3600)

    assert [entry["Count"] for entry in logs if entry["log_level"] == "warning"] == [1]
    assert (stranger.destroyed_at, stranger.session) == (None, 0)


@pytest.mark.parametrize(("error", "bought"), [(NoCapacity, "a2"), (FamilyQuotaExceeded, "b1")])
@story
async def test_the_next_eligible_type_is_bought_when_one_runs_out(error, bought):
    world = World(SIMILAR)
    refusals = refuse_creates(world, error("sold out"), lambda order: order.type.name == "a1")
    for name in "abc":
        world.submit(name)

    await world.running(*"abc", within=65)

    assert [machine.type.name for machine in world.bought] == [bought] * 3
    assert len(refusals) == 1


@pytest.mark.parametrize("error", [QuotaExceeded, BadRequest, BadCredentials, RateLimited])
@story
async def test_a_refusal_is_told_in_the_cloud_s_words_once_and_does_not_spin(error):
    world = World()
    refusals = refuse_creates(world, error("the cloud's words"))
    for number in range(50):
        world.submit(f"c{number}", 5, vcpus=2)

    with capture_logs() as logs:
        await world.wait(590)

    assert "the cloud's words" in world.why("c0")
    assert len(refusals) < 20
    assert sum("the cloud's words" in str(entry) for entry in logs) == 1
    del world.cloud.create
    await world.drained()


@story
async def test_at_quota_orders_back_off_until_an_instance_goes():
    world = World()
    refusals = refuse_creates(world, QuotaExceeded("no"), lambda _: bool(world.cloud.machines))
    world.submit("first", 100, vcpus=2)
    world.submit("second", 5, vcpus=8, priority=1)

    await world.running("second", within=300)

    assert refusals == [0, 60]


@story
async def test_boot_failures_back_off_to_one_trial_vm():
    world = World(TimeoutBooting="2m")
    world.cloud.boot_seconds = 10**6
    for number in range(20):
        world.submit(f"c{number}", 5, vcpus=2)
    await world.wait(3600)
    assert 20 < len(world.bought) < 35
    assert "not ready after 2m" in world.why("c19")

    world.cloud.boot_seconds = 60
    await world.drained()


@story
async def test_a_spot_type_that_keeps_being_reclaimed_is_set_aside():
    world = World({name: kind | {"Preemptible": True} for name, kind in SIMILAR.items()})
    world.submit("a", preemptible=True)

    for attempt in (1, 2):
        await world.until(lambda attempt=attempt: len(world.starts) == attempt)
        await world.wait(120)
        world.cloud.terminate(world.machine_of("a").vm.id)
    await world.until(lambda: len(world.starts) == 3)

    assert [machine.type.name for machine in world.bought] == ["a1", "a1", "a2"]


@story
async def test_max_price_per_hour_counts_ordered_vms():
    world = World(dispatch={"MaxPricePerHour": 0.35})
    for number in range(10):
        world.submit(f"c{number}", vcpus=2)

    await world.wait(600)

    assert len(world.bought) == 3
    assert "MaxPricePerHour ($0.35)" in world.why("c9")


@story
async def test_orders_that_have_not_been_sent_are_dropped_with_their_demand():
    world = World()
    create = world.cloud.create

    async def slow(order):
        await world.wait(10)
        return await create(order)

    world.cloud.create = slow
    for number in range(20):
        world.submit(f"c{number}", vcpus=2)
    await world.wait(15)

    for uuid in world.programs:
        world.cancel(uuid)
    await world.drained()

    assert len(world.bought) == 2


@story
async def test_a_held_vm_takes_no_work_and_stays_across_a_restart():
    world = World()
    world.submit("a", 10)
    await world.running("a")
    (instance,) = world.pool.instances.values()
    world.set_behavior(instance.id, IdleBehavior.HOLD, "to look at it")
    await world.wait(1)
    await world.kill()
    world.start()
    world.submit("b", 10)
    await world.wait(3600)
    assert world.machine_of("b") is not world.machine_of("a")
    assert list(world.cloud.machines) == [instance.id]

    world.set_behavior(instance.id, IdleBehavior.RUN, "done")
    await world.drained()


@story
async def test_a_draining_vm_finishes_its_work_and_goes_at_once():
    world = World({"large": MENU["large"]})
    world.submit("a", 300)
    await world.running("a")
    (instance,) = world.pool.instances.values()

    world.set_behavior(instance.id, IdleBehavior.DRAIN, "maintenance")
    world.submit("b", 10)
    await world.drained()

    ((machine, task),) = world.starts_of("a")
    assert machine.destroyed_at == task.ended_at == 360
    assert world.machine_of("b") is not machine


@story
async def test_a_vm_that_says_it_is_broken_drains_and_says_why():
    world = World()
    world.submit("a")
    await world.running("a")

    world.bought[0].broken = "it has 3 GPUs, and its type says 4"
    world.submit("b", priority=1)
    world.bought[0].announce()
    await world.wait(20)

    assert world.pool.find("vm-1").drain_reason == "it has 3 GPUs, and its type says 4"
    assert world.bought[0].vm.tags["ArvadosIdleBehavior"] == "drain"
    assert world.state("a") is State.RUNNING


@pytest.mark.parametrize("years", [2, -2])
@story
async def test_a_jump_of_the_wall_clock_moves_no_deadline_and_no_cost(years):
    world = World()
    world.submit("a", 100)
    await world.running("a")

    world.clock.epoch = world.clock.epoch.replace(year=world.clock.epoch.year + years)
    await world.drained()

    assert world.bought[0].destroyed_at == world.controller.usage["vm-1"].seconds == 220

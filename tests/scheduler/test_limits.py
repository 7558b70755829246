"""Who waits when a limit binds or VMs are closed, for how long, and what they are told."""

import pytest

from dispatch.model.container import Cause, Ending, State
from dispatch.model.resources import GpuRequest
from dispatch.pool.instance import IdleBehavior
from dispatch.sim.machine import Program
from tests.support.world import GB, MENU, World, story

GPU = GpuRequest("cuda", count=1)
GPU_TYPE = {"VCPUs": 8, "RAM": "32GB", "Price": 2, "GPU": {"Stack": "cuda", "DeviceCount": 1}}
WITH_GPU = MENU | {"gpu": GPU_TYPE}
either_policy = pytest.mark.parametrize("policy", ["arvados", "pack"])


@either_policy
@story
async def test_a_blocked_container_reserves_room_though_another_is_blocked_ahead_of_it(policy):
    world = World({"large": MENU["large"], "gpu": GPU_TYPE}, {"Policy": policy}, MaxInstances=2)
    world.submit("gpu1", gpu=GPU, priority=900)
    for number in range(500):
        world.submit(f"small{number}", 40 + number % 37, priority=100)
    await world.running("gpu1", "small0")

    world.submit("gpu2", gpu=GPU, priority=900)
    world.submit("whole", vcpus=8)

    await world.running("whole", within=80)


@either_policy
@story
async def test_a_price_cap_holds_back_only_work_that_would_delay_the_first_in_line(policy):
    world = World(WITH_GPU, {"Policy": policy, "MaxPricePerHour": 3})
    world.submit("gpu1", gpu=GPU, priority=900)
    world.submit("gpu2", gpu=GPU, priority=900)
    await world.running("gpu1")

    world.submit("plain", vcpus=8)

    await world.running("plain", within=61)
    assert "MaxPricePerHour ($3), which leaves too little for gpu" in world.why("gpu2")


@either_policy
@story
async def test_when_budget_is_kept_for_another_container_the_reason_names_it(policy):
    world = World(WITH_GPU, {"Policy": policy, "MaxPricePerHour": 2.2})
    world.submit("running", 600, vcpus=8)
    await world.running("running")

    world.submit("first in line", gpu=GPU, priority=900)
    world.submit("behind", vcpus=8)

    await world.wait(120)
    assert "MaxPricePerHour ($2.2) is kept for container first in line" in world.why("behind")
    await world.running("first in line", within=600)


@either_policy
@story
async def test_vms_that_do_not_answer_after_a_restart_are_not_room_on_its_way(policy):
    world = World({"large": MENU["large"]}, {"Policy": policy})
    for name in "ab":
        world.submit(name, vcpus=8)
    await world.running("a", "b")
    await world.kill()
    for machine in world.bought:
        machine.reachable = False
    world.start()

    world.submit("new")

    await world.running("new", within=90)
    assert [machine.destroyed_at for machine in world.bought] == [None] * 3


@story
async def test_the_reason_names_the_hold():
    world = World(MaxInstances=1)
    world.submit("a", 10)
    await world.running("a")
    world.set_behavior("vm-1", IdleBehavior.HOLD)

    world.submit("b")

    await world.wait(60)
    assert world.why("b") == "no instance has room (1 on hold), and the pool is at MaxInstances (1)"


@either_policy
@story
async def test_a_vm_that_is_resumed_gets_a_fresh_idle_period(policy):
    world = World(dispatch={"Policy": policy}, TimeoutIdle="60s")
    world.submit("a", 10)
    await world.running("a")
    world.set_behavior("vm-1", IdleBehavior.HOLD)
    await world.wait(300)

    world.set_behavior("vm-1", IdleBehavior.RUN)
    resumed = world.clock.now()

    await world.drained()
    assert world.bought[0].destroyed_at == pytest.approx(resumed + 60)


@pytest.mark.parametrize(
    ("change", "takes_work"),
    [
        ({"renamed": MENU["large"]}, False),
        ({"large": MENU["large"] | {"Price": 0.01, "VCPUs": 64}}, True),
        ({"large": MENU["large"] | {"ProviderType": "another", "Price": 0.3}}, False),
    ],
)
@story
async def test_a_vm_keeps_the_size_and_price_that_it_was_bought_with(change, takes_work):
    world = World({"large": MENU["large"]}, {"MaxPricePerHour": 0.8})
    for name in "ab":
        world.submit(name, vcpus=7)
    await world.running("a", "b")

    await world.restart(InstanceTypes=change)
    world.submit("small")
    world.submit("whole", vcpus=8)

    await world.wait(3600)
    assert len(world.bought) == 2
    assert "MaxPricePerHour" in world.why("whole")
    assert (world.state("small") is State.RUNNING) == takes_work
    assert world.pool.spent() == pytest.approx(0.8, rel=0.01)


@pytest.mark.parametrize("behavior", [IdleBehavior.RUN, IdleBehavior.HOLD])
@story
async def test_resuming_a_spot_vm_whose_type_is_now_on_demand_gives_it_no_work(behavior):
    world = World({"large": MENU["large"] | {"Preemptible": True}})
    world.submit("spot", preemptible=True)
    await world.running("spot")
    world.set_behavior("vm-1", behavior)
    await world.wait(10)
    await world.restart(InstanceTypes={"large": MENU["large"]})
    await world.wait(10)

    world.set_behavior("vm-1", IdleBehavior.RUN)
    world.submit("on demand")

    await world.running("spot", "on demand")
    assert not world.machine_of("on demand").type.preemptible
    assert world.pool.find("vm-1").drain_reason == "its type has been redefined"


@story
async def test_a_vm_from_before_the_tag_is_priced_by_its_provider_type_and_then_tagged():
    large = MENU["large"] | {"ProviderType": "m.large"}
    world = World({"large": large})
    world.submit("a")
    await world.running("a")
    tags = world.bought[0].vm.tags
    description = tags.pop("ArvadosInstanceSpec")

    await world.restart(InstanceTypes={"renamed": large})

    await world.wait(10)
    assert world.pool.find("vm-1").price == 0.4
    assert world.bought[0].vm.tags["ArvadosInstanceSpec"] == description


@story
async def test_requests_that_differ_a_little_cost_what_equal_ones_do():
    async def bill(step):
        world = World(MENU | {"large": MENU["large"] | {"Price": 0.3}}, {"Policy": "pack"})
        for number in range(64):
            world.submit(f"c{number}", 600, ram=3 * GB + number * step)
        await world.drained()
        return world.pool.spent()

    assert await bill(step=2**20) == pytest.approx(await bill(step=0))


@story
async def test_a_long_queue_of_near_equal_requests_is_planned_as_a_few_groups():
    world = World(MaxInstances=1)
    for number in range(2000):
        world.submit(f"c{number}", ram=GB + number * 1000)

    await world.wait(100)

    assert len(world.dispatcher.scheduler.pending) > 1990
    assert len(world.dispatcher.scheduler.pending.groups) <= 2


@either_policy
@story
async def test_while_a_registry_is_down_its_work_waits_with_that_reason_and_buys_little(policy):
    world = World({"large": MENU["large"]}, {"Policy": policy})
    outage = Ending(Cause.SERVICE_UNAVAILABLE, detail="the registry answers 429")
    for number in range(100):
        world.submit(f"c{number}", ending=outage, image="ours")
    await world.wait(600)
    bought = len(world.bought)
    world.submit("other", 10, image="elsewhere")

    await world.wait(3600)

    assert len(world.bought) - bought <= 14  # one for each try, five minutes apart
    assert world.state("other") is State.COMPLETE
    assert "the registry answers 429" in world.why("c50")
    world.programs = dict.fromkeys(world.programs, Program(10))
    await world.drained(within=600)
    assert {world.state(uuid) for uuid in world.programs} == {State.COMPLETE}

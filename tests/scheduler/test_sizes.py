"""RightSize, --max-ram and WarmInstances, in virtual time."""

from dataclasses import replace

import pytest

from dispatch.config.load import ConfigError
from dispatch.model.container import Cause, Container, Ending, State
from dispatch.model.resources import Request
from dispatch.model.sizing import Profile, Sample, suggest
from dispatch.model.use import Use
from dispatch.sim.machine import Program
from tests.support.settings import make_settings
from tests.support.world import GB, World, story

MENU = {"only": {"VCPUs": 4, "RAM": "17GB", "Price": 0.2}}


class SizedWorld(World):
    """Each container asks for 2 vCPUs and 8GB, and dies with less RAM than it needs."""

    def __init__(self, engine="docker", right_size=True):
        sections = {"Containers": {"RuntimeEngine": engine}}
        self.needs = {}
        super().__init__(MENU, {"RightSize": right_size}, sections=sections, MaxInstances=1)

    def add(self, *uuids, peak=GB, needs=0, failure=Cause.OUT_OF_MEMORY, ram=8 * GB, **fields):
        for uuid in uuids:
            self.needs[uuid] = needs or peak, Ending(failure, 137)
            self.programs[uuid] = Program(100, use=Use(peak, 50, run_seconds=100))
            fields = {"kind": "align", "is_named": True} | fields
            self.controller.submit(Container(uuid, Request(2000, ram), **fields))

    def program(self, machine, launch):
        (needed, failure), program = (
            self.needs[launch.attempt.uuid],
            self.programs[launch.attempt.uuid],
        )
        return program if launch.request.ram >= needed else replace(program, ending=failure)

    def given(self, uuid):
        launches = (task.launch for _, task in self.starts_of(uuid))
        return [(it.claim.millicores, it.request.ram / GB) for it in launches]

    async def learn(self):
        self.add(*"12345678")
        await self.drained()


@story
async def test_a_batch_learns_from_its_first_members_and_may_still_burst():
    world = SizedWorld()
    world.add(*"abcdefghijkl")

    await world.drained()

    assert (world.given("a"), world.given("l")) == ([(2000, 8)], [(500, 2)])
    assert len({task.started_at for _, task in world.starts}) == 4  # two at a time, and then six
    assert {task.launch.request.millicores for _, task in world.starts} == {2000}


@pytest.mark.parametrize("failure", [Cause.OUT_OF_MEMORY, Cause.EXIT, Cause.TIME_LIMIT])
@story
async def test_an_outlier_runs_again_as_it_asked_and_changes_nothing_for_the_rest(failure):
    world = SizedWorld()
    await world.learn()
    world.add("outlier", peak=7 * GB, failure=failure)
    await world.drained()
    await world.restart()
    world.add("next")
    await world.drained()

    assert world.given("outlier") == [(500, 2), (2000, 8)]
    assert (world.lifecycle("outlier").succeeded, world.lifecycle("outlier").failures) == (True, 0)
    assert world.given("next") == [(500, 2)]


@story
async def test_a_kind_that_fails_for_no_measured_reason_is_soon_left_alone():
    world = SizedWorld()
    await world.learn()
    for uuid in "abc":
        world.add(uuid, needs=4 * GB, failure=Cause.EXIT)
        await world.drained()

    assert [len(world.given(uuid)) for uuid in "abc"] == [2, 2, 1]


@pytest.mark.parametrize(
    "other", [{"team": "b"}, {"kind": "sort"}, {"is_named": False}, {"ram": 9 * GB}]
)
@story
async def test_what_is_learned_holds_only_for_its_like(other):
    world = SizedWorld()
    await world.learn()
    world.add("other", **other)
    await world.drained()

    assert world.given("other") == [(2000, other.get("ram", 8 * GB) / GB)]


@pytest.mark.parametrize(
    ("options", "size"), [({"engine": "process"}, (500, 8)), ({"right_size": False}, (2000, 8))]
)
@story
async def test_ram_is_cut_only_where_that_is_enforced_and_asked_for(options, size):
    world = SizedWorld(**options)
    await world.learn()

    assert world.given("8") == [size]


@story
async def test_ram_doubles_up_to_max_ram_even_through_a_restart():
    world = SizedWorld(right_size=False)
    world.add("grows", peak=5 * GB, ram=2 * GB, max_ram=7 * GB)
    world.add("too large", peak=9 * GB, ram=2 * GB, max_ram=3 * GB)
    world.add("broken", peak=9 * GB, ram=2 * GB, max_ram=7 * GB, failure=Cause.EXIT)
    await world.until(lambda: len(world.starts) >= 5)
    await world.restart()
    await world.drained()

    assert [ram for _, ram in world.given("grows")] == [2, 4, 7]
    assert [ram for _, ram in world.given("too large")] == [2, 3]
    assert len(world.given("broken")) == 1
    assert world.lifecycle("grows").succeeded
    assert world.lifecycle("too large").ending.cause is Cause.OUT_OF_MEMORY


@story
async def test_more_ram_than_any_type_has_ends_it_with_that_reason():
    world = SizedWorld()
    world.add("a", peak=20 * GB, ram=10 * GB, max_ram=40 * GB)
    await world.drained()

    assert "no instance type fits 2 vCPUs, 20GB of RAM" in world.lifecycle("a").ending.detail


@pytest.mark.parametrize(
    ("peaks", "ram"),
    [
        ([1, 1], 16),
        ([4, 4, 4], 8),
        ([4] * 50, 6),
        ([0.01, 0.01, 0.5], 2),
        ([15, 15, 15], 16),
        ([1, 1, 2, 2, 7, 8], 16),
    ],
)
def test_the_margin_narrows_with_experience_and_wide_use_is_left_alone(peaks, ram):
    samples = [Sample(int(peak * GB), 1000, 60) for peak in peaks]

    assert suggest(Profile("", "kind", 1000, 16 * GB), samples).ram == ram * GB


def test_vcpus_go_by_the_runs_that_take_the_time():
    samples = [Sample(GB, 200, 1)] * 20 + [Sample(GB, 2950, 1000), Sample(GB, 7000, 1)]

    assert suggest(Profile("", "kind", 8000, GB), samples).millicores == 3000


@pytest.mark.parametrize("policy", ["pack", "arvados"])
@story
async def test_warm_instances_stay_are_replaced_when_used_and_survive_a_restart(policy):
    world = World(dispatch={"Policy": policy, "WarmInstances": {"small": 2}})
    await world.wait(3600)
    await world.restart()
    await world.wait(600)
    assert len(world.bought) == len(world.cloud.machines) == 2

    world.submit("a", 500)
    await world.running("a", within=2)
    await world.wait(100)
    assert len(world.cloud.machines) == 3

    await world.wait(3600)
    assert (len(world.bought), len(world.cloud.machines)) == (3, 2)


@story
async def test_warm_instances_keep_within_the_caps_and_make_way_for_work():
    world = World(dispatch={"WarmInstances": {"small": 9}, "MaxPricePerHour": 0.45})
    await world.wait(600)
    assert len(world.bought) == 4

    world.submit("large", 100, vcpus=8)
    await world.until(lambda: world.state("large") is State.COMPLETE, within=300)
    await world.wait(600)

    assert [it.type.name for it in world.bought[4:]] == ["large", *["small"] * 4]


def test_a_warm_type_must_exist():
    with pytest.raises(ConfigError, match=r"WarmInstances\.tiny: is not one of InstanceTypes"):
        make_settings(Dispatch={"WarmInstances": {"tiny": 1}})

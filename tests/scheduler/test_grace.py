"""What an operator's slip would cost is put off for a while, but not for ever."""

import asyncio

from dispatch.model.container import Container, State
from dispatch.model.resources import Request
from dispatch.sim.controller import MemoryController
from tests.support.world import GB, World, story


@story
async def test_only_what_was_queued_before_the_restart_is_spared_and_for_an_hour():
    world, huge = World(start=False), Request(999_000, GB)
    world.controller.submit(Container("old", huge, world.clock.wall()))
    await asyncio.sleep(1)
    world.start()
    await world.wait(1)
    world.controller.submit(Container("new", huge, world.clock.wall()))

    await world.wait(3500)
    assert [world.state("old"), world.state("new")] == [State.QUEUED, State.CANCELLED]
    await world.until(lambda: world.state("old") is State.CANCELLED, within=200)
    assert "no instance type fits" in world.lifecycle("old").error
    assert not world.bought


@story
async def test_a_container_that_the_controller_does_not_know_is_stopped_after_ten_minutes():
    world = World()
    world.submit("forgotten")
    await world.running("forgotten")
    world.controller = MemoryController(world.settings)
    await world.restart()

    await world.wait(590)
    assert not world.pool.runs["forgotten"][0].stop_reason
    await world.drained(within=300)

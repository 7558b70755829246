"""Arvados's workflow runners wait for their children, so they must leave them room."""

from dispatch.model.container import State
from tests.support.arvados_world import ArvadosWorld
from tests.support.world import story


@story
async def test_supervisors_leave_an_instance_for_their_children_however_many_containers_ran():
    world = ArvadosWorld(MaxInstances=2)
    for name in "abc":
        world.submit(name, 200)
    await world.running(*"abc")
    await world.until(lambda: all(world.state(name) is State.COMPLETE for name in "abc"))

    world.submit("first", vcpus=8, supervisor=True, priority=900)
    world.submit("second", vcpus=8, supervisor=True, priority=900)
    world.submit("child", vcpus=8)

    await world.running("first", "child")
    assert "SupervisorFraction" in world.why("second")

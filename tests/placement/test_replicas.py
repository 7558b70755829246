"""Where replicas go, under both policies."""

from collections import Counter

import pytest

from dispatch.model.resources import Port
from dispatch.placement.snapshot import Obstacle
from tests.support.planning import Table
from tests.support.world import World, story

TYPES = {
    "small": {"VCPUs": 2, "RAM": "8GB", "Price": 0.1},
    "large": {"VCPUs": 32, "RAM": "128GB", "Price": 1.6},
}


@pytest.fixture(params=["pack", "arvados"])
def table(request):
    return Table(request.param, TYPES)


def test_replicas_are_spread_evenly_over_the_instances_that_have_room(table):
    for _ in range(3):
        table.instance("small")
    for number in range(6):
        table.wait(f"r{number}", 0.25, service="web")

    assert Counter(table.decide().values()) == {0: 2, 1: 2, 2: 2}
    assert not table.bought


def test_a_second_instance_is_bought_so_that_one_loss_leaves_a_replica_but_no_third(table):
    for number in range(4):
        table.wait(f"r{number}", 0.25, service="web")

    table.decide()

    assert table.bought == ["small", "small"]


def test_at_a_limit_replicas_share_an_instance(table):
    table.configure(TYPES, MaxInstances=1)
    only = table.instance("small")
    table.wait("a", service="web")
    table.wait("b", service="web")

    assert table.decide() == {"a": only, "b": only}


def test_a_replica_that_waits_for_a_port_says_so(table):
    table.configure(TYPES, MaxInstances=1)
    table.instance("small")
    for name in "ab":
        table.wait(name, service="web", ports=frozenset({Port(80)}))

    assert list(table.decide()) == ["a"]
    assert [wait.obstacle for wait in table.plan.waits.values()] == [Obstacle.QUOTA]
    assert "no instance has room with port 80/tcp free" in table.reason("b")


@pytest.mark.parametrize(
    ("busy", "compact", "joins"), [(8, False, True), (8, True, False), (0, False, False)]
)
def test_a_replica_joins_a_large_instance_only_while_batch_work_pays_for_it(busy, compact, joins):
    table = Table("pack", TYPES)
    table.instance("large", busy=busy)
    table.wait("a", service="web", compact=compact)

    assert bool(table.decide()) is joins
    assert table.bought == ([] if joins else ["small"])


@story
async def test_a_reservation_does_not_wait_for_a_replica_to_end():
    world = World({"small": TYPES["small"]}, MaxInstances=2)
    world.submit("replica", vcpus=0.5, service="web")
    await world.running("replica")
    for number in range(100):
        world.submit(f"small{number}", 50 + 7 * number % 30, vcpus=1)
    await world.running("small2")

    world.submit("whole", vcpus=2, priority=900)

    await world.running("whole", within=100)

"""What one pass decides, under either policy."""

import pytest

from dispatch.model.resources import GpuRequest, Port
from dispatch.placement.fleet import Availability
from tests.support.planning import Table

TYPES = {
    "medium": {"VCPUs": 4, "RAM": "16GB", "Price": 0.2},
    "spot": {"VCPUs": 4, "RAM": "16GB", "Price": 0.1, "Preemptible": True},
    "gpu": {"VCPUs": 8, "RAM": "32GB", "Price": 2, "GPU": {"Stack": "cuda", "DeviceCount": 4}},
}


@pytest.fixture(params=["arvados", "pack"])
def table(request):
    return Table(request.param, TYPES)


def test_room_goes_by_priority_and_then_by_age(table):
    vm = table.instance()
    table.wait("old", vcpus=2)
    table.wait("new", vcpus=2)
    table.wait("urgent", vcpus=2, priority=2, ram=10**9)

    assert table.decide() == {"urgent": vm, "old": vm}
    assert table.bought == ["medium"]


def test_room_on_a_booting_instance_is_not_bought_again(table):
    table.instance(availability=Availability.COMING)
    table.wait("a", vcpus=2)
    table.wait("b", vcpus=2)

    assert (table.decide(), table.bought) == ({}, [])


def test_gpus_are_not_shared(table):
    table.instance("gpu")
    for uuid, count in {"a": 1, "b": 2, "c": 1, "d": 1}.items():
        table.wait(uuid, gpu=GpuRequest("cuda", count=count))

    assert list(table.decide()) == ["a", "b", "c"]
    assert table.bought == ["gpu"]


def test_a_port_has_one_holder_but_tcp_and_udp_are_apart(table):
    vm = table.instance()
    table.wait("tcp", ports=frozenset({Port(8080)}))
    table.wait("again", ports=frozenset({Port(8080)}))
    table.wait("udp", ports=frozenset({Port(8080, "udp")}))

    assert table.decide() == {"tcp": vm, "udp": vm}


def test_a_container_that_is_not_preemptible_never_runs_on_spot(table):
    table.instance("spot")
    table.wait("a")

    assert (table.decide(), table.bought) == ({}, ["medium"])


def test_max_running_containers_per_instance(table):
    table.configure(TYPES, MaxRunningContainersPerInstance=1)
    vm = table.instance()
    for uuid in "abc":
        table.wait(uuid)

    assert (table.decide(), table.bought) == ({"a": vm}, ["medium", "medium"])


def test_the_first_blocked_container_reserves_one_instance_and_others_use_the_rest(table):
    table.configure(TYPES, MaxInstances=2)
    fuller, _emptier = table.instance(busy=3), table.instance(busy=1)
    table.wait("whole", vcpus=4, priority=9)
    table.wait("a")
    table.wait("b")

    assert table.decide() == {"a": fuller}
    assert "MaxInstances (2)" in table.reason("whole")


def test_an_idle_instance_makes_way_for_a_type_that_is_needed(table):
    table.configure(TYPES, MaxInstances=1)
    idle = table.instance()
    table.wait("gpu", priority=9, gpu=GpuRequest("cuda", count=1))
    table.wait("small")

    assert (table.decide(), table.retired) == ({}, [idle])


def test_supervisors_leave_room_for_their_children(table):
    vm = table.instance()
    table.wait("runner1", priority=9, supervisor=True)
    table.wait("runner2", priority=9, supervisor=True)
    table.wait("step1")
    table.wait("step2")

    assert table.decide(containers=2, supervisors=1) == {"runner1": vm, "step1": vm}
    assert "SupervisorFraction" in table.reason("runner2")
    assert not table.bought


def test_a_blocked_shape_retires_one_instance_and_others_only_if_no_one_can_use_them(table):
    table.configure(TYPES, MaxInstances=3)
    first, second, third = (table.instance() for _ in range(3))
    for number in range(5):
        table.wait(f"gpu{number}", priority=9, gpu=GpuRequest("cuda", count=1))
    table.wait("plain")

    assert (table.decide(), table.retired) == ({"plain": second}, [first, third])

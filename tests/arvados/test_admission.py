"""The cap on concurrent containers that protects an Arvados controller."""

from types import SimpleNamespace

from dispatch.backends.arvados.backend import ArvadosBackend
from dispatch.model.clock import Clock
from tests.support.settings import make_settings


def backend(**cloud_vms):
    settings = make_settings(Containers={"CloudVMs": cloud_vms}, Dispatch={"Controller": "arvados"})
    clock = SimpleNamespace(now=lambda: 0, wall=Clock().wall)
    return ArvadosBackend(settings, SimpleNamespace(overloaded_at=None), clock)


def test_it_starts_at_the_quota_estimate_or_else_at_max_instances():
    assert backend(InitialQuotaEstimate=5, MaxInstances=9).admission(2, 0, 1).containers == 3
    assert backend(MaxInstances=9).admission(2, 0, 1).containers == 7


def test_a_503_lowers_it_until_a_minute_has_been_quiet():
    arvados = backend()
    arvados.mirror.controller.overloaded_at = 99

    def cap_at(now, running):
        arvados.clock.now = lambda: now
        return running + arvados.admission(running, 0, 1).containers

    assert [cap_at(100, 41), cap_at(150, 40), cap_at(160, 40)] == [40, 40, 45]


def test_it_grows_past_max_instances_so_that_packing_goes_on():
    assert backend(MaxInstances=20).admission(100, 0, 20).containers == 11


def test_supervisors_get_their_fraction_and_at_least_one():
    assert backend(MaxInstances=10).admission(2, 2, 1).supervisors == 3
    assert backend(MaxInstances=1).admission(0, 0, 0).supervisors == 1

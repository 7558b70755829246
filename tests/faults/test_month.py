"""A short version of `python -m tests.faults.month`."""

import pytest

from dispatch.queue.mirror import Mirror
from tests.faults.bugs import Bug, planted
from tests.faults.month import SEEDS, run_month
from tests.faults.scenario import Scenario

DAYS = 0.3


@pytest.mark.parametrize("mode", SEEDS)
def test_memory_and_tasks_are_flat(mode):
    assert Scenario(SEEDS[mode]).standalone is (mode == "standalone")

    fault, samples = run_month(mode, DAYS)

    assert not fault
    assert samples[-1].containers > 60


def test_a_leak_is_noticed():
    hoard = "self._clock.wall(); self.counts[len(self.counts)] = [0] * 1000"
    with planted(Bug(Mirror._add, "self._clock.wall()", hoard, breaks=())):
        assert run_month("standalone", DAYS)[0] == "its memory grows"

"""A fixed set of seeds with services, and bugs that they must catch."""

from collections import Counter

import pytest

from dispatch.controller.services.rules import _Step
from tests.faults.bugs import Bug, planted
from tests.faults.services import EVENTS, PROMISE, run_seed

SEEDS = 10
BUGS = {
    "an old replica does not wait for its successor": (
        _Step.retire,
        "version.minimum + (",
        "0 * (",
    ),
    "a replica gets TERM while it is listed": (_Step._retire, "if has_clients", "if False"),
    "a replica that is leaving counts as available": (
        _Step._available,
        "self._in(Stage.READY)",
        "self._replicas.values()",
    ),
}


def test_the_promises_hold_with_services():
    outcomes = [*map(run_seed, range(SEEDS))]

    assert not {it.seed: it.broken for it in outcomes if it.broken}
    assert sum((it.fired for it in outcomes), Counter()).keys() >= set(EVENTS)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    with planted(Bug(*BUGS[name], breaks=(PROMISE,))):
        outcomes = map(run_seed, range(SEEDS))

        assert any(it.broken.startswith(f"promise {PROMISE}:") for it in outcomes)

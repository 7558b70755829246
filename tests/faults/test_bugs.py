"""The simulation catches each planted bug, and blames the right promise."""

from itertools import islice

import pytest

from tests.faults.bugs import BUGS, planted
from tests.faults.seeds import run_seed

MAX_SEEDS = 600


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    bug = BUGS[name]
    seeds = islice(bug.seeds(), MAX_SEEDS)
    promises = tuple(f"promise {number}:" for number in bug.breaks)

    with planted(bug):
        outcomes = map(run_seed, seeds)
        caught = next((it for it in outcomes if it.broken.startswith(promises)), None)

    assert caught, f"{MAX_SEEDS} seeds did not notice that {name}"
    assert not run_seed(caught.seed).broken


def test_a_bug_whose_place_has_gone_is_not_planted_in_silence():
    bug = BUGS["room is released on TERM"]._replace(right="no such text")
    with pytest.raises(AssertionError, match="plant the bug anew"), planted(bug):
        pass

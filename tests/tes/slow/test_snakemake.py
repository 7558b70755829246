"""Real Snakemake, when things go wrong."""

import signal

import pytest

from tests.tes.test_snakemake import image, snakemake  # noqa: F401

pytestmark = pytest.mark.timeout(900)


def test_a_failing_step_fails_the_workflow(site, snakemake):  # noqa: F811
    with snakemake("broken") as run:
        assert run.wait() == 1

    assert "Error in rule broken" in run.said
    assert site.states() == ["EXECUTOR_ERROR"]
    assert site.has_printed("it went wrong\n")


def test_an_interrupt_cancels_the_running_step(site, snakemake):  # noqa: F811
    with snakemake("endless") as run:
        site.until(lambda: site.has_printed("begun\n"), timeout=200)
        run.send_signal(signal.SIGINT)
        run.wait()

    site.until(lambda: site.states() == ["CANCELED"])

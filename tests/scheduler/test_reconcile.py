"""What is done about a container, for each state that it and its process can be in."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dispatch.backends.connect import make_backend
from dispatch.model.container import Attempt, State, Status
from dispatch.model.host import Process
from dispatch.model.resources import Claim
from dispatch.pool.instance import Delivery, Run
from dispatch.scheduler.backend import SyncState
from dispatch.scheduler.reconcile import Action, reconcile
from tests.support.settings import make_settings

QUEUED, LOCKED, RUNNING, COMPLETE, CANCELLED = State
BEFORE, THEN, AFTER = 10.0, 20.0, 30.0


def entry(state, priority=1, polled=AFTER, lock_count=1, by="us"):
    status = Status("c", state, priority, by if state.held else None, lock_count)
    return SimpleNamespace(status=status, as_of=polled)


def alive(number=0, delivery=Delivery.SETTLED, **process):
    process = Process(Attempt("c", number), claim=Claim(), **process)
    return Run(
        None, process, THEN, "described", delivery=delivery, delivery_at=THEN, confirmed=True
    )


def exited(number=0):
    run = alive(number)
    run.exited_at = THEN
    return run


def decision(
    entry, *runs, standalone=False, polled=AFTER, surveyed=THEN, stale=False, probed=False
):
    settings = make_settings(Dispatch={"Controller": "builtin" if standalone else "arvados"})
    sync = SyncState("us", polled, surveyed, stale, probed)
    return reconcile(
        "c", entry, runs, sync, make_backend(settings, None, Mock(now=lambda: 0))
    ).action


def test_running_on_no_instance_is_cancelled_once_every_instance_is_probed():
    assert decision(entry(RUNNING)) is Action.GIVE_UP
    assert decision(entry(RUNNING), surveyed=None, stale=True) is Action.WAIT


def test_with_arvados_only_a_cancel_waits_for_lagging_listings_past_stale_lock_timeout():
    def while_listings_lag(state, standalone=False, stale=True, probed=True):
        return decision(
            entry(state), standalone=standalone, surveyed=None, stale=stale, probed=probed
        )

    assert while_listings_lag(QUEUED) is Action.PLACE
    assert while_listings_lag(QUEUED, stale=False) is Action.WAIT
    assert while_listings_lag(QUEUED, probed=False) is Action.WAIT
    assert while_listings_lag(LOCKED, standalone=True) is Action.WAIT
    assert while_listings_lag(RUNNING) is Action.WAIT


def test_running_on_no_instance_may_have_completed_before_the_probe():
    assert decision(entry(RUNNING, polled=BEFORE)) is Action.WAIT


@pytest.mark.parametrize(("state", "action"), [(RUNNING, Action.GIVE_UP), (LOCKED, Action.UNLOCK)])
def test_an_exit_counts_only_against_a_poll_begun_after_it(state, action):
    assert decision(entry(state), exited()) is action
    assert decision(entry(state, polled=BEFORE), exited()) is Action.WAIT
    assert decision(entry(state, polled=THEN), exited()) is Action.WAIT


def test_an_exit_does_not_count_while_another_process_of_it_lives():
    assert decision(entry(RUNNING), exited(), alive()) is Action.DISMISS


@pytest.mark.parametrize("state", [LOCKED, RUNNING])
def test_priority_zero_stops_a_process(state):
    assert decision(entry(state, priority=0), alive()) is Action.STOP
    assert decision(entry(state), alive()) is Action.NOTHING


def test_locked_with_priority_zero_and_no_process_is_unlocked():
    assert decision(entry(LOCKED, priority=0)) is Action.UNLOCK


@pytest.mark.parametrize("known", [entry(QUEUED), entry(COMPLETE), entry(CANCELLED), None])
def test_a_process_of_a_container_that_we_do_not_hold_is_stopped(known):
    assert decision(known, alive()) is Action.STOP


def test_a_process_is_not_unknown_until_a_later_poll_has_missed_it():
    assert decision(None, alive(), polled=BEFORE) is Action.WAIT


@pytest.mark.parametrize("over", [entry(COMPLETE), entry(CANCELLED), entry(QUEUED, priority=0)])
def test_what_is_over_is_forgotten_once_it_has_no_process(over):
    assert decision(over) is Action.FORGET
    assert decision(over, exited()) is Action.DISMISS


def test_an_earlier_run_s_lock_waits_for_the_probes_or_for_stale_lock_timeout():
    assert decision(entry(LOCKED), surveyed=None) is Action.WAIT
    assert decision(entry(LOCKED), surveyed=None, stale=True) is Action.UNLOCK
    assert decision(entry(LOCKED), surveyed=None, stale=True, standalone=True) is Action.WAIT


def test_a_container_does_not_start_while_an_earlier_attempt_lives_or_might():
    assert decision(entry(QUEUED)) is Action.PLACE
    assert decision(entry(QUEUED), alive()) is not Action.PLACE
    assert decision(entry(QUEUED), surveyed=None, stale=True) is Action.WAIT
    assert decision(entry(QUEUED, lock_count=0), surveyed=None) is Action.PLACE
    assert decision(entry(QUEUED), surveyed=None, standalone=True) is Action.PLACE


@pytest.mark.parametrize("state", [LOCKED, RUNNING])
def test_another_dispatcher_s_containers_are_left_alone(state):
    assert decision(entry(state, by="them")) is Action.NOTHING


def test_an_unanswered_start_keeps_its_lock_and_goes_to_the_same_vm_again():
    assert decision(entry(LOCKED), alive(delivery=Delivery.UNANSWERED)) is Action.NOTHING
    assert decision(entry(LOCKED, polled=BEFORE), alive(delivery=Delivery.MISSED)) is Action.WAIT
    assert decision(entry(LOCKED), alive(delivery=Delivery.MISSED)) is Action.RESEND
    assert decision(entry(RUNNING), alive(delivery=Delivery.MISSED)) is Action.CONFIRM


def test_our_runner_s_news_is_reported_before_its_result_is_deleted():
    assert decision(entry(LOCKED), alive(1, started=True), standalone=True) is Action.REPORT
    assert decision(entry(RUNNING), alive(1, started=True), standalone=True) is Action.NOTHING
    assert decision(entry(RUNNING), alive(1, output_size=5), standalone=True) is Action.REPORT
    assert decision(entry(RUNNING, polled=BEFORE), exited(1), standalone=True) is Action.REPORT
    assert decision(entry(COMPLETE), exited(1), standalone=True) is Action.DISMISS


def test_a_superseded_attempt_is_stopped_and_never_reported():
    assert decision(entry(RUNNING, lock_count=2), alive(1), standalone=True) is Action.STOP
    assert decision(entry(RUNNING, lock_count=2), exited(1), standalone=True) is Action.DISMISS

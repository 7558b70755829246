import pytest
from hypothesis import given
from hypothesis import strategies as st

from dispatch.controller import rules
from dispatch.controller.rules import Lifecycle, Limits
from dispatch.model.container import Attempt, Cause, Ending, State
from dispatch.model.controller import ControllerRefused, Progress

LIMITS = Limits(max_dispatch_attempts=4, max_retry_attempts=2)


def end(lifecycle, cause, exit_code=None):
    progress = Progress(Attempt("c", lifecycle.lock_count), ending=Ending(cause, exit_code))
    return rules.report(lifecycle, progress, LIMITS)


def until_final(lifecycle, cause, exit_code=None):
    while not lifecycle.state.final:
        lifecycle = end(rules.lock(lifecycle), cause, exit_code)
    return lifecycle


@pytest.mark.parametrize(
    ("cause", "exit_code", "state", "attempts"),
    [
        (Cause.EXIT, 0, State.COMPLETE, 1),
        (Cause.EXIT, 3, State.COMPLETE, 2),
        (Cause.SIGNAL, 139, State.COMPLETE, 2),
        (Cause.OUT_OF_MEMORY, 137, State.COMPLETE, 2),
        (Cause.VM_LOST, None, State.CANCELLED, 3),
        (Cause.START_FAILED, None, State.CANCELLED, 4),
        (Cause.TIME_LIMIT, 143, State.CANCELLED, 1),
        (Cause.CANCELLED, 0, State.CANCELLED, 1),
        (Cause.BAD_IMAGE, None, State.CANCELLED, 1),
        (Cause.UNSATISFIABLE, None, State.CANCELLED, 1),
    ],
)
def test_what_each_ending_leads_to_with_one_retry(cause, exit_code, state, attempts):
    final = until_final(Lifecycle(500, retries=1), cause, exit_code)
    assert (final.state, final.lock_count, final.ending.cause) == (state, attempts, cause)
    assert final.exit_code == (exit_code if state is State.COMPLETE else None)


def test_a_lost_vm_uses_up_none_of_the_owners_retries():
    requeued = end(rules.lock(Lifecycle(500, retries=1)), Cause.VM_LOST)
    assert until_final(requeued, Cause.EXIT, 1).lock_count == 3


def test_an_unavailable_service_uses_up_no_allowance():
    lifecycle = Lifecycle(500)
    for _ in range(100):
        lifecycle = end(rules.lock(lifecycle), Cause.SERVICE_UNAVAILABLE)
    assert lifecycle == Lifecycle(500, lock_count=100, ending=Ending(Cause.SERVICE_UNAVAILABLE))


def test_cancelling_is_at_once_if_queued_and_waits_if_held():
    assert rules.cancel(Lifecycle(500)).state is State.CANCELLED
    held = rules.cancel(rules.lock(Lifecycle(500)))
    assert (held.state, held.priority) == (State.LOCKED, 0)
    assert rules.unlock(held, LIMITS).ending.cause is Cause.CANCELLED


@pytest.mark.parametrize("cause", Cause)
def test_a_cancelled_container_is_never_queued_again(cause):
    assert end(rules.cancel(rules.lock(Lifecycle(500, retries=5))), cause, 1).state.final


def test_retry_restores_the_priority_and_every_allowance_but_not_the_lock_count():
    cancelled = rules.cancel(end(rules.lock(Lifecycle(7, retries=1)), Cause.EXIT, 1))
    again = rules.retry(cancelled)
    assert (again.state, again.priority) == (State.QUEUED, 7)
    assert until_final(again, Cause.EXIT, 1).lock_count == 3


STEPS = st.sampled_from(
    [
        rules.lock,
        rules.lock,
        rules.cancel,
        rules.retry,
        rules.set_cancelled,
        lambda lifecycle: rules.unlock(lifecycle, LIMITS),
        lambda lifecycle: end(lifecycle, Cause.EXIT, 0),
        *(lambda lifecycle, cause=cause: end(lifecycle, cause, 1) for cause in Cause),
    ]
)


@given(st.lists(STEPS, max_size=30))
def test_no_order_of_events_undoes_a_result_or_strands_a_container(steps):
    before = Lifecycle(500, retries=1)
    for step in steps:
        try:
            after = step(before)
        except ControllerRefused:
            continue
        assert after.lock_count >= before.lock_count
        assert after.priority > 0 or after.state is not State.QUEUED
        assert after.ending or not after.state.final
        if before.state.final and not (step is rules.retry and before.failed):
            assert after == before
        before = after

"""How a container's state may change. Each rule maps a Lifecycle to the next one.

A rule that changes nothing returns an equal Lifecycle; one that is broken raises ControllerRefused.
"""

from collections.abc import Mapping
from typing import NamedTuple

from dispatch.model.container import Cause, Container, Ending, State
from dispatch.model.controller import ControllerRefused, Progress
from dispatch.model.sizing import Sample, Size, sample_of

MAX_RETRY_DELAY = 24 * 3600.0
COMMAND_ENDED = (Cause.EXIT, Cause.SIGNAL, Cause.OUT_OF_MEMORY)
# A larger size would not have changed these.
REGARDLESS_OF_SIZE = (
    *(Cause.BAD_IMAGE, Cause.START_FAILED, Cause.SERVICE_UNAVAILABLE, Cause.VM_LOST),
    *(Cause.CANCELLED, Cause.INPUT_FAILED, Cause.UNSATISFIABLE),
)
CANCELLED_ON_REQUEST = Ending(Cause.CANCELLED, detail="cancelled on request")


class Limits(NamedTuple):
    max_dispatch_attempts: int
    max_retry_attempts: int


class Lifecycle(NamedTuple):
    """All that the rules know of a container. A new one is `Lifecycle(priority, retries)`."""

    submitted_priority: int
    retries: int = 0
    state: State = State.QUEUED
    wanted: bool = True  # false once its owner has cancelled it
    lock_count: int = 0
    failures: int = 0  # these three count from its submission, or its last `retry`
    losses: int = 0
    failed_starts: int = 0
    error: str = ""  # runtime_status.error
    ending: Ending | None = None  # the latest: it stays while the container waits to run again
    unmet_dependencies: int = 0  # those that have not succeeded yet
    failed_dependencies: int = 0  # those of them that have failed
    not_before: float = 0.0  # as in Status
    next_ram: int = 0  # as in Status

    @property
    def priority(self) -> int:
        return self.submitted_priority if self.wanted else 0

    @property
    def exit_code(self) -> int | None:
        return self.ending.exit_code if self.ending and self.state is State.COMPLETE else None

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0

    @property
    def failed(self) -> bool:
        return self.state.final and self.exit_code != 0

    def is_running_attempt(self, number: int) -> bool:
        return self.state.held and number == self.lock_count


def lock(lifecycle: Lifecycle) -> Lifecycle:
    if lifecycle.state is not State.QUEUED or not lifecycle.priority:
        raise ControllerRefused(
            f"cannot lock a container that is {lifecycle.state} with priority {lifecycle.priority}"
        )
    if lifecycle.unmet_dependencies:
        raise ControllerRefused("cannot lock a container that waits for another")
    return lifecycle._replace(
        state=State.LOCKED, lock_count=lifecycle.lock_count + 1, ending=None, not_before=0.0
    )


def unlock(lifecycle: Lifecycle, limits: Limits) -> Lifecycle:
    if lifecycle.state is not State.LOCKED:
        raise ControllerRefused(f"cannot unlock a container that is {lifecycle.state}")
    unlocked = Ending(Cause.START_FAILED, detail="unlocked before it started")
    return _end(lifecycle, unlocked if lifecycle.wanted else CANCELLED_ON_REQUEST, limits)


def set_error(lifecycle: Lifecycle, error: str) -> Lifecycle:
    if not lifecycle.state.held:
        raise ControllerRefused(
            f"cannot set runtime_status of a container that is {lifecycle.state}"
        )
    return lifecycle._replace(error=error)


def set_cancelled(lifecycle: Lifecycle) -> Lifecycle:
    """The dispatcher's cancel (a PUT), which vouches that no process is left."""
    if lifecycle.state is State.COMPLETE:
        raise ControllerRefused("cannot cancel a container that is Complete")
    if lifecycle.state is State.CANCELLED:
        return lifecycle
    if lifecycle.error:
        ending = Ending(Cause.UNSATISFIABLE, detail=lifecycle.error)
    elif lifecycle.wanted:
        ending = Ending(Cause.CANCELLED, detail="cancelled by the dispatcher")
    else:
        ending = CANCELLED_ON_REQUEST
    return lifecycle._replace(state=State.CANCELLED, ending=ending)


def cancel(lifecycle: Lifecycle) -> Lifecycle:
    """The owner's cancel. A held container may have a process, so it stays until that has gone."""
    if lifecycle.state is State.QUEUED:
        return lifecycle._replace(wanted=False, state=State.CANCELLED, ending=CANCELLED_ON_REQUEST)
    return lifecycle._replace(wanted=False) if lifecycle.state.held else lifecycle


def retry(lifecycle: Lifecycle) -> Lifecycle:
    """One whose dependency has failed is queued only when that dependency is retried."""
    if not lifecycle.failed or (lifecycle.failed_dependencies and _dependency_failed(lifecycle)):
        return lifecycle
    fresh = Lifecycle(
        lifecycle.submitted_priority,
        lifecycle.retries,
        lock_count=lifecycle.lock_count,
        next_ram=lifecycle.next_ram,
    )
    return update_dependencies(
        fresh, lifecycle.unmet_dependencies, lifecycle.failed_dependencies, "a dependency"
    )


def update_dependencies(lifecycle: Lifecycle, unmet: int, failed: int, name: str) -> Lifecycle:
    """Adds to the two counts. `name` is that of a dependency that has failed, if any has."""
    lifecycle = lifecycle._replace(
        unmet_dependencies=lifecycle.unmet_dependencies + unmet,
        failed_dependencies=lifecycle.failed_dependencies + failed,
    )
    if lifecycle.failed_dependencies and lifecycle.state is State.QUEUED:
        ending = Ending(Cause.DEPENDENCY_FAILED, detail=f"{name} did not succeed")
        return lifecycle._replace(state=State.CANCELLED, ending=ending)
    if not lifecycle.failed_dependencies and _dependency_failed(lifecycle):
        return retry(lifecycle)
    return lifecycle


def _dependency_failed(lifecycle: Lifecycle) -> bool:
    return lifecycle.ending is not None and lifecycle.ending.cause is Cause.DEPENDENCY_FAILED


def report(lifecycle: Lifecycle, progress: Progress, limits: Limits) -> Lifecycle:
    if not lifecycle.is_running_attempt(progress.attempt.number):
        return lifecycle
    if progress.ending:
        return _end(lifecycle, progress.ending, limits)
    return lifecycle._replace(state=State.RUNNING) if progress.started else lifecycle


def delay_retry(lifecycle: Lifecycle, first_delay: float, now: float) -> Lifecycle:
    """For one that has just been queued again after a failure."""
    delay = first_delay * 2 ** min(lifecycle.failures - 1, 30)
    return lifecycle._replace(not_before=now + min(delay, max(first_delay, MAX_RETRY_DELAY)))


def run_larger(
    lifecycle: Lifecycle, ending: Ending, container: Container, given: Size | None
) -> Lifecycle | None:
    """Queues it again, at no cost to its retries, if more room may help. Else `report` applies."""
    asked, succeeded = container.request, ending.cause is Cause.EXIT and not ending.exit_code
    ram = given.ram if given else asked.ram
    if succeeded or ending.cause in REGARDLESS_OF_SIZE or not lifecycle.wanted:
        return None
    if given and given.is_below(asked):
        next_ram = asked.ram
    elif ending.cause is Cause.OUT_OF_MEMORY and ram < container.max_ram:
        next_ram = min(2 * ram, container.max_ram)
    else:
        return None
    return lifecycle._replace(state=State.QUEUED, ending=ending, error="", next_ram=next_ram)


def lesson(
    ended: Lifecycle, progress: Progress, container: Container, given: Mapping[int, Size]
) -> Sample | None:
    """What an attempt that has ended says of its kind. `given` is by attempt."""
    asked = container.request
    if not (ended.succeeded and progress.charge and container.is_named) or asked.service:
        return None
    too_small = (it.ram for it in given.values() if ended.next_ram and it.is_below(asked))
    return sample_of(container.profile, progress.charge.use, max(too_small, default=0))


def _end(lifecycle: Lifecycle, ending: Ending, limits: Limits) -> Lifecycle:
    lifecycle = lifecycle._replace(ending=ending, error="")
    again = ending.cause is Cause.SERVICE_UNAVAILABLE
    if ending.cause in COMMAND_ENDED and ending.exit_code != 0:
        lifecycle = lifecycle._replace(failures=lifecycle.failures + 1)
        again = lifecycle.failures <= lifecycle.retries
    elif ending.cause is Cause.VM_LOST:
        lifecycle = lifecycle._replace(losses=lifecycle.losses + 1)
        again = lifecycle.losses <= limits.max_retry_attempts
    elif ending.cause is Cause.START_FAILED:
        lifecycle = lifecycle._replace(failed_starts=lifecycle.failed_starts + 1)
        again = lifecycle.failed_starts < limits.max_dispatch_attempts
    if again and lifecycle.wanted:
        return lifecycle._replace(state=State.QUEUED)
    ran_to_its_end = ending.cause in COMMAND_ENDED
    return lifecycle._replace(state=State.COMPLETE if ran_to_its_end else State.CANCELLED)

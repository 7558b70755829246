"""How a container's state may change. Each rule maps a Standing to the next one.

A rule that changes nothing returns an equal Standing; one that is broken raises ControllerRefused.
"""

from typing import NamedTuple

from dispatch.model.container import Cause, Ending, State
from dispatch.model.controller import ControllerRefused, Progress

COMMAND_ENDED = (Cause.EXIT, Cause.SIGNAL, Cause.OUT_OF_MEMORY)
WITHDRAWN = Ending(Cause.CANCELLED, detail="cancelled on request")


class Limits(NamedTuple):
    max_dispatch_attempts: int
    max_retry_attempts: int


class Standing(NamedTuple):
    """All that the rules know of a container. A new one is `Standing(priority, retries)`."""

    submitted_priority: int
    retries: int = 0
    state: State = State.QUEUED
    wanted: bool = True  # false once its owner has cancelled it
    lock_count: int = 0
    failures: int = 0  # these three count from its submission, or its last `retry`
    losses: int = 0
    false_starts: int = 0
    error: str = ""  # runtime_status.error
    ending: Ending | None = None  # the latest: it stays while the container waits to run again

    @property
    def priority(self) -> int:
        return self.submitted_priority if self.wanted else 0

    @property
    def exit_code(self) -> int | None:
        return self.ending.exit_code if self.ending and self.state is State.COMPLETE else None

    @property
    def failed(self) -> bool:
        return self.state.final and self.exit_code != 0

    def is_running_attempt(self, number: int) -> bool:
        return self.state.held and number == self.lock_count


def lock(standing: Standing) -> Standing:
    if standing.state is not State.QUEUED or not standing.priority:
        raise ControllerRefused(
            f"cannot lock a container that is {standing.state} with priority {standing.priority}"
        )
    return standing._replace(state=State.LOCKED, lock_count=standing.lock_count + 1, ending=None)


def unlock(standing: Standing, limits: Limits) -> Standing:
    if standing.state is not State.LOCKED:
        raise ControllerRefused(f"cannot unlock a container that is {standing.state}")
    unlocked = Ending(Cause.START_FAILED, detail="unlocked before it started")
    return _end(standing, unlocked if standing.wanted else WITHDRAWN, limits)


def set_error(standing: Standing, error: str) -> Standing:
    if not standing.state.held:
        raise ControllerRefused(
            f"cannot set runtime_status of a container that is {standing.state}"
        )
    return standing._replace(error=error)


def set_cancelled(standing: Standing) -> Standing:
    """The dispatcher's cancel (a PUT), which vouches that no process is left."""
    if standing.state is State.COMPLETE:
        raise ControllerRefused("cannot cancel a container that is Complete")
    if standing.state is State.CANCELLED:
        return standing
    if standing.error:
        ending = Ending(Cause.UNSATISFIABLE, detail=standing.error)
    elif standing.wanted:
        ending = Ending(Cause.CANCELLED, detail="cancelled by the dispatcher")
    else:
        ending = WITHDRAWN
    return standing._replace(state=State.CANCELLED, ending=ending)


def cancel(standing: Standing) -> Standing:
    """The owner's cancel. A held container may have a process, so it stays until that has gone."""
    if standing.state is State.QUEUED:
        return standing._replace(wanted=False, state=State.CANCELLED, ending=WITHDRAWN)
    return standing._replace(wanted=False) if standing.state.held else standing


def retry(standing: Standing) -> Standing:
    if not standing.failed:
        return standing
    return Standing(standing.submitted_priority, standing.retries, lock_count=standing.lock_count)


def report(standing: Standing, progress: Progress, limits: Limits) -> Standing:
    if not standing.is_running_attempt(progress.attempt.number):
        return standing
    if progress.ending:
        return _end(standing, progress.ending, limits)
    return standing._replace(state=State.RUNNING) if progress.started else standing


def _end(standing: Standing, ending: Ending, limits: Limits) -> Standing:
    standing = standing._replace(ending=ending, error="")
    again = ending.cause is Cause.SERVICE_UNAVAILABLE
    if ending.cause in COMMAND_ENDED and ending.exit_code != 0:
        standing = standing._replace(failures=standing.failures + 1)
        again = standing.failures <= standing.retries
    elif ending.cause is Cause.VM_LOST:
        standing = standing._replace(losses=standing.losses + 1)
        again = standing.losses <= limits.max_retry_attempts
    elif ending.cause is Cause.START_FAILED:
        standing = standing._replace(false_starts=standing.false_starts + 1)
        again = standing.false_starts < limits.max_dispatch_attempts
    if again and standing.wanted:
        return standing._replace(state=State.QUEUED)
    ran_to_its_end = ending.cause in COMMAND_ENDED
    return standing._replace(state=State.COMPLETE if ran_to_its_end else State.CANCELLED)

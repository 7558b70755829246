"""The reconcile table: what to do about one container, given its record and its processes."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from dispatch.model.container import State
from dispatch.pool.instance import Delivery, Run
from dispatch.queue.mirror import Entry, is_over
from dispatch.scheduler.backend import Backend, SyncState


class Action(Enum):
    NOTHING = auto()
    WAIT = auto()  # until a poll or a probe has shown what is needed to decide
    WARN = auto()  # of a process that the controller does not know, and wait
    PLACE = auto()
    FORGET = auto()  # drop it from the mirror
    UNLOCK = auto()
    GIVE_UP = auto()  # it is Running, and has no process
    STOP = auto()
    DESCRIBE = auto()  # tell the pool what a process that it found needs
    CONFIRM = auto()  # tell the pool that the controller has it as Running
    RESEND = auto()  # the start, to the same VM, where it cannot make a second process
    REPORT = auto()  # tell the controller of a run
    DISMISS = auto()  # delete what the VM keeps of a run, and forget it


class Step(NamedTuple):
    action: Action
    uuid: str
    run: Run | None = None
    reason: str = ""


Decision = tuple[Action, str]
NOTHING, WAIT = (Action.NOTHING, ""), (Action.WAIT, "")
UNPROBED = Action.WAIT, "it may be on an instance that has not been probed yet"


def reconcile(
    uuid: str, entry: Entry | None, runs: Sequence[Run], sync: SyncState, backend: Backend
) -> Step:
    if not runs:
        action, reason = _without_process(entry, sync, backend) if entry else NOTHING
        return Step(action, uuid, None, reason)
    step = Step(Action.NOTHING, uuid)
    for run in runs:
        if run.alive:
            action, reason = _alive(entry, run, sync, backend)
        else:
            action, reason = _exited(entry, run, sync, backend, any(it.alive for it in runs))
        if action not in (Action.NOTHING, Action.WAIT):
            return Step(action, uuid, run, reason)
        if action is Action.WAIT:
            step = Step(action, uuid, run, reason)
    return step


def _without_process(entry: Entry, sync: SyncState, backend: Backend) -> Decision:
    status = entry.status
    if is_over(status):
        return Action.FORGET, ""
    if status.state is State.QUEUED:
        return UNPROBED if backend.may_still_run(status, sync) else (Action.PLACE, "")
    if not sync.identity:
        return WAIT
    if status.locked_by != sync.identity:
        return NOTHING
    if status.state is State.LOCKED:
        return (Action.UNLOCK, "it has no process") if backend.may_unlock(sync) else UNPROBED
    if sync.surveyed_at is None:
        return UNPROBED
    if not backend.is_up_to_date(entry, sync.surveyed_at):
        return WAIT  # it may have completed between the poll and the probe
    return Action.GIVE_UP, "no instance has it any longer"


def _alive(entry: Entry | None, run: Run, sync: SyncState, backend: Backend) -> Decision:
    if run.delivery is Delivery.UNSENT:
        return NOTHING
    if entry and not run.tenant:
        return Action.DESCRIBE, ""
    if entry is None and sync.held_as_of <= run.since:
        return WAIT
    is_stranger = entry is None and not (run.tenant or run.stop_reason)
    if is_stranger and sync.held_as_of <= run.since + backend.unknown_grace:
        return Action.WARN, ""
    if entry is None or not backend.is_current(entry.status, run):
        state = entry.status.state.value if entry else "not in the queue"
        return NOTHING if run.stop_reason else (Action.STOP, f"its container is {state}")
    if not entry.status.priority and not run.stop_reason:
        return Action.STOP, "cancelled on request"
    missed = run.delivery is Delivery.MISSED and not run.stop_reason
    if entry.status.state is State.RUNNING and (missed or not run.confirmed):
        return Action.CONFIRM, ""
    if missed:
        return (Action.RESEND, "") if backend.is_up_to_date(entry, run.delivery_at) else WAIT
    return (Action.REPORT, "") if backend.has_news(entry, run) else NOTHING


def _exited(
    entry: Entry | None, run: Run, sync: SyncState, backend: Backend, another_lives: bool
) -> Decision:
    assert run.exited_at is not None
    dismiss = Action.DISMISS, ""
    if run.delivery is Delivery.UNSENT:
        return dismiss
    if entry is None:
        return dismiss if sync.held_as_of > run.since or backend.has_reported(run) else WAIT
    if not backend.is_current(entry.status, run):
        return dismiss
    if backend.has_news(entry, run):
        return Action.REPORT, ""
    if another_lives:
        return dismiss
    if not backend.is_up_to_date(entry, run.exited_at):
        return WAIT
    action = Action.GIVE_UP if entry.status.state is State.RUNNING else Action.UNLOCK
    return action, "its process has exited"

"""Carries out the steps that need the controller or a VM, one at a time for each container."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf

import structlog

from dispatch.model.backoff import Backoff
from dispatch.model.container import Cause, State
from dispatch.model.controller import ControllerError
from dispatch.model.host import HostError
from dispatch.model.inbox import Inbox
from dispatch.pool import events as ev
from dispatch.pool.instance import Delivery, Run
from dispatch.pool.pool import Pool
from dispatch.pool.stats import Durations
from dispatch.queue.mirror import Entry
from dispatch.scheduler.backend import Backend
from dispatch.scheduler.backoffs import Backoffs, services_of
from dispatch.scheduler.reconcile import Action, Step

log = structlog.get_logger()


class Executor:
    """Puts a container into `changes` whenever it is worth deciding about again."""

    def __init__(self, backend: Backend, pool: Pool, changes: Inbox) -> None:
        self.tasks = asyncio.TaskGroup()
        self.busy: set[str] = set()  # the containers that have a step under way
        self.backoffs = Backoffs(changes, backend.clock)
        self.locks = Backoff(0.25, 60)
        self.time_to_start = Durations()
        self._backend = backend
        self._mirror = backend.mirror
        self._clock = backend.clock
        self._pool = pool
        self._changes = changes
        self.locks_under_way = 0

    @property
    def locks_distrusted_until(self) -> float:
        """After a lock fails, buying pauses until then. Not for ever: a retry needs an instance."""
        if self.locks.pause and self.locks_under_way:
            return inf
        return self.locks.until + 10 * self.locks.pause

    def launch(self, run: Run) -> None:
        """Locks a container that has its claim, and starts it."""
        self._spawn(run.uuid, partial(self._launch, run, self._mirror.entries[run.uuid]))

    def take(self, steps: list[Step]) -> None:
        for step in steps:
            if step.action is Action.STOP and step.run:
                entry = self._mirror.entries.get(step.uuid)
                outlived = not (entry and entry.status.state.held)
                self._pool.handle(step.run.instance, ev.StopWanted(step.run, step.reason, outlived))
            elif step.uuid not in self.busy and self.backoffs.may_operate(step.uuid):
                self._spawn(step.uuid, partial(self._take, step))

    async def _take(self, step: Step) -> None:
        action, uuid, run, reason = step
        entry = self._mirror.entries.get(uuid)
        if action is Action.UNLOCK and entry:
            log.info("unlocking container", ContainerUUID=uuid, Reason=reason)
            await self._backend.unlock(entry)
        elif action is Action.GIVE_UP and entry:
            await self._backend.give_up(entry, reason)
        elif action is Action.REPORT and run:
            await self._backend.report(run)
        elif action is Action.RESEND and run and run.launch:
            await self._pool.start(run, run.launch)
        elif action is Action.DISMISS and run:
            if run.on_vm and run.instance.host:
                await run.instance.host.collect(run.attempt)
            await self._dismiss(run)

    async def _launch(self, run: Run, entry: Entry) -> None:
        try:
            await self._lock(entry)
            launch = await self._backend.prepare(entry, run)
        except ControllerError as error:
            await self._dismiss(run)
            self.backoffs.start_failed(run.uuid, f"it could not be locked: {error}")
            raise
        # While we waited, its VM or a daemon may have gone, or an earlier attempt come to light.
        wanted = entry.status.state is State.LOCKED and entry.status.priority
        possible = run.alive and run.instance.may_start and self._pool.runs[run.uuid] == [run]
        if wanted and possible and not run.stop_reason:
            await self._pool.start(run, launch)
            waited = self._clock.wall() - entry.queued_at
            self.time_to_start.add(max(waited.total_seconds(), 0.0))
        else:
            await self._dismiss(run)

    async def _lock(self, entry: Entry) -> None:
        self.locks_under_way += 1
        try:
            await self._mirror.lock(entry.status.uuid)
        except ControllerError as error:
            # It is no fault that a container was cancelled or deleted just before we came to it.
            exists = entry.status.uuid in self._mirror.entries
            if exists and entry.status.state is State.QUEUED and entry.status.priority:
                self.locks.fail(self._clock.now(), f"containers cannot be locked: {error}")
            raise
        finally:
            self.locks_under_way -= 1
        self.locks.succeed()

    async def _dismiss(self, run: Run) -> None:
        """Forgets a run, having learned what it says of its container and its instance."""
        ending, entry, started = run.process.ending, self._mirror.entries.get(run.uuid), None
        newly_down = None
        if ending and run.delivery is not Delivery.UNSENT:
            started = self._backend.did_start(entry, run)
            if entry and entry.status.state is State.QUEUED:
                if ending.cause is Cause.SERVICE_UNAVAILABLE:
                    service = run.process.transfer.down or entry.container.request.image
                    if self.backoffs.service_failed(run.uuid, service, ending.detail):
                        newly_down = service
                elif started is False:
                    self.backoffs.start_failed(run.uuid, f"it failed to start: {ending.detail}")
        self._pool.handle(run.instance, ev.Dismissed(run, started))
        if newly_down is not None:
            await self._mirror.announce_where(lambda other: newly_down in services_of(other))

    def _spawn(self, uuid: str, operation: Callable[[], Awaitable[None]]) -> None:
        self.busy.add(uuid)
        self.tasks.create_task(self._run(uuid, operation), name=f"container {uuid}")

    async def _run(self, uuid: str, operation: Callable[[], Awaitable[None]]) -> None:
        """Nothing is resent here: after a failure, a later pass decides afresh."""
        try:
            await operation()
        except (ControllerError, HostError) as error:
            if self.backoffs.operation_failed(uuid, str(error)):
                log.warning("operation failed", ContainerUUID=uuid, error=str(error))
        else:
            self.backoffs.operation_succeeded(uuid)
        self.busy.discard(uuid)
        self._changes.add(uuid)

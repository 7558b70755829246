"""The built-in controller and our runner as a backend.

The runner never calls a controller, so we report for it. Every attempt has a number, and the runner
and the controller each ignore a message about an attempt that is over.
"""

import asyncio
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import structlog

from dispatch.backends.native.accounts import Accounts, charge_of
from dispatch.backends.native.carrier import keep_outputs, send_input
from dispatch.backends.native.sizer import Sizer
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.container import Attempt, Cause, Ending, State, Status
from dispatch.model.controller import BuiltinController, ControllerError, Progress
from dispatch.model.host import HostRefused, Launch
from dispatch.model.printed import Printed
from dispatch.model.turns import in_turns
from dispatch.pool.instance import Run
from dispatch.pool.pool import Pool
from dispatch.queue.mirror import Entry
from dispatch.scheduler.backend import Backend, SyncState, price_of

log = structlog.get_logger()

OUTPUT_LOST = "the end of its output could not be read from its instance"
FEED_RETRY = 1.0
ABSORBED_AT_ONCE = 200


@dataclass(slots=True)
class _Reported:
    """How much of a run the controller has."""

    output_size: int = 0
    executors: int = 0
    ending: bool = False
    inputs: set[int] = field(default_factory=set)  # those that its VM has been sent


class NativeBackend(Backend):
    unfit_grace = 3600.0
    unknown_grace = 600.0

    def __init__(self, settings: Settings, controller: BuiltinController, clock: Clock) -> None:
        super().__init__(settings, controller, clock)
        self._controller = controller
        self._reported: WeakKeyDictionary[Run, _Reported] = WeakKeyDictionary()
        self._sizer = Sizer(settings, self.mirror)

    def is_current(self, status: Status, run: Run) -> bool:
        return status.state.held and status.lock_count == run.attempt.number

    def is_up_to_date(self, entry: Entry, moment: float) -> bool:
        return True  # only our own reports change it

    def may_unlock(self, sync: SyncState) -> bool:
        return sync.surveyed_at is not None  # the runner would not notice, and would run on

    def may_still_run(self, queued: Status, sync: SyncState) -> bool:
        return False  # it is queued again only once its process is known to have gone

    def resize(self, uuid: str) -> None:
        if entry := self.mirror.entries.get(uuid):
            self._sizer.resize(entry)

    def has_news(self, entry: Entry, run: Run) -> bool:
        has_begun = run.process.started and entry.status.state is State.LOCKED
        reported = self._reported.get(run, _Reported())
        has_output = run.process.output_size > reported.output_size
        awaits_input = not reported.inputs.issuperset(run.process.transfer.awaited)
        executor_ended = len(run.process.executors) > reported.executors
        return has_begun or has_output or awaits_input or executor_ended or not run.alive

    def has_reported(self, run: Run) -> bool:
        return self._reported.get(run, _Reported()).ending

    async def prepare(self, entry: Entry, run: Run) -> Launch:
        assert run.process.claim
        job, secrets = await self._controller.job(run.uuid), self.settings.secrets
        if unknown := [name for name in job.secrets if name not in secrets]:
            ending = Ending(Cause.UNSATISFIABLE, detail=f"no secret is named {unknown[0]}")
            await self._send(Progress(job.attempt, ending=ending))
        given = {name: value for name, value in secrets.items() if name in job.secrets}
        request, claim = entry.container.request, run.process.claim
        if size := self._sizer.sizes.get(entry):
            await self._send(Progress(job.attempt, size=size))
            # Its CPU limit stays as it asked, so that it may burst beyond its claim.
            request = replace(request, ram=size.ram)
        return Launch(job.attempt, request, claim, price_of(run), job, given)

    async def report(self, run: Run) -> None:
        """Passes on its output, and then its ending if it has one."""
        reported = self._reported.setdefault(run, _Reported())
        for number in set(run.process.transfer.awaited) - reported.inputs:
            await send_input(self._controller, run, number)
            reported.inputs.add(number)
        while True:
            process, offset = run.process, reported.output_size
            printed = await _output(run, offset) if offset < process.output_size else Printed()
            output = printed.data
            is_last = not output or offset + len(output) >= process.output_size
            ending = _ending_of(run) if is_last and process.ending else None
            if ending and not output and offset < process.output_size:
                ending = replace(ending, detail=ending.detail or OUTPUT_LOST)
            if ending and process.transfer.parcel_size:
                ending = await keep_outputs(self._controller, run, ending)
            # The controller ignores a report that would leave a gap, and its ending with it.
            at = offset if output else 0
            progress = Progress(
                run.attempt, None, process.started, at, output, ending, switches=printed.switches
            )
            # Accounts keeps the charge up to date between a start and an ending.
            if ending or not (output and offset):
                progress = replace(
                    progress, charge=charge_of(run), image_digest=process.image_digest
                )
            stored = await self._send(replace(progress, executors=process.executors))
            reported.executors = len(process.executors)
            # A chunk that cannot be read, or that the controller will not take, is skipped.
            reported.output_size = stored if output and stored != offset else process.output_size
            if ending and stored >= at:
                reported.ending = True
                run.instance.log.info(
                    "container ended",
                    ContainerUUID=run.uuid,
                    Cause=ending.cause.value,
                    ExitCode=ending.exit_code,
                )
            if is_last:
                return

    async def unlock(self, entry: Entry) -> None:
        """A plain unlock that landed late would undo the next lock. A report names its attempt."""
        if entry.status.priority:
            await self._end(entry, Ending(Cause.START_FAILED, detail="unlocked before it started"))
        else:
            await self._end(entry, Ending(Cause.CANCELLED, detail="cancelled on request"))

    async def give_up(self, entry: Entry, reason: str) -> None:
        await self._end(entry, Ending(Cause.VM_LOST, detail=reason))

    def did_start(self, entry: Entry | None, run: Run) -> bool | None:
        if run.process.started:
            return True
        failed = run.process.ending and run.process.ending.cause is Cause.START_FAILED
        return False if failed and not run.stop_reason else None

    async def follow_queue(self) -> None:
        """The controller tells of each change as it happens, however long the queue."""
        cursor = ""
        while True:
            try:
                if not cursor and self.settings.dispatch.right_size:
                    for profile, size in (await self._controller.learned_sizes()).items():
                        self._sizer.learn(profile, size)
                with self.mirror.reading() as reading:
                    records, cursor, preview = await self._controller.changes(cursor)
                    async for piece in in_turns([*preview, *records], ABSORBED_AT_ONCE):
                        for status, container in piece:
                            self.mirror.absorb(reading, status, container)
            except ControllerError as error:
                log.debug("cannot follow the queue", error=str(error))  # the polls warn of it
                await asyncio.sleep(FEED_RETRY)

    async def record_usage(self, pool: Pool) -> None:
        interval = self.settings.containers.cloud_vms.poll_interval
        await Accounts(pool, self._controller, interval, self.clock).run()

    async def _end(self, entry: Entry, ending: Ending) -> None:
        attempt = Attempt(entry.status.uuid, entry.status.lock_count or 0)
        await self._send(Progress(attempt, ending=ending))

    async def _send(self, progress: Progress) -> int:
        status, output_size, learned = await self._controller.report(progress)
        if learned:
            self._sizer.learn(*learned)
        self.mirror.record(status)
        return output_size


async def _output(run: Run, offset: int) -> Printed:
    if not (run.on_vm and run.instance.host):
        return Printed()
    try:
        return await run.instance.host.output(run.attempt, offset)
    except HostRefused as error:
        run.instance.log.warning("output is lost", ContainerUUID=run.uuid, error=str(error))
        return Printed()


def _ending_of(run: Run) -> Ending | None:
    ending = run.process.ending
    if ending and ending.cause is Cause.CANCELLED and run.stop_reason:
        return replace(ending, detail=run.stop_reason)
    return ending

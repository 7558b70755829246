"""The VMs of both modes: one with our runner, and one with crunch-run."""

from dataclasses import replace

from dispatch.model.container import Cause, Ending, State
from dispatch.model.host import HostRefused, HostUnreachable, Phase, Process, Report
from dispatch.sim.host import MemoryHost
from dispatch.sim.machine import Machine, Task
from tests.faults.diary import now

NEVER = 10**9
LONG_AFTER = 3600


class RunnerMachine(Machine):
    fails_boot_probe = False
    fails_starts = False

    @property
    def live_tasks(self):
        return [task for task in self.tasks.values() if not task.ending]

    def start(self, launch):
        is_new = launch.attempt not in self.tasks
        super().start(launch)
        if is_new:
            self.announce("accepted", self.tasks[launch.attempt])

    def stop(self, attempt):
        if (task := self.tasks.get(attempt)) and task.phase in (Phase.STARTING, Phase.RUNNING):
            self.announce("signalled", task)
        super().stop(attempt)

    def report(self):
        report = super().report()
        processes = [
            replace(process, stuck=True) if is_stuck(self.tasks[process.attempt]) else process
            for process in report.processes
        ]
        return replace(report, processes=processes)


class RunnerHost(MemoryHost):
    async def boot(self):
        await super().boot()
        if self._machine.fails_boot_probe:
            raise HostRefused("degraded")


class CrunchRunMachine(RunnerMachine):
    """crunch-run moves its container's state itself, and keeps nothing once it has exited."""

    def __init__(self, arvados, dice, *args):
        super().__init__(*args)
        self._arvados = arvados
        self._dice = dice

    def report(self):
        processes = [Process(task.launch.attempt) for task in self.live_tasks]
        probed = not (self.daemons and self._dice.strikes("crunch-run: daemons cannot be probed"))
        return Report(processes, [*self.daemons.values()] if probed else [], self.broken)

    def start(self, launch):
        self.tasks = {task.launch.attempt: task for task in self.live_tasks}
        is_locked = self._arvados.state(launch.attempt.uuid) is State.LOCKED
        if is_locked and launch.attempt not in self.tasks:
            task = Task(launch, self.software.program(self, launch), now())
            self.tasks[launch.attempt] = task
            self._after(
                self._dice.choice([3, 15, 90]) * self._dice.random(),
                task,
                lambda: self._begin(task),
            )
            self.software.watch("accepted", self, task)

    def stop(self, attempt):
        task = self.tasks.get(attempt)
        if task is None or task.ending:
            return
        if task.phase is not Phase.STOPPING:
            self.software.watch("signalled", self, task)
            has_begun, task.phase = task.phase is Phase.RUNNING, Phase.STOPPING
            state = State.CANCELLED if has_begun else State.QUEUED
            seconds = task.program.seconds_to_stop if has_begun else 0
            self._after(seconds, task, lambda: self._finish(task, state, Ending(Cause.CANCELLED)))
            if has_begun and is_stuck(task):
                self._after(LONG_AFTER, task, lambda: self._finish_if_wanted(task))
        raise HostRefused("it is still alive")

    def _finish_if_wanted(self, task):
        """One that ignores its signal works on, and is rightly left to if its owner relents."""
        record = self._arvados.records.get(task.launch.attempt.uuid)
        if record and record.state is State.RUNNING and record.priority:
            self._finish(task, State.COMPLETE, task.program.ending)

    def announce(self, event="", task=None):
        """Only the daemons' runner has news."""
        if task:
            self.software.watch(event, self, task)
        else:
            super().announce(event)

    def _begin_tasks(self):
        """crunch-run knows nothing of daemons."""

    def _begin(self, task):
        uuid, ending = task.launch.attempt.uuid, task.program.ending
        if ending.cause is Cause.START_FAILED or self._arvados.state(uuid) is not State.LOCKED:
            self._finish(task, State.QUEUED, Ending(Cause.START_FAILED))
            return
        task.phase, task.started_at = Phase.RUNNING, now()
        self._arvados.move(uuid, State.RUNNING)
        self._after(task.program.seconds, task, lambda: self._finish(task, State.COMPLETE, ending))
        self.announce("started", task)

    def _finish(self, task, state, ending):
        uuid = task.launch.attempt.uuid
        crashes = self._dice.strikes("crunch-run: crashes", container=uuid)
        self.end(task, ending)
        expected = State.LOCKED if state is State.QUEUED else State.RUNNING
        if not crashes and self._arvados.state(uuid) is expected:
            self._arvados.move(uuid, state)


class CrunchRunHost(RunnerHost):
    """Nothing fences off a command of crunch-run's, but for the limit stated in `start`."""

    def __init__(self, machine):
        super().__init__(machine)
        self._stopped_one = False

    async def probe(self, prices=()):
        self._stopped_one = False
        self._machine.last_prober = self
        return await super().probe(prices)

    async def news(self):
        while not self._stopped_one and self._changes_seen == self._machine.changes:
            self._machine.changed.clear()
            await self._machine.changed.wait()

    async def start(self, launch):
        # A dead dispatcher's start is assumed to land before its successor's first probe.
        if self._reach().last_prober is not self:
            raise HostUnreachable("the connection has closed")
        self._machine.start(launch)

    async def stop(self, attempt):
        self._reach().stop(attempt)
        self._stopped_one = True
        self._machine.changed.set()

    async def collect(self, attempt):
        """crunch-run keeps nothing."""


def is_stuck(task):
    return task.phase is Phase.STOPPING and task.program.seconds_to_stop == NEVER

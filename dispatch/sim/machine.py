"""A VM in memory, which behaves as one with our runner on it does."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dispatch.model.cloud import Power, Vm
from dispatch.model.container import Attempt, Cause, Ending
from dispatch.model.host import (
    Daemon,
    DaemonStatus,
    Health,
    HostRefused,
    Launch,
    Phase,
    Process,
    Report,
    Transfer,
)
from dispatch.model.resources import InstanceType
from dispatch.model.use import Use
from dispatch.runner.spot import GCE_NOTICE, REPLICA_FAILS, REPLICA_STOPS

SUCCESS = Ending(Cause.EXIT, 0)


@dataclass(frozen=True, slots=True)
class Program:
    """What a container does once it is started."""

    seconds: float
    ending: Ending = SUCCESS
    output: bytes = b""
    seconds_to_stop: float = 0.0
    parcel: bytes = b""  # what it leaves for the controller to keep, if it succeeds
    seconds_to_ready: float | None = None  # until its health check passes, if it ever does
    use: Use = Use()  # noqa: RUF009 (it is a tuple)


@dataclass(frozen=True, slots=True)
class DaemonProgram:
    seconds_to_ready: float = 0.0
    seconds_to_stop: float = 0.0
    is_broken: bool = False  # it dies when it should have become ready


@dataclass(slots=True)
class Software:
    """How containers and daemons behave on the machines, and a hook for observing them."""

    program: Callable[["Machine", Launch], Program]
    daemon: Callable[["Machine", Daemon], DaemonProgram] = lambda machine, daemon: DaemonProgram()
    # Called after each event: created, started, ready, failed, ended, daemon, destroyed.
    watch: Callable[[str, "Machine", "Task | None"], None] = lambda event, machine, task: None


@dataclass(slots=True, eq=False)
class Task:
    launch: Launch
    program: Program
    accepted_at: float
    phase: Phase = Phase.STARTING
    started_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    inputs: dict[int, bytes] = field(default_factory=dict)  # so far as they have come
    received: set[int] = field(default_factory=set)
    health: Health = Health.STARTING

    @property
    def awaited(self) -> tuple[int, ...]:
        count = len(self.launch.job.inputs) if self.launch.job and not self.ending else 0
        return tuple(number for number in range(count) if number not in self.received)

    @property
    def parcel(self) -> bytes:
        return self.program.parcel if self.ending == SUCCESS else b""

    @property
    def output(self) -> bytes:
        return b"" if self.started_at is None else self.program.output


@dataclass(eq=False)
class Machine:
    vm: Vm
    type: InstanceType
    software: Software
    ordered_at: float
    booted_at: float
    destroyed_at: float | None = None
    reachable: bool = True
    broken: str = ""
    reclaimed: bool = False
    boots: int = 1
    session: int = 0  # a new one fences off those before it
    tasks: dict[Attempt, Task] = field(default_factory=dict)
    refused: set[Attempt] = field(default_factory=set)
    daemons: dict[str, DaemonStatus] = field(default_factory=dict)
    changes: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    _definitions: dict[str, Daemon] = field(default_factory=dict)
    _proven: dict[str, Daemon] = field(default_factory=dict)
    _timers: dict[object, asyncio.TimerHandle] = field(default_factory=dict)

    @property
    def answers(self) -> bool:
        return self.reachable and self.vm.power is Power.ON and _now() >= self.booted_at

    def report(self) -> Report:
        processes = [*map(_process, self.tasks.values())]
        daemons = [*self.daemons.values()]
        return Report(processes, daemons, self.broken, str(self.boots), reclaimed=self.reclaimed)

    def start(self, launch: Launch) -> None:
        if launch.attempt in self.refused:
            raise HostRefused("that attempt was stopped or collected")
        if launch.attempt not in self.tasks:
            self.tasks[launch.attempt] = Task(launch, self.software.program(self, launch), _now())
            self._begin_tasks()
            self.announce()

    def receive(self, attempt: Attempt, number: int, offset: int, piece: bytes) -> None:
        if (task := self.tasks.get(attempt)) and number in task.awaited:
            before = task.inputs.get(number, b"") if offset else b""
            task.inputs[number] = (
                before[:offset].ljust(offset) + piece + before[offset + len(piece) :]
            )
            if not piece:
                task.received.add(number)
                self._begin_tasks()
                self.announce()

    def stop(self, attempt: Attempt) -> None:
        task = self.tasks.get(attempt)
        if task is None:
            self.refused.add(attempt)
        elif task.phase is Phase.STARTING:
            self.end(task, Ending(Cause.CANCELLED))
        elif task.phase is Phase.RUNNING:
            self._terminate(task, Ending(Cause.CANCELLED, 143))

    def give_spot_notice(self) -> None:
        self.reclaimed, later = True, asyncio.get_running_loop().call_later
        for task in self.tasks.values():
            if task.health is Health.STARTING:
                self._reclaim(task)
            else:
                later(GCE_NOTICE - REPLICA_FAILS, self.set_health, task, Health.FAILED)
                later(GCE_NOTICE - REPLICA_STOPS, self._reclaim, task)
        self.announce()

    def _reclaim(self, task: Task) -> None:
        if task.phase is Phase.RUNNING:
            self._terminate(task, Ending(Cause.VM_LOST, detail="the cloud reclaimed it"))

    def _terminate(self, task: Task, ending: Ending) -> None:
        task.phase = Phase.STOPPING
        self._after(task.program.seconds_to_stop, task, lambda: self.end(task, ending))
        self.announce()

    def end(self, task: Task, ending: Ending) -> None:
        if task.ending is None:
            self._cancel_timer(task)
            task.phase, task.ending, task.ended_at = Phase.EXITED, ending, _now()
            self.announce("ended", task)

    def set_health(self, task: Task, health: Health) -> None:
        if task.phase is Phase.RUNNING and task.health is not Health.FAILED:
            task.health = health
            self.announce(health.value, task)

    def collect(self, attempt: Attempt) -> None:
        if attempt in self.tasks and not self.tasks[attempt].ending:
            raise HostRefused("that attempt has not exited")
        self.tasks.pop(attempt, None)
        self.refused.add(attempt)

    def run_daemon(self, daemon: Daemon) -> None:
        status = self.daemons.get(daemon.name)
        if not (status and daemon.version in (status.version, status.rejected_version)):
            self._bring_up(daemon, rejected="")

    def stop_daemon(self, name: str) -> None:
        def gone() -> None:
            del self.daemons[name], self._definitions[name]
            self._proven.pop(name, None)
            self._begin_tasks()
            self.announce("daemon")

        if name in self.daemons and not self.daemons[name].stopping:
            self._set_daemon(replace(self.daemons[name], ready=False, stopping=True))
            seconds = self.software.daemon(self, self._definitions[name]).seconds_to_stop
            self._after(seconds, name, gone)

    def crash_daemon(self, name: str) -> None:
        if not self.daemons[name].stopping:
            self._bring_up(self._definitions[name], self.daemons[name].rejected_version)

    def lose_processes(self, why: str) -> None:
        """Ends every process at once, as a reboot or a power cut does."""
        for name in self.daemons:
            self._cancel_timer(name)
        for task in self.tasks.values():
            self.end(task, Ending(Cause.VM_LOST, detail=why))
        self.daemons.clear()
        self.boots += 1
        self.session += 1
        self.announce()

    def announce(self, event: str = "", task: Task | None = None) -> None:
        self.changes += 1
        self.changed.set()
        if event:
            self.software.watch(event, self, task)

    def _begin_tasks(self) -> None:
        if all(status.ready for status in self.daemons.values()):
            for task in [task for task in self.tasks.values() if task.phase is Phase.STARTING]:
                if not task.awaited:
                    self._begin(task)

    def _begin(self, task: Task) -> None:
        ending = task.program.ending
        if ending.cause in (Cause.START_FAILED, Cause.BAD_IMAGE, Cause.SERVICE_UNAVAILABLE):
            self.end(task, ending)
            return
        task.phase, task.started_at = Phase.RUNNING, _now()
        self._after(task.program.seconds, task, lambda: self.end(task, ending))
        if (delay := task.program.seconds_to_ready) is not None:
            asyncio.get_running_loop().call_later(delay, self.set_health, task, Health.READY)
        self.announce("started", task)

    def _bring_up(self, daemon: Daemon, rejected: str) -> None:
        name, program = daemon.name, self.software.daemon(self, daemon)

        def come_up() -> None:
            if not program.is_broken:
                self._proven[name] = daemon
                self._set_daemon(replace(self.daemons[name], ready=True))
                self._begin_tasks()
            elif name in self._proven and self._proven[name].version != daemon.version:
                self._bring_up(self._proven[name], rejected=daemon.version)

        self._definitions[name] = daemon
        self._set_daemon(DaemonStatus(name, daemon.version, daemon.claim, False, False, rejected))
        self._after(program.seconds_to_ready, name, come_up)

    def _set_daemon(self, status: DaemonStatus) -> None:
        self.daemons[status.name] = status
        self.announce("daemon")

    def _after(self, seconds: float, owner: object, action: Callable[[], None]) -> None:
        """Each task and daemon has one timer at most."""
        self._cancel_timer(owner)
        self._timers[owner] = asyncio.get_running_loop().call_later(seconds, action)

    def _cancel_timer(self, owner: object) -> None:
        if timer := self._timers.pop(owner, None):
            timer.cancel()


def _process(task: Task) -> Process:
    until = _now() if task.ended_at is None else task.ended_at
    return Process(
        task.launch.attempt,
        task.phase,
        task.launch.claim,
        started=task.started_at is not None,
        seconds=until - task.accepted_at,
        output_size=len(task.output),
        ending=task.ending,
        transfer=Transfer(awaited=task.awaited, parcel_size=len(task.parcel)),
        health=task.health,
        use=task.program.use if task.ending else Use(),
    )


def _now() -> float:
    return asyncio.get_running_loop().time()

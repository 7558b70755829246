"""Plays a workload to the real dispatcher, in virtual time."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil, inf
from random import Random
from sys import maxsize
from typing import cast

import structlog
from pydantic import SecretStr

from dispatch.backends.native.backend import NativeBackend
from dispatch.config.settings import Settings
from dispatch.model.container import Cause, Container, Ending
from dispatch.model.host import Launch
from dispatch.model.sizing import sample_of
from dispatch.placement.capacity import Shape
from dispatch.placement.chooser import Chooser
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.sim.cloud import BOOT_SECONDS, MemoryCloud
from dispatch.sim.controller import MemoryController
from dispatch.sim.loop import VirtualClock, VirtualLoop, run_virtually
from dispatch.sim.machine import SUCCESS, Machine, Program, Software, Task
from dispatch.sim.schedule import Placement, Rental, Schedule
from dispatch.sim.workload import Row

SET_ID = "simulation"
BLANK = SecretStr("")
OUT_OF_MEMORY = Ending(Cause.OUT_OF_MEMORY, 137)
SELDOM = 30 * 86400.0


def simulate(
    rows: Sequence[Row],
    settings: Settings,
    on_row_done: Callable[[], None] = lambda: None,
    boot_seconds: int = round(BOOT_SECONDS),
    jitter_seconds: int = 0,
    learn_from: Sequence[Row] = (),
) -> Schedule:
    """Each boot takes `boot_seconds`, give or take up to `jitter_seconds`."""

    async def play() -> Schedule:
        simulation = _Simulation(rows, faultless(settings), on_row_done)
        simulation.cloud.boot_seconds = boot_seconds
        simulation.cloud.boot_jitter = partial(Random(0).randint, -jitter_seconds, jitter_seconds)
        simulation.learn(learn_from)
        return await simulation.run()

    with no_logs():
        return run_virtually(play())


def faultless(settings: Settings) -> Settings:
    """Nothing fails here, and all news is pushed, so polls and timeouts would find nothing."""
    intervals = ("poll_interval", "probe_interval", "sync_interval", "timeout_booting")
    unlimited = {"max_concurrent_instance_create_ops": 0, "max_probes_per_second": maxsize}
    cloud_vms = settings.containers.cloud_vms.model_copy(
        update=dict.fromkeys(intervals, SELDOM) | unlimited
    )
    enforcing = {"cloud_vms": cloud_vms, "runtime_engine": "docker"}
    return settings.with_dispatch(
        controller="builtin",
        secrets=dict.fromkeys(settings.dispatch.secrets, BLANK),  # their files may be elsewhere
    ).changed(containers=settings.containers.model_copy(update=enforcing))


@contextmanager
def no_logs() -> Iterator[None]:
    before = structlog.get_config()["wrapper_class"]
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    try:
        yield
    finally:
        structlog.configure(wrapper_class=before)


class _Simulation:
    """A container's UUID is the number of its row."""

    def __init__(
        self, rows: Sequence[Row], settings: Settings, on_row_done: Callable[[], None]
    ) -> None:
        self._rows = rows
        self._on_row_done = on_row_done
        self._max_price = settings.dispatch.max_price_per_hour or inf
        self._chooser = Chooser(settings)
        self._shapes: set[Shape] = set()  # the chooser remembers only those that are held
        self._loop = cast(VirtualLoop, asyncio.get_running_loop())
        self._schedule = Schedule(settings.dispatch.policy, rows)
        self._unfinished = len(rows)
        self._all_done = asyncio.Event()
        self._vm_gone = asyncio.Event()
        self._last_pass = -1
        clock = VirtualClock()
        self._controller = MemoryController(settings)
        self.cloud = MemoryCloud(settings, SET_ID, clock, Software(self._program, watch=self._note))
        self._dispatcher = Dispatcher(
            NativeBackend(settings, self._controller, clock),
            self.cloud,
            self.cloud.connect,
            set_id=SET_ID,
            public_key="",
            rng=Random(0),
        )

    def learn(self, rows: Sequence[Row]) -> None:
        for row in rows:
            profile = row.container("").profile
            if row.kind and (sample := sample_of(profile, row.use())):
                self._controller.learn(profile, sample)

    async def run(self) -> Schedule:
        async with asyncio.TaskGroup() as tasks:
            dispatcher = tasks.create_task(self._dispatcher.run(self._pace), name="dispatcher")
            await self._submit()
            if self._unfinished:
                await self._all_done.wait()
            await self._let_warm_instances_go()
            while self.cloud.machines:
                self._vm_gone.clear()
                await self._vm_gone.wait()
            dispatcher.cancel()
        return self._schedule

    async def _let_warm_instances_go(self) -> None:
        settings = self._dispatcher.settings
        if settings.dispatch.warm_instances:
            await self._dispatcher.reconfigure(settings.with_dispatch(warm_instances={}))
            self._dispatcher.mirror.wake_subscribers()

    async def _pace(self, took: float) -> None:
        """One pass a second at most, after all else that happens in that second."""
        await self._settle()
        second = max(ceil(self._loop.time()), self._last_pass + 1)
        if second > self._loop.time():
            await asyncio.sleep(second - self._loop.time())
            await self._settle()
        self._last_pass = second

    async def _settle(self) -> None:
        await self._loop.quiet()
        while self._dispatcher.scheduler.catch_up():
            await self._loop.quiet()

    async def _submit(self) -> None:
        for number, row in sorted(enumerate(self._rows), key=lambda pair: pair[1].submit_s):
            if row.submit_s > self._loop.time():
                await asyncio.sleep(row.submit_s - self._loop.time())
            container = row.container(f"{number:09}")
            if reason := self._why_unsatisfiable(container):
                self._schedule.unsatisfiable[number] = reason
                self._row_done()
            else:
                # To a controller, priority 0 means "do not run". In a workload it is the lowest.
                self._controller.submit(container, row.priority + 1)

    def _why_unsatisfiable(self, container: Container) -> str:
        shape = self._chooser.choose(container.request)
        self._shapes.add(shape)
        if shape.types.fitting and shape.types.fitting[0].price > self._max_price:
            return f"{shape.types.fitting[0].name} alone costs more than MaxPricePerHour"
        return shape.error

    def _program(self, machine: Machine, launch: Launch) -> Program:
        """With too few vCPUs it runs longer. With too little RAM it dies, but only at the end."""
        row = self._rows[int(launch.attempt.uuid)]
        use, seconds = row.use(), row.runtime_s
        if use.cpu_seconds:
            seconds = max(seconds, ceil(round(1000 * use.cpu_seconds / launch.claim.millicores, 6)))
        if (use.peak_ram or 0) > launch.request.ram:
            return Program(seconds, OUT_OF_MEMORY)
        return Program(seconds, use=use)

    def _note(self, event: str, machine: Machine, task: Task | None) -> None:
        now, instance = round(self._loop.time()), machine.vm.id
        if event == "started" and task:
            row, claim = int(task.launch.attempt.uuid), task.launch.claim
            size = claim.millicores / 1000, task.launch.request.ram, round(task.program.seconds)
            self._schedule.placements.append(Placement(row, instance, now, claim.gpus, *size))
        elif event == "ended" and task and task.ending == SUCCESS:
            self._row_done()
        elif event == "destroyed":
            rental = Rental(instance, machine.type, round(machine.ordered_at), now)
            self._schedule.rentals.append(rental)
            self._vm_gone.set()

    def _row_done(self) -> None:
        self._unfinished -= 1
        self._on_row_done()
        if not self._unfinished:
            self._all_done.set()

"""The real dispatcher over the in-memory adapters, for stories told in virtual time."""

import asyncio
import inspect
from contextlib import suppress
from functools import wraps
from random import Random

from dispatch.backends.connect import make_backend
from dispatch.controller import rules
from dispatch.model.container import Container, State
from dispatch.model.resources import Request
from dispatch.pool.events import BehaviorSet
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.sim.cloud import MemoryCloud
from dispatch.sim.controller import MemoryController
from dispatch.sim.loop import VirtualClock, run_virtually
from dispatch.sim.machine import SUCCESS, DaemonProgram, Program, Software
from tests.support.service import merged
from tests.support.settings import make_settings
from tests.support.waiting import source

GB = 10**9
FOREVER = 10**9
MENU = {
    "small": {"VCPUs": 2, "RAM": "8GB", "Price": 0.1},
    "large": {"VCPUs": 8, "RAM": "32GB", "Price": 0.4},
}


def story(test):
    """Runs an async test in virtual time, and fails it if the dispatcher crashed."""

    async def tell(*args, **kwargs):
        await test(*args, **kwargs)
        for task in asyncio.all_tasks():
            if task.get_name() == "dispatcher":
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task

    @wraps(test)
    def run(*args, **kwargs):
        run_virtually(tell(*args, **kwargs))

    del run.__wrapped__  # or pytest would take it for a test of its own event loop
    run.__signature__ = inspect.signature(test)
    return run


class World:
    """Starts a dispatcher. `cloud_vms` are keys of Containers.CloudVMs."""

    def __init__(self, types=MENU, dispatch=None, start=True, sections=None, **cloud_vms):
        self.sections = {
            "InstanceTypes": types,
            "Containers": {"CloudVMs": {"MaxInstances": 0} | cloud_vms},
            "Dispatch": {"Policy": "arvados"} | (dispatch or {}),
        }
        self.sections = merged(self.sections, sections or {})
        self.settings = make_settings(**self.sections)
        self.clock = VirtualClock()
        self.rng = Random(0)
        self.programs = {}
        self.daemon_programs = {}  # by the first word of the command
        self.bought = []  # every machine
        self.starts = []  # (machine, task)
        self.software = Software(self.program, self.daemon_program, self.watch)
        self.controller = MemoryController(self.settings)
        self.cloud = MemoryCloud(self.settings, "ours", self.clock, self.software)
        if start:
            self.start()

    def program(self, machine, launch):
        return self.programs[launch.attempt.uuid]

    def daemon_program(self, machine, daemon):
        return self.daemon_programs.get(daemon.command[0], DaemonProgram())

    def watch(self, event, machine, task):
        if event == "created":
            self.bought.append(machine)
        elif event == "started":
            self.starts.append((machine, task))

    def start(self):
        self.dispatcher = Dispatcher(
            make_backend(self.settings, self.controller, self.clock),
            self.cloud,
            self.cloud.connect,
            set_id="ours",
            public_key="",
            rng=self.rng,
        )
        self.pool = self.dispatcher.pool
        self.task = asyncio.create_task(self.run(), name="dispatcher")

    def run(self):
        return self.dispatcher.run()

    async def kill(self):
        self.task.cancel()
        with suppress(asyncio.CancelledError):
            await self.task

    async def restart(self, **sections):
        """With these sections of the config replaced."""
        await self.kill()
        self.sections |= sections
        self.settings = make_settings(**self.sections)
        self.start()

    def set_behavior(self, vm_id, behavior, reason="an operator says so"):
        self.pool.handle(self.pool.find(vm_id), BehaviorSet(behavior, reason))

    async def reconfigure(self, **dispatch):
        self.sections = merged(self.sections, {"Dispatch": dispatch})
        self.settings = make_settings(**self.sections)
        await self.dispatcher.reconfigure(self.settings)

    def submit(self, uuid, seconds=FOREVER, *, vcpus=1, priority=500, ending=SUCCESS, **more):
        """`more`: the other fields of Program and of Request."""
        program = {key: more.pop(key) for key in ("output", "seconds_to_stop") if key in more}
        self.programs[uuid] = Program(seconds, ending, **program)
        team = more.pop("team", "")
        request = Request(int(vcpus * 1000), more.pop("ram", GB), **more)
        self.controller.submit(Container(uuid, request, team=team), priority)

    def cancel(self, uuid):
        self.controller.change(uuid, rules.cancel(self.lifecycle(uuid)))

    def lifecycle(self, uuid):
        return self.controller.records[uuid].lifecycle

    def state(self, uuid):
        return self.lifecycle(uuid).state

    def why(self, uuid):
        return self.dispatcher.scheduler.explain(uuid)

    def starts_of(self, uuid):
        return [(vm, task) for vm, task in self.starts if task.launch.attempt.uuid == uuid]

    def machine_of(self, uuid):
        return self.starts_of(uuid)[-1][0]

    async def wait(self, seconds):
        await asyncio.wait([self.task], timeout=seconds)
        if self.task.done() and not self.task.cancelled():
            self.task.result()
        elif self.task.done():
            await asyncio.sleep(seconds)

    async def until(self, condition, within=3600):
        deadline = self.clock.now() + within
        while not condition():
            assert self.clock.now() < deadline, f"gave up waiting for {source(condition)}"
            await self.wait(0.5)

    async def running(self, *uuids, within=3600):
        await self.until(lambda: all(self.state(u) is State.RUNNING for u in uuids), within)

    async def drained(self, within=3600):
        """Until every container is final and every VM gone."""
        records = self.controller.records.values()
        await self.until(lambda: all(it.lifecycle.state.final for it in records), within)
        await self.until(lambda: not self.cloud.machines and not self.pool.instances, within)

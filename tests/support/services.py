"""Services over the in-memory controller."""

import asyncio
from dataclasses import replace
from itertools import count

from dispatch.backends.native.services import ServiceController
from dispatch.controller import rules
from dispatch.model.container import Container, HealthCheck
from dispatch.model.controller import ControllerRefused
from dispatch.model.replicas import Outcome, Stage, Version
from dispatch.model.resources import Request
from dispatch.sim.machine import SUCCESS, Program
from tests.support.world import FOREVER, GB, World


class MemoryServices:
    """A ServiceStore. `submit(container, program)` queues a replica."""

    def __init__(self, controller, submit):
        self.stored = {}
        self._controller = controller
        self._submit = submit
        self._templates = {}
        self._numbers = count(1)

    def version(self, request, program, **fields):
        template = repr((request, program))
        self._templates[template] = request, program
        port = min(request.ports).number if request.ports else 0
        return Version(template, HealthCheck(port=port), **fields)

    def spoil(self):
        """From now on, new replicas of every version exit before they are ready."""
        for template, (request, _) in self._templates.items():
            self._templates[template] = request, Program(1)

    async def load(self):
        return list(self.stored.values())

    async def save(self, service):
        stored = self.stored.get(service.key)
        if service.revision != (stored.revision if stored else 0):
            raise ControllerRefused("it has changed meanwhile")
        for it in service.replicas:
            if it.stage is Stage.STOPPING:
                lifecycle = self._controller.records[it.uuid].lifecycle
                self._controller.change(it.uuid, rules.cancel(lifecycle))
        replicas = tuple(it if it.uuid else self._start(service, it) for it in service.replicas)
        service = replace(service, replicas=replicas, revision=next(self._numbers))
        self.stored[service.key] = service
        if service.is_gone:
            del self.stored[service.key]
        return service

    async def outcomes(self, uuids):
        found = {uuid: self._controller.records[uuid].lifecycle for uuid in uuids}
        return {uuid: Outcome(it.ending) for uuid, it in found.items() if it.state.final}

    def _start(self, service, replica):
        request, program = self._templates[service.current.template]
        uuid = f"{service.name}-v{replica.version}-{next(self._numbers):04}"
        request = replace(request, service=service.key, compact=replica.compact)
        self._submit(Container(uuid, request), program)
        return replace(replica, uuid=uuid)


async def run_together(dispatcher, services):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(dispatcher.run())
        tasks.create_task(services.run())


class ServiceWorld(World):
    def __init__(self, *args, **kwargs):
        self.history = []  # after each event on a VM: how many replicas work, and how many run
        super().__init__(*args, start=False, **kwargs)
        self.store = MemoryServices(self.controller, self._submit_replica)
        self.start()

    def run(self):
        self.services = ServiceController(self.dispatcher, self.store)
        return run_together(self.dispatcher, self.services)

    def watch(self, event, machine, task):
        super().watch(event, machine, task)
        self.history.append((len(self.working()), len(self.tasks())))

    async def deploy(
        self, name="web", vcpus=1, ports=(), ready=3, lasts=FOREVER, ending=SUCCESS, stop=1, **more
    ):
        request = Request(int(vcpus * 1000), GB, ports=frozenset(ports))
        request = replace(request, preemptible=more.pop("preemptible", False))
        program = Program(lasts, ending, more.pop("output", b""), stop, seconds_to_ready=ready)
        await self.services.deploy("", name, self.store.version(request, program, **more))

    def service(self, name="web"):
        return self.store.stored[name]

    def tasks(self):
        """The replicas that run and have had no TERM, by UUID: (machine, task)."""
        return {
            attempt.uuid: (machine, task)
            for machine in self.cloud.machines.values()
            for attempt, task in machine.tasks.items()
            if task.phase == "running" and task.launch.request.service
        }

    def working(self):
        return {uuid: it for uuid, it in self.tasks().items() if it[1].health == "ready"}

    def hosts(self):
        """The type of each VM that has a working replica."""
        machines = {machine.vm.id: machine for machine, _ in self.working().values()}
        return sorted(machine.type.name for machine in machines.values())

    async def settled(self, name="web", within=3600):
        def is_settled():
            service = self.service(name)
            stages = [it.stage for it in service.replicas if it.stage is not Stage.STOPPING]
            return not service.target and stages == [Stage.READY] * service.stable.replicas

        await self.wait(6)
        await self.until(is_settled, within)
        await self.wait(0.5)

    def _submit_replica(self, container, program):
        self.programs[container.uuid] = program
        self.controller.submit(container)

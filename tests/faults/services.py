"""Seeds in which services are deployed beside batch work, through the same faults."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import count
from math import inf

from dispatch.backends.native.services import MAX_SILENCE, ServiceController
from dispatch.model.container import Cause, Ending
from dispatch.model.controller import ControllerError
from dispatch.model.host import Health, Phase
from dispatch.model.replicas import Stage
from dispatch.model.resources import Port, Request
from dispatch.sim.machine import Program
from tests.faults import seeds
from tests.faults.diary import later, now
from tests.faults.machines import NEVER
from tests.faults.scenario import GB, Scenario, Work
from tests.faults.simulation import Simulation
from tests.faults.wire import ControllerWire
from tests.support.services import MemoryServices, run_together

PROMISE = 13
QUIET = 900  # seconds without a new replica, which show that nothing moves in circles
EVENTS = ["service: deployed", "service: broken version deployed", "service: scaled"]
EVENTS += ["replica: exits", "replica: fails its checks"]


class ServiceScenario(Scenario):
    """At a limit, replicas may rightly keep other work waiting for ever. Quotas still strike."""

    def __init__(self, seed):
        super().__init__(seed, standalone=True)
        self.has_crowd = False
        self.containers //= 2
        self.sections["Containers"]["CloudVMs"]["MaxInstances"] = 0
        self.sections["Dispatch"]["MaxPricePerHour"] = 0


class StoreWire(ControllerWire):
    reads = ("load", "outcomes")
    writes = ("save",)


class ServiceSimulation(Simulation):
    make_scenario = ServiceScenario

    def __init__(self, seed, diary):
        self.store = None
        self.files = {}  # by service: what was last deployed
        self.last_replica_at = 0
        self._builds = count()
        super().__init__(seed, diary)

    def _run(self):
        self.store = self.store or MemoryServices(self.queue, self._submit_replica)
        store = StoreWire(self.store, self, {"save": self._save_sent})
        self.services = ServiceController(self.dispatcher, store)
        return run_together(self.dispatcher, self.services)

    def new_file(self, name, broken=False):
        dice = self.dice
        ports = frozenset({Port(80)} if dice.random() < 0.4 else ())
        request = Request(dice.choice([250, 1000]), GB, ports=ports)
        seconds, ready = NEVER / 2, dice.uniform(0, 20)
        if broken:
            seconds, ready = dice.choice([(1, None), (seconds, None), (ready + 10, ready)])
        output, stop = b"%d" % next(self._builds), dice.choice([0, 10, 45, 600])
        surge, unavailable = dice.choice([(1, 0), (1, 0), (0, 1), (2, 1)])
        self.files[name] = {
            "request": request,
            "program": Program(
                seconds, Ending(Cause.EXIT, 1), output, stop, seconds_to_ready=ready
            ),
            "replicas": dice.randint(1, 3),
            "max_surge": surge,
            "max_unavailable": unavailable,
            "deregistration_delay": dice.choice([0, 5, 20]),
        }

    async def send(self, name):
        """As a user's command does, which may fail. A service that has no file is undeployed."""
        services, file = self.services, self.files.get(name)
        with suppress(ControllerError):
            if self.dispatcher and file:
                await services.deploy("", name, self.store.version(**file))
            elif self.dispatcher:
                await services.undeploy("", name)

    def working(self, name):
        return [
            (machine, task)
            for machine in self.cloud.machines.values()
            for task in machine.live_tasks
            if task.launch.request.service == name and _works(task)
        ]

    def _submit_replica(self, container, program):
        self.last_replica_at = now()
        self.submit(Work(container, program, priority=500))

    def _save_sent(self, service):
        """We may go by what the VMs have reported, but take out no replica that works unless
        enough of the others are said to."""
        reported = {}  # when, for each replica that was ready in its VM's latest report
        for report, at in self.observer.reports.values():
            reported |= {it.attempt.uuid: at for it in report.processes if _works(it)}
        stored = self.store.stored.get(service.key)
        if not stored or stored.revision != service.revision:
            return  # it will be refused
        before = {it.uuid: it.stage for it in stored.replicas}
        working = {
            task.launch.attempt.uuid for m, task in self.working(service.name) if self._is_up(m)
        }
        left = [it for it in service.replicas if it.stage is Stage.READY and it.uuid in reported]
        minimum = service.current and service.current.replicas - service.current.max_unavailable
        for it in service.replicas:
            was, is_ours = before.get(it.uuid), it.uuid not in self.observer.withdrawn
            is_fresh = now() - reported.get(it.uuid, -inf) < MAX_SILENCE
            goes = was in (Stage.READY, Stage.LEAVING) and it.stage not in (was, Stage.READY)
            if goes and is_ours and is_fresh and it.uuid in working:
                what = f"{it.uuid} is {it.stage}"
                self.diary.check(
                    len(left) >= (minimum or 0), PROMISE, f"{what}, leaving {len(left)}"
                )
                self.diary.check(
                    (was, it.stage) != (Stage.READY, Stage.STOPPING),
                    PROMISE,
                    f"{what} while listed",
                )
            if it.stage is Stage.STOPPING:
                self.observer.replaced.add(it.uuid)

    def _is_up(self, machine):
        return machine.vm.id not in self.observer.killed | self.cloud.doomed


def _works(process):
    return process.phase is Phase.RUNNING and process.health is Health.READY


def strike(sim, name):
    event, working = sim.dice.choice(EVENTS), sim.working(name)
    if event.startswith("replica"):
        if not working:
            return
        machine, task = sim.dice.choice(working)
        if event == "replica: exits":
            machine.end(task, Ending(Cause.SIGNAL, 139))
        else:
            machine.set_health(task, Health.FAILED)
    else:
        if event == "service: scaled":
            sim.files[name]["replicas"] = sim.dice.randint(0, 4)
        else:
            sim.new_file(name, broken="broken" in event)
        sim.carry(sim.send(name))
    sim.dice.count(event, service=name)


async def course(sim):
    scenario, dice = sim.scenario, sim.dice
    names, length = ["web", "api"][: dice.choice([1, 1, 2])], 2 * scenario.storm_seconds
    await asyncio.get_running_loop().quiet()
    for _ in range(scenario.containers):
        later(dice.choice([0, dice.uniform(0, length)]), sim.submit, scenario.work())
    chances, dice.chances = dice.chances, {}
    for name in names:
        sim.new_file(name)
        await sim.send(name)
        for _ in range(5):
            later(120 + dice.uniform(0, length), strike, sim, name)
    await asyncio.sleep(120)
    dice.chances = chances
    await seeds.storm(sim, length, dice.choice([40, 80, 160]))

    sim.calm()
    sim.cloud.lift_quotas()
    seeds.fix_daemons(sim)
    await seeds.settle(sim, 9, lambda: list(sim.in_flight))
    for name in names:
        sim.new_file(name)
    await seeds.settle(sim, PROMISE, partial(_unsettled, sim, names))
    await seeds.settle(sim, PROMISE, lambda: now() - sim.last_replica_at < QUIET and "new replicas")
    sim.diary.check(not _unsettled(sim, names), PROMISE, "a service did not stay whole")
    sim.files.clear()
    for name in names:
        await sim.send(name)
    await seeds.calm(sim)
    await seeds.settle(sim, PROMISE, lambda: list(sim.store.stored))


def _unsettled(sim, names):
    """A good version may be undone while the pool recovers, and its owner then tries again."""
    unsettled = []
    for name in names:
        service, wanted = sim.store.stored.get(name), sim.store.version(**sim.files[name])
        if not (service and service.current and service.current.runs_the_same_as(wanted)):
            sim.carry(sim.send(name))
        outputs = [task.program.output for _, task in sim.working(name)]
        if (
            not service
            or service.target
            or outputs != [sim.files[name]["program"].output] * wanted.replicas
        ):
            unsettled.append(name)
    return unsettled


run_seed = partial(seeds.run_seed, course=course, simulation=ServiceSimulation)

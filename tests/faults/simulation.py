"""One world, and the dispatchers that live and die in it."""

import asyncio
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

from dispatch.backends.connect import make_backend
from dispatch.model.container import Cause, Ending, State
from dispatch.placement.chooser import Chooser
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.sim.loop import VirtualClock
from dispatch.sim.machine import DaemonProgram, Software
from tests.faults.auditor import Auditor
from tests.faults.cloud import FaultyCloud
from tests.faults.diary import later
from tests.faults.dice import PEERS, Dice
from tests.faults.machines import NEVER, CrunchRunHost, CrunchRunMachine, RunnerHost, RunnerMachine
from tests.faults.mishaps import strike_as_it_starts
from tests.faults.observer import Observer
from tests.faults.queues import Arvados, Builtin
from tests.faults.scenario import Scenario
from tests.faults.wire import CloudWire, ControllerWire, HostWire


class Simulation:
    make_scenario = Scenario

    def __init__(self, seed, diary):
        self.diary = diary
        self.scenario = scenario = self.make_scenario(seed)
        self.dice = Dice(seed, diary)
        self.clock = VirtualClock()
        self.settings = scenario.settings()
        self.superseded = []  # earlier settings, and when each was replaced
        self.choosers = [Chooser(self.settings)]
        self.work = {}
        self.locks = Counter()
        self.down_until = dict.fromkeys(PEERS, 0)
        self.is_calm = False
        self._type_changes = []  # for the next start
        self.in_flight = {}  # the world's own tasks
        self.observer = Observer(self)
        self.queue = (Builtin if scenario.standalone else Arvados)(self.settings, self._on_state)
        software = Software(self._program, self._daemon_program, self._on_machine)
        self.cloud = FaultyCloud(self.settings, self.clock, software, scenario, self.dice)
        crunch_run = partial(CrunchRunMachine, self.queue, self.dice)
        self.cloud.make_machine = RunnerMachine if scenario.standalone else crunch_run
        self.dispatcher = None  # while it is dead
        self._start()

    def submit(self, work):
        self.diary.note("submitted", container=work.container.uuid, priority=work.priority)
        self.work[work.container.uuid] = work
        self.queue.add(work)

    def carry(self, coroutine):
        task = asyncio.create_task(coroutine, name="world")
        self.in_flight[task] = None
        task.add_done_callback(self.in_flight.pop)
        task.add_done_callback(self._must_not_fail)
        return task

    def kill_soon(self):
        self.carry(self._kill(self.dispatcher))

    def restart_with(self, change_types):
        self._type_changes.append(change_types)
        self.kill_soon()

    def reconfigure(self):
        self.superseded.append((self.settings, self.clock.now()))
        self.settings = self.scenario.settings()
        self.choosers.append(Chooser(self.settings))
        if self.dispatcher:
            self.carry(self.dispatcher.reconfigure(self.settings))

    def calm(self):
        self.diary.note("FAULTS STOP")
        self.is_calm = True
        self.dice.calm()
        self.cloud.calm()
        self.down_until.update(controller=0, cloud=0)  # TimeoutProbe may need longer to be tried

    async def _kill(self, victim):
        """At some turn of the loop in the next moments, so at any await of any task."""
        await asyncio.sleep(self.dice.choice([0, 0, 0.1, 0.3]) * self.dice.random())
        for _ in range(self.dice.randrange(6)):
            await asyncio.sleep(0)
        if victim and self.dispatcher is victim:
            self.diary.note("dispatcher dies")
            self.dispatcher = None
            self._running.cancel()
            await asyncio.sleep(self.dice.choice([0.01, 2, 20, 90]))
            self._start()

    def _start(self):
        self.diary.note("dispatcher starts")
        while self._type_changes:
            self.scenario.types = self._type_changes.pop()(self.scenario.types)
            self.reconfigure()
        self._auditor = auditor = Auditor(self)
        controller = ControllerWire(
            self.queue, self, {"lock": auditor.lock_sent}, {"waiting": auditor.queue_read}
        )
        sent = {
            "create": auditor.create_sent,
            "set_tags": auditor.touched,
            "destroy": _both(self.observer.destroy_sent, auditor.destroy_sent),
        }
        self.dispatcher = Dispatcher(
            make_backend(self.settings, controller, self.clock),
            CloudWire(self.cloud, self, sent, {"list": auditor.listed}),
            self._connect,
            set_id="ours",
            public_key="",
            rng=Random(self.dice.random()),
        )
        self._running = asyncio.create_task(self._run(), name="dispatcher")
        self._running.add_done_callback(self._must_not_fail)

    def _run(self):
        return self.dispatcher.run()

    def _connect(self, vm, instance_type, secret):
        observer, auditor = self.observer, self._auditor
        auditor.connected(vm, secret)
        machine = self.cloud.every_machine[vm.id]
        sent = {
            "start": _both(partial(observer.start_sent, machine), auditor.start_sent),
            "stop_daemon": partial(observer.stop_daemon_sent, machine),
        }
        probed = _both(
            partial(observer.probe_answered, machine), partial(auditor.probe_answered, machine)
        )
        host = (RunnerHost if self.scenario.standalone else CrunchRunHost)(machine)
        return HostWire(host, self, sent, {"probe": probed})

    def _must_not_fail(self, task):
        if not task.cancelled() and (error := task.exception()):
            self.diary.check(False, 9, "a crash\n" + "".join(traceback.format_exception(error)))

    def _program(self, machine, launch):
        program, about = self.work[launch.attempt.uuid].program, {"container": launch.attempt.uuid}
        if machine.fails_starts or self.dice.strikes("container: fails to start", **about):
            return replace(program, ending=Ending(Cause.START_FAILED))
        if launch.job and self.dice.strikes("container: its registry is down", **about):
            return replace(program, ending=Ending(Cause.SERVICE_UNAVAILABLE, detail="429"))
        if self.dice.strikes("container: will not die", **about):
            return replace(program, seconds_to_stop=NEVER)
        return program

    def _daemon_program(self, machine, daemon):
        seconds = self.dice.uniform(0, 20), self.dice.uniform(0, 10)
        return DaemonProgram(*seconds, is_broken=daemon.command[0] == "broken")

    def _on_machine(self, event, machine, task):
        about = {"attempt": tuple(task.launch.attempt), "ending": task.ending} if task else {}
        self.diary.note(f"{machine.vm.id} ({machine.type.name}) {event}", **about)
        self.observer.on_machine(event, machine, task)
        self._auditor.on_machine(event, machine, task)
        if event == "accepted":
            aim = machine.vm.id, task.launch.attempt.uuid
            later(self.dice.expovariate(1 / 5), strike_as_it_starts, self, *aim)

    def _on_state(self, uuid, before, after):
        self.diary.note(f"{uuid} is {after}")
        self.locks[uuid] += after is State.LOCKED
        self.observer.on_state(uuid, before, after)


def _both(first, second):
    return lambda *args: (first(*args), second(*args))

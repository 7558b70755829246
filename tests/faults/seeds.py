"""The course of one seed: a storm of faults, and then a calm in which all must come right."""

import asyncio
from collections import Counter
from typing import NamedTuple

from dispatch.model.cloud import Tag
from dispatch.model.container import State
from dispatch.model.resources import Request
from dispatch.pool.events import BehaviorSet
from dispatch.pool.instance import IdleBehavior
from dispatch.sim.loop import VirtualLoop
from dispatch.sim.machine import Program
from tests.faults import books, mishaps
from tests.faults.diary import Diary, later, now
from tests.faults.scenario import GB, LARGE_VCPUS, SECRET, Work
from tests.faults.simulation import Simulation

ENOUGH_FOR_EVERY_FAULT = 150  # seeds
PATIENCE = 3 * 3600  # the longest pause is an hour, for a spot type that keeps being reclaimed
OPERATOR_NOTICES_AFTER = 600
MAX_OVERTAKERS = 200
MAX_TURNS_AT_ONCE = 20_000


class Outcome(NamedTuple):
    seed: int
    broken: str
    fired: Counter
    diary: Diary | None


def run_seed(seed, course=None, simulation=Simulation):
    diary, fired = Diary(), Counter()

    async def main():
        asyncio.current_task().set_name("world")
        sim = simulation(seed, diary)
        sim.dice.fired = fired
        running = asyncio.create_task((course or storm_and_calm)(sim), name="world")
        running.add_done_callback(lambda _: diary.alarm.set())
        await diary.alarm.wait()
        if running.done():
            running.result()
            _check_log(sim)

    with diary.taking_the_log(), asyncio.Runner(loop_factory=lambda: _Loop(diary)) as runner:
        runner.run(main())
    return Outcome(seed, diary.broken, fired, diary)


async def storm_and_calm(sim):
    scenario, dice = sim.scenario, sim.dice
    await asyncio.get_running_loop().quiet()
    idle_tasks = len(books.tasks())
    for _ in range(scenario.containers):
        moment = dice.choice([0, 0, dice.uniform(0, scenario.storm_seconds)])
        later(moment, sim.submit, scenario.work())
    if scenario.warms_up:
        await warm_up(sim)
    await storm(sim, scenario.storm_seconds, dice.choice([15, 40, 80]))
    await calm(sim)
    await settle(sim, 9, lambda: sorted(task.get_name() for task in books.tasks())[idle_tasks:])


async def warm_up(sim):
    """A storm from the first moment often leaves no VM on which anything else could go wrong."""
    chances, sim.dice.chances = sim.dice.chances, {}
    await asyncio.sleep(15)
    sim.dice.chances = chances


async def storm(sim, seconds, mean_gap):
    end = now() + seconds
    while now() < end:
        await asyncio.sleep(sim.dice.expovariate(1 / mean_gap))
        busy = [name for name, machine in sim.cloud.machines.items() if machine.live_tasks]
        mishaps.strike_some(sim, aim=sim.dice.choice(busy) if busy else None)
        if sim.dispatcher:
            stray = books.stray_claims(sim.dispatcher)
            sim.diary.check(not stray, 3, f"{stray} kept their room")


async def calm(sim):
    sim.calm()
    fix_daemons(sim)
    await settle(sim, 9, lambda: _wanted(sim))
    if sim.scenario.has_crowd:
        await crowd(sim)
        await settle(sim, 9, lambda: _wanted(sim))
    await settle(sim, 6, lambda: [*sim.cloud.machines, *sim.in_flight, *_wanted(sim)])
    await settle(sim, 9, lambda: books.leftovers(sim.dispatcher))


async def settle(sim, promise, remaining):
    began = now()
    while (left := remaining()) and now() - began < PATIENCE:
        if sim.dispatcher:
            attend(sim, now() - began)
        await asyncio.sleep(15)
    sim.diary.check(not left, promise, f"hours after the last fault, there remain {left}")


def fix_daemons(sim):
    for name, daemon in sim.scenario.daemons.items():
        if daemon["Command"][0] == "broken":
            mishaps.update(sim, name)


def attend(sim, waited):
    """The two things that are left to an operator: holds, and several VMs that never answer."""
    pool = sim.dispatcher.pool
    for instance in list(pool.instances.values()):
        if instance.idle_behavior is IdleBehavior.HOLD:
            pool.handle(instance, BehaviorSet(IdleBehavior.RUN, "the operator is done with it"))
    silent = [name for name, machine in sim.cloud.machines.items() if not machine.answers]
    any_held = any(record.status.state.held for record in sim.queue.unfinished.values())
    any_hung = any(not sim.cloud.machines[name].reachable for name in silent)
    if waited > OPERATOR_NOTICES_AFTER and len(silent) > 1 and (any_held or any_hung):
        sim.diary.note("an operator terminates a VM that never answers", vm=silent[0])
        sim.cloud.terminate(silent[0])


async def crowd(sim):
    """Small containers keep coming, so that no VM would ever empty for a large one by itself."""
    scenario, large, most_vcpus = sim.scenario, None, 0
    for number in range(MAX_OVERTAKERS):
        most_vcpus = max(most_vcpus, sum(it.type.vcpus for it in sim.cloud.machines.values()))
        if number == MAX_OVERTAKERS // 2 and most_vcpus < LARGE_VCPUS:
            # Busy VMs are not emptied for a type that the quota may never allow.
            sim.diary.note("an operator has the quota raised")
            sim.cloud.lift_quotas()
        if number == 12:
            large = scenario.container(Request(5000, GB))
            sim.submit(Work(large, Program(1), priority=900))
        elif large and sim.queue.records[large.uuid].status.state is not State.QUEUED:
            return
        small = Program(sim.dice.uniform(40, 80))
        sim.submit(Work(scenario.container(Request(2000, GB)), small, priority=500))
        await settle(sim, 9, lambda: _wanted(sim, State.QUEUED)[6:])
    sim.diary.check(False, 8, f"{large.uuid} starves")


def _wanted(sim, state=None):
    statuses = (record.status for record in sim.queue.unfinished.values())
    return [
        status.uuid
        for status in statuses
        if (status.priority or status.state.held) and state in (None, status.state)
    ]


def _check_log(sim):
    log = str([fields for _, event, fields in sim.diary.entries if event.startswith(" ")])
    machines = sim.cloud.every_machine.values()
    tags = [item for machine in machines for item in machine.vm.tags.items()]
    secrets = [SECRET, *(value for name, value in tags if name.endswith(Tag.SECRET))]
    sim.diary.check(not any(secret in log for secret in secrets), 7, "a secret was logged")


class _Loop(VirtualLoop):
    """Notices a task that spins, which would stop virtual time for good."""

    def __init__(self, diary):
        super().__init__()
        self._diary = diary
        self._turns = 0
        self.set_exception_handler(lambda _, context: diary.check(False, 9, str(context)))

    def _pass_time(self, seconds):
        self._turns = 0 if seconds else self._turns + 1
        if self._turns == MAX_TURNS_AT_ONCE:
            self._diary.check(False, 9, "a task spins")
        super()._pass_time(seconds)

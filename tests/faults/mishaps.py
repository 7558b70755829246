"""Faults that come at a time of their own. Each is given the simulation and a victim."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from dispatch.model.cloud import Power
from dispatch.pool.events import BehaviorSet, Killed, StopWanted
from dispatch.pool.instance import IdleBehavior
from tests.faults.diary import later, now

EVERYONE = "everyone"
MISHAPS = {}  # by name: (how to pick its victims, what to do to one)


def mishap(name, victims=lambda sim: [EVERYONE]):
    def register(strike):
        MISHAPS[name] = victims, strike
        return strike

    return register


def strike_as_it_starts(sim, name, uuid):
    """Faults at random times would mostly find nothing running."""
    dice = sim.dice
    if dice.strikes("container: a mishap as it starts"):
        strike_some(sim, aim=name)
    if name in sim.cloud.never_hidden and dice.strikes("cloud: busy VM is not listed", vm=name):
        sim.cloud.hide(name)
    busy = [machine for machine in sim.cloud.machines.values() if machine.live_tasks]
    if len(busy) > 1 and dice.strikes("dispatcher: cut off from several busy VMs"):
        cut_off(["host"], sim, EVERYONE, lengths=[200])
    if uuid in held(sim) and dice.strikes("user: cancels one that runs", container=uuid):
        cancel(sim, uuid)


def strike_some(sim, aim):
    """Several at once, and at one victim if they can: it takes a coincidence to break a promise."""
    names = sim.dice.mishaps
    for name in sim.dice.sample(names, min(sim.dice.choice([1, 1, 2, 4]), len(names))):
        victims, strike = MISHAPS[name]
        if candidates := victims(sim):
            victim = aim if aim in candidates else sim.dice.choice(candidates)
            aim = aim if victim == EVERYONE else victim
            sim.dice.count(name, victim=victim)
            strike(sim, victim)


def vms(sim):
    return [name for name, machine in sim.cloud.machines.items() if machine.answers]


def vms_with_daemons(sim):
    return [name for name in vms(sim) if sim.cloud.machines[name].daemons]


def instances(sim):
    pool = sim.dispatcher.pool.instances.values() if sim.dispatcher else ()
    return [instance.id for instance in pool if instance.vm]


def unfinished(sim):
    return list(sim.queue.unfinished)


def held(sim):
    return [uuid for uuid, record in sim.queue.unfinished.items() if record.status.state.held]


def failed(sim):
    records = sim.queue.records.items() if sim.scenario.standalone else ()
    return [
        uuid for uuid, it in records if it.lifecycle.failed and not it.container.request.service
    ]


def daemons(sim):
    return list(sim.scenario.daemons)


@mishap("dispatcher: killed", lambda sim: [EVERYONE] if sim.dispatcher else [])
def _(sim, victim):
    sim.kill_soon()


@mishap("dispatcher: wall clock jumps")
def _(sim, victim):
    sim.clock.epoch += timedelta(days=sim.dice.choice([-730, -1, 1, 730]))


def cut_off(peers, sim, victim, lengths=(20, 20, 60, 250)):
    until = now() + sim.dice.choice(lengths)
    for peer in peers:
        sim.down_until[peer] = max(sim.down_until[peer], until)


mishap("dispatcher: cut off from everything")(partial(cut_off, ["controller", "cloud", "host"]))
mishap("dispatcher: cut off from every VM")(partial(cut_off, ["host"]))
mishap("controller: outage")(partial(cut_off, ["controller"]))
mishap("cloud: outage")(partial(cut_off, ["cloud"]))


@mishap("dispatcher: killed as listings lag", lambda sim: sim.dispatcher and sim.cloud.never_hidden)
def _(sim, name):
    sim.cloud.hide(name)
    sim.kill_soon()


@mishap("image: has no engine")
def _(sim, victim):
    sim.cloud.image_broken_until = now() + sim.dice.choice([60, 300, 900])


@mishap("cloud: vCPU quota is cut")
def _(sim, victim):
    sim.cloud.vcpu_quota[sim.dice.choice([False, False, True])] = sim.dice.choice([0, 4, 8, 10])


@mishap("config: types are renamed", lambda sim: [EVERYONE] if sim.dispatcher else [])
def _(sim, victim):
    # The daemons' definitions name "large".
    sim.restart_with(lambda types: {n if n == "large" else f"{n}x": it for n, it in types.items()})


@mishap("config: prices are cut", lambda sim: [EVERYONE] if sim.dispatcher else [])
def _(sim, victim):
    sim.restart_with(lambda types: {n: it | {"Price": it["Price"] / 2} for n, it in types.items()})


@mishap("vm: hangs", vms)
def hang(sim, name):
    sim.cloud.machines[name].reachable = False


@mishap("vm: cut off for a while", vms)
def cut_off_vm(sim, name):
    hang(sim, name)
    seconds = sim.dice.choice([15, 80, 120, 170])
    later(seconds, setattr, sim.cloud.machines[name], "reachable", True)


@mishap("vm: cut off and not listed", lambda sim: sim.cloud.never_hidden)
def _(sim, name):
    sim.cloud.hide(name)
    cut_off_vm(sim, name)


@mishap("vm: reboots", vms)
def _(sim, name):
    machine = sim.cloud.machines[name]
    machine.booted_at = now() + sim.dice.uniform(5, 40)
    machine.fails_boot_probe = sim.dice.strikes("vm: fails its boot probe")
    machine.lose_processes("it rebooted")


@mishap("vm: powers off", vms)
def _(sim, name):
    machine = sim.cloud.machines[name]
    machine.vm = replace(machine.vm, power=Power.OFF)
    machine.lose_processes("it powered off")


@mishap("vm: vanishes", lambda sim: list(sim.cloud.machines))
def _(sim, name):
    sim.cloud.terminate(name)


@mishap("vm: says it is broken", vms)
def _(sim, name):
    sim.cloud.machines[name].broken = "its disk is full"


@mishap("daemon: dies", vms_with_daemons)
def _(sim, name):
    machine = sim.cloud.machines[name]
    machine.crash_daemon(sim.dice.choice(list(machine.daemons)))


@mishap("daemon: updated", daemons)
@mishap("daemon: added", lambda sim: [] if "extra" in sim.scenario.daemons else ["extra"])
def update(sim, name, program="works"):
    sim.scenario.daemons[name] = sim.scenario.daemon(name, program)
    sim.reconfigure()


mishap("daemon: updated to a broken version", daemons)(partial(update, program="broken"))


@mishap("daemon: removed", daemons)
def _(sim, name):
    del sim.scenario.daemons[name]
    sim.reconfigure()


@mishap("user: changes a priority", unfinished)
def _(sim, uuid):
    sim.queue.set_priority(uuid, sim.dice.choice([1, 500, 1000]))


@mishap("user: cancels", unfinished)
def cancel(sim, uuid):
    sim.observer.withdrawn.add(uuid)
    sim.queue.set_priority(uuid, 0)


@mishap("user: cancels and thinks again", lambda sim: [] if sim.scenario.standalone else held(sim))
def _(sim, uuid):
    cancel(sim, uuid)
    later(sim.dice.uniform(0, 60), setattr, sim.queue.records[uuid], "priority", 500)


@mishap("user: deletes", lambda sim: [] if sim.scenario.standalone else unfinished(sim))
def _(sim, uuid):
    sim.observer.withdrawn.add(uuid)
    sim.queue.delete(uuid)


@mishap("user: retries", failed)
def _(sim, uuid):
    sim.observer.forgive(uuid)
    sim.queue.retry(uuid)


def tell(sim, name, event):
    sim.dispatcher.pool.handle(sim.dispatcher.pool.find(name), event)


def set_behavior(behavior, sim, name):
    tell(sim, name, BehaviorSet(behavior, "an operator says so"))


mishap("operator: holds", instances)(partial(set_behavior, IdleBehavior.HOLD))
mishap("operator: resumes", instances)(partial(set_behavior, IdleBehavior.RUN))


@mishap("operator: drains", instances)
def _(sim, name):
    sim.observer.drained.add(name)
    set_behavior(IdleBehavior.DRAIN, sim, name)


@mishap("operator: kills an instance", instances)
def _(sim, name):
    sim.observer.killed.add(name)
    tell(sim, name, Killed("an operator says so"))


@mishap("operator: kills a container", lambda sim: sim.dispatcher and [*sim.dispatcher.pool.runs])
def _(sim, uuid):
    sim.observer.withdrawn.add(uuid)
    for run in sim.dispatcher.pool.runs[uuid]:
        sim.dispatcher.pool.handle(run.instance, StopWanted(run, "an operator says so"))

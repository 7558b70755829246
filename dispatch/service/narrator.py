"""Says what a dry run sees and what it would do, each time that either changes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from math import inf

from dispatch.model.cloud import CloudError
from dispatch.model.text import counted, printable
from dispatch.placement.snapshot import Buy, Plan, Retire, Start
from dispatch.pool.events import Dismissed
from dispatch.pool.instance import Instance
from dispatch.pool.pool import Pool
from dispatch.queue.mirror import Entry
from dispatch.scheduler.dispatcher import Dispatcher
from dispatch.scheduler.reconcile import Action, Step

PAUSE = 1.0
MAX_CONTAINERS = 1000  # the rest are only counted


class Narrator:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        # A write that changes nothing is tried again and again.
        self._say_once = lru_cache(maxsize=10_000)(self.say)

    def say(self, line: str) -> None:
        self._write(printable(line))

    def would(self, action: str) -> None:
        self._say_once(f"would {action}")

    async def follow(self, dispatcher: Dispatcher) -> None:
        with suppress(CloudError):  # the listings will show the same
            if strangers := await dispatcher.cloud.count_strangers():
                self.say(f"would leave alone {counted(strangers, 'VM')} with another set id")
        said: dict[str, None] = {}
        while True:
            await asyncio.sleep(min(PAUSE, dispatcher.settings.containers.cloud_vms.poll_interval))
            lines = dict.fromkeys(_review(dispatcher))
            for line in lines:
                if line not in said:
                    self.say(line)
            said = lines


def _review(dispatcher: Dispatcher) -> Iterator[str]:
    pool, mirror = dispatcher.pool, dispatcher.mirror
    if staleness := dispatcher.poller.staleness:
        yield f"cannot see the queue: {staleness}"
    if error := pool.sync.error:
        yield f"cannot see the instances: {error}"
    if not _has_looked_at_all(pool):
        return  # a plan made now would buy what we may already have
    steps, plan = dispatcher.scheduler.decide()
    yield f"sees {counted(len(pool.instances), 'instance')}"
    yield from map(_about_instance, pool.instances.values())
    yield f"sees {counted(len(mirror.entries), 'container')} held or at the head of the queue"
    waiting = (entry for uuid, entry in mirror.entries.items() if uuid not in mirror.taken)
    for entry in islice(chain(mirror.taken.values(), waiting), MAX_CONTAINERS):
        yield _about_container(entry, dispatcher.scheduler.explain(entry.status.uuid))
    yield from _about_steps(steps, dispatcher.settings.standalone)
    yield from _about_plan(plan, pool)
    for step in steps:
        if step.action is Action.DISMISS and step.run:
            # From our own memory alone, or its instance would seem busy.
            pool.handle(step.run.instance, Dismissed(step.run))


def _has_looked_at_all(pool: Pool) -> bool:
    listed = pool.sync.listed_at > -inf or bool(pool.sync.error)
    return listed and all(it.accounted_for or it.probe_error for it in pool.instances.values())


def _about_instance(instance: Instance) -> str:
    facts = [
        f"type {instance.type.name}",
        instance.worker_state.value,
        f"idle behavior {instance.idle_behavior.value}",
        counted(len(instance.live_runs), "container"),
    ]
    trouble = instance.shutdown.reason if instance.shutdown else instance.probe_error
    return f"sees instance {instance.id}: {', '.join(facts)}{_aside(trouble)}"


def _about_container(entry: Entry, explanation: str) -> str:
    status = entry.status
    types = ", ".join(it.name for it in entry.shape.types.eligible) or "no type"
    facts = f"{status.state.value}, priority {status.priority}, fits {types}"
    return f"sees container {status.uuid}: {facts}{_aside(explanation)}"


def _about_steps(steps: list[Step], standalone: bool) -> Iterator[str]:
    give_up = "report the loss of" if standalone else "cancel"
    verbs = {Action.UNLOCK: "unlock", Action.STOP: "stop", Action.GIVE_UP: give_up}
    for step in steps:
        if step.action in verbs:
            yield f"would {verbs[step.action]} container {step.uuid}: {step.reason}"


def _about_plan(plan: Plan, pool: Pool) -> Iterator[str]:
    purchases: Counter[str] = Counter()
    for action in plan.actions:
        match action:
            case Start(uuid, key):
                yield f"would start container {uuid} on instance {pool.instances[key].id}"
            case Retire(key, reason):
                yield f"would destroy instance {pool.instances[key].id}: {reason}"
            case Buy(instance_type):
                purchases[instance_type.name] += 1
    for name, count in purchases.items():
        yield f"would create {counted(count, 'instance')} of type {name}"


def _aside(text: str) -> str:
    return f" ({text})" if text else ""

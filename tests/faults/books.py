"""The one look inside the dispatcher: whether its books balance, and what it keeps."""

import asyncio
import gc
import sys
from collections import deque
from types import FunctionType, ModuleType

from dispatch.model.inbox import Inbox
from dispatch.pool.instance import Run

SMALL_RING = 1000


def stray_claims(dispatcher):
    """Claims of containers that have no process."""
    return [
        holder.uuid
        for instance in dispatcher.pool.instances.values()
        for holder in instance.claims
        if isinstance(holder, Run) and holder not in instance.live_runs
    ]


def leftovers(dispatcher):
    """The names of the tables that are not empty, found by looking so that none is forgotten."""
    scheduler, pool, mirror = dispatcher.scheduler, dispatcher.pool, dispatcher.mirror
    parts = [scheduler, scheduler.pending, scheduler.executor, scheduler.executor.backoffs]
    parts += [pool, dispatcher.backend]
    parts += [mirror, mirror.refusals, dispatcher.poller]
    lasting = ("_subscribers", "counts", "_finished", "_readings", "capacities")
    return [
        f"{type(part).__name__}.{name}"
        for part in parts
        for name, table in vars(part).items()
        if isinstance(table, dict | set | list | deque | Inbox) and table and name not in lasting
    ]


def tasks():
    return [task for task in asyncio.all_tasks() if not task.get_name().startswith("world")]


def weigh(dispatcher):
    """The bytes that it and its tasks can reach, short of the simulated world."""
    seen, waiting, total = set(), [dispatcher, *tasks()], 0
    while waiting:
        thing = waiting.pop()
        if id(thing) not in seen and not _is_outside(thing):
            seen.add(id(thing))
            total += sys.getsizeof(thing)
            waiting += gc.get_referents(thing)
    return total


def _is_outside(thing):
    if isinstance(thing, type | ModuleType | FunctionType | asyncio.AbstractEventLoop):
        return True
    if isinstance(thing, deque) and thing.maxlen and thing.maxlen <= SMALL_RING:
        return True  # it takes days to fill, but cannot grow past that
    return type(thing).__module__.startswith(("tests.", "dispatch.sim."))

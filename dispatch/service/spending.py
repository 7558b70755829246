"""Tells the scheduler what teams and batches have spent, as the built-in controller has it."""

import asyncio
from functools import partial

import structlog

from dispatch.controller import budgets
from dispatch.controller.errors import StorageError
from dispatch.controller.store import Store
from dispatch.placement.fair_share import MEMORY
from dispatch.scheduler.dispatcher import Dispatcher

log = structlog.get_logger()

INTERVAL = 1.0


async def load_spending(store: Store, dispatcher: Dispatcher) -> None:
    """Before the first pass, so that a restart starts nothing that is over its budget."""
    recent = partial(budgets.recent_costs, since_uptime=store.database.uptime() - MEMORY)
    loads = dispatcher.scheduler.team_loads
    loads.recall(await store.database.read(recent), dispatcher.clock.now())
    await _read_budgets(store, dispatcher)


async def follow_spending(store: Store, dispatcher: Dispatcher) -> None:
    refresh = partial(_read_budgets, store, dispatcher)
    while True:
        try:
            await store.notifier.poll(budgets.CHANGED, INTERVAL, refresh, enough=lambda _: False)
        except StorageError as error:
            log.debug("cannot read the budgets", error=str(error))  # the health check says so
            await asyncio.sleep(INTERVAL)


async def _read_budgets(store: Store, dispatcher: Dispatcher) -> None:
    teams, now = dispatcher.settings.dispatch.teams, dispatcher.clock.wall()
    async with dispatcher.scheduler.budgets.reading() as recorded:
        recorded |= await store.database.read(partial(budgets.read, teams=teams, now=now))

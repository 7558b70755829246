"""Keeps the spot types at the cloud's present prices, so that the cheapest is bought."""

import asyncio
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import structlog

from dispatch.model.cloud import CloudError
from dispatch.model.resources import InstanceType
from dispatch.scheduler.dispatcher import Dispatcher

log = structlog.get_logger()

FIRST_WAIT = 5.0  # for which the first purchases wait for prices
RETRY_AFTER = 300.0


@runtime_checkable
class SpotMarket(Protocol):
    async def spot_prices(self, types: Sequence[InstanceType]) -> dict[str, float]:
        """In dollars an hour, by provider type. It may lack some, and have others."""


async def run_at_spot_prices(dispatcher: Dispatcher) -> None:
    """Runs the dispatcher. With Arvados, types are chosen by their configured prices, as there."""
    settings, cloud = dispatcher.settings, dispatcher.cloud
    interval = settings.containers.cloud_vms.driver_parameters.spot_price_update_interval
    types = [it for it in settings.instance_types.values() if it.preemptible]

    async def update(market: SpotMarket) -> float:
        """Returns how long to wait until the next."""
        try:
            prices = await market.spot_prices(types)
        except CloudError as error:
            log.warning("cannot get today's spot prices, so the last ones stand", error=str(error))
            return min(interval, RETRY_AFTER)
        if prices != dispatcher.settings.spot_prices:
            await dispatcher.reconfigure(dispatcher.settings.with_spot_prices(prices))
        return interval

    async def follow(market: SpotMarket, first: asyncio.Task[float]) -> None:
        await asyncio.sleep(await first)
        while True:
            await asyncio.sleep(await update(market))

    async with asyncio.TaskGroup() as tasks:
        if settings.standalone and types and interval and isinstance(cloud, SpotMarket):
            first = tasks.create_task(update(cloud), name="first spot prices")
            tasks.create_task(follow(cloud, first), name="spot prices")
            await asyncio.wait([first], timeout=FIRST_WAIT)
        await dispatcher.run()

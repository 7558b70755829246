"""What our spot instances have cost by the hour since they were launched."""

import asyncio
import re
from collections.abc import Sequence
from datetime import datetime
from xml.etree.ElementTree import Element

import structlog

from dispatch.cloud.ec2.api import Ec2Api, filters, text, timestamp
from dispatch.cloud.ec2.instances import Instance, Market
from dispatch.cloud.remote.errors import Refusal
from dispatch.cloud.remote.replies import malformed
from dispatch.model.cloud import CloudError, Price

log = structlog.get_logger()

TIMEOUT = 15.0  # a listing waits for this
RETRY_AFTER = 300.0


class SpotPrices:
    def __init__(self, api: Ec2Api, interval: float) -> None:
        self._api = api
        self._interval = interval
        self._history: dict[Market, list[Price]] = {}
        self._asked_about: set[Market] = set()
        self._due = 0.0

    async def refresh(self, instances: Sequence[Instance]) -> None:
        """Asks if the interval has passed or a market is new. A failure keeps the old prices."""
        markets = {instance.market for instance in instances if instance.market}
        now = asyncio.get_running_loop().time()
        if not (self._interval and markets) or (markets <= self._asked_about and now < self._due):
            return
        self._asked_about, self._due = markets, now + min(self._interval, RETRY_AFTER)
        since = min(instance.launched_at for instance in instances if instance.market)
        try:
            async with asyncio.timeout(TIMEOUT):
                self._history = await self._fetch(markets, since)
        except (Refusal, CloudError, TimeoutError) as error:
            log.warning("cannot get spot prices", error=str(error) or "timed out")
        else:
            self._due = now + self._interval

    def of(self, instance: Instance, surcharge: float) -> tuple[Price, ...]:
        """From the price that was in force at its launch."""
        history = self._history.get(instance.market, []) if instance.market else []
        earlier = sum(price.since <= instance.launched_at for price in history)
        return tuple(Price(p.since, p.per_hour + surcharge) for p in history[max(earlier - 1, 0) :])

    async def _fetch(self, markets: set[Market], since: datetime) -> dict[Market, list[Price]]:
        wanted = {
            "instance-type": sorted({market.provider_type for market in markets}),
            "availability-zone": sorted({market.zone for market in markets}),
            "product-description": ["Linux/UNIX"],
        }
        history: dict[Market, set[Price]] = {}
        for item in await self._api.describe(
            "DescribeSpotPriceHistory",
            "spotPriceHistorySet",
            StartTime=since.isoformat(timespec="seconds"),
            Filter=filters(wanted),
        ):
            market = Market(text(item, "instanceType"), text(item, "availabilityZone"))
            history.setdefault(market, set()).add(read_price(item))
        return {market: sorted(prices) for market, prices in history.items()}


def read_price(item: Element) -> Price:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", dollars := text(item, "spotPrice")):
        raise malformed("spotPrice is not a price")
    return Price(timestamp(item, "timestamp"), float(dollars))

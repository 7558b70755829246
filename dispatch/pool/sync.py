"""The pool's calls to the cloud, and its loop of listings."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import inf
from typing import TypeVar

import structlog

from dispatch.model.clock import Clock
from dispatch.model.cloud import Cloud, CloudError, RateLimited, Vm
from dispatch.model.inbox import Inbox
from dispatch.pool.offerings import Offerings
from dispatch.pool.stats import Stats

log = structlog.get_logger()

T = TypeVar("T")
Take = Callable[[Sequence[Vm], float], Awaitable[None]]  # a listing, and when it was asked for

MIN_LISTING_GAP = 1.0
EAGER_INTERVAL = 5.0  # while some instance waits for what only a listing can tell


class CloudSync:
    def __init__(
        self, cloud: Cloud, interval: float, offerings: Offerings, stats: Stats, clock: Clock
    ) -> None:
        self.list_soon = Inbox()
        self.listed_at = -inf  # when the latest complete listing was asked for
        self.error = ""  # of the latest listing
        self._cloud = cloud
        self._interval = interval
        self._offerings = offerings
        self._stats = stats
        self._clock = clock
        self._first_listed_at = inf
        self._logged: dict[str, str] = {}  # by operation, so that a repeated error is logged once

    @property
    def is_complete(self) -> bool:
        """Whether listings have had time to show every VM that an earlier dispatcher made."""
        return self.listed_at >= self._first_listed_at + self._cloud.listing_lag

    async def call(self, operation: str, request: Callable[[], Awaitable[T]]) -> T:
        """Every call to the cloud comes through here, so that all of them heed a rate limit."""
        throttle, now = self._offerings.throttle, self._clock.now
        while throttle.active(now()):
            await asyncio.sleep(throttle.until - now())
        try:
            result = await request()
        except CloudError as error:
            self._stats.operations[operation, True] += 1
            self._stats.cloud_errors[type(error)] += 1
            if isinstance(error, RateLimited):
                self._offerings.throttled(error, now())
            if self._logged.get(operation) != str(error):
                self._logged[operation], name = str(error), type(error).__name__
                log.warning("cloud error", Operation=operation, Kind=name, error=str(error))
            raise
        self._stats.operations[operation, False] += 1
        self._logged.pop(operation, None)
        if not throttle.active(now()):
            throttle.succeed()
        return result

    async def keep_listing(self, take: Take, review: Callable[[], bool]) -> None:
        """`review` follows each attempt, and returns whether another is needed soon."""
        pause = MIN_LISTING_GAP
        while True:
            await self._list(take)
            eager = review() or not self.is_complete
            due = self._clock.now() + min(self._interval, pause if eager else inf)
            await asyncio.sleep(min(MIN_LISTING_GAP, self._interval))
            was_asked = await self.list_soon.wait(due)
            pause = MIN_LISTING_GAP if was_asked else min(pause * 2, EAGER_INTERVAL)

    async def keep_sweeping(self) -> None:
        counted = False
        while True:
            try:
                if not counted and (strangers := await self._cloud.count_strangers()):
                    log.warning(
                        "VMs with another instance set id are running; if they are an earlier "
                        "configuration's, nothing will ever destroy them",
                        Count=strangers,
                    )
                counted = True
            except CloudError as error:
                log.debug("cannot count other dispatchers' VMs", error=str(error))
            with suppress(CloudError):  # it is logged, and the next sweep finds the same things
                await self.call("Sweep", self._cloud.sweep)
            await asyncio.sleep(self._interval)

    async def _list(self, take: Take) -> None:
        asked = self._clock.now()
        try:
            vms = await self.call("List", self._cloud.list)
        except CloudError as error:
            self.error = str(error)
            return
        self.error, self._first_listed_at = "", min(self._first_listed_at, self._clock.now())
        await take(vms, asked)
        self.listed_at = asked

"""What has to be watched as it happens: the loop's lag, and the history for the plots."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from dispatch.model.clock import Clock
from dispatch.pool.stats import Durations

BEAT = 0.25
POINT_INTERVAL = 3.0
POINTS = 1200  # an hour


class Point(NamedTuple):
    """A figure is None while it is unknown."""

    at: float  # monotonic, so that a plot survives a change of date
    waiting: int | None
    running: int | None
    instances: int | None
    price: float | None
    spent: float | None


class Pulse:
    def __init__(self, clock: Clock, measure: Callable[[], Awaitable[Point]]) -> None:
        self.lag = Durations()
        self.history: deque[Point] = deque(maxlen=POINTS)
        self._clock = clock
        self._measure = measure

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._time_the_loop(), name="loop lag")
            while True:
                self.history.append(await self._measure())
                await asyncio.sleep(POINT_INTERVAL)

    async def _time_the_loop(self) -> None:
        while True:
            due = self._clock.now() + BEAT
            await asyncio.sleep(BEAT)
            self.lag.add(max(self._clock.now() - due, 0.0))

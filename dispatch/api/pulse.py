"""What has to be watched as it happens: the loop's lag, and the history for the plots."""

import asyncio
from collections import deque
from typing import NamedTuple

from dispatch.pool.stats import Durations
from dispatch.scheduler.dispatcher import Dispatcher

BEAT = 0.25
BEATS_TO_A_POINT = 12
POINTS = 1200  # an hour


class Point(NamedTuple):
    at: float  # monotonic, so that a plot survives a change of date
    waiting: int
    running: int
    instances: int
    price: float


class Pulse:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.lag = Durations()
        self.history: deque[Point] = deque(maxlen=POINTS)
        self._dispatcher = dispatcher

    async def run(self) -> None:
        clock = self._dispatcher.clock
        while True:
            self.history.append(self.point())
            for _ in range(BEATS_TO_A_POINT):
                due = clock.now() + BEAT
                await asyncio.sleep(BEAT)
                self.lag.add(max(clock.now() - due, 0.0))

    def point(self) -> Point:
        scheduler, pool = self._dispatcher.scheduler, self._dispatcher.pool
        return Point(
            round(self._dispatcher.clock.now(), 1),
            len(scheduler.pending) + len(scheduler.parked),
            pool.fleet.containers,
            len(pool.instances),
            round(sum(instance.price for instance in pool.instances.values()), 6),
        )

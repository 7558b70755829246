"""Tells the built-in controller what each instance and container has used."""

import asyncio
from collections import deque
from itertools import islice

import structlog

from dispatch.model.clock import Clock
from dispatch.model.controller import BuiltinController, Charge, ControllerError, Usage
from dispatch.model.inbox import Inbox
from dispatch.pool.instance import Delivery, Instance, Run
from dispatch.pool.pool import Pool
from dispatch.scheduler.backend import price_of

log = structlog.get_logger()

INSTANCES_PER_REQUEST = 25
INSTANCES_PER_SECOND = 25
MAX_UNREPORTED = 100_000


def charge_of(run: Run) -> Charge:
    return Charge(run.attempt, run.instance.id, price_of(run), run.process.seconds, run.process.use)


class Accounts:
    def __init__(
        self, pool: Pool, controller: BuiltinController, interval: float, clock: Clock
    ) -> None:
        self._pool = pool
        self._controller = controller
        self._interval = interval
        self._clock = clock
        self._departed: deque[Usage] = deque(maxlen=MAX_UNREPORTED)
        self._departures = Inbox()
        pool.on_departure = self._note_departure

    async def run(self) -> None:
        due = self._clock.now()
        while True:
            await self._departures.wait(due)
            try:
                await self._report_departed()
                if self._clock.now() >= due:
                    await self._report_present()
            except ControllerError as error:
                log.warning("cannot record usage", error=str(error))
                await asyncio.sleep(self._interval)
            if self._clock.now() >= due:
                paced = len(self._pool.instances) / INSTANCES_PER_SECOND
                due = self._clock.now() + max(self._interval, paced)

    def _note_departure(self, instance: Instance) -> None:
        self._departed.append(self._usage(instance))
        self._departures.wake()

    async def _report_departed(self) -> None:
        while batch := list(islice(self._departed, INSTANCES_PER_REQUEST)):
            await self._controller.record_usage(batch)
            for _ in batch:
                self._departed.popleft()

    async def _report_present(self) -> None:
        instances = [instance for instance in self._pool.instances.values() if instance.vm]
        for start in range(0, len(instances), INSTANCES_PER_REQUEST):
            batch = instances[start : start + INSTANCES_PER_REQUEST]
            usage = [self._usage(it) for it in batch if it.key in self._pool.instances]
            await self._controller.record_usage(usage)

    def _usage(self, instance: Instance) -> Usage:
        seconds = instance.age(self._clock.now())
        if instance.ready_at is None:
            booting = seconds if instance.accounted_for else None
        else:
            booting = instance.ready_at - instance.since if instance.order else None
        charges = [charge_of(run) for run in instance.runs if run.delivery is Delivery.SETTLED]
        return Usage(instance.id, instance.type.name, instance.price, seconds, booting, charges)

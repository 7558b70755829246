"""Asks one instance what runs on it: at intervals, and whenever it says that it has news."""

import asyncio
from contextlib import suppress

from dispatch.model.host import Host, HostError, HostRefused, HostUnreachable
from dispatch.pool.context import Context
from dispatch.pool.instance import Instance
from dispatch.pool.lifecycle import Exit, IdleBehavior, WorkerState

FIRST_RETRY = 0.1
BOOT_PROBE_INTERVAL = 1.0  # every container that waits for this instance waits for this too


class Prober:
    def __init__(self, instance: Instance, context: Context) -> None:
        self._instance = instance
        self._context = context
        self._clock = context.clock
        self._answered_ssh_at: float | None = None

    async def run(self, delay: float) -> None:
        await asyncio.sleep(delay)  # so that a restart does not connect to every VM at once
        interval, pause = self._context.settings.probe_interval, FIRST_RETRY
        while True:
            try:
                host = await self._probe()
            except HostError as error:
                self._failed(error)
                longest = interval if self._instance.booted else min(interval, BOOT_PROBE_INTERVAL)
                await asyncio.sleep(pause)
                pause = min(pause * 2, self._context.paced(longest))
            else:
                pause = FIRST_RETRY
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._context.paced(interval)):
                        await host.news()

    async def _probe(self) -> Host:
        instance, stats = self._instance, self._context.stats
        if instance.host is None or instance.vm is None:
            raise HostUnreachable("it has no address yet")
        host = instance.host
        refusal = None if instance.booted else await self._boot(host)
        # A VM that we found may have work on it, whatever its boot probe says by now.
        if refusal and instance.accounted_for:
            raise refusal
        asked = self._clock.now()
        instance.collected.clear()
        try:
            report = await host.probe(instance.vm.prices)
        except HostError:
            stats.failed_probes.add(self._clock.now() - asked)
            raise
        now = self._clock.now()
        stats.good_probes.add(now - asked)
        if instance.failing_since is not None and instance.ready_at is not None:
            instance.log.info("instance answers again")
        if report.broken and instance.order and instance.ready_at is None and not instance.shutdown:
            self._context.supply.failed(instance.type, report.broken)
            instance.begin_shutdown(Exit.BOOT_FAILED, report.broken, now)
        instance.absorb(report, asked, now)
        instance.booted |= bool(report.processes)
        self._reprieve()
        self._context.rollout.observe(instance)
        self._promote(now)
        if not instance.booted and refusal:
            raise refusal
        return host

    async def _boot(self, host: Host) -> HostRefused | None:
        instance, refusal = self._instance, None
        try:
            await host.boot()
            instance.booted = True
        except HostRefused as error:
            refusal = HostRefused(f"the boot probe fails: {error}")
        if instance.order and self._answered_ssh_at is None:
            self._answered_ssh_at = self._clock.now()
            self._context.stats.time_to_ssh.add(self._clock.now() - instance.since)
        return refusal

    def _reprieve(self) -> None:
        instance, shutdown = self._instance, self._instance.shutdown
        if shutdown and shutdown.accepted_at is None and shutdown.why.allows_reprieve:
            instance.log.info("shutdown called off: the instance answers")
            instance.shutdown = None
            instance.move(WorkerState.BOOTING if instance.ready_at is None else WorkerState.IDLE)
            instance.settle()

    def _promote(self, now: float) -> None:
        instance, stats = self._instance, self._context.stats
        if instance.state not in (WorkerState.UNKNOWN, WorkerState.BOOTING):
            return
        if not (instance.runs or (instance.booted and instance.daemons_ready)):
            instance.move(WorkerState.BOOTING)
            return
        instance.ready_at = now
        instance.log.info("instance is ready")
        stats.boot_outcomes["success"] += 1
        if self._answered_ssh_at is not None:
            stats.time_to_ready.add(now - self._answered_ssh_at)
        if instance.idle_behavior is IdleBehavior.RUN:
            self._context.supply.booted(instance.type)
        instance.move(WorkerState.IDLE)
        instance.settle()

    def _failed(self, error: HostError) -> None:
        instance, now = self._instance, self._clock.now()
        instance.probe_error = str(error)
        if instance.failing_since is None:
            instance.failing_since = now
            if instance.ready_at is not None and not instance.shutdown:
                instance.log.warning("probe failed", error=str(error))
                self._context.list_soon.wake()  # it may have been reclaimed
        instance.touch()

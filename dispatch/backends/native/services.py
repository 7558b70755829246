"""Keeps each service's replicas running, by submitting and cancelling ordinary containers."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import NoReturn

import structlog

from dispatch.backends.native.consolidator import Consolidator
from dispatch.controller.services import rules
from dispatch.controller.services.rules import Observation
from dispatch.model.controller import ControllerError
from dispatch.model.host import Phase
from dispatch.model.inbox import Inbox
from dispatch.model.replicas import Replica, Service, ServiceStore, Version, service_key
from dispatch.pool.instance import IdleBehavior, Instance, Run
from dispatch.scheduler.backend import price_of
from dispatch.scheduler.dispatcher import Dispatcher

log = structlog.get_logger()

PASSES_PER_POLL = 10
MIN_INTERVAL = 0.2
# Far shorter than TimeoutProbe: unlike batch work, a replica may safely run beside its successor.
MAX_SILENCE = 30.0


class ServiceController:
    """The only writer of services. What it shows is always what has been stored."""

    def __init__(self, dispatcher: Dispatcher, store: ServiceStore) -> None:
        self.services: dict[str, Service] = {}  # by key
        self._dispatcher = dispatcher
        self._clock = dispatcher.clock
        self._store = store
        self._consolidator = Consolidator(dispatcher)
        self._in_step = False  # with the store. A write that fails may still have been applied
        self._writing = asyncio.Lock()
        self._wakeups = Inbox()

    async def run(self) -> NoReturn:
        poll_interval = self._dispatcher.settings.containers.cloud_vms.poll_interval
        interval, last_error = max(poll_interval / PASSES_PER_POLL, MIN_INTERVAL), ""
        while True:
            try:
                await self._pass()
                last_error = ""
            except ControllerError as error:
                if str(error) != last_error:
                    last_error = str(error)
                    log.warning("cannot update services", error=last_error)
            has_work = self.services or not self._in_step
            await self._wakeups.wait(self._clock.now() + interval if has_work else inf)

    async def load(self) -> None:
        async with self._writing:
            await self._catch_up()

    async def deploy(
        self, team: str, name: str, version: Version, *, restart: bool = False
    ) -> Service:
        return await self._change(
            team, name, partial(rules.deploy, version=version, restart=restart)
        )

    async def undeploy(self, team: str, name: str) -> Service:
        return await self._change(team, name, rules.undeploy)

    def observe(self, replica: Replica) -> Observation:
        """All but its outcome, which only the store knows."""
        pool, entry = self._dispatcher.pool, self._dispatcher.mirror.entries.get(replica.uuid)
        run = pool.runs[replica.uuid][-1] if replica.uuid in pool.runs else None
        seen = Observation(detail=self._dispatcher.scheduler.explain(replica.uuid))
        if instance := run.instance if run else replica.instance and pool.find(replica.instance):
            seen = self._with_instance(seen, instance)
        if run:
            seen = _with_run(seen, run)
        if not replica.attempt:  # until it has been ready, the queue itself tries it again
            return seen
        if not entry:
            return replace(seen, lost=self._dispatcher.mirror.held_as_of > -inf)
        status = entry.status
        goes_on = status.state.held and status.priority and status.lock_count == replica.attempt
        return replace(seen, lost=not goes_on or bool(run and _is_ending(run)))

    def _with_instance(self, seen: Observation, instance: Instance) -> Observation:
        silent_for = self._clock.now() - max(instance.failing_since or inf, instance.excused_at)
        is_drained = instance.idle_behavior is IdleBehavior.DRAIN
        return replace(
            seen,
            silent=silent_for >= MAX_SILENCE and not self._dispatcher.pool.network_suspect,
            evicted=instance.vacating or instance.reclaimed or is_drained,
            reclaimed=instance.reclaimed,
            consolidated=instance.vacating,
            instance=instance.id,
            host=instance.vm.address if instance.vm else "",
        )

    async def _pass(self) -> None:
        await self.load()
        for key in list(self.services):
            async with self._writing:
                if self._in_step and key in self.services:
                    await self._advance(self.services[key])
            await asyncio.sleep(0)
        self._consolidator.step(self.services)

    async def _advance(self, service: Service) -> None:
        absent = self._absent(service)
        outcomes = await self._store.outcomes(absent) if absent else {}
        seen = {it.uuid: self.observe(it) for it in service.replicas}
        for uuid in self._absent(service):  # the store has the last word, now or in the next pass
            seen[uuid] = replace(seen[uuid], lost=False, outcome=outcomes.get(uuid))
        if (advanced := rules.advance(service, seen, self._clock.now())) != service:
            await self._save(advanced)

    def _absent(self, service: Service) -> list[str]:
        """The replicas that have ended, or that the mirror has not heard of yet."""
        entries = self._dispatcher.mirror.entries
        uuids = (it.uuid for it in service.replicas)
        return [it for it in uuids if it not in entries or entries[it].status.state.final]

    async def _change(self, team: str, name: str, rule: Callable[[Service], Service]) -> Service:
        try:
            async with self._writing:
                await self._catch_up()
                before = self.services.get(service_key(team, name)) or Service(team, name)
                return await self._save(rule(before))
        finally:
            self._wakeups.wake()

    async def _catch_up(self) -> None:
        if not self._in_step:
            stored = await self._store.load()
            self.services = {it.key: self._adopt(it) for it in stored}
            self._in_step = True

    async def _save(self, service: Service) -> Service:
        self._in_step = False
        saved = await self._store.save(service)
        self._in_step = True
        self.services[service.key] = saved = self._adopt(saved)
        if saved.is_gone:
            del self.services[service.key]
        return saved

    def _adopt(self, stored: Service) -> Service:
        """A stage is timed from now, since only now does discovery show it."""
        now, before = self._clock.now(), self.services.get(stored.key)
        if before:
            _log_changes(before, stored)
            since = {(it.uuid, it.stage): it.since for it in before.replicas}
        else:  # its times are by another process's clock, so those waits begin again
            stored, since = replace(stored, paused_until=0.0), {}
        replicas = (
            replace(it, since=since.get((it.uuid, it.stage), now)) for it in stored.replicas
        )
        return replace(stored, replicas=tuple(replicas))


def _is_ending(run: Run) -> bool:
    return run.phase in (Phase.STOPPING, Phase.EXITED) or bool(run.instance.shutdown)


def _with_run(seen: Observation, run: Run) -> Observation:
    is_known = run.instance.failing_since is None and not _is_ending(run)
    return replace(
        seen,
        ending=run.process.ending,
        health=run.process.health if is_known else None,
        placed_at=run.since,
        detail=run.process.health_detail or seen.detail,
        attempt=run.attempt.number,
        price=price_of(run),
    )


def _log_changes(before: Service, after: Service) -> None:
    about = log.bind(Service=after.name, Team=after.team)
    stages = {it.uuid: it.stage for it in before.replicas}
    for it in after.replicas:
        if it.stage is not stages.get(it.uuid):
            about.info(f"replica {it.stage}", ContainerUUID=it.uuid, Version=it.version)
    if (failure := after.last_failure) and failure != before.last_failure:
        what = "deploy undone" if failure == after.undone else "replica failed"
        about.warning(
            what, ContainerUUID=failure.uuid, Version=failure.version, Reason=failure.reason
        )
    if before.target and after.stable and after.stable.number == before.target.number:
        about.info("deploy finished", Version=after.stable.number)

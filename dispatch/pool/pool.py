"""The instances, and the containers on them."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from random import Random
from sys import maxsize

from dispatch.cloud.orders import Tagging
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Cloud, Power, Tag, Vm
from dispatch.model.container import Attempt
from dispatch.model.host import (
    Connect,
    HostRefused,
    HostUnreachable,
    Launch,
    Phase,
    Process,
)
from dispatch.model.inbox import Inbox
from dispatch.model.resources import Claim, InstanceType
from dispatch.placement.ledger import Ledger, capacity
from dispatch.placement.snapshot import InstanceView
from dispatch.pool.census import Census
from dispatch.pool.context import Context
from dispatch.pool.departure import note_departure
from dispatch.pool.instance import Instance
from dispatch.pool.keeper import Keeper
from dispatch.pool.lifecycle import Exit, IdleBehavior, WorkerState
from dispatch.pool.rollout import Rollout
from dispatch.pool.run import Delivery, Run
from dispatch.pool.stats import Stats
from dispatch.pool.supply import Supply

FAILED_STARTS_TO_DRAIN = 3


class Pool:
    def __init__(
        self,
        settings: Settings,
        cloud: Cloud,
        connect: Connect,
        *,
        set_id: str,
        public_key: str,
        clock: Clock,
        rng: Random,
    ) -> None:
        cloud_vms = settings.containers.cloud_vms
        self.instances: dict[int, Instance] = {}
        self.runs: dict[str, list[Run]] = {}  # by UUID; more than one only after a fault
        self.stats = Stats()
        self.supply = Supply(cloud, settings.instance_types, self.stats, clock)
        self.rollout = Rollout(settings.daemons, self.instances)
        self.context = Context(
            cloud_vms,
            settings.dispatch.stop_timeout,
            clock,
            cloud,
            connect,
            Tagging(settings, set_id),
            self.supply,
            self.rollout,
            self.stats,
            asyncio.Semaphore(cloud_vms.max_concurrent_instance_create_ops or maxsize),
            self.instances,
            self._remove,
        )
        self.surveyed_at: float | None = None  # since when we know every process on every VM
        self.on_departure: Callable[[Instance], None] = lambda instance: None
        self._settings = settings
        self._public_key = public_key
        self._clock = clock
        self._rng = rng
        self._keys = count()
        self._keepers: dict[int, Keeper] = {}
        self._census = Census(self.context, self._keepers, self._adopt, self._listed)
        self._tasks = asyncio.TaskGroup()
        self._keeping: dict[int, asyncio.Task[None]] = {}
        self._unaccounted: set[int] = set()
        self._views: dict[int, InstanceView] = {}
        self._stale_views: dict[int, Instance] = {}
        self._subscribers: list[Inbox] = []

    async def run(self) -> None:
        """Cancelling this leaves the VMs and their containers running."""
        try:
            async with self._tasks:
                self._tasks.create_task(self._census.run(), name="list instances")
                self._tasks.create_task(self._census.housekeep(), name="sweep")
                self._tasks.create_task(self.rollout.run(), name="roll out daemons")
        finally:
            for instance in self.instances.values():
                if instance.host:
                    instance.host.close()

    def subscribe(self, inbox: Inbox) -> None:
        """It is given the UUID of each run that changes, and woken for all other changes."""
        self._subscribers.append(inbox)

    def listed_are_probed(self, since: float) -> bool:
        """Unlike `surveyed_at`, this trusts any listing asked for since then, though it may lag."""
        return self.context.listed_at >= since and not self._unaccounted

    def views(self) -> list[InstanceView]:
        now = self._clock.now()
        for key, instance in self._stale_views.items():
            self._views[key] = instance.view(now)
        self._stale_views.clear()
        return list(self._views.values())

    def find(self, instance_id: str) -> Instance | None:
        return next((it for it in self.instances.values() if it.vm and it.id == instance_id), None)

    def booting_by_type(self) -> Counter[str]:
        instances = self.instances.values()
        return Counter(it.type.name for it in instances if it.state is WorkerState.BOOTING)

    def spent(self) -> float:
        """Dollars since this process started."""
        now = self._clock.now()
        return self.stats.spent_on_departed + sum(it.spent(now) for it in self.instances.values())

    def buy(self, kind: InstanceType) -> None:
        tagging = self.context.tagging
        instance = self._new_instance(kind, WorkerState.BOOTING)
        instance.order = tagging.order(kind, self._public_key, self._rng)
        instance.secret = tagging.read(instance.order, Tag.SECRET)
        self._keep(instance)

    def retire(self, instance: Instance, reason: str) -> None:
        if instance.order and not instance.order_sent:
            self._remove(instance, reason)
        else:
            instance.begin_shutdown(Exit.UNNEEDED, reason, self._clock.now())

    def kill(self, instance: Instance, reason: str) -> None:
        instance.begin_shutdown(Exit.KILLED, reason, self._clock.now())

    def claim(self, uuid: str, instance: Instance, claim: Claim) -> Run:
        run = Run(instance, Process(Attempt(uuid, 0), Phase.STARTING, claim), self._clock.now())
        instance.add_run(run)
        instance.settle()
        return run

    def size(self, run: Run, claim: Claim) -> None:
        """Gives its claim to a process that was found on a VM that does not know it."""
        run.process = replace(run.process, claim=claim)
        run.instance.claim(run, claim)

    async def start(self, run: Run, launch: Launch) -> None:
        """Whatever the answer, it is the probes that tell what came of it."""
        instance = run.instance
        assert instance.host
        run.process, run.launch = replace(run.process, attempt=launch.attempt), launch
        run.deliver(Delivery.SENDING, self._clock.now())
        instance.last_container, instance.last_busy = run.uuid, self._clock.now()
        instance.log.info("starting container", ContainerUUID=run.uuid)
        delivery, refusal = Delivery.SETTLED, ""
        try:
            with run.commanding(self._clock.now() + self.context.settings.timeout_term):
                await instance.host.start(launch)
        except HostUnreachable as error:
            instance.log.warning("start unanswered", ContainerUUID=run.uuid, error=str(error))
            delivery, run.start_was_cut = Delivery.UNANSWERED, True
        except HostRefused as error:
            instance.log.warning("start failed", ContainerUUID=run.uuid, error=str(error))
            refusal = str(error)
        if run.delivery is Delivery.SENDING:  # else a probe has already shown it
            run.refusal = refusal
            run.deliver(delivery, self._clock.now())
        instance.touch()

    def stop(self, run: Run, reason: str) -> None:
        if run.alive and not run.stop_reason:
            run.instance.log.info("stopping container", ContainerUUID=run.uuid, Reason=reason)
            run.stop_reason = reason
            run.instance.touch()

    def dismiss(self, run: Run) -> None:
        """Forgets a run that was never sent, or has exited and been dealt with."""
        runs = self.runs[run.uuid]
        runs.remove(run)
        if not runs:
            del self.runs[run.uuid]
        run.instance.remove_run(run)
        self.run_changed(run)

    def judge(self, run: Run, started: bool) -> None:
        """An instance that fails every start is always empty, and would draw the whole queue."""
        instance = run.instance
        if started:
            instance.has_worked = True
            instance.failed_starts.clear()
            return
        instance.failed_starts.append(run.uuid)
        failures = instance.failed_starts
        # One container that fails again and again says nothing against a VM that has run others.
        if len(set(failures) if instance.has_worked else failures) >= FAILED_STARTS_TO_DRAIN:
            ending = run.process.ending
            reason = f"containers fail to start on it ({ending.detail if ending else ''})"
            if not instance.has_worked:
                self.supply.failed(instance.type, reason)
            instance.drain(reason)

    def instance_changed(self, instance: Instance) -> None:
        if instance.key in self.instances:
            self._stale_views[instance.key] = instance
        if instance.key in self._unaccounted and instance.accounted_for:
            self._unaccounted.discard(instance.key)
            self._note_survey()
        self._wake()

    def run_added(self, run: Run) -> None:
        self.runs.setdefault(run.uuid, []).append(run)
        self.run_changed(run)

    def run_changed(self, run: Run) -> None:
        for inbox in self._subscribers:
            inbox.add(run.uuid)

    def _wake(self) -> None:
        for inbox in self._subscribers:
            inbox.wake()

    def _listed(self) -> None:
        self._note_survey()
        self._wake()

    def _note_survey(self) -> None:
        if self._unaccounted or not self._census.is_complete:
            self.surveyed_at = None
        elif self.surveyed_at is None:
            self.surveyed_at = self._clock.now()

    def _new_instance(self, kind: InstanceType, state: WorkerState) -> Instance:
        now = self._clock.now()
        ledger = Ledger(capacity(kind, self._settings.reserved_ports))
        instance = Instance(next(self._keys), kind, state, ledger, self, since=now, last_busy=now)
        self.instances[instance.key] = instance
        self._keepers[instance.key] = Keeper(instance, self.context)
        return instance

    def _keep(self, instance: Instance, delay: float = 0.0) -> None:
        self.rollout.assign(instance)
        keeping = self._keepers[instance.key].run(delay)
        self._keeping[instance.key] = self._tasks.create_task(keeping, name="keep instance")
        instance.touch()

    def _adopt(self, vm: Vm, delay: float) -> None:
        tagging = self.context.tagging
        name = tagging.read(vm, Tag.TYPE)
        kind = self._settings.instance_types.get(name)
        unlisted = InstanceType(name or "unknown", vm.provider_type, vcpus=0, ram=0, price=0.0)
        instance = self._new_instance(kind or unlisted, WorkerState.UNKNOWN)
        instance.secret = tagging.read(vm, Tag.SECRET)
        with suppress(ValueError):
            behavior = IdleBehavior(tagging.read(vm, Tag.IDLE_BEHAVIOR))
            instance.idle_behavior = instance.tagged_behavior = behavior
            instance.drain_reason = "its tag says so" if behavior is IdleBehavior.DRAIN else ""
        if vm.created_at:
            instance.age_when_found = max((self._clock.wall() - vm.created_at).total_seconds(), 0)
        self._unaccounted.add(instance.key)
        self._keepers[instance.key].attach(vm)
        instance.log.info("found instance")
        if kind is None:
            instance.drain("its type is not configured")
        if vm.power is Power.OFF:
            instance.begin_shutdown(Exit.POWERED_OFF, "it is powered off", self._clock.now())
        self._keep(instance, delay)

    def _remove(self, instance: Instance, reason: str) -> None:
        key = instance.key
        del self.instances[key], self._keepers[key]
        self._keeping.pop(key).cancel()
        self._views.pop(key, None)
        self._stale_views.pop(key, None)
        self._unaccounted.discard(key)
        if instance.host:
            instance.host.close()
        instance.lose_runs(f"instance {instance.id} was lost: {reason}", self._clock.now())
        if instance.vm:
            instance.log.info("instance is gone", Reason=reason)
            note_departure(instance, self.stats, self.supply, self._clock.now())
            self.on_departure(instance)
        self.rollout.forget(instance)
        self._listed()

"""The instances, and the containers on them. Every event for an instance enters by `handle`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from random import Random
from sys import maxsize

from dispatch.cloud.orders import Tagging, describe
from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Cloud, CloudError, Power, Tag, Vm
from dispatch.model.host import Connect, Daemon, Launch, Report
from dispatch.model.inbox import Inbox
from dispatch.model.resources import InstanceType
from dispatch.model.turns import in_turns
from dispatch.placement.capacity import full_capacity, new_capacities
from dispatch.placement.fleet import Fleet
from dispatch.pool import events as ev
from dispatch.pool import lifecycle
from dispatch.pool.due import Environment
from dispatch.pool.instance import Conditions, IdleBehavior, Instance, Run, State
from dispatch.pool.offerings import Offerings
from dispatch.pool.rival import Rival
from dispatch.pool.rollout import Rollout
from dispatch.pool.shell import Services, Shell
from dispatch.pool.stats import Stats
from dispatch.pool.sync import CloudSync

MATCHED_AT_ONCE = 100  # VMs of a listing, between which other tasks get their turn


class Pool:
    def __init__(
        self,
        settings: Settings,
        cloud: Cloud,
        connect: Connect,
        *,
        set_id: str,
        public_key: str,
        late_command_window: float,
        clock: Clock,
        rng: Random,
    ) -> None:
        cloud_vms = settings.containers.cloud_vms
        self.instances: dict[int, Instance] = {}
        self.runs: dict[str, list[Run]] = {}  # by UUID; more than one only after a fault
        self.surveyed_at: float | None = None  # since when we know every process on every VM
        self.stats = Stats()
        self.rival = Rival()
        self.offerings = Offerings(settings.instance_types, cloud.quota_group)
        self.rollout = Rollout(settings.daemons)
        self.capacities = new_capacities(settings, settings.daemons)  # of new instances, by type
        self.sync = CloudSync(cloud, cloud_vms.sync_interval, self.offerings, self.stats, clock)
        self.on_departure: Callable[[Instance], None] = lambda instance: None
        self.on_event: Callable[[Instance], None] = lambda instance: None
        self._work_unaccounted_for = True
        self._settings = settings
        self._public_key = public_key
        self._clock = clock
        self._rng = rng
        self._tagging = Tagging(settings, set_id)
        self._environment = Environment(
            cloud_vms,
            settings.dispatch.stop_timeout,
            late_command_window,
            self.rollout,
            self.offerings,
            self.stats,
        )
        self._services = Services(
            clock,
            cloud,
            self.sync,
            connect,
            self._tagging,
            self.offerings,
            asyncio.Semaphore(cloud_vms.max_concurrent_instance_create_ops or maxsize),
            asyncio.TaskGroup(),
            self.handle,
            self._record_create,
        )
        self._keys = count()
        self._shells: dict[Instance, Shell] = {}
        self._subscribers: list[Inbox] = []
        # These are derived from the instances, and are kept so that no event need scan them all.
        self._fleet = Fleet()
        self._unindexed: dict[Instance, None] = {}  # those with events since the fleet was read
        self._unaccounted: set[Instance] = set()
        self._expected_to_answer: set[Instance] = set()
        self._silent: set[Instance] = set()
        self._failing: set[Instance] = set()  # those, and the ones that are still booting
        self._index_due = Inbox()

    async def run(self) -> None:
        """Cancelling this leaves the VMs and their containers running."""
        try:
            async with self._services.tasks as tasks:
                listing = self.sync.keep_listing(self._take_listing, self._review_listing)
                tasks.create_task(listing, name="list instances")
                tasks.create_task(self.sync.keep_sweeping(), name="sweep")
                while await self._index_due.wait():
                    self._index()
        finally:
            for shell in self._shells.values():
                shell.close()

    def subscribe(self, inbox: Inbox) -> None:
        """It is given the UUID of each run that changes, and woken for all other changes."""
        self._subscribers.append(inbox)

    # What the pool holds

    @property
    def fleet(self) -> Fleet:
        self._index()
        return self._fleet

    @property
    def network_suspect(self) -> bool:
        most_are_silent = len(self._silent) > max(1, len(self._expected_to_answer) / 2)
        return most_are_silent or bool(self.sync.error)

    def find(self, instance_id: str) -> Instance | None:
        return next((it for it in self.instances.values() if it.vm and it.id == instance_id), None)

    def listed_are_probed(self, since: float) -> bool:
        """Unlike `surveyed_at`, this trusts any listing asked for since then, though it may lag."""
        return self.sync.listed_at >= since and not self._unaccounted

    def untried(self) -> Counter[str]:
        """By type, the instances that we ordered and that are still to start a container."""
        return Counter(
            it.type.name
            for it in self.instances.values()
            if it.order and not (it.has_worked or it.shutdown)
            if it.idle_behavior is IdleBehavior.RUN or it.ready_at is None
        )

    def spent(self) -> float:
        """Dollars since this process started."""
        now = self._clock.now()
        return self.stats.spent_on_departed + sum(it.spent(now) for it in self.instances.values())

    # Events

    def handle(self, instance: Instance, event: ev.Event) -> None:
        match event:
            case ev.Done(result=Report(rival=rival)) if rival:
                self.rival.seen(rival, self._clock.now())
        commands = lifecycle.handle(instance, event, self._conditions(), self._environment)
        for command in commands:
            if isinstance(command, ev.Announce):
                self._announce(command.run)
            elif instance.state is not State.GONE:
                self._shells[instance].execute(command)
        self._count(instance)
        self.on_event(instance)
        if self.rollout.observe(instance):
            self._daemons_changed()
        if instance.state is State.GONE and instance in self._shells:
            del self.instances[instance.key]
            self._shells.pop(instance).close()
            if instance.vm:
                self.on_departure(instance)

    def buy(self, instance_type: InstanceType, reason: str) -> None:
        order = self._tagging.order(instance_type, self._public_key, self._rng)
        secret = self._tagging.read(order, Tag.SECRET)
        self.handle(self._add(instance_type, State.REQUESTED, secret), ev.Requested(order, reason))

    async def start(self, run: Run, launch: Launch) -> None:
        """Returns once the host has answered, or has failed to."""
        if shell := self._shells.get(run.instance):
            self.handle(run.instance, ev.StartSent(run, launch))
            await shell.send(ev.StartRun(run, launch))

    def configure(self, daemons: Sequence[Daemon]) -> None:
        self.rollout.configure(daemons)
        self._daemons_changed()

    def expect_work(self, unaccounted_for: bool) -> None:
        """Says whether the controller has containers as ours that no probe has shown yet."""
        self._work_unaccounted_for = unaccounted_for

    def _daemons_changed(self) -> None:
        self.capacities = new_capacities(self._settings, self.rollout.in_force())
        for instance in list(self.instances.values()):
            self.handle(instance, ev.Tick())

    def _conditions(self) -> Conditions:
        rate = self._environment.settings.max_probes_per_second
        return Conditions(
            self._clock.now(),
            work_unaccounted_for=self._work_unaccounted_for,
            network_suspect=self.network_suspect,
            min_probe_interval=len(self.instances) / rate,
            min_retry_interval=len(self._failing) / rate,
            listing_lag=self._services.cloud.listing_lag,
        )

    def _add(self, instance_type: InstanceType, state: State, secret: str) -> Instance:
        now, empty = self._clock.now(), full_capacity(instance_type, self._settings)
        instance = Instance(next(self._keys), instance_type, state, empty, secret, now, now)
        self.instances[instance.key] = instance
        self._shells[instance] = Shell(instance, self._services)
        return instance

    def _record_create(self, instance: Instance, error: CloudError | None) -> None:
        fleet = self.fleet
        owned = fleet.types - Counter(view.type for view in fleet.unsent.values())
        if error:
            owned[instance.type] -= 1
            self.offerings.refused(instance.type, error, owned, self._clock.now())
            self._wake()
        else:
            self.offerings.created(owned)

    # Listings

    async def _take_listing(self, listing: Sequence[Vm], asked: float) -> None:
        instances, found = list(self.instances.values()), count()
        by_id = {it.id: it for it in instances if it.vm}
        unanswered = {it.secret: it for it in instances if it.state is State.CREATING}
        listed = {vm.id: vm for vm in listing if self._tagging.is_ours(vm)}
        async for vms in in_turns(listed.values(), MATCHED_AT_ONCE):
            for vm in vms:
                secret = self._tagging.read(vm, Tag.SECRET)
                if instance := by_id.pop(vm.id, None) or unanswered.pop(secret, None):
                    if vm != instance.vm or instance.absent_since is not None:  # most are no news
                        self.handle(instance, ev.Listed(vm))
                elif vm.power is not Power.TERMINATED:
                    # First probes are spread out, or a restart would connect to all at once.
                    self._adopt(vm, next(found) / self._environment.settings.max_probes_per_second)
        async for unlisted in in_turns(by_id.values(), MATCHED_AT_ONCE):
            for instance in unlisted:
                self.handle(instance, ev.Unlisted(asked))

    def _review_listing(self) -> bool:
        self._note_survey()
        self._wake()
        return any(instance.awaits_listing for instance in self.instances.values())

    def _adopt(self, vm: Vm, first_probe_after: float) -> None:
        tagging, behavior = self._tagging, IdleBehavior.RUN
        with suppress(ValueError):
            behavior = IdleBehavior(tagging.read(vm, Tag.IDLE_BEHAVIOR))
        bought = tagging.type_of(vm)
        outdated = _why_outdated(bought, self._settings.instance_types.get(bought.name))
        untagged = bought.vcpus and not tagging.read(vm, Tag.BOUGHT_AS)
        missing = {Tag.BOUGHT_AS: describe(bought)} if untagged else {}
        age = max((self._clock.wall() - vm.created_at).total_seconds(), 0) if vm.created_at else 0
        instance = self._add(bought, State.FOUND, tagging.read(vm, Tag.SECRET))
        self._unaccounted.add(instance)
        self.handle(instance, ev.Found(vm, behavior, age, first_probe_after, outdated, missing))

    # What is derived

    def _announce(self, run: Run) -> None:
        runs = [it for it in self.runs.pop(run.uuid, ()) if it is not run or it in it.instance.runs]
        if run not in runs and run in run.instance.runs:
            runs.append(run)
        if runs:
            self.runs[run.uuid] = runs
        for inbox in self._subscribers:
            inbox.add(run.uuid)

    def _count(self, instance: Instance) -> None:
        expected = instance.state in (State.FOUND, State.READY)
        failing = instance.failing_since is not None and instance.state is not State.GONE
        for members, is_member in (
            (self._expected_to_answer, expected),
            (self._silent, expected and failing),
            (self._failing, failing),
        ):
            (members.add if is_member else members.discard)(instance)
        is_known = instance.accounted_for or instance.state is State.GONE
        if is_known and instance in self._unaccounted:
            self._unaccounted.remove(instance)
            self._note_survey()
            self._wake()
        self._unindexed[instance] = None
        self._index_due.wake()

    def _index(self) -> None:
        """Brings the fleet up to date, and wakes the scheduler only if that changes it."""
        while update := self.rollout.next_update():
            self.handle(update[0], ev.UpdateGranted(update[1]))
        if not self._unindexed:
            return
        instances, self._unindexed = self._unindexed, {}
        conditions, settings = self._conditions(), self._environment.settings
        for instance in instances:
            if instance.state is State.GONE:
                self._fleet.remove(instance.key)
                self._wake()
            elif self._fleet.put(instance.view(conditions, settings)):
                self._wake()

    def _note_survey(self) -> None:
        if self._unaccounted or not self.sync.is_complete:
            self.surveyed_at = None
        elif self.surveyed_at is None:
            self.surveyed_at = self._clock.now()

    def _wake(self) -> None:
        for inbox in self._subscribers:
            inbox.wake()


def _why_outdated(bought: InstanceType, configured: InstanceType | None) -> str:
    """Containers are matched to types by name, so the name must still mean this kind of VM."""
    if configured is None:
        return "its type is not configured"
    before, now = ((it.provider_type, it.preemptible, it.gpus) for it in (bought, configured))
    return "" if before == now else "its type has been redefined"

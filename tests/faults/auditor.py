"""Checks the promises about VMs and money, on what one dispatcher sent and was told."""

from collections import Counter
from math import inf

from dispatch.model.cloud import Power, Tag
from dispatch.model.container import Cause
from tests.faults.cloud import NO_ENGINE
from tests.faults.diary import now

# An order may wait its turn behind a slow one, and a poll may take a while to fail.
STALE_AFTER = 200
MIN_START_PAUSE = 1


class Auditor:
    def __init__(self, simulation):
        self._sim = simulation
        self._check = simulation.diary.check
        self._limits = simulation.settings.containers.cloud_vms
        self._queue_read_at = now()
        self._inherited = None  # the ids in its first listing
        self._ordered_at = {}  # by instance secret
        self._answered = set()
        self._seen_useless = set()
        self._on_trial_since = {}  # by type: when a VM that never answered was given up
        self._started_here = {}  # by UUID: the latest launch
        self._failed_at = {}
        self._locks_in_vain = Counter()

    def queue_read(self, page):
        self._queue_read_at = now()

    def listed(self, vms):
        if self._inherited is None:
            self._inherited = {vm.id for vm in vms}

    def touched(self, name, *more):
        self._check(not name.startswith("stranger"), 6, f"{name} was touched")

    def connected(self, vm, secret):
        self.touched(vm.id)
        self._check(secret == self._secret(vm), 7, f"{vm.id} was trusted for another's secret")

    def probe_answered(self, machine, report):
        if report.broken == NO_ENGINE:
            self._seen_useless.add(machine.vm.id)
        else:
            self._answered.add(machine.vm.id)
            self._on_trial_since.pop(machine.type.name, None)

    def create_sent(self, order):
        if self._secret(order) not in self._ordered_at:
            self._ordered_at[self._secret(order)] = now()
            is_fresh = now() - self._queue_read_at < STALE_AFTER
            self._check(is_fresh, 10, "a VM was bought while the queue could not be read")
            self._check_limits(order.type)
            self._check_trial(order.type)

    def destroy_sent(self, name):
        self.touched(name)
        machine = self._sim.cloud.machines.get(name)
        if machine and name not in self._answered and not self._is_dismissed(name):
            waited = now() - self._ordered_at.get(self._secret(machine.vm), now())
            never_booted = waited >= self._limits.timeout_booting and machine.booted_at == inf
            if never_booted or (waited and name in self._seen_useless):
                self._on_trial_since.setdefault(machine.type.name, now())

    def lock_sent(self, uuid):
        if self._sim.is_calm:
            self._locks_in_vain[uuid] += 1
            self._check(self._locks_in_vain[uuid] <= 3, 10, f"{uuid} is locked in vain, repeatedly")

    def start_sent(self, launch):
        uuid = launch.attempt.uuid
        self._locks_in_vain.pop(uuid, None)
        if self._started_here.get(uuid) is not launch and uuid in self._failed_at:
            pause = now() - self._failed_at.pop(uuid)
            self._check(pause >= MIN_START_PAUSE, 10, f"{uuid} failed to start, and had no pause")
        self._started_here[uuid] = launch

    def on_machine(self, event, machine, task):
        if event == "ended" and task.ending.cause is Cause.START_FAILED:
            uuid = task.launch.attempt.uuid
            if self._started_here.get(uuid) is task.launch:
                self._failed_at[uuid] = now()

    def _check_limits(self, bought):
        """VMs that no listing had shown when it began to buy cannot be held against it."""
        types = [bought] + [
            machine.type
            for name, machine in self._billed()
            if name in (self._inherited or ()) or self._secret(machine.vm) in self._ordered_at
        ]
        most, budget = self._limits.max_instances, self._sim.settings.dispatch.max_price_per_hour
        self._check(not most or len(types) <= most, 10, "MaxInstances was passed")
        price = sum(bought.price for bought in types)
        self._check(not budget or price <= budget + 1e-6, 10, "MaxPricePerHour was passed")

    def _check_trial(self, bought):
        since = self._on_trial_since.get(bought.name, now())
        for name, machine in self._billed():
            ordered_at = self._ordered_at.get(self._secret(machine.vm), 0)
            is_trial = machine.type == bought and ordered_at > since and name not in self._answered
            is_awaited = now() - ordered_at < self._limits.timeout_booting
            is_kept = machine.vm.power is Power.ON and not self._is_dismissed(name)
            is_kept = is_kept and name not in self._seen_useless
            self._check(
                not (is_trial and is_awaited and is_kept), 10, f"two {bought.name} on trial"
            )

    def _is_dismissed(self, name):
        return name in self._sim.observer.killed or name in self._sim.observer.drained

    def _billed(self):
        cloud = self._sim.cloud
        return [(name, it) for name, it in cloud.machines.items() if name not in cloud.doomed]

    def _secret(self, tagged):
        return tagged.tags[self._limits.tag_key_prefix + Tag.SECRET]

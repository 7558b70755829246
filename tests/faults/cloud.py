"""A cloud that refuses orders, sells duds, and lists what it had a while ago."""

from dataclasses import replace
from math import inf

from dispatch.model.cloud import (
    BadRequest,
    FamilyQuotaExceeded,
    NoCapacity,
    QuotaExceeded,
    Tag,
    VcpuQuotaExceeded,
)
from dispatch.sim.cloud import MemoryCloud
from tests.faults.diary import later, now
from tests.faults.scenario import LARGE_VCPUS

NO_ENGINE = "docker is not installed"
REFUSALS = {
    "cloud: out of vCPUs": VcpuQuotaExceeded,
    "cloud: quota error": QuotaExceeded,
    "cloud: no capacity": NoCapacity,
    "cloud: family quota error": FamilyQuotaExceeded,
    "cloud: bad request": BadRequest,
}


class FaultyCloud(MemoryCloud):
    def __init__(self, settings, clock, software, scenario, dice):
        super().__init__(settings, "ours", clock, software)
        self.listing_lag = scenario.listing_lag
        self.strangers = []
        self.doomed = set()  # the ids of those whose destroy it has accepted
        self.image_broken_until = 0
        self.vcpu_quota = {False: inf, True: inf}  # by whether it is for spot
        self._lists_terminated = scenario.lists_terminated
        self._dice = dice
        self._refused = {}
        self._hidden_until = {}
        self._no_address_until = {}
        self._ghosts = {}  # what is listed of VMs that have gone

    def calm(self):
        """A quota stays, but with room for the largest type."""
        self.vcpu_quota = {spot: max(it, LARGE_VCPUS) for spot, it in self.vcpu_quota.items()}

    def lift_quotas(self):
        self.vcpu_quota = dict.fromkeys(self.vcpu_quota, inf)

    async def create(self, order):
        if order.token in self._orders:
            return self._shown(await super().create(order))
        dice = self._dice
        fault = self._refused.get(order.token) or self._over_quota(order.type)
        if fault := fault or next((it for it in REFUSALS if dice.strikes(it)), None):
            self._refused[order.token] = fault  # a copy that comes late gets the same answer
            raise REFUSALS[fault](fault)
        self.boot_seconds = inf if dice.strikes("vm: never boots") else dice.uniform(2, 30)
        vm = await super().create(order)
        self.machines[vm.id].fails_boot_probe = dice.strikes("vm: fails its boot probe")
        self.machines[vm.id].fails_starts = dice.strikes("vm: fails every start")
        if now() < self.image_broken_until:
            self.machines[vm.id].broken = NO_ENGINE
        if self.listing_lag and dice.strikes("cloud: new VM is not listed"):
            self.hide(vm.id)
        if dice.strikes("cloud: address comes late"):
            self._no_address_until[vm.id] = now() + dice.uniform(0, 40)
        if not self.strangers:
            self.strangers = [self._stranger(vm, "theirs"), self._stranger(vm, "")]
        return self._shown(vm)

    async def list(self):
        vms = [self._shown(vm) for vm in await super().list()]
        strangers = self.strangers if self._dice.strikes("cloud: strangers are listed") else []
        visible = [vm for vm in vms if now() >= self._hidden_until.get(vm.id, 0)]
        return [*visible, *self._ghosts.values(), *strangers]

    async def destroy(self, vm_id):
        self.doomed.add(vm_id)
        if vm_id in self.machines and self._dice.strikes("cloud: slow destroy", vm=vm_id):
            later(self._dice.uniform(0, 45), self.terminate, vm_id)
        else:
            self.terminate(vm_id)

    def terminate(self, vm_id):
        if machine := self.machines.get(vm_id):
            alive = machine.vm
            super().terminate(vm_id)
            if self.listing_lag and self._dice.strikes("cloud: dead VM is still listed"):
                self._haunt(alive, self._dice.uniform(0, self.listing_lag))
            elif self._lists_terminated:
                self._haunt(machine.vm, 300)

    @property
    def never_hidden(self):
        return [
            name for name in self.machines if self.listing_lag and name not in self._hidden_until
        ]

    def hide(self, vm_id):
        """Once in a VM's life, and for no longer than the cloud admits to."""
        self._hidden_until[vm_id] = now() + self.listing_lag * self._dice.choice([0.3, 0.99, 0.99])

    def _over_quota(self, wanted):
        types = [wanted, *(machine.type for machine in self.machines.values())]
        vcpus = sum(it.vcpus for it in types if it.preemptible == wanted.preemptible)
        return "cloud: out of vCPUs" if vcpus > self.vcpu_quota[wanted.preemptible] else None

    def _haunt(self, vm, seconds):
        self._ghosts[vm.id] = vm
        later(seconds, self._ghosts.pop, vm.id)

    def _shown(self, vm):
        return replace(vm, address="") if now() < self._no_address_until.get(vm.id, 0) else vm

    def _stranger(self, like, set_id):
        tags = {name: value for name, value in like.tags.items() if not name.endswith(Tag.SET_ID)}
        tags |= {self._set_tag: set_id} if set_id else {}
        return replace(like, id=f"stranger-{set_id}", tags=tags)

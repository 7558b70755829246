"""A cloud in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.cloud import Order, Power, Tag, Vm
from dispatch.model.host import Host
from dispatch.model.resources import InstanceType
from dispatch.sim.host import MemoryHost
from dispatch.sim.machine import Machine, Program, Software

BOOT_SECONDS = 60.0


class MemoryCloud:
    """A Cloud. `machines` holds those of every set that have not been destroyed."""

    listing_lag = 0.0
    make_machine = Machine

    def __init__(
        self, settings: Settings, set_id: str, clock: Clock, software: Software | None = None
    ) -> None:
        self.set_id = set_id
        self.machines: dict[str, Machine] = {}
        self.boot_seconds = BOOT_SECONDS
        self.boot_jitter: Callable[[], float] = lambda: 0.0  # added to each boot
        self._set_tag = settings.containers.cloud_vms.tag_key_prefix + Tag.SET_ID
        self._clock = clock
        self._software = software or Software(lambda machine, launch: Program(0))
        self._numbers = count(1)
        self._orders: dict[str, Machine] = {}
        self.every_machine: dict[str, Machine] = {}

    def connect(self, vm: Vm, instance_type: InstanceType, secret: str) -> Host:
        return MemoryHost(self.every_machine[vm.id])

    def quota_group(self, instance_type: InstanceType) -> str:
        return instance_type.provider_type[:1] + ("-spot" if instance_type.preemptible else "")

    async def create(self, order: Order) -> Vm:
        if order.token not in self._orders:
            name, now = f"vm-{next(self._numbers)}", self._clock.now()
            vm = Vm(name, order.type.provider_type, order.tags, name, created_at=self._clock.wall())
            booted_at = now + self.boot_seconds + self.boot_jitter()
            machine = self.make_machine(vm, order.type, self._software, now, booted_at)
            self._orders[order.token] = self.every_machine[name] = self.machines[name] = machine
            machine.announce("created")
        return self._orders[order.token].vm

    async def list(self) -> Sequence[Vm]:
        vms = (machine.vm for machine in self.machines.values())
        return [vm for vm in vms if vm.tags.get(self._set_tag) == self.set_id]

    async def count_strangers(self) -> int:
        sets = (machine.vm.tags.get(self._set_tag) for machine in self.machines.values())
        return sum(set_id not in (None, self.set_id) for set_id in sets)

    async def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        if machine := self.machines.get(vm_id):
            machine.vm = replace(machine.vm, tags={**machine.vm.tags, **tags})

    async def destroy(self, vm_id: str) -> None:
        self.terminate(vm_id)

    def terminate(self, vm_id: str) -> None:
        if machine := self.machines.pop(vm_id, None):
            machine.destroyed_at = self._clock.now()
            machine.announce("destroyed")
            machine.vm = replace(machine.vm, power=Power.TERMINATED)
            machine.lose_processes("the VM was terminated")

    async def sweep(self) -> None:
        """Its VMs leave nothing behind."""

    async def close(self) -> None:
        """It has nothing open."""

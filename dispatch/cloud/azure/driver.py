"""The Cloud interface on Azure. A VM's id is its name."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import structlog

from dispatch.cloud.azure.api import (
    ADDRESSES,
    DISKS,
    NICS,
    VMS,
    AzureApi,
    AzureDialect,
    ResourceType,
)
from dispatch.cloud.azure.bodies import Bodies
from dispatch.cloud.azure.catalog import spot_prices_now
from dispatch.cloud.azure.resources import (
    CREATED_AT,
    Disk,
    Machine,
    MachineStatus,
    Nic,
    Part,
    PublicAddress,
)
from dispatch.cloud.remote.base import RemoteCloud
from dispatch.cloud.remote.errors import Refusal, after_acceptance, cloud_call
from dispatch.cloud.remote.replies import read
from dispatch.cloud.remote.wire import Reply
from dispatch.config.settings import Settings
from dispatch.model.cloud import CloudError, Order, Power, RateLimited, Vm
from dispatch.model.resources import InstanceType

log = structlog.get_logger()

RESEND_DELETE_AFTER = 60.0  # when its operation cannot be followed


class _Deletion(NamedTuple):
    started: Reply
    at: float


class AzureCloud(RemoteCloud):
    listing_lag = 60.0

    def __init__(self, settings: Settings, set_id: str) -> None:
        parameters = settings.containers.cloud_vms.driver_parameters
        super().__init__(settings, set_id, AzureDialect(parameters))
        self._api = AzureApi(self._wire, parameters)
        self._prefix = f"compute-{set_id}-"
        self._tagging = asyncio.Lock()
        self._may_read_power = True
        self._deletions: dict[str, _Deletion] = {}  # by VM name, while the VM is listed

    def quota_group(self, instance_type: InstanceType) -> str:
        """Standard_D4as_v5 and Standard_D64as_v5 are one family. All spot VMs share one quota."""
        if instance_type.preemptible:
            return "spot"
        return re.sub(r"^standard_([a-z]+)[\d-]+", r"\1", instance_type.provider_type.lower())

    @cloud_call
    async def create(self, order: Order) -> Vm:
        name = self._prefix + order.token[:15]
        with self._creating(name):
            machine = await self._find(name) or await self._build(name, order)
        address = ""
        with suppress(Refusal, CloudError):  # a listing will tell it
            address = await self._address_of(name)
        return _as_vm(machine, address)

    @cloud_call
    async def spot_prices(self, types: Sequence[InstanceType]) -> dict[str, float]:
        prices, names = await spot_prices_now(self._parameters), (it.provider_type for it in types)
        return {name: prices[name.lower()] for name in names if name.lower() in prices}

    @cloud_call
    async def list(self) -> Sequence[Vm]:
        in_group = await self._settled(self._api.in_group(VMS, Machine))
        machines = [machine for machine in in_group if self._is_ours(machine.tags)]
        for gone in self._deletions.keys() - {machine.name for machine in machines}:
            del self._deletions[gone]
        if not machines:
            return []
        addresses, off = await self._addresses_by_nic(), await self._why_off_by_id()
        return [
            _as_vm(m, addresses.get(m.nic_id.lower(), ""), off.get(m.id.lower())) for m in machines
        ]

    @cloud_call
    async def count_strangers(self) -> int:
        return self._count_other_sets(m.tags for m in await self._api.in_group(VMS, Machine))

    @cloud_call
    async def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        async with self._tagging:  # a PATCH replaces all the tags, so two at once would lose one
            machine = read(Machine, await self._api.call("GET", VMS, vm_id))
            await self._api.call("PATCH", VMS, vm_id, {"tags": {**machine.tags, **tags}})

    @cloud_call
    async def destroy(self, vm_id: str) -> None:
        """Azure allows only a few DELETEs of a VM a minute, and takes minutes over each."""
        if not await self._is_being_deleted(vm_id):
            await self._delete(vm_id)

    @cloud_call
    async def sweep(self) -> None:
        """Our VMs take their parts with them. Failed creates and Arvados's VMs do not."""
        resource_types: dict[ResourceType, type[Part]] = {DISKS: Disk, NICS: Nic}
        if self._parameters.public_ip:
            resource_types[ADDRESSES] = PublicAddress
        for resource_type, shape in resource_types.items():
            for part in filter(self._is_left_over, await self._api.in_group(resource_type, shape)):
                try:
                    await self._api.delete(resource_type, part.name)
                except Refusal as refusal:
                    if refusal.error_type is RateLimited:
                        raise
                    log.warning("cannot delete a leftover", Name=part.name, error=str(refusal))
                else:
                    log.info("deleted a leftover", Name=part.name)

    async def _delete(self, name: str) -> None:
        started = await self._api.delete(VMS, name)
        if started and started.status == 202:
            self._deletions[name] = _Deletion(started, asyncio.get_running_loop().time())

    async def _is_being_deleted(self, name: str) -> bool:
        """Follows the operation of the last DELETE. If that has failed, raises its error, once."""
        if not (deletion := self._deletions.get(name)):
            return False
        try:
            outcome = await self._api.outcome(deletion.started)
        except Refusal:  # the role may not read operations, or Azure has forgotten this one
            return asyncio.get_running_loop().time() < deletion.at + RESEND_DELETE_AFTER
        if failure := outcome.failure():
            self._deletions.pop(name, None)
            raise failure
        return True

    def _is_left_over(self, part: Part) -> bool:
        if not part.name.startswith(self._prefix) or part.user or not part.created_at:
            return False
        age = (datetime.now(UTC) - part.created_at).total_seconds()
        in_use_soon = part.name.rpartition("-")[0] in self._being_created
        return age > self._parameters.delete_dangling_resources_after and not in_use_soon

    async def _find(self, name: str) -> Machine | None:
        """A second PUT would be an update, whose failure we would take for a failed create."""
        try:
            return read(Machine, await self._api.call("GET", VMS, name))
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return None

    async def _build(self, name: str, order: Order) -> Machine:
        tags = {**self._tags_for(order), CREATED_AT: datetime.now(UTC).isoformat()}
        bodies = Bodies(self._api, self._parameters, name, tags)
        # First, so that a bad ImageID creates nothing.
        image = bodies.image(self._image_for(order.type))
        try:
            if self._parameters.public_ip:
                await self._put_part(ADDRESSES, f"{name}-ip", bodies.address())
            # As Azure spells it: Arvados finds a VM's address by comparing this id, case and all.
            nic_id = await self._put_part(NICS, f"{name}-nic", bodies.nic())
            disks = self._disks_for(order.type)
            machine = bodies.machine(order, image, disks, self._key_for(order), nic_id)
            started = await self._api.call("PUT", VMS, name, machine)
        except Refusal as refusal:
            if refusal.error_type is not CloudError:
                await self._discard_parts(name)
            raise
        with after_acceptance():
            if failure := await self._api.failure(started):
                await self._delete(name)  # Azure keeps a VM that it failed to make
        if failure:
            raise failure
        return read(Machine, started)

    async def _put_part(self, resource_type: ResourceType, name: str, body: object) -> str:
        started = await self._api.call("PUT", resource_type, name, body)
        if failure := await self._api.failure(started):
            raise failure
        return read(Part, started).id

    async def _discard_parts(self, name: str) -> None:
        """At once, since each holds an address of the subnet. What fails is left for `sweep`."""
        with suppress(Refusal, CloudError):
            deleting = await self._api.delete(NICS, f"{name}-nic")
            if self._parameters.public_ip:
                if deleting:
                    await self._api.failure(deleting)
                await self._api.delete(ADDRESSES, f"{name}-ip")

    async def _address_of(self, name: str) -> str:
        if self._parameters.public_ip:
            return read(PublicAddress, await self._api.call("GET", ADDRESSES, f"{name}-ip")).address
        return read(Nic, await self._api.call("GET", NICS, f"{name}-nic")).private_address

    async def _addresses_by_nic(self) -> Mapping[str, str]:
        nics = await self._api.in_group(NICS, Nic)
        if not self._parameters.public_ip:
            return {nic.id.lower(): nic.private_address for nic in nics}
        public = {
            a.id.lower(): a.address for a in await self._api.in_group(ADDRESSES, PublicAddress)
        }
        return {nic.id.lower(): public.get(nic.public_address_id.lower(), "") for nic in nics}

    async def _why_off_by_id(self) -> Mapping[str, str]:
        try:
            statuses = await self._api.statuses(MachineStatus) if self._may_read_power else []
        except Refusal as refusal:
            if refusal.status != 403:
                raise
            # Arvados never asks for this, so a role that was made for it may not allow it.
            log.warning("stopped VMs will be noticed only by TimeoutProbe", error=str(refusal))
            self._may_read_power, statuses = False, []
        return {status.id.lower(): status.reason for status in statuses if status.is_off}


def _as_vm(machine: Machine, address: str, why_off: str | None = None) -> Vm:
    return Vm(
        machine.name,
        machine.size,
        machine.tags,
        address,
        power=Power.ON if why_off is None else Power.OFF,
        state_reason=why_off or "",
        created_at=machine.created_at,
    )

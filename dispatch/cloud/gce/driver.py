"""The Cloud interface on Compute Engine. A VM's id is NAME.ZONE."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from functools import partial

import tenacity

from dispatch.cloud.gce.api import SCOPES, GceApi, GceDialect
from dispatch.cloud.gce.catalog import spot_prices_now
from dispatch.cloud.gce.instances import (
    SET_LABEL,
    TAGS_KEY,
    Instance,
    InstanceList,
    label,
    labels_for,
    metadata_items,
)
from dispatch.cloud.remote.base import RemoteCloud
from dispatch.cloud.remote.errors import Refusal, after_acceptance, cloud_call, require
from dispatch.cloud.remote.failover import Failover
from dispatch.cloud.remote.replies import read
from dispatch.config.settings import Settings
from dispatch.model.cloud import BadRequest, NoCapacity, Order, Vm
from dispatch.model.resources import InstanceType

MIN_DISK_GIB = 10
PREEMPTION_NOTICE = 120  # seconds


class GceCloud(RemoteCloud):
    listing_lag = 60.0

    def __init__(self, settings: Settings, set_id: str) -> None:
        parameters = settings.containers.cloud_vms.driver_parameters
        super().__init__(settings, set_id, GceDialect(parameters))
        self._api = GceApi(self._wire, parameters.project)
        self._zones = Failover(parameters.zone, lambda refusal: refusal.error_type is NoCapacity)

    def quota_group(self, instance_type: InstanceType) -> str:
        series = instance_type.provider_type.partition("-")[0]
        return f"{series}-spot" if instance_type.preemptible else series

    @cloud_call
    async def create(self, order: Order) -> Vm:
        name = f"dispatch-{order.token}"
        with self._creating(name):
            return await self._zones.try_each(order.token, partial(self._insert, order, name))

    @cloud_call
    async def spot_prices(self, types: Sequence[InstanceType]) -> dict[str, float]:
        return await spot_prices_now(self._api, self._parameters)

    @cloud_call
    async def list(self) -> Sequence[Vm]:
        instances = await self._settled(self._list(f'labels.{SET_LABEL} = "{label(self._set_id)}"'))
        return [vm for vm in map(self._as_vm, instances) if self._is_ours(vm.tags)]

    @cloud_call
    async def count_strangers(self) -> int:
        return self._count_other_sets(i.tags for i in await self._list(f"labels.{SET_LABEL}:*"))

    @cloud_call
    @tenacity.retry(  # 412: the metadata changed between our read and our write
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Refusal) and e.status == 412),
        stop=tenacity.stop_after_attempt(5),
        reraise=True,
    )
    async def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        name, zone = _locate(vm_id)
        instance = await self._get(zone, name)
        metadata = instance.metadata | {TAGS_KEY: json.dumps({**instance.tags, **tags})}
        body = {"fingerprint": instance.fingerprint, "items": metadata_items(metadata)}
        started = await self._api.change(
            "POST", "zones", zone, "instances", name, "setMetadata", body=body
        )
        (await self._api.finish(started, "zones", zone)).raise_if_failed()

    @cloud_call
    async def destroy(self, vm_id: str) -> None:
        try:
            name, zone = _locate(vm_id)
            (await self._api.change("DELETE", "zones", zone, "instances", name)).raise_if_failed()
        except Refusal as refusal:
            if refusal.status != 404:
                raise

    async def sweep(self) -> None:
        """An instance's disks and address come and go with it."""

    def _as_vm(self, instance: Instance) -> Vm:
        return instance.as_vm(self._parameters.public_ip, {self._set_tag: self._set_id})

    async def _get(self, zone: str, name: str) -> Instance:
        return read(Instance, await self._api.get("zones", zone, "instances", name))

    async def _list(self, condition: str) -> Sequence[Instance]:
        require(Zone=self._parameters.zone)
        return [
            instance
            for zone in dict.fromkeys(self._parameters.zone)
            for instance in await self._api.collect(
                InstanceList, "zones", zone, "instances", filter=condition
            )
        ]

    async def _insert(self, order: Order, name: str, zone: str) -> Vm:
        request_id = str(uuid.uuid5(uuid.UUID(order.token), zone))
        body = {"name": name, **self._describe(order, zone)}
        operation = await self._api.change(
            "POST", "zones", zone, "instances", body=body, requestId=request_id
        )
        with after_acceptance():
            operation = await self._api.finish(operation, "zones", zone)
        operation.raise_if_failed()
        with after_acceptance():
            return self._as_vm(await self._get(zone, name))

    def _describe(self, order: Order, zone: str) -> dict[str, object]:
        labels = labels_for({**self._config.resource_tags, SET_LABEL: self._set_id})
        account = self._parameters.service_account
        return {
            "machineType": f"zones/{zone}/machineTypes/{order.type.provider_type}",
            "labels": labels,
            "metadata": {"items": metadata_items(self._metadata(order))},
            "disks": self._disks(order.type, zone, labels),
            "networkInterfaces": [self._interface(zone)],
            "serviceAccounts": [{"email": account, "scopes": SCOPES}] if account else [],
            "scheduling": _scheduling(order.type),
            **({"tags": {"items": tags}} if (tags := self._parameters.network_tags) else {}),
        }

    def _metadata(self, order: Order) -> dict[str, str]:
        metadata = {TAGS_KEY: json.dumps(self._tags_for(order)), "startup-script": order.user_data}
        if key := self._key_for(order):
            metadata["ssh-keys"] = f"{self._parameters.admin_username}:{key}"
            metadata["enable-oslogin"] = "FALSE"  # with OS Login on, ssh-keys is ignored
        return metadata

    def _disks(
        self, instance_type: InstanceType, zone: str, labels: Mapping[str, str]
    ) -> Sequence[object]:
        common: dict[str, object] = {"labels": labels}
        if self._parameters.disk_type:
            common["diskType"] = f"zones/{zone}/diskTypes/{self._parameters.disk_type}"
        sizes = self._disks_for(instance_type)
        boot = {**common, "sourceImage": self._image_for(instance_type)}
        if sizes.root_gib:
            boot["diskSizeGb"] = str(sizes.root_gib)
        disks = [{"boot": True, "autoDelete": True, "initializeParams": boot}]
        if sizes.scratch_gib:
            blank = {**common, "diskSizeGb": str(max(sizes.scratch_gib, MIN_DISK_GIB))}
            disks.append({"deviceName": "scratch", "autoDelete": True, "initializeParams": blank})
        return disks

    def _interface(self, zone: str) -> dict[str, object]:
        interface: dict[str, object] = {}
        network, subnet = self._parameters.network, self._parameters.subnet
        if network:
            interface["network"] = network if "/" in network else f"global/networks/{network}"
        if subnet:
            local = f"regions/{zone.rpartition('-')[0]}/subnetworks/{subnet}"
            interface["subnetwork"] = subnet if "/" in subnet else local
        if not interface:
            interface["network"] = "global/networks/default"
        if self._parameters.public_ip:
            interface["accessConfigs"] = [{"type": "ONE_TO_ONE_NAT"}]
        return interface


def _locate(vm_id: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([a-z0-9-]+)\.([a-z0-9-]+)", vm_id)):
        raise Refusal(BadRequest, "notFound", f"{vm_id} is not NAME.ZONE", 404)
    return match[1], match[2]


def _scheduling(instance_type: InstanceType) -> dict[str, object]:
    # A VM that restarted by itself could come back after its containers were given up for lost.
    scheduling: dict[str, object] = {"automaticRestart": False}
    if instance_type.preemptible or instance_type.gpus.count:
        scheduling["onHostMaintenance"] = "TERMINATE"  # neither can migrate live
    if instance_type.preemptible:
        scheduling |= {"provisioningModel": "SPOT", "instanceTerminationAction": "DELETE"}
        # Without this, the first sign of preemption is the shutdown itself.
        scheduling["preemptionNoticeDuration"] = {"seconds": str(PREEMPTION_NOTICE)}
    return scheduling

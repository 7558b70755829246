"""The Cloud interface on EC2."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import tenacity

from dispatch.cloud.ec2 import images, key_pairs
from dispatch.cloud.ec2.api import Ec2Api, Ec2Dialect, filters, is_local_to_subnet, tag_list
from dispatch.cloud.ec2.catalog import spot_prices_now
from dispatch.cloud.ec2.instances import Instance
from dispatch.cloud.ec2.services import Services
from dispatch.cloud.ec2.spot_prices import SpotPrices
from dispatch.cloud.remote.base import RemoteCloud, scratch_gib
from dispatch.cloud.remote.errors import Refusal, cloud_call
from dispatch.cloud.remote.failover import Failover
from dispatch.cloud.remote.replies import malformed
from dispatch.config.settings import Settings
from dispatch.model.cloud import Order, Tag, Vm
from dispatch.model.resources import InstanceType

SCRATCH_DEVICE = "/dev/xvdt"
HOURS_A_MONTH = 30 * 24


class Ec2Cloud(RemoteCloud):
    listing_lag = 120.0

    def __init__(self, settings: Settings, set_id: str) -> None:
        parameters = settings.containers.cloud_vms.driver_parameters
        super().__init__(settings, set_id, Ec2Dialect(parameters))
        self._api = Ec2Api(self._wire)
        self._services = Services(parameters)
        self._prices = SpotPrices(self._api, parameters.spot_price_update_interval)
        self._key_pairs: dict[str, str] = {}
        self._image_volumes: dict[str, Sequence[images.Volume]] = {}
        subnets = parameters.subnet_id or ("",)  # blank: a default subnet of EC2's choice
        self._subnets = Failover(subnets, is_local_to_subnet)

        # For the metrics. Every series is there from the start, as a zero.
        self._no_instances = dict.fromkeys(("", *subnets), 0)
        self.instances_by_subnet: Mapping[str, int] = self._no_instances
        self.starts = Counter({(subnet, ok): 0 for subnet in subnets for ok in (False, True)})

    def quota_group(self, instance_type: InstanceType) -> str:
        name = instance_type.provider_type.lower()
        letters = re.split("[^a-z]", name, maxsplit=1)[0]
        groups = self._parameters.instance_type_quota_groups
        # "t" must not claim trn1, so a prefix counts only if it covers the leading letters.
        prefixes = (name[:length] for length in range(len(name), len(letters) - 1, -1))
        group = next(filter(None, map(groups.get, prefixes)), letters)
        return f"{group}-spot" if instance_type.preemptible else group

    @cloud_call
    @tenacity.retry(  # the key pair is too new to be seen everywhere, or someone has deleted it
        retry=tenacity.retry_if_exception(key_pairs.is_missing),
        wait=tenacity.wait_exponential(0.5),
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    async def create(self, order: Order) -> Vm:
        if (image := self._image_for(order.type)) not in self._image_volumes:
            must_know = self._settings.dispatch.prepare_image  # to size the root volume
            look_up = images.image_volumes if must_know else images.image_volumes_if_known
            self._image_volumes[image] = await look_up(self._api, self._services, image)
        key = self._key_for(order)
        if key and key not in self._key_pairs:
            self._key_pairs[key] = await key_pairs.find_or_import(self._api, key)
        launch = self._launch(order, self._key_pairs.get(key, ""))
        try:
            return await self._subnets.try_each(order.token, partial(self._run, order, launch))
        except Refusal as refusal:
            if key_pairs.is_missing(refusal):
                self._key_pairs.clear()
            raise

    @cloud_call
    async def spot_prices(self, types: Sequence[InstanceType]) -> dict[str, float]:
        return await spot_prices_now(self._api, sorted({it.provider_type for it in types}))

    @cloud_call
    async def list(self) -> Sequence[Vm]:
        instances = await self._describe({f"tag:{self._set_tag}": [self._set_id]})
        ours = [instance for instance in instances if self._is_ours(instance.vm.tags)]
        live = [instance for instance in ours if instance.is_live]
        counts = Counter(instance.subnet for instance in live)
        self.instances_by_subnet = self._no_instances | counts
        await self._prices.refresh(live)
        return [replace(i.vm, prices=self._prices.of(i, self._scratch_price(i.vm))) for i in ours]

    @cloud_call
    async def count_strangers(self) -> int:
        instances = await self._describe({"tag-key": [self._set_tag]})
        return self._count_other_sets(i.vm.tags for i in instances if i.is_live)

    @cloud_call
    async def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        await self._api.call("CreateTags", ResourceId=[vm_id], Tag=tag_list(tags))

    @cloud_call
    async def destroy(self, vm_id: str) -> None:
        try:
            await self._api.call("TerminateInstances", InstanceId=[vm_id])
        except Refusal as refusal:
            if not refusal.code.endswith((".NotFound", ".Malformed")):
                raise

    async def sweep(self) -> None:
        """An instance's interface, address and volumes come and go with it."""

    async def _describe(self, wanted: Mapping[str, Sequence[str]]) -> Sequence[Instance]:
        reservations = await self._api.describe(
            "DescribeInstances", "reservationSet", Filter=filters(wanted)
        )
        return [
            Instance.from_xml(item, self._parameters.public_ip)
            for reservation in reservations
            for item in reservation.iterfind("instancesSet/item")
        ]

    async def _run(self, order: Order, launch: Mapping[str, object], subnet: str) -> Vm:
        interface = {
            "DeviceIndex": 0,
            "SubnetId": subnet,
            "SecurityGroupId": self._parameters.security_group_ids,
            "AssociatePublicIpAddress": self._parameters.public_ip,
            "DeleteOnTermination": True,
        }
        token = f"{order.token}{subnet}"[:64]  # EC2 refuses a known token with other arguments
        item = None
        try:
            reply = await self._api.call(
                "RunInstances", **launch, NetworkInterface=[interface], ClientToken=token
            )
            item = reply.find("instancesSet/item")
        finally:
            self.starts[subnet, item is not None] += 1
        if item is None:
            raise malformed("it has no instance")
        vm = Instance.from_xml(item, self._parameters.public_ip).vm
        return replace(vm, tags={**self._tags_for(order), **vm.tags})

    def _launch(self, order: Order, key_pair: str) -> dict[str, object]:
        """RunInstances's arguments, but for those that depend on the subnet."""
        tags = tag_list(self._tags_for(order))
        launch: dict[str, object] = {
            "ImageId": self._image_for(order.type),
            "InstanceType": order.type.provider_type,
            "MinCount": 1,
            "MaxCount": 1,
            "KeyName": key_pair,
            "UserData": base64.b64encode(order.user_data.encode()).decode(),
            "TagSpecification": [{"ResourceType": "instance", "Tag": tags}],
            "BlockDeviceMapping": self._volumes(order.type),
            "IamInstanceProfile": {"Name": self._parameters.iam_instance_profile},
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {
                "HttpEndpoint": "enabled",
                "HttpTokens": "required",
                # A container on a bridge network is one hop further from the role's credentials.
                "HttpPutResponseHopLimit": 2 if self._settings.standalone else None,
            },
        }
        if order.type.preemptible:
            dollars = order.type.bid or order.type.price
            bid = f"{dollars:.6f}" if dollars else None
            launch["InstanceMarketOptions"] = {
                "MarketType": "spot",
                "SpotOptions": {"InstanceInterruptionBehavior": "terminate", "MaxPrice": bid},
            }
        return launch

    def _volumes(self, instance_type: InstanceType) -> Sequence[object]:
        disks, volume_type = self._disks_for(instance_type), self._parameters.ebs_volume_type
        volumes: dict[str, dict[str, object]] = {}
        for volume in self._image_volumes[self._image_for(instance_type)]:
            if volume.is_root and disks.root_gib:
                size = max(disks.root_gib, volume.gib + scratch_gib(instance_type))
                volumes[volume.device] = {"VolumeSize": size, "VolumeType": volume_type}
            elif volume.is_retained:
                volumes[volume.device] = {"VolumeSize": volume.gib or None}
        if disks.scratch_gib:
            volumes[SCRATCH_DEVICE] = {"VolumeSize": disks.scratch_gib, "VolumeType": volume_type}
        return [
            {"DeviceName": name, "Ebs": {**volume, "DeleteOnTermination": True}}
            for name, volume in volumes.items()
        ]

    def _scratch_price(self, vm: Vm) -> float:
        name = vm.tags.get(self._config.tag_key_prefix + Tag.TYPE, "")
        instance_type = self._settings.instance_types.get(name)
        size = scratch_gib(instance_type) if instance_type else 0
        return self._parameters.ebs_price * size / HOURS_A_MONTH

"""The resources that make up one VM, as we ask Azure for them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass

from dispatch.cloud.azure.api import ADDRESSES, AzureApi
from dispatch.cloud.remote.base import Disks
from dispatch.cloud.remote.errors import require
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import BadRequest, Order

Json = dict[str, object]

_GOES_WITH_VM = {"deleteOption": "Delete"}


@dataclass(frozen=True, slots=True)
class Bodies:
    api: AzureApi
    parameters: DriverParameters
    name: str
    tags: Mapping[str, str]

    def address(self) -> Json:
        return {**self._resource(publicIPAllocationMethod="Static"), "sku": {"name": "Standard"}}

    def nic(self) -> Json:
        network, subnet = self.parameters.network, self.parameters.subnet
        subnet_id = self.api.id_of(
            "Microsoft.Network/virtualNetworks",
            f"{network}/subnets/{subnet}",
            self.parameters.network_resource_group,
        )
        ip: Json = {"subnet": {"id": subnet_id}, "privateIPAllocationMethod": "Dynamic"}
        if self.parameters.public_ip:
            address_id = self.api.id_of(ADDRESSES.name, f"{self.name}-ip")
            ip["publicIPAddress"] = {"id": address_id, "properties": _GOES_WITH_VM}
        return self._resource(ipConfigurations=[{"name": "ip1", "properties": ip}])

    def machine(
        self, order: Order, image: Mapping[str, str], disks: Disks, key: str, nic_id: str
    ) -> Json:
        nic = {"id": nic_id, "properties": {"primary": True, **_GOES_WITH_VM}}
        # A maxPrice of -1 is no bid: the VM is never evicted for its price.
        spot = {"priority": "Spot", "evictionPolicy": "Delete", "billingProfile": {"maxPrice": -1}}
        body = self._resource(
            hardwareProfile={"vmSize": order.type.provider_type},
            storageProfile=self._storage(image, disks),
            networkProfile={"networkInterfaces": [nic]},
            osProfile=self._os(order.user_data, key),
            **(spot if order.type.preemptible else {}),
        )
        if identity := self.parameters.managed_identity:
            if not identity.startswith("/"):
                identity = self.api.id_of(
                    "Microsoft.ManagedIdentity/userAssignedIdentities", identity
                )
            body["identity"] = {"type": "UserAssigned", "userAssignedIdentities": {identity: {}}}
        return body

    def _resource(self, **properties: object) -> Json:
        return {"location": self.parameters.location, "tags": self.tags, "properties": properties}

    def _os(self, user_data: str, key: str) -> Json:
        user = self.parameters.admin_username
        linux: Json = {"disablePasswordAuthentication": True}
        if key:
            path = f"/home/{user}/.ssh/authorized_keys"
            linux["ssh"] = {"publicKeys": [{"path": path, "keyData": key}]}
        return {
            "computerName": self.name[:64],
            "adminUsername": user,
            "customData": base64.b64encode(user_data.encode()).decode(),
            "linuxConfiguration": linux,
        }

    def _storage(self, image: Mapping[str, str], disks: Disks) -> Json:
        disk: Json = {"name": f"{self.name}-os", "createOption": "FromImage", "osType": "Linux"}
        if disks.root_gib:
            disk["diskSizeGB"] = disks.root_gib
        storage: Json = {"imageReference": image, "osDisk": disk | _GOES_WITH_VM}
        if disks.scratch_gib:
            blank = {"name": f"{self.name}-scratch", "createOption": "Empty", **_GOES_WITH_VM}
            storage["dataDisks"] = [{**blank, "lun": 0, "diskSizeGB": disks.scratch_gib}]
        return storage

    def image(self, image: str) -> Mapping[str, str]:
        if image.startswith(("http://", "https://")):
            raise BadRequest("ImageID is an unmanaged disk's URL: make a managed image of it")
        if image.startswith("/"):
            return {"id": image}
        if len(urn := image.split(":")) == 4:
            return dict(zip(("publisher", "offer", "sku", "version"), urn, strict=True))
        gallery = self.parameters.shared_image_gallery_name
        version = self.parameters.shared_image_gallery_image_version
        collection = "images"
        if gallery or version:
            require(SharedImageGalleryName=gallery, SharedImageGalleryImageVersion=version)
            collection, image = "galleries", f"{gallery}/images/{image}/versions/{version}"
        group = self.parameters.image_resource_group
        return {"id": self.api.id_of(f"Microsoft.Compute/{collection}", image, group)}

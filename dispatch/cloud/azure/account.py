"""An Azure subscription, for `init`. It has no default network, so we make one in a new group."""

import os
from collections.abc import Sequence
from functools import partial
from ipaddress import IPv4Network
from itertools import count
from typing import TypeVar

from dispatch.cloud.azure.api import AzureApi, AzureDialect, ResourceType
from dispatch.cloud.azure.catalog import read_catalog
from dispatch.cloud.remote.errors import Refusal, cloud_call
from dispatch.cloud.remote.replies import Record, at, poll, read
from dispatch.cloud.remote.wire import Wire
from dispatch.cloud.setup.account import Catalog, Network, Plan
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.cloud import BadRequest

R = TypeVar("R", bound=Record)

NAME = "dispatch"  # of the network and its security group
SUBNET = "vms"
ADDRESSES = "10.42.0.0/16"
RESOURCES_VERSION = "2021-04-01"  # of the API for groups and providers
NETWORKS = ResourceType("Microsoft.Network/virtualNetworks", "2024-05-01")
SECURITY_GROUPS = ResourceType("Microsoft.Network/networkSecurityGroups", "2024-05-01")


class _Subscription(Record):
    subscription_id: str
    display_name: str = ""
    state: str = ""


class _Provider(Record):
    registration_state: str = ""


class _Rule(Record):
    priority: int = at("properties", "priority", default=0)
    access: str = at("properties", "access")
    direction: str = at("properties", "direction")
    ports: str = at("properties", "destinationPortRange")
    source: str = at("properties", "sourceAddressPrefix")

    @property
    def admits_ssh(self) -> bool:
        return (self.access, self.direction) == ("Allow", "Inbound") and self.ports in ("22", "*")


class _SecurityGroup(Record):
    rules: tuple[_Rule, ...] = at("properties", "securityRules", default=())


class AzureAccount:
    image = "Canonical:ubuntu-24_04-lts:server:latest"
    gpu_image = "microsoft-dsvm:ubuntu-hpc:2204:latest"

    def __init__(self, parameters: DriverParameters) -> None:
        self._location = parameters.location
        self._group = parameters.resource_group or f"dispatch-{self._location}"
        self._parameters = parameters.model_copy(update={"resource_group": self._group})
        self._wire = Wire(AzureDialect(parameters), 0)
        self._api = AzureApi(self._wire, self._parameters)

    @cloud_call
    async def catalog(self) -> Catalog:
        await self._find_subscription()
        return await read_catalog(self._api, self._parameters)

    @cloud_call
    async def set_up(self, ssh_from: Sequence[IPv4Network], plan: Plan) -> Network:
        subscription = await self._find_subscription()
        for provider in ("Microsoft.Compute", "Microsoft.Network"):
            await self._register(provider, plan)
        group = f"/subscriptions/{subscription}/resourcegroups/{self._group}"
        if not await self._get(group, RESOURCES_VERSION, Record) and plan.may(
            f"a resource group named {self._group}, in the subscription {subscription}"
        ):
            await self._put(group, RESOURCES_VERSION, {"location": self._location})
        admits_ssh = await self._security_group(ssh_from, plan)
        await self._network(plan)
        parameters = {
            "SubscriptionID": subscription,
            "Location": self._location,
            "ResourceGroup": self._group,
            "Network": NAME,
            "Subnet": SUBNET,
            "AdminUsername": "dispatch",
        }
        return Network(parameters, admits_ssh)

    def close(self) -> None:
        self._wire.close()

    async def _find_subscription(self) -> str:
        if named := self._parameters.subscription_id or os.environ.get("AZURE_SUBSCRIPTION_ID"):
            return named
        listed = await self._api.collect("/subscriptions", "2022-12-01", _Subscription)
        usable = [it for it in listed if it.state == "Enabled"]
        if len(usable) != 1:
            choices = ", ".join(f"{it.subscription_id} ({it.display_name})" for it in usable)
            raise BadRequest(f"choose with --subscription; this login has {choices or 'none'}")
        found = usable[0].subscription_id
        self._parameters = self._parameters.model_copy(update={"subscription_id": found})
        self._api = AzureApi(self._wire, self._parameters)
        return found

    async def _register(self, provider: str, plan: Plan) -> None:
        """A new subscription can use no service until it has asked for it."""
        path = f"{self._api.subscription()}/providers/{provider}"
        fetch = partial(self._get, path, RESOURCES_VERSION, _Provider)

        def is_registered(found: _Provider | None) -> bool:
            return found is not None and found.registration_state == "Registered"

        if not is_registered(await fetch()) and plan.may(f"a registration of {provider}"):
            await self._api.request("POST", f"{path}/register", RESOURCES_VERSION)
            await poll(fetch, is_registered)

    async def _security_group(self, ssh_from: Sequence[IPv4Network], plan: Plan) -> bool:
        """Whether it admits SSH from anywhere outside the network."""
        path, version = self._api.id_of(SECURITY_GROUPS.name, NAME), SECURITY_GROUPS.api_version
        found = await self._get(path, version, _SecurityGroup)
        if not found and plan.may(f"a security group named {NAME}"):
            await self._put(path, version, {"location": self._location})
        rules = found.rules if found else ()
        admitted = {rule.source for rule in rules if rule.admits_ssh}
        free_priorities = (n for n in count(1000) if n not in {rule.priority for rule in rules})
        for source in map(str, ssh_from):
            if source not in admitted and plan.may(f"a rule that admits SSH from {source}"):
                rule = f"{path}/securityRules/ssh-{source.replace('/', '-')}"
                await self._put(rule, version, _ssh_rule(source, next(free_priorities)))
        return bool(admitted or ssh_from)

    async def _network(self, plan: Plan) -> None:
        path, version = self._api.id_of(NETWORKS.name, NAME), NETWORKS.api_version
        if not await self._get(path, version, Record) and plan.may(
            f"a virtual network named {NAME}, {ADDRESSES}, with one subnet in that security group"
        ):
            firewall = {"id": self._api.id_of(SECURITY_GROUPS.name, NAME)}
            subnet = {"addressPrefix": ADDRESSES, "networkSecurityGroup": firewall}
            properties = {
                "addressSpace": {"addressPrefixes": [ADDRESSES]},
                "subnets": [{"name": SUBNET, "properties": subnet}],
            }
            await self._put(path, version, {"location": self._location, "properties": properties})

    async def _get(self, path: str, version: str, shape: type[R]) -> R | None:
        try:
            return read(shape, await self._api.request("GET", path, version))
        except Refusal as refusal:
            if refusal.status != 404:
                raise
            return None

    async def _put(self, path: str, version: str, body: object) -> None:
        if failure := await self._api.failure(await self._api.request("PUT", path, version, body)):
            raise failure


def _ssh_rule(source: str, priority: int) -> object:
    origin = {"sourceAddressPrefix": source, "sourcePortRange": "*"}
    target = {"destinationAddressPrefix": "*", "destinationPortRange": "22", "protocol": "Tcp"}
    verdict = {"access": "Allow", "direction": "Inbound", "priority": priority}
    return {"properties": {**origin, **target, **verdict}}

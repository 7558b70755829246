"""The sizes that an Azure region sells, their prices, and the subscription's quotas."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from math import inf
from urllib.parse import parse_qsl, urlsplit

from libcloud.common.base import Connection
from pydantic import Field

from dispatch.cloud.azure.api import AzureApi, AzureDialect, ResourceType
from dispatch.cloud.remote import wire
from dispatch.cloud.remote.errors import Refusal
from dispatch.cloud.remote.replies import Record, at, every_page, malformed, read
from dispatch.cloud.setup.account import GIB, Catalog, Offering, instance_type, nvidia
from dispatch.config.driver_parameters import DriverParameters
from dispatch.model.resources import Gpus

PRICES_URL = "https://prices.azure.com"
SKUS = ResourceType("Microsoft.Compute/skus", "2021-07-01")

# The general, memory and compute series, from their third version on.
_NAMES = re.compile(r"Standard_([DEF]\d+a?l?d?s_v[3-9]|F\d+s_v2)")
_GPU_MODELS = {  # Azure's API tells only how many GPUs a size has
    r"Standard_NC\d+as_T4_v3": "T4",
    r"Standard_NC\d+ads_A100_v4": "A100-80GB",
    r"Standard_NC\d+adi?s_H100_v5": "H100-NVL",
    r"Standard_ND\d+asr_v4": "A100",
    r"Standard_ND\d+amsr_A100_v4": "A100-80GB",
    r"Standard_ND\d+isr_H100_v5": "H100",
}
_NOT_PLAIN_LINUX = re.compile(r"Windows|Dedicated|Cloud ?Services|Low Priority")


class _Capability(Record):
    name: str
    value: str


class _Restriction(Record):
    type: str


class _Sku(Record):
    name: str
    resource_type: str
    family: str = ""
    capabilities: tuple[_Capability, ...] = ()
    restrictions: tuple[_Restriction, ...] = ()

    def capability(self, name: str) -> str:
        return next((it.value for it in self.capabilities if it.name == name), "")

    def amount(self, name: str) -> float:
        if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value := self.capability(name) or "0"):
            raise malformed(f"{name} of {self.name} is not a number")
        return float(value)

    @property
    def is_usable(self) -> bool:
        """Our VMs name no zone, so a restriction on zones does not matter."""
        is_withheld = any(restriction.type == "Location" for restriction in self.restrictions)
        boots_our_image = "V2" in self.capability("HyperVGenerations")
        return self.resource_type == "virtualMachines" and boots_our_image and not is_withheld


class _Usage(Record):
    name: str = at("name", "value")
    limit: int


class _Price(Record):
    arm_sku_name: str
    product_name: str
    sku_name: str
    retail_price: float


class _PricePage(Record):
    items: list[_Price] = Field(validation_alias="Items")
    next_link: str | None = at("NextPageLink", default=None)


class _PricesDialect(AzureDialect):
    """The price list is public, on a host that must not be sent our token."""

    def connect(self) -> Connection:
        host = urlsplit(self._parameters.endpoint).hostname or ""
        is_azures = not host or host.endswith(".azure.com")
        return wire.PlainConnection(PRICES_URL if is_azures else self._parameters.endpoint)

    def authorize(self, connection: Connection) -> tuple[Mapping[str, str], str]:
        return {}, ""


async def read_catalog(api: AzureApi, parameters: DriverParameters) -> Catalog:
    location = _location(parameters)
    skus = await api.in_subscription(SKUS, _Sku, {"$filter": f"location eq '{location}'"})
    prices = await _prices(parameters, location)
    offerings = []
    for sku in skus:
        gpus = _gpus(sku)
        if not (sku.is_usable and (gpus.count or _NAMES.fullmatch(sku.name))):
            continue
        vcpus, ram = int(sku.amount("vCPUs")), int(sku.amount("MemoryGB") * GIB)
        for spot in (False, True) if sku.capability("LowPriorityCapable") == "True" else (False,):
            if price := prices.get((sku.name, spot)):
                quotas = ["lowPriorityCores"] if spot else [sku.family, "cores"]
                sold = instance_type(sku.name, vcpus, ram, gpus, price, spot)
                offerings.append(Offering(sold, {quota.lower(): vcpus for quota in quotas}))
    return Catalog(offerings, await _quotas(api, location))


async def spot_prices_now(parameters: DriverParameters) -> dict[str, float]:
    """By size, in lower case."""
    prices = await _prices(parameters, _location(parameters))
    return {name.lower(): price for (name, spot), price in prices.items() if spot}


def _location(parameters: DriverParameters) -> str:
    return parameters.location.lower().replace(" ", "")


def _gpus(sku: _Sku) -> Gpus:
    for pattern, model in _GPU_MODELS.items():
        if re.fullmatch(pattern, sku.name):
            return nvidia(model, int(sku.amount("GPUs")))
    return Gpus()


async def _quotas(api: AzureApi, location: str) -> dict[str, float]:
    """In lower case, since Azure spells a family in two ways."""
    usages = ResourceType(f"Microsoft.Compute/locations/{location}/usages", "2024-07-01")
    try:
        return {it.name.lower(): it.limit for it in await api.in_subscription(usages, _Usage)}
    except Refusal as refusal:
        if refusal.status not in (403, 409):  # 409: Microsoft.Compute is not registered yet
            raise
        return {}


async def _prices(parameters: DriverParameters, location: str) -> dict[tuple[str, bool], float]:
    """By size, and whether it is for spot."""
    terms = {"serviceName": "Virtual Machines", "priceType": "Consumption"}
    terms["armRegionName"] = location
    first = {"$filter": " and ".join(f"{name} eq '{value}'" for name, value in terms.items())}

    async def fetch(link: str) -> tuple[Sequence[_Price], str]:
        query = dict(parse_qsl(link.partition("?")[2])) if link else first
        reply = await transport.send(wire.Request("GET", "/api/retail/prices", query))
        page = read(_PricePage, reply)
        return page.items, page.next_link or ""

    prices: dict[tuple[str, bool], float] = {}
    with closing(wire.Wire(_PricesDialect(parameters), 0)) as transport:
        for row in await every_page(fetch):
            if row.retail_price > 0 and not _NOT_PLAIN_LINUX.search(
                row.product_name + row.sku_name
            ):
                key = row.arm_sku_name, row.sku_name.endswith(" Spot")
                prices[key] = min(row.retail_price, prices.get(key, inf))
    return prices

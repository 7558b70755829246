"""The types that an EC2 region sells, their prices, and the account's quotas."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import median
from xml.etree.ElementTree import Element

from pydantic import ValidationError

from dispatch.cloud.ec2.api import Ec2Api, filters, text, whole_number
from dispatch.cloud.ec2.services import Services
from dispatch.cloud.ec2.spot_prices import read_price
from dispatch.cloud.remote.errors import Refusal
from dispatch.cloud.remote.replies import Record, at, malformed
from dispatch.cloud.setup.account import Catalog, Offering, instance_type, nvidia
from dispatch.model.cloud import BadCredentials
from dispatch.model.resources import Gpus

MIB = 2**20
PRICING_REGION = "us-east-1"  # the price list of every region is served from here

# Compute, general and memory families with no extras to pay for, and the GPU families.
_NAMES = re.compile(r"([cmr]\d+[ai]?|[gp]\d+[a-z]*)\.\d*x?large")
# By the first letter of a GPU family, and whether it is for spot. Each counts vCPUs.
_QUOTAS = {
    ("", False): ("L-1216C47A", "standard on-demand vCPUs"),
    ("", True): ("L-34B43A08", "standard spot vCPUs"),
    ("g", False): ("L-DB2E81BA", "G on-demand vCPUs"),
    ("g", True): ("L-3819A6DF", "G spot vCPUs"),
    ("p", False): ("L-417A185B", "P on-demand vCPUs"),
    ("p", True): ("L-7212CCBC", "P spot vCPUs"),
}
_PLAIN_LINUX = {
    "productFamily": "Compute Instance",
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


class _Dimension(Record):
    dollars: float = at("pricePerUnit", "USD", default=0.0)


class _Term(Record):
    price_dimensions: dict[str, _Dimension]


class _Product(Record):
    provider_type: str = at("product", "attributes", "instanceType")
    terms: dict[str, _Term] = at("terms", "OnDemand", default={})


async def read_catalog(api: Ec2Api, services: Services, region: str) -> Catalog:
    wanted = {"current-generation": ["true"], "processor-info.supported-architecture": ["x86_64"]}
    described = await api.describe(
        "DescribeInstanceTypes", "instanceTypeSet", Filter=filters(wanted), MaxResults=100
    )
    prices, spot_prices = await _on_demand_prices(services, region), await spot_prices_now(api)
    offerings = []
    for item in described:
        name, gpus = text(item, "instanceType"), _gpus(item)
        if not (_NAMES.fullmatch(name) and name in prices) or (name[0] in "gp" and not gpus.count):
            continue
        vcpus = whole_number(item, "vCpuInfo/defaultVCpus")
        ram = whole_number(item, "memoryInfo/sizeInMiB") * MIB
        for spot in (False, True) if name in spot_prices else (False,):
            # A spot type bids its Price. With a lower bid, any small rise would take the VM away.
            sold = instance_type(name, vcpus, ram, gpus, prices[name], spot)
            quota = _quota_name(*_QUOTAS[name[0] if gpus.count else "", spot])
            offerings.append(Offering(sold, {quota: vcpus}, spot_prices[name] if spot else 0))
    return Catalog(offerings, await _quotas(services))


def _gpus(item: Element) -> Gpus:
    gpu = item.find("gpuInfo/gpus/item[manufacturer='NVIDIA']")
    if gpu is None:
        return Gpus()
    vram = whole_number(gpu, "memoryInfo/sizeInMiB") * MIB
    return nvidia(text(gpu, "name"), whole_number(gpu, "count"), vram)  # 0 for part of a GPU


async def _on_demand_prices(services: Services, region: str) -> dict[str, float]:
    terms = [
        {"Type": "TERM_MATCH", "Field": field, "Value": value}
        for field, value in {**_PLAIN_LINUX, "regionCode": region}.items()
    ]
    found = await services.call(
        "pricing", "get_products", PRICING_REGION, ServiceCode="AmazonEC2", Filters=terms
    )
    try:
        products = list(map(_Product.model_validate_json, found.get("PriceList", ())))
    except ValidationError:
        raise malformed("its price list has a product of an unknown form") from None
    return {
        product.provider_type: dimension.dollars
        for product in products
        for term in product.terms.values()
        for dimension in term.price_dimensions.values()
        if dimension.dollars > 0
    }


async def spot_prices_now(api: Ec2Api, types: Sequence[str] = ()) -> dict[str, float]:
    """The median over the zones, since we do not choose a zone by its price."""
    by_type = defaultdict(list)
    wanted = {"product-description": ["Linux/UNIX"], **({"instance-type": types} if types else {})}
    for item in await api.describe(
        "DescribeSpotPriceHistory",
        "spotPriceHistorySet",
        StartTime=datetime.now(UTC).isoformat(timespec="seconds"),
        Filter=filters(wanted),
    ):
        by_type[text(item, "instanceType")].append(read_price(item).per_hour)
    return {name: median(prices) for name, prices in by_type.items()}


async def _quotas(services: Services) -> dict[str, float]:
    quotas = {}
    for code, meaning in _QUOTAS.values():
        try:
            found = await services.call(
                "service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code
            )
        except Refusal as refusal:
            # The service copes with a quota that it was not told of, so `init` can go on too.
            if refusal.error_type is BadCredentials or refusal.code == "NoSuchResourceException":
                continue
            raise
        if "Value" in found.get("Quota", {}):
            quotas[_quota_name(code, meaning)] = found["Quota"]["Value"]
    return quotas


def _quota_name(code: str, meaning: str) -> str:
    return f"{code} ({meaning})"

"""Choosing a few dozen instance types from the hundreds that a region sells."""

from collections import Counter
from dataclasses import dataclass
from math import inf, log2

from dispatch.cloud.setup.account import GIB, Catalog, Offering
from dispatch.model.resources import InstanceType

VCPU_COUNTS = (2, 4, 8, 16, 32, 64)
MAX_VCPUS_PER_GPU = 24


@dataclass(frozen=True, slots=True)
class Menu:
    offerings: list[Offering]
    left_out: Counter[str]  # how many shapes are missing, by the limit that rules them out


def choose_menu(catalog: Catalog, max_price: float, gpus: bool) -> Menu:
    """For each shape, the cheapest type that the quotas and the price cap allow."""
    chosen: dict[object, Offering] = {}
    ruled_out: dict[object, str] = {}
    for offering in sorted(catalog.offerings, key=_cheapest_first):
        if not _is_wanted(offering.type, gpus):
            continue
        if limit := _limit_exceeded(offering, catalog, max_price):
            ruled_out.setdefault(_shape(offering.type), limit)
        else:
            chosen.setdefault(_shape(offering.type), offering)
    return Menu(
        sorted(chosen.values(), key=lambda offering: _reading_order(offering.type)),
        Counter(limit for shape, limit in ruled_out.items() if shape not in chosen),
    )


def _is_wanted(instance_type: InstanceType, gpus: bool) -> bool:
    if not (instance_type.vcpus and instance_type.ram):
        return False
    if count := instance_type.gpus.count:
        return gpus and instance_type.vcpus <= count * MAX_VCPUS_PER_GPU
    return instance_type.vcpus in VCPU_COUNTS


def _shape(it: InstanceType) -> object:
    """Types of one shape run the same containers. RAM per vCPU is rounded to a power of two."""
    return it.preemptible, it.gpus, it.vcpus, round(log2(it.ram / GIB / it.vcpus))


def _limit_exceeded(offering: Offering, catalog: Catalog, max_price: float) -> str:
    for quota, amount in offering.needs.items():
        if amount > catalog.quotas.get(quota, inf):
            return f"the quota {quota}, which is {catalog.quotas[quota]:g}"
    if offering.type.price > (max_price or inf):
        return f"the price cap of ${max_price:g} an hour"
    return ""


def _cheapest_first(offering: Offering) -> tuple[float, str]:
    return offering.market_price or offering.type.price, offering.type.name


def _reading_order(it: InstanceType) -> tuple[object, ...]:
    return it.preemptible, it.gpus.count, it.vcpus, it.ram, it.name

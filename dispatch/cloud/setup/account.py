"""What `init` reads from a cloud account, and what it may create there."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from typing import Protocol

from dispatch.config.settings import SPOT_SUFFIX
from dispatch.model.resources import Gpus, InstanceType

GIB = 2**30
SCRATCH_PER_VCPU = 10 * GIB

# Each NVIDIA model's compute capability, and its VRAM in GiB, for clouds that do not tell it.
_NVIDIA = {
    "T4": ("7.5", 16),
    "A100": ("8.0", 40),
    "A100-80GB": ("8.0", 80),
    "A10G": ("8.6", 24),
    "L4": ("8.9", 24),
    "L40S": ("8.9", 48),
    "H100": ("9.0", 80),
    "H100-NVL": ("9.0", 94),
    "H200": ("9.0", 141),
}


@dataclass(frozen=True, slots=True)
class Offering:
    """A type that the region sells, on demand or as spot."""

    type: InstanceType
    needs: Mapping[str, float]  # how much of each quota one VM uses
    market_price: float = 0.0  # what it costs now, where its Price is only a bid


@dataclass(frozen=True, slots=True)
class Catalog:
    offerings: Sequence[Offering]
    quotas: Mapping[str, float]  # the limits that the cloud told us


@dataclass(frozen=True, slots=True)
class Network:
    parameters: Mapping[str, object]  # the DriverParameters that put VMs on it
    admits_ssh: bool  # from any source at all


@dataclass(slots=True)
class Plan:
    """The changes that an account needs. With none approved, a set-up only lists them."""

    approved: Collection[str] = ()
    waiting: list[str] = field(default_factory=list)

    def may(self, change: str) -> bool:
        if change not in self.approved:
            self.waiting.append(change)
        return change in self.approved


class Account(Protocol):
    """In one region. Every call ends in bounded time and raises only CloudError."""

    image: str
    gpu_image: str

    async def catalog(self) -> Catalog:
        """The x86-64 types for ordinary work that boot `image` or `gpu_image`."""

    async def set_up(self, ssh_from: Sequence[IPv4Network], plan: Plan) -> Network:
        """Creates what is missing, as far as `plan` allows. It can be repeated."""

    def close(self) -> None: ...


def instance_type(
    provider_type: str, vcpus: int, ram: int, gpus: Gpus, price: float, spot: bool
) -> InstanceType:
    return InstanceType(
        name=provider_type + SPOT_SUFFIX if spot else provider_type,
        provider_type=provider_type,
        vcpus=vcpus,
        ram=ram,
        price=round(price, 6),
        added_scratch=vcpus * SCRATCH_PER_VCPU,
        preemptible=spot,
        gpus=gpus,
    )


def nvidia(model: str, count: int, vram: int = 0) -> Gpus:
    capability, gib = _NVIDIA.get(model, ("", 0))
    return Gpus("cuda", hardware_target=capability, count=count, vram=vram or gib * GIB)

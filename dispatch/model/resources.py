"""What instances have, what containers ask for, and what they hold. Sizes are bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import ge
from typing import Literal, NamedTuple


class Resources(NamedTuple):
    """The resource vector: everything on an instance that is shared out by amount."""

    millicores: int = 0
    ram: int = 0
    scratch: int = 0
    gpus: int = 0
    slots: int = 0  # each container takes one of MaxRunningContainersPerInstance

    def plus(self, other: "Resources", times: int = 1) -> "Resources":
        return Resources._make([a + b * times for a, b in zip(self, other, strict=True)])

    def minus(self, other: "Resources", times: int = 1) -> "Resources":
        return self.plus(other, -times)

    def covers(self, needs: "Resources") -> bool:
        return all(map(ge, self, needs))

    def holds(self, needs: "Resources") -> int:
        """How many times `needs` fits in this."""
        if not self.covers(needs):
            return 0
        return min([free // each for free, each in zip(self, needs, strict=True) if each])

    @staticmethod
    def total(vectors: Iterable["Resources"]) -> "Resources":
        return Resources._make(map(sum, zip(*vectors, strict=True)))

    @staticmethod
    def envelope(vectors: Iterable["Resources"]) -> "Resources":
        """The smallest vector that covers each of these."""
        return Resources._make(map(max, zip(*vectors, strict=True)))


class Port(NamedTuple):
    number: int
    protocol: Literal["tcp", "udp"] = "tcp"

    def __str__(self) -> str:
        return f"{self.number}/{self.protocol}"


@dataclass(frozen=True, slots=True)
class Gpus:
    """The devices of an instance type."""

    stack: str = ""
    driver_version: str = ""
    hardware_target: str = ""
    count: int = 0
    vram: int = 0  # of each device


@dataclass(frozen=True, slots=True)
class InstanceType:
    name: str
    provider_type: str
    vcpus: int
    ram: int
    price: float  # dollars an hour
    included_scratch: int = 0
    added_scratch: int = 0
    preemptible: bool = False
    gpus: Gpus = Gpus()
    image: str = ""  # blank: CloudVMs.ImageID
    bid: float = 0.0  # its configured price, once `price` is the spot market's

    @property
    def scratch(self) -> int:
        return self.included_scratch + self.added_scratch

    @property
    def max_price(self) -> float:
        """What MaxPricePerHour counts, so that a rising market does not break the cap."""
        return max(self.price, self.bid)

    @property
    def resources(self) -> Resources:
        return Resources(self.vcpus * 1000, self.ram, self.scratch, self.gpus.count)


@dataclass(frozen=True, slots=True)
class GpuRequest:
    stack: str = ""
    # None takes any device. Arvados's records never say that: there, empty values fit nothing.
    driver_version: str | None = None
    hardware_targets: tuple[str, ...] | None = None
    count: int = 0
    vram: int = 0  # of each device


@dataclass(frozen=True, slots=True)
class Request:
    """All that a container says about where it may run, before any overhead is added."""

    millicores: int = 0  # 0 shares one vCPU with others that ask for none
    ram: int = 0
    scratch: int = 0  # the sum of its tmp mounts
    keep_cache_ram: int = 0
    keep_cache_disk: int = 0
    image: str = ""
    gpu: GpuRequest = GpuRequest()
    ports: frozenset[Port] = frozenset()
    preemptible: bool = False
    spot_fallback: bool = False  # on demand will do as well, while no spot VM can be had
    supervisor: bool = False
    avoid_stopping: bool = False
    # Set for a replica, which never ends by itself. Those with one value are spread over instances.
    service: str = ""
    compact: bool = False  # a replica that should keep off large instances, even busy ones


@dataclass(frozen=True, slots=True)
class Claim:
    """The room that one container or daemon holds on one instance."""

    millicores: int = 0
    ram: int = 0
    scratch: int = 0
    gpus: tuple[int, ...] = ()  # device ids, from 0
    ports: frozenset[Port] = frozenset()
    shares_cpu: bool = False  # all such claims on an instance hold one vCPU between them

    @property
    def resources(self) -> Resources:
        return Resources(self.millicores, self.ram, self.scratch, len(self.gpus))

"""What instances have, what containers ask for, and what they hold. Sizes are bytes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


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

    @property
    def scratch(self) -> int:
        return self.included_scratch + self.added_scratch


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
    supervisor: bool = False
    avoid_stopping: bool = False


@dataclass(frozen=True, slots=True)
class Claim:
    """The room that one container or daemon holds on one instance."""

    millicores: int = 0
    ram: int = 0
    scratch: int = 0
    gpus: tuple[int, ...] = ()  # device ids, from 0
    ports: frozenset[Port] = frozenset()
    shares_cpu: bool = False  # all such claims on an instance hold one vCPU between them

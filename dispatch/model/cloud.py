"""The Cloud interface: where VMs come from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple, Protocol

from dispatch.model.resources import InstanceType

# Where user data puts the instance secret, which shows that a host key belongs to our VM.
SECRET_FILE = "/var/run/arvados-instance-secret"
STATE_DIRECTORY = "/var/lib/dispatch-runner"
SECRET_COPY = f"{STATE_DIRECTORY}/instance-secret"  # a reboot empties /var/run
SMALLEST_ROOT_DISK = 8 * 2**30


class Tag(StrEnum):
    """Our tags. In the cloud each name follows TagKeyPrefix."""

    SET_ID = "InstanceSetID"
    TYPE = "InstanceType"
    IDLE_BEHAVIOR = "IdleBehavior"
    SECRET = "InstanceSecret"
    BOUGHT_AS = "InstanceSpec"  # its size and price, which the config may since have changed


class Power(StrEnum):
    ON = "on"  # or on its way up
    OFF = "off"  # runs nothing and will not again, but is billed until it is destroyed
    TERMINATED = "terminated"


class Price(NamedTuple):
    since: datetime
    per_hour: float


@dataclass(frozen=True, slots=True)
class Vm:
    """What the cloud says of one VM."""

    id: str
    provider_type: str
    tags: Mapping[str, str] = field(repr=False)
    address: str = ""  # blank until it has one
    ssh_port: int | None = None  # None: CloudVMs.SSHPort
    power: Power = Power.ON
    state_reason: str = ""  # why it is off or terminated, where the cloud tells
    created_at: datetime | None = None
    prices: tuple[Price, ...] = ()  # a spot VM's, oldest first, where the cloud tells them


@dataclass(frozen=True, slots=True)
class Order:
    token: str  # 32 hex digits; orders with the same token make one VM between them
    type: InstanceType
    tags: Mapping[str, str] = field(repr=False)
    user_data: str = field(repr=False)  # a shell script, run as root at first boot
    public_key: str  # in OpenSSH's form


class CloudError(Exception):
    """In the cloud's words, with no secret.

    After a plain CloudError the call may have taken effect. After a subclass it has not.
    """


class RateLimited(CloudError):
    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class QuotaExceeded(CloudError):
    """The account may not have this VM beside those that it has.

    This class is for a quota on the number of VMs or addresses. Its subclasses are for quotas
    that count something else, under which a smaller type may still be had.
    """

    @staticmethod
    def units(instance_type: InstanceType) -> int:
        """How much of the quota one VM uses."""
        return 1

    @staticmethod
    def scope(instance_type: InstanceType, quota_group: str) -> str:
        """The same for all the types that share the quota."""
        return ""


class VcpuQuotaExceeded(QuotaExceeded):
    """The vCPUs of a region. Spot VMs have a quota of their own."""

    @staticmethod
    def units(instance_type: InstanceType) -> int:
        return instance_type.vcpus

    @staticmethod
    def scope(instance_type: InstanceType, quota_group: str) -> str:
        return "spot" if instance_type.preemptible else ""


class FamilyQuotaExceeded(VcpuQuotaExceeded):
    """The vCPUs of one quota group."""

    @staticmethod
    def scope(instance_type: InstanceType, quota_group: str) -> str:
        return quota_group


class GpuQuotaExceeded(QuotaExceeded):
    """The GPUs of one quota group."""

    @staticmethod
    def units(instance_type: InstanceType) -> int:
        return instance_type.gpus.count or 1  # the config may not mention a type's GPUs

    @staticmethod
    def scope(instance_type: InstanceType, quota_group: str) -> str:
        return f"{quota_group} with {instance_type.gpus.stack or 'no'} GPUs"


class DiskQuotaExceeded(QuotaExceeded):
    @staticmethod
    def units(instance_type: InstanceType) -> int:
        return SMALLEST_ROOT_DISK + instance_type.added_scratch


class NoCapacity(CloudError):
    """This type cannot be had for now, in any subnet."""


class BadCredentials(CloudError):
    pass


class BadRequest(CloudError):
    """Asking again will not help: a wrong image, key or network."""


class Cloud(Protocol):
    """The VMs that carry one set id. Every call ends in bounded time and raises only CloudError."""

    @property
    def listing_lag(self) -> float:
        """For how many seconds listings may leave out a VM that exists."""

    def quota_group(self, instance_type: InstanceType) -> str:
        """The same name for all the types whose vCPUs the cloud counts against one quota."""

    async def create(self, order: Order) -> Vm: ...

    async def list(self) -> Sequence[Vm]:
        """Every page, or an error. Changes nothing."""

    async def count_strangers(self) -> int:
        """How many live VMs carry another set id."""

    async def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        """Adds or replaces these tags, and keeps the others."""

    async def destroy(self, vm_id: str) -> None:
        """Returns once the cloud has accepted it, or if there is no such VM."""

    async def sweep(self) -> None:
        """Deletes what VMs of this set have left behind, such as disks and network interfaces."""

    async def close(self) -> None:
        """Frees the driver's own threads and connections. The VMs live on."""

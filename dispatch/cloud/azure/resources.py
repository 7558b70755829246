"""What we read of Azure's resources. The group may hold anyone's, so little is required."""

from datetime import datetime

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from dispatch.cloud.remote.errors import fit_to_show
from dispatch.cloud.remote.replies import Record, at

CREATED_AT = "created-at"  # the tag by which arvados-dispatch-cloud, too, ages a leftover

_TIME = TypeAdapter(AwareDatetime)
_IP = ("properties", "ipConfigurations", 0, "properties")


class Resource(Record):
    id: str  # Azure is not consistent about its letter case
    name: str
    all_tags: dict[str, str] | None = at("tags", default=None)

    @property
    def tags(self) -> dict[str, str]:
        return self.all_tags or {}

    @property
    def created_at(self) -> datetime | None:
        try:
            return _TIME.validate_python(self.tags.get(CREATED_AT))
        except ValidationError:
            return None


class Machine(Resource):
    size: str = at("properties", "hardwareProfile", "vmSize")
    nic_id: str = at("properties", "networkProfile", "networkInterfaces", 0, "id")


class _Status(Record):
    code: str = ""
    message: str = ""


class MachineStatus(Record):
    id: str
    statuses: tuple[_Status, ...] = at("properties", "instanceView", "statuses", default=())

    @property
    def reason(self) -> str:
        """Azure explains a failure, and otherwise only names the state."""
        explained = (
            f"{status.code}: {status.message}" for status in self.statuses if status.message
        )
        return fit_to_show(next(explained, ", ".join(status.code for status in self.statuses)))

    @property
    def is_off(self) -> bool:
        states = {}
        for status in self.statuses:  # such as ProvisioningState/failed/AllocationFailed
            subject, state, *_ = f"{status.code}/".lower().split("/")
            states[subject] = state
        provisioning, power = states.get("provisioningstate"), states.get("powerstate")
        # "failed" alone proves nothing: a running VM says so after any update that went wrong.
        if power is None:
            return provisioning in ("failed", "deleting")
        return power in ("stopped", "deallocated") and provisioning != "creating"


class Part(Resource):
    """Something that a VM uses, and may leave behind."""

    user: str | None = None


class Nic(Part):
    user: str | None = at("properties", "virtualMachine", "id")
    private_address: str = at(*_IP, "privateIPAddress")
    public_address_id: str = at(*_IP, "publicIPAddress", "id")


class PublicAddress(Part):
    user: str | None = at("properties", "ipConfiguration", "id")
    address: str = at("properties", "ipAddress")


class Disk(Part):
    user: str | None = at("managedBy")
    time_created: AwareDatetime | None = at("properties", "timeCreated", default=None)

    @property
    def created_at(self) -> datetime | None:
        return self.time_created

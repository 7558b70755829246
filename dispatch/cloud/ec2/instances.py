"""An instance as EC2 describes it."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self
from xml.etree.ElementTree import Element

from dispatch.cloud.ec2.api import text, timestamp
from dispatch.cloud.remote.errors import fit_to_show
from dispatch.model.cloud import Power, Vm

_POWER = {"stopped": Power.OFF, "shutting-down": Power.TERMINATED, "terminated": Power.TERMINATED}


class Market(NamedTuple):
    provider_type: str
    zone: str


@dataclass(frozen=True, slots=True)
class Instance:
    vm: Vm
    subnet: str
    launched_at: datetime
    market: Market | None  # if it is a spot instance

    @classmethod
    def from_xml(cls, item: Element, public: bool) -> Self:
        launched_at = timestamp(item, "launchTime")
        tags = item.iterfind("tagSet/item")
        power = _POWER.get(text(item, "instanceState/name"), Power.ON)
        # The message begins with the code: "Server.SpotInstanceTermination: ..."
        reason = item.findtext("stateReason/message") or item.findtext("stateReason/code", "")
        vm = Vm(
            id=text(item, "instanceId"),
            provider_type=text(item, "instanceType"),
            tags={text(tag, "key"): tag.findtext("value", "") for tag in tags},
            address=item.findtext("ipAddress" if public else "privateIpAddress", ""),
            power=power,
            state_reason="" if power is Power.ON else fit_to_show(reason),
            created_at=launched_at,
        )
        market = Market(vm.provider_type, item.findtext("placement/availabilityZone", ""))
        is_spot = item.findtext("instanceLifecycle") == "spot"
        return cls(vm, item.findtext("subnetId", ""), launched_at, market if is_spot else None)

    @property
    def is_live(self) -> bool:
        return self.vm.power is not Power.TERMINATED

"""An instance as Compute Engine describes it, and where our tags go.

Labels take only lower case, digits, _ and -. So the tags are one JSON value in the instance's
metadata, and the set id is a label as well, for listings to filter by.
"""

import re
from collections.abc import Mapping
from typing import Literal

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from dispatch.cloud.gce.api import Page
from dispatch.cloud.remote.errors import fit_to_show
from dispatch.cloud.remote.replies import Record, at
from dispatch.model.cloud import Power, Vm

TAGS_KEY = "dispatch-tags"
SET_LABEL = "dispatch-set"

# TERMINATED means stopped: the instance and its disks remain. A STOPPING one may still be at work.
_OFF = ("TERMINATED", "STOPPED", "SUSPENDED")
_TAGS = TypeAdapter(dict[str, str])


class _Item(Record):
    key: str
    value: str = ""


class Instance(Record):
    name: str
    zone: str  # this and the next are URLs
    machine_type: str
    status: str
    status_message: str = ""
    creation_timestamp: AwareDatetime | None = None
    labels: dict[str, str] = at("labels", default={})
    items: tuple[_Item, ...] = at("metadata", "items", default=())
    fingerprint: str = at("metadata", "fingerprint")
    private_address: str = at("networkInterfaces", 0, "networkIP")
    public_address: str = at("networkInterfaces", 0, "accessConfigs", 0, "natIP")

    @property
    def metadata(self) -> dict[str, str]:
        return {item.key: item.value for item in self.items}

    @property
    def tags(self) -> dict[str, str]:
        try:
            return _TAGS.validate_json(self.metadata.get(TAGS_KEY, "{}"))
        except ValidationError:
            return {}

    def as_vm(self, public: bool, set_tag: Mapping[str, str]) -> Vm:
        """With the set's tag even if someone has damaged the metadata, so that it gets drained."""
        return Vm(
            id=f"{self.name}.{self.zone.rpartition('/')[2]}",
            provider_type=self.machine_type.rpartition("/")[2],
            tags={**set_tag, **self.tags},
            address=self.public_address if public else self.private_address,
            power=Power.OFF if self.status in _OFF else Power.ON,
            state_reason=fit_to_show(self.status_message) if self.status in _OFF else "",
            created_at=self.creation_timestamp,
        )


class InstanceList(Page[Instance]):
    kind: Literal["compute#instanceList"]  # tells an empty list from a wrong reply


def metadata_items(metadata: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in metadata.items()]


def labels_for(tags: Mapping[str, str]) -> dict[str, str]:
    """The nearest labels. A label's name must begin with a letter."""
    return {label(key): label(value) for key, value in tags.items() if re.match("[A-Za-z]", key)}


def label(text: str) -> str:
    return re.sub(r"[^a-z0-9_-]", "_", text.lower())[:63]

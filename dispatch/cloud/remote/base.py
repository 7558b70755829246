"""The part of a driver that is the same on every cloud."""

from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

from dispatch.cloud.remote.wire import Dialect, Wire
from dispatch.config.settings import Settings
from dispatch.model.cloud import Order, Tag
from dispatch.model.resources import InstanceType


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_HasName)


class Disks(NamedTuple):
    root_gib: int  # 0: the image's own size
    scratch_gib: int  # of a second, blank disk; 0: none


class RemoteCloud:
    def __init__(self, settings: Settings, set_id: str, dialect: Dialect) -> None:
        self._settings = settings
        self._config = settings.containers.cloud_vms
        self._parameters = self._config.driver_parameters
        self._set_id = set_id
        self._set_tag = self._config.tag_key_prefix + Tag.SET_ID
        self._wire = Wire(dialect, self._config.max_cloud_ops_per_second)
        self._being_created: Counter[str] = Counter()

    async def close(self) -> None:
        self._wire.close()

    @contextmanager
    def _creating(self, name: str) -> Iterator[None]:
        """Azure and GCE show a VM while they try to make it, and may yet fail.

        So until `create` returns, the VM is left out of listings and its parts are not swept.
        """
        self._being_created[name] += 1
        try:
            yield
        finally:
            self._being_created -= Counter([name])

    async def _settled(self, listing: Awaitable[Sequence[Named]]) -> Sequence[Named]:
        before = set(self._being_created)
        items = await listing
        unsettled = before.union(self._being_created)
        return [item for item in items if item.name not in unsettled]

    def _is_ours(self, tags: Mapping[str, str]) -> bool:
        return tags.get(self._set_tag) == self._set_id

    def _count_other_sets(self, vms_tags: Iterable[Mapping[str, str]]) -> int:
        return sum(self._set_tag in tags and not self._is_ours(tags) for tags in vms_tags)

    def _tags_for(self, order: Order) -> dict[str, str]:
        return {**order.tags, self._set_tag: self._set_id}

    def _key_for(self, order: Order) -> str:
        """Blank if the image has the key already."""
        return order.public_key.strip() if self._config.deploy_public_key else ""

    def _image_for(self, instance_type: InstanceType) -> str:
        return instance_type.image or self._config.image_id

    def _disks_for(self, instance_type: InstanceType) -> Disks:
        """With PrepareImage, scratch is on the root disk, so nothing needs mounting."""
        scratch = scratch_gib(instance_type)
        if not self._settings.dispatch.prepare_image:
            return Disks(0, scratch)
        return Disks(system_gib(instance_type) + scratch, 0)


def system_gib(instance_type: InstanceType) -> int:
    """The part of a prepared VM's root disk that is for its image. GPU images are large."""
    return 100 if instance_type.gpus.count else 30


def scratch_gib(instance_type: InstanceType) -> int:
    return -(-instance_type.added_scratch // 2**30)

"""The tags and user data of a new VM, in the form that upstream's dispatcher also reads."""

from random import Random

from dispatch.cloud import first_boot
from dispatch.config.settings import Settings
from dispatch.model.cloud import Order, Tag, Vm
from dispatch.model.resources import InstanceType


class Tagging:
    def __init__(self, settings: Settings, set_id: str) -> None:
        self._settings = settings
        self._cloud_vms = settings.containers.cloud_vms
        self._set_id = set_id

    def name(self, tag: Tag) -> str:
        return self._cloud_vms.tag_key_prefix + tag

    def read(self, vm: Vm | Order, tag: Tag) -> str:
        return vm.tags.get(self.name(tag), "")

    def is_ours(self, vm: Vm) -> bool:
        return self.read(vm, Tag.SET_ID) == self._set_id

    def order(self, instance_type: InstanceType, public_key: str, rng: Random) -> Order:
        """Outside simulation, `rng` must be a SystemRandom: it makes the instance secret."""
        secret = rng.randbytes(20).hex()
        ours = {
            Tag.SET_ID: self._set_id,
            Tag.TYPE: instance_type.name,
            Tag.IDLE_BEHAVIOR: "run",
            Tag.SECRET: secret,
        }
        tags = {**self._cloud_vms.resource_tags, **{self.name(t): v for t, v in ours.items()}}
        user_data = first_boot.user_data(self._settings, instance_type, secret)
        return Order(rng.randbytes(16).hex(), instance_type, tags, user_data, public_key)

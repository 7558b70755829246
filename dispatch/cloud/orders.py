"""The tags and user data of a new VM, in the form that upstream's dispatcher also reads."""

from contextlib import suppress
from dataclasses import replace
from random import Random
from urllib.parse import parse_qsl, urlencode

from dispatch.cloud import first_boot
from dispatch.config.settings import Settings
from dispatch.model.cloud import Order, Tag, Vm
from dispatch.model.resources import Gpus, InstanceType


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

    def type_of(self, vm: Vm) -> InstanceType:
        """With the size and price that it was bought with, as far as those can be known."""
        name, types = self.read(vm, Tag.TYPE), self._settings.instance_types
        blank = InstanceType(name or "unknown", vm.provider_type, vcpus=0, ram=0, price=0.0)
        with suppress(KeyError, ValueError):
            return _as_described(types.get(name, blank), self.read(vm, Tag.BOUGHT_AS))
        # Upstream and our earlier releases write no such tag, so the config has to do.
        alike = [it for it in types.values() if it.provider_type == vm.provider_type]
        if name in types and (types[name] in alike or not alike):
            return types[name]
        return replace(max(alike, key=lambda it: it.price, default=blank), name=blank.name)

    def order(self, instance_type: InstanceType, public_key: str, rng: Random) -> Order:
        """Outside simulation, `rng` must be a SystemRandom: it makes the instance secret."""
        secret = rng.randbytes(20).hex()
        ours = {
            Tag.SET_ID: self._set_id,
            Tag.TYPE: instance_type.name,
            Tag.IDLE_BEHAVIOR: "run",
            Tag.SECRET: secret,
            Tag.BOUGHT_AS: describe(instance_type),
        }
        tags = {**self._cloud_vms.resource_tags, **{self.name(t): v for t, v in ours.items()}}
        user_data = first_boot.user_data(self._settings, instance_type, secret)
        return Order(rng.randbytes(16).hex(), instance_type, tags, user_data, public_key)


def describe(bought: InstanceType) -> str:
    """The value of Tag.BOUGHT_AS. It must stay within the 256 characters that clouds allow."""
    return urlencode(
        {
            "type": bought.provider_type,
            "vcpus": bought.vcpus,
            "ram": bought.ram,
            "scratch": bought.included_scratch,
            "added": bought.added_scratch,
            "gpus": bought.gpus.count,
            "spot": int(bought.preemptible),
            "price": bought.price,
            **({"bid": bought.bid} if bought.bid else {}),
        }
    )


def _as_described(configured: InstanceType, description: str) -> InstanceType:
    fields = dict(parse_qsl(description, keep_blank_values=True))
    gpus = int(fields["gpus"])
    return replace(
        configured,
        provider_type=fields["type"],
        vcpus=int(fields["vcpus"]),
        ram=int(fields["ram"]),
        included_scratch=int(fields["scratch"]),
        added_scratch=int(fields["added"]),
        gpus=configured.gpus if gpus == configured.gpus.count else Gpus(count=gpus),
        preemptible=bool(int(fields["spot"])),
        price=float(fields["price"]),
        bid=float(fields.get("bid", 0)),
    )

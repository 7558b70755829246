"""What a container needs of an instance, and what an instance has free."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from sys import maxsize
from typing import NamedTuple

from dispatch.config.settings import Settings
from dispatch.model.host import Daemon
from dispatch.model.resources import Claim, InstanceType, Port, Resources

# The containers on an instance that ask for no CPU share this between them.
SHARED_CPU = Resources(millicores=1000)


@dataclass(frozen=True, eq=False)
class TypeSet:
    """The types that can run a container. Equal sets are one object."""

    fitting: tuple[InstanceType, ...] = ()  # cheapest first
    max_price: float = 0.0  # MaximumPriceFactor times the cheapest price

    @cached_property
    def eligible(self) -> tuple[InstanceType, ...]:
        """Those that may be bought for this container alone."""
        return tuple(it for it in self.fitting if it.price <= self.max_price)

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(it.name for it in self.fitting)


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Shape:
    """All that decides where a container may go. A Chooser makes equal shapes one object."""

    needs: Resources
    ports: frozenset[Port] = frozenset()
    supervisor: bool = False
    avoid_stopping: bool = False
    service: str = ""  # these two are the Request's
    compact: bool = False
    types: TypeSet = TypeSet()
    # In dollars an hour: its part of the cheapest type, were that filled with its like.
    worth: float = 0.0
    error: str = ""  # why no type can run it

    def claim(self, gpus: tuple[int, ...]) -> Claim:
        needs = self.needs
        return Claim(
            needs.millicores, needs.ram, needs.scratch, gpus, self.ports, not needs.millicores
        )


class Capacity(NamedTuple):
    """What is free on an instance. An amount is negative where more is claimed than there is."""

    free: Resources
    taken_ports: frozenset[Port] = frozenset()
    cpu_shared: bool = False  # SHARED_CPU is already set aside

    def holds(self, shape: Shape) -> int:
        """How many containers of this shape fit."""
        count = self._free_for(shape).holds(shape.needs)
        return min(count, int(shape.ports.isdisjoint(self.taken_ports))) if shape.ports else count

    def after(self, shape: Shape, count: int = 1) -> "Capacity":
        return Capacity(
            self._free_for(shape).minus(shape.needs, count),
            self.taken_ports | shape.ports,
            self.cpu_shared or not shape.needs.millicores,
        )

    def without(self, claims: Iterable[Claim], slots: int = 0) -> "Capacity":
        taken, ports, cpu_shared = [Resources(slots=slots)], self.taken_ports, self.cpu_shared
        for claim in claims:
            taken.append(claim.resources)
            if claim.ports:
                ports |= claim.ports
            if claim.shares_cpu and not cpu_shared:
                taken.append(SHARED_CPU)
                cpu_shared = True
        if len(taken) == 1 and not slots:
            return self
        return Capacity(self.free.minus(Resources.total(taken)), ports, cpu_shared)

    def free_part(self, empty: "Capacity") -> float:
        """Of whichever resource has the least left, from 0 to 1."""
        pairs = zip(self.free, empty.free, strict=True)
        return max(min([free / whole for free, whole in pairs if whole > 0], default=0), 0)

    def _free_for(self, shape: Shape) -> Resources:
        shares_first = not (shape.needs.millicores or self.cpu_shared)
        return self.free.minus(SHARED_CPU) if shares_first else self.free


def full_capacity(instance_type: InstanceType, settings: Settings) -> Capacity:
    """Of an instance on which nothing runs, not even a daemon."""
    slots = settings.containers.cloud_vms.max_running_containers_per_instance or maxsize
    return Capacity(instance_type.resources._replace(slots=slots), settings.reserved_ports)


def new_capacities(settings: Settings, daemons: Iterable[Daemon]) -> dict[str, Capacity]:
    """For each type's name, what a new instance has for containers beside its daemons."""
    return {
        name: full_capacity(instance_type, settings).without(
            daemon.claim for daemon in daemons if daemon.runs_on(instance_type)
        )
        for name, instance_type in settings.instance_types.items()
    }


def share(claim: Claim, instance_type: InstanceType) -> float:
    """The claim's part of the instance: a mean, so that the parts never add up to more than 1."""
    whole = instance_type.resources._replace(scratch=0)
    pairs = zip(claim.resources, whole, strict=True)
    parts = [min(used / total, 1.0) for used, total in pairs if total]
    return sum(parts) / len(parts) if parts else 1.0

"""The instances as the planner sees them, indexed so that a cycle need not visit every one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import inf
from typing import NamedTuple

from dispatch.model.resources import InstanceType, Resources
from dispatch.placement.capacity import Capacity, Shape


class Availability(Enum):
    READY = auto()
    COMING = auto()  # ordered, booting, or otherwise expected to take work soon
    CLOSED = auto()  # takes no work, and may stay for long
    LEAVING = auto()


class Tenant(NamedTuple):
    """A container on an instance."""

    shape: Shape
    kind: str
    since: float
    retired: bool = False  # it is a replica that has been told to stop

    @property
    def lasts(self) -> bool:
        """Whether it holds its room for good, as a replica does."""
        return bool(self.shape.service) and not self.retired


class InstanceView(NamedTuple):
    key: int  # rises with each instance that is ordered or found
    type: InstanceType
    availability: Availability
    empty: Capacity  # what it would have free with only its daemons
    capacity: Capacity
    tenants: tuple[Tenant, ...] = ()
    stopping: bool = False  # one of its containers is
    closed: str = ""  # why it is CLOSED, such as "on hold"
    ordered_at: float | None = None  # None if it was found, or the cloud has not been asked yet
    unsent: bool = False  # the cloud has not been asked yet, so cancelling it costs nothing
    idle_since: float | None = None  # None unless the planner may retire it
    kept_until: float = -inf  # it is not retired for being idle before this

    @property
    def services(self) -> set[str]:
        return {tenant.shape.service for tenant in self.tenants if tenant.lasts}

    def could_hold(self, shape: Shape) -> bool:
        """Whether the shape would fit once all that can be waited for had ended."""
        capacity = self.empty
        for tenant in self.tenants:
            if tenant.lasts or tenant.shape.supervisor:
                capacity = capacity.after(tenant.shape)
        return bool(capacity.holds(shape))


@dataclass(eq=False)
class _Bucket:
    """Instances of one type that have the same CPU free."""

    views: dict[int, InstanceView] = field(default_factory=dict)
    frees: Counter[Resources] = field(default_factory=Counter)  # thousands may have the same

    @cached_property
    def most_free(self) -> Resources:
        return Resources.envelope(self.frees)

    def count(self, free: Resources, change: int) -> None:
        self.frees[free] += change
        if not self.frees[free]:
            del self.frees[free]
        vars(self).pop("most_free", None)


class Fleet:
    def __init__(self) -> None:
        self.views: dict[int, InstanceView] = {}
        self.containers = 0
        self.types: Counter[InstanceType] = Counter()
        self.closed: Counter[str] = Counter()  # by reason
        self.idle: dict[int, InstanceView] = {}
        self.unsent: dict[int, InstanceView] = {}
        self.coming: dict[int, InstanceView] = {}
        self.leaving: dict[int, InstanceView] = {}
        self.supervising: dict[int, InstanceView] = {}
        self.pinned: dict[int, InstanceView] = {}  # those that have a tenant that lasts
        self.hosts: dict[str, dict[int, InstanceView]] = {}  # the same, by Shape.service
        self._buckets: dict[Availability, dict[tuple[str, int], _Bucket]] = {
            availability: defaultdict(_Bucket) for availability in Availability
        }

    def put(self, view: InstanceView) -> bool:
        """Returns whether that changed anything."""
        if self.views.get(view.key) == view:
            return False
        self.remove(view.key)
        self._count(view, +1)
        for table in self._tables_of(view):
            table[view.key] = view
        return True

    def remove(self, key: int) -> None:
        if view := self.views.get(key):
            self._count(view, -1)
            for table in self._tables_of(view):
                del table[key]
            buckets = self._buckets[view.availability]
            if not buckets[_bucket_key(view)].views:
                del buckets[_bucket_key(view)]
            for service in view.services:
                if not self.hosts[service]:
                    del self.hosts[service]

    def having(self, availability: Availability) -> Iterator[InstanceView]:
        for bucket in self._buckets[availability].values():
            yield from bucket.views.values()

    def with_room(
        self, availability: Availability, types: Container[str], needs: Resources
    ) -> list[InstanceView]:
        return [
            view
            for (name, millicores), bucket in self._buckets[availability].items()
            if millicores >= needs.millicores and name in types and bucket.most_free.covers(needs)
            for view in bucket.views.values()
            if view.capacity.free.covers(needs)
        ]

    def nearest(
        self, types: Container[str], shape: Shape, accept: Callable[[InstanceView], bool]
    ) -> InstanceView | None:
        """The open instance that lacks the least of what the shape needs."""
        needs, best, least = shape.needs, None, inf
        bounds = [
            (_shortfall(bucket.most_free, needs), key, bucket)
            for availability in (Availability.READY, Availability.COMING)
            for key, bucket in self._buckets[availability].items()
            if key[0] in types
        ]
        for bound, _, bucket in sorted(bounds, key=lambda it: it[:2]):
            for view in bucket.views.values():
                if least <= bound:
                    return best
                ports = len(shape.ports & view.capacity.taken_ports)
                if (lacks := _shortfall(view.capacity.free, needs) + ports) < least and accept(
                    view
                ):
                    best, least = view, lacks
        return best

    def _count(self, view: InstanceView, change: int) -> None:
        self.containers += change * len(view.tenants)
        self.types[view.type] += change
        self.closed[view.closed] += change
        self._bucket_of(view).count(view.capacity.free, change)

    def _bucket_of(self, view: InstanceView) -> _Bucket:
        return self._buckets[view.availability][_bucket_key(view)]

    def _tables_of(self, view: InstanceView) -> Iterator[dict[int, InstanceView]]:
        yield from (self.views, self._bucket_of(view).views)
        if view.idle_since is not None:
            yield self.idle
        if view.unsent:
            yield self.unsent
        if view.availability is Availability.COMING:
            yield self.coming
        if view.availability is Availability.LEAVING:
            yield self.leaving
        if any(tenant.shape.supervisor for tenant in view.tenants):
            yield self.supervising
        if services := view.services:
            yield self.pinned
            yield from (self.hosts.setdefault(service, {}) for service in services)


def _bucket_key(view: InstanceView) -> tuple[str, int]:
    return view.type.name, view.capacity.free.millicores


def _shortfall(free: Resources, needs: Resources) -> float:
    """The missing parts of each amount, summed. It only falls while an instance takes no work."""
    return sum([1 - has / each for has, each in zip(free, needs, strict=True) if has < each > 0])

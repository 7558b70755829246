"""The choices that a scheduling cycle leaves to a policy, and the answers of Policy: arvados."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from sys import maxsize
from typing import Any, NamedTuple

from dispatch.config.settings import Settings
from dispatch.model.resources import InstanceType, Resources
from dispatch.placement.budget import Budget
from dispatch.placement.capacity import Capacity, Shape
from dispatch.placement.fleet import Availability, InstanceView
from dispatch.placement.pending import Group, Pending
from dispatch.placement.snapshot import Snapshot, Wait


@dataclass(slots=True, eq=False)
class Node:
    """An instance, less what this cycle has put on it."""

    view: InstanceView
    capacity: Capacity
    used: bool = False
    reserved: bool = False  # for a blocked container, or to be retired

    def holds(self, shape: Shape) -> int:
        if self.reserved or (shape.avoid_stopping and self.view.stopping):
            return 0
        return self.capacity.holds(shape)

    def take(self, shape: Shape, count: int) -> None:
        self.capacity, self.used = self.capacity.after(shape, count), True

    def set_aside(self, amounts: Resources) -> None:
        self.capacity = self.capacity._replace(free=self.capacity.free.minus(amounts))
        self.used = True


class Nodes(dict[int, Node]):
    """By key. Each is made when it is first looked at, since most never are."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._views = snapshot.fleet.views

    def __missing__(self, key: int) -> Node:
        view = self._views[key]
        return self.setdefault(key, Node(view, view.capacity))


@dataclass(slots=True, eq=False)
class Cursor:
    """How far a cycle has got through one group."""

    group: Group
    wait: Wait
    position: int = 0
    # The nodes that may still have room for it, the best last.
    candidates: dict[Availability, list[Node]] = field(default_factory=dict)

    @property
    def head(self) -> Pending:
        return self.group.members[self.position]


@dataclass(slots=True, eq=False)
class Demand:
    """Containers of one group for which no instance has room, or will have."""

    cursor: Cursor
    first: Pending
    count: int

    @property
    def shape(self) -> Shape:
        return self.cursor.group.shape


class Purchase(NamedTuple):
    node: Node
    served: Sequence[tuple[Demand, int]]
    reason: str


class Policy:
    """Policy: arvados, for one cycle. It buys the cheapest eligible type, as upstream does."""

    def __init__(
        self, settings: Settings, snapshot: Snapshot, nodes: Nodes, budget: Budget
    ) -> None:
        self.snapshot = snapshot
        self.nodes = nodes
        self.budget = budget
        self.settings = settings
        self.timeout_idle = settings.containers.cloud_vms.timeout_idle
        self.teams = settings.dispatch.teams
        self.review_at = float("inf")

    def order(self, cursor: Cursor) -> tuple[Any, ...]:
        """The group with the least goes next."""
        return cursor.head

    def batch_size(self, cursor: Cursor) -> int:
        """How many from the head are handled together once no ready instance has room."""
        last = cursor.head._replace(serial=maxsize)
        return cursor.group.members.bisect_left(last) - cursor.position

    def usable_types(self, group: Group) -> Sequence[InstanceType]:
        """The types on which the group may run, cheapest first."""
        return group.shape.types.eligible

    def accepts(self, cursor: Cursor, node: Node) -> bool:
        """Whether the group should take room here, rather than have an instance bought."""
        return True

    def put(self, cursor: Cursor, node: Node, shape: Shape, count: int) -> int:
        """Takes room for up to `count` containers. Returns for how many."""
        taken = min(node.holds(shape), count)
        node.take(shape, taken)
        return taken

    def defer(self, cursor: Cursor, count: int) -> int:
        """How many of them should wait for room that other containers will free."""
        return 0

    def purchases(self, demands: list[Demand]) -> Iterator[Purchase]:
        """The instances to buy. The caller pays for each, and takes it off the demands."""
        for position, demand in enumerate(demands):
            while demand.count and (offers := self.offers(demand.cursor.group)):
                node = self.new_node(offers[0])
                served = self.fill(node, demands[position:])
                yield Purchase(node, served, "it is the cheapest eligible type that can be had")

    def keep_until(self, idle: Sequence[Node]) -> Sequence[float]:
        """For each instance that has no work, until when to keep it."""
        return [(node.view.idle_since or 0.0) + self.timeout_idle for node in idle]

    def offers(self, group: Group) -> list[InstanceType]:
        """The types that can be bought just now for one of the group alone."""
        capacities, types = self.snapshot.capacities, group.shape.types
        return [
            it
            for it in self.budget.for_sale(types)
            # A daemon may have grown since the types were chosen.
            if it.price <= types.max_price and capacities[it.name].holds(group.shape)
        ]

    def new_node(self, instance_type: InstanceType) -> Node:
        empty = self.snapshot.capacities[instance_type.name]
        return Node(InstanceView(maxsize, instance_type, Availability.COMING, empty, empty), empty)

    def fill(self, node: Node, demands: Sequence[Demand]) -> list[tuple[Demand, int]]:
        served = []
        for demand in demands:
            count = demand.count and min(node.holds(demand.shape), demand.count)
            if count and node.view.type in self.usable_types(demand.cursor.group):
                node.take(demand.shape, count)
                served.append((demand, count))
        return served

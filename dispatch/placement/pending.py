"""The pending queue: the containers that wait for room, in groups of near-equal ones.

A scheduling cycle costs by the group, so the number of groups must not grow with the queue.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from math import log2
from typing import NamedTuple

from sortedcontainers import SortedList

from dispatch.model.budget import Account
from dispatch.model.resources import Resources
from dispatch.placement.capacity import Shape

SIZE_CLASSES_PER_DOUBLING = 8  # so the sizes within a group differ by 9% at most
PORT_CLASSES = 64
# Each container may have a kind and a port of its own. Past this many groups, new ones are merged.
MAX_EXACT_GROUPS = 256


class Pending(NamedTuple):
    """Sorts by priority, then by age."""

    rank: int  # the priority, negated
    serial: int  # lower for an older container
    uuid: str
    since: float
    shape: Shape
    kind: str
    account: Account = Account()


@dataclass(slots=True, eq=False)
class Group:
    key: Hashable
    shape: Shape  # large enough for any member
    kind: str | None  # None if its members may be of several kinds
    account: Account
    members: SortedList[Pending] = field(default_factory=SortedList)

    @property
    def team(self) -> str:
        return self.account.team


class PendingQueue:
    def __init__(self) -> None:
        self.groups: dict[Hashable, Group] = {}
        self._index: dict[str, tuple[Group, Pending]] = {}

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, uuid: str) -> bool:
        return uuid in self._index

    def put(self, pending: Pending) -> None:
        if pending.uuid in self._index and self._index[pending.uuid][1] == pending:
            return
        self.remove(pending.uuid)
        group = self._group_for(pending.shape, pending.kind, pending.account)
        if not group.shape.needs.covers(pending.shape.needs):
            needs = Resources.envelope([group.shape.needs, pending.shape.needs])
            group.shape = replace(group.shape, needs=needs)
        group.members.add(pending)
        self._index[pending.uuid] = group, pending

    def remove(self, uuid: str) -> None:
        if uuid in self._index:
            group, pending = self._index.pop(uuid)
            group.members.remove(pending)
            if not group.members:
                del self.groups[group.key]

    def find(self, uuid: str) -> tuple[Group, int] | None:
        """Its group, and how many are ahead of it there."""
        if uuid not in self._index:
            return None
        group, pending = self._index[uuid]
        return group, group.members.bisect_left(pending)

    def _group_for(self, shape: Shape, kind: str | None, account: Account) -> Group:
        size = size_class(shape)
        key: Hashable = size, shape.ports, kind, account
        if key not in self.groups and len(self.groups) >= MAX_EXACT_GROUPS:
            key, kind = (size, account), None
        return self.groups.get(key) or self.groups.setdefault(key, Group(key, shape, kind, account))


def size_class(shape: Shape) -> Hashable:
    """The same for shapes that fit the same types, and need nearly the same of them."""
    sizes = tuple(round(SIZE_CLASSES_PER_DOUBLING * log2(it)) if it else -1 for it in shape.needs)
    port = min(shape.ports).number % PORT_CLASSES if shape.ports else None
    flags = shape.supervisor, shape.avoid_stopping, shape.compact
    return shape.types, sizes, port, shape.service, flags

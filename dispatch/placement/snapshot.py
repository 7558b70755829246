"""What the planner is given, and what it answers."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from sys import maxsize
from typing import NamedTuple

from dispatch.model.budget import Account
from dispatch.model.resources import InstanceType
from dispatch.placement.capacity import Capacity
from dispatch.placement.fleet import Fleet
from dispatch.placement.pending import Group, PendingQueue


class Limit(NamedTuple):
    """A cap on a sum over the instances: MaxInstances, MaxPricePerHour, or a cloud's quota."""

    cost: Callable[[InstanceType], float]
    cap: float
    explain: Callable[[InstanceType], str]  # why it stops that type from being bought
    name: str
    certain: float = inf  # a quota's cap is a guess, and only this much is known to be allowed


class Allowance(NamedTuple):
    """How many more instances may be ordered of these types together, and why no more."""

    types: Container[str]
    left: int
    reason: str


class Admission(NamedTuple):
    """What the controller can bear. The defaults allow anything."""

    containers: int = maxsize  # how many more may run
    supervisors: int = maxsize
    supervisor_fraction: float = inf  # of each Limit, for the instances that run supervisors
    instances: float = inf  # how many the cloud is expected to allow


@dataclass(frozen=True, slots=True)
class Snapshot:
    now: float
    pending: PendingQueue
    fleet: Fleet
    capacities: Mapping[str, Capacity]  # of a new instance of each type
    quotas: Sequence[Limit] = ()
    allowances: Sequence[Allowance] = ()
    admission: Admission = Admission()  # noqa: RUF009 (it is a tuple)
    boot: float | None = None  # seconds from an order to readiness, once that has been timed
    no_starting: str = ""  # why no container may start
    no_retiring: bool = False
    max_starts: int = maxsize  # a cycle that wants more ends there, and the next one goes on
    team_loads: Mapping[str, float] = field(default_factory=dict)  # see fair_share.TeamLoads
    over_budget: Mapping[Account, str] = field(default_factory=dict)  # with the reason to give


class Start(NamedTuple):
    uuid: str
    instance: int


class Buy(NamedTuple):
    type: InstanceType
    reason: str


class Retire(NamedTuple):
    instance: int
    reason: str


class Obstacle(StrEnum):
    """The kinds of reason for waiting, which the metrics count by."""

    BOOTING = "booting"
    ROOM_EXPECTED = "room_expected"  # pack has it wait for that, rather than buy
    QUOTA = "quota"
    CANNOT_BUY = "cannot_buy"
    CONCURRENCY = "concurrency"
    BUDGET = "budget"
    CONTROLLER = "controller"
    SET_ASIDE = "set_aside"  # outside the pending queue


@dataclass(slots=True)
class Wait:
    """Why the members of a group that did not start are waiting."""

    expected: int = 0  # this many at its head have room on instances that are on their way
    expected_on: str = ""  # the type of the first of those instances
    reason: str = ""  # for the rest
    obstacle: Obstacle = Obstacle.CONTROLLER

    def explain(self, position: int) -> str:
        if position < self.expected:
            return f"waiting for an instance of type {self.expected_on} to become ready"
        return self.reason


@dataclass(slots=True)
class Plan:
    actions: list[Start | Buy | Retire] = field(default_factory=list)
    waits: dict[Group, Wait] = field(default_factory=dict)
    review_at: float = inf  # when the answer may change though nothing else has

    @property
    def at_quota(self) -> bool:
        return any(wait.obstacle is Obstacle.QUOTA for wait in self.waits.values())

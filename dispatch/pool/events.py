"""What can happen to an instance, and what the pool can be told to do about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatch.model.cloud import CloudError, Order, Tag, Vm
from dispatch.model.host import Daemon, Host, HostError, Launch, Report
from dispatch.placement.fleet import Tenant
from dispatch.pool.instance import IdleBehavior, Run, Shutdown

# Requests are the commands that need the network, and each is answered by Done. Equal requests
# share one retry schedule.


@dataclass(frozen=True)
class Create:
    order: Order = field(compare=False)


@dataclass(frozen=True)
class SaveTags:
    tags: Mapping[Tag, str] = field(compare=False)  # so only one is under way at a time


@dataclass(frozen=True)
class Destroy:
    shutdown: Shutdown


@dataclass(frozen=True)
class Probe:
    boot: bool  # run BootProbeCommand, rather than ask what is running
    after: float = 0.0
    on_news: bool = False  # sooner than that, if the host says that something has changed


@dataclass(frozen=True)
class StartRun:
    run: Run
    launch: Launch = field(compare=False)


@dataclass(frozen=True)
class StopRun:
    run: Run


@dataclass(frozen=True)
class RunDaemon:
    name: str
    version: str
    daemon: Daemon = field(compare=False)


@dataclass(frozen=True)
class StopDaemon:
    name: str


Request = Create | SaveTags | Destroy | Probe | StartRun | StopRun | RunDaemon | StopDaemon

# Commands that the pool carries out at once.


class Connect(NamedTuple):
    vm: Vm  # whose address is new


class ListSoon(NamedTuple):
    """Something has happened that only a listing can confirm."""


class Announce(NamedTuple):
    """That a run has appeared, changed or gone."""

    run: Run


class WakeAt(NamedTuple):
    moment: float


Command = Request | Connect | ListSoon | Announce | WakeAt

# Events from the cloud and the host.


class Done(NamedTuple):
    request: Request
    sent: float
    error: CloudError | HostError | None = None
    result: Vm | Report | None = None


class Requested(NamedTuple):
    order: Order
    reason: str


class OrderSent(NamedTuple):
    """Its turn has come, and the cloud is being asked for it."""


class Found(NamedTuple):
    """An instance that we did not order is in a listing."""

    vm: Vm
    behavior: IdleBehavior
    age: float
    first_probe_after: float
    outdated: str  # why it should take no more work
    missing_tags: Mapping[Tag, str]


class Listed(NamedTuple):
    vm: Vm


class Unlisted(NamedTuple):
    asked: float  # when that listing was asked for


class Connected(NamedTuple):
    host: Host


class Tick(NamedTuple):
    """Time has passed, or the daemons' definitions have changed."""


# Events from the scheduler, the rollout and the operator.


class Claimed(NamedTuple):
    uuid: str
    tenant: Tenant


class Described(NamedTuple):
    """The queue has said what a process that was found belongs to."""

    run: Run
    tenant: Tenant


class StartSent(NamedTuple):
    run: Run
    launch: Launch


class Confirmed(NamedTuple):
    """The controller has its container as Running."""

    run: Run


class StopWanted(NamedTuple):
    run: Run
    reason: str
    outlived: bool = False


class Dismissed(NamedTuple):
    """The run was never sent, or has exited and been dealt with."""

    run: Run
    started: bool | None = None  # None if it says nothing about the instance


class Retired(NamedTuple):
    reason: str


class Killed(NamedTuple):
    reason: str


class BehaviorSet(NamedTuple):
    behavior: IdleBehavior
    reason: str


class VacatingSet(NamedTuple):
    vacating: bool
    reason: str


class UpdateGranted(NamedTuple):
    daemon: str


CloudEvent = Done | Requested | OrderSent | Found | Listed | Unlisted | Connected | Tick
RunEvent = Claimed | Described | StartSent | Confirmed | StopWanted | Dismissed
Event = CloudEvent | RunEvent | Retired | Killed | BehaviorSet | VacatingSet | UpdateGranted

"""Services: the versions that their owners deploy, and the replicas that run them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from dispatch.model.container import Ending, HealthCheck


@dataclass(frozen=True, slots=True)
class Version:
    """One service file. A change to `template` or `health` needs new replicas."""

    template: str = field(repr=False)  # a container's spec, as the controller stores it
    health: HealthCheck = field(default_factory=HealthCheck)
    replicas: int = 1
    max_surge: int = 1
    max_unavailable: int = 0
    ready_timeout: float = 300.0
    deregistration_delay: float = 5.0
    number: int = 0  # given when it is deployed

    @property
    def minimum(self) -> int:
        """We stop no ready replica if that would leave fewer."""
        return max(self.replicas - self.max_unavailable, 0)

    def runs_the_same_as(self, other: "Version") -> bool:
        return (self.template, self.health) == (other.template, other.health)


class Stage(StrEnum):
    STARTING = "starting"
    READY = "ready"  # in the discovery list
    LEAVING = "leaving"  # out of the list, and still serving those who have not noticed
    STOPPING = "stopping"  # its container has been cancelled, and has not ended yet


@dataclass(frozen=True, slots=True)
class Replica:
    uuid: str  # blank until it has been saved
    version: int
    port: int = 0
    compact: bool = False  # as in Request
    stage: Stage = Stage.STARTING
    since: float = 0.0  # when it reached that stage, or when this process first read it
    # These are set once it is ready, so that discovery has them at once after a restart.
    attempt: int = 0
    instance: str = ""
    host: str = ""

    @property
    def is_active(self) -> bool:
        return self.stage in (Stage.STARTING, Stage.READY)


@dataclass(frozen=True, slots=True)
class Failure:
    version: int
    reason: str
    uuid: str  # of the replica whose output may say more


@dataclass(frozen=True, slots=True)
class Service:
    team: str
    name: str
    stable: Version | None = None  # the last that was deployed in full
    target: Version | None = None  # the one that is being deployed
    last_number: int = 0
    replicas: tuple[Replica, ...] = ()
    failed_starts: int = 0  # of the target
    last_failure: Failure | None = None
    undone: Failure | None = None  # why the latest deploy was, if it was
    pause: float = 0.0  # before a failed replica is replaced; it doubles
    paused_until: float = 0.0
    undeployed: bool = False  # it is forgotten once its last replica has ended
    spent: float = 0.0  # dollars, on the replicas that have ended
    revision: int = 0  # 0 until it has been saved

    @property
    def key(self) -> str:
        return service_key(self.team, self.name)

    @property
    def current(self) -> Version | None:
        return self.target or self.stable

    @property
    def is_gone(self) -> bool:
        return self.undeployed and not self.replicas


def service_key(team: str, name: str) -> str:
    return f"{team}/{name}" if team else name


class Outcome(NamedTuple):
    """How a replica's container ended. One that has been pruned has no ending."""

    ending: Ending | None = None
    cost: float = 0.0


class ServiceStore(Protocol):
    """Its calls raise ControllerError."""

    async def load(self) -> Sequence[Service]: ...

    async def save(self, service: Service) -> Service:
        """All at once: submits its replicas that have no UUID, and cancels those that are stopping.

        It is refused unless `service.revision` is the stored one, so a late write does no harm.
        """

    async def outcomes(self, uuids: Sequence[str]) -> dict[str, Outcome]:
        """Of those that have ended."""

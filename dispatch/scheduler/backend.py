"""The Backend interface: all that differs between Arvados and the built-in controller."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.container import Status
from dispatch.model.controller import Controller
from dispatch.model.host import Launch
from dispatch.placement.capacity import share
from dispatch.placement.chooser import Chooser
from dispatch.placement.snapshot import Admission
from dispatch.pool.instance import Run
from dispatch.pool.pool import Pool
from dispatch.queue.mirror import Entry, Mirror


class SyncState(NamedTuple):
    """How much of the queue and the pool has been seen since this process started."""

    identity: str  # ours, in the controller's locks; blank until it has answered
    held_as_of: float  # when the latest whole read of our containers began
    surveyed_at: float | None  # since when every process on every VM is known
    locks_are_stale: bool  # StaleLockTimeout has passed since we started
    listed_are_probed: bool = False  # so at most a VM that is not listed yet is unknown


class Backend(ABC):
    """A controller, together with the program that runs its containers on a VM."""

    # For how long an unanswered start or stop can strike a later attempt of its container.
    late_command_window = 0.0
    max_containers = 0  # how many the controller can bear at once; 0 is any number
    # How long an operator has to undo a mistake, before we cancel the queued containers that a new
    # configuration cannot run, and before we stop those that the controller does not know.
    unfit_grace = 0.0
    unknown_grace = 0.0

    def __init__(self, settings: Settings, controller: Controller, clock: Clock) -> None:
        self.settings = settings
        self.clock = clock
        self.mirror = Mirror(controller, Chooser(settings), clock, self.unfit_grace)

    # What the reconcile table asks

    @abstractmethod
    def is_current(self, status: Status, run: Run) -> bool:
        """Whether this run is the one that the controller is waiting to hear of."""

    @abstractmethod
    def is_up_to_date(self, entry: Entry, moment: float) -> bool:
        """Whether the entry shows all that a process did to its record before that moment."""

    @abstractmethod
    def may_unlock(self, sync: SyncState) -> bool:
        """Whether a Locked container that has no known process may go back to the queue."""

    @abstractmethod
    def may_still_run(self, queued: Status, sync: SyncState) -> bool:
        """Whether an earlier attempt may be alive on an instance that has not been probed."""

    def resize(self, uuid: str) -> None:  # noqa: B027 (some give only what is asked for)
        """Settles the shape of a container that holds no room, or is losing it."""

    def has_news(self, entry: Entry, run: Run) -> bool:
        """Whether there is something to `report`."""
        return False

    def has_reported(self, run: Run) -> bool:
        """Whether we have told the controller how it ended."""
        return False

    # What is done for a container. These raise ControllerError or HostError.

    @abstractmethod
    async def prepare(self, entry: Entry, run: Run) -> Launch:
        """What to send to the VM for a container that we have just locked."""

    async def report(self, run: Run) -> None:  # noqa: B027 (some programs report for themselves)
        """Tells the controller how far a run has got."""

    @abstractmethod
    async def unlock(self, entry: Entry) -> None: ...

    @abstractmethod
    async def give_up(self, entry: Entry, reason: str) -> None:
        """For a container that is Running, and has no process."""

    @abstractmethod
    def did_start(self, entry: Entry | None, run: Run) -> bool | None:
        """Whether an ended run's command began. None if it says nothing about its instance."""

    # The backend as a whole

    def admission(self, containers: int, supervisors: int, instances: int) -> Admission:
        """How much more may run beside these."""
        return Admission()

    async def follow_queue(self) -> None:  # noqa: B027 (some controllers can only be polled)
        """Keeps the mirror up to date between polls."""

    async def record_usage(self, pool: Pool) -> None:  # noqa: B027 (some keep their own accounts)
        """Keeps the controller's accounts up to date."""


def price_of(run: Run) -> float:
    """Its share of its instance's price."""
    claim = run.process.claim
    return run.instance.price * share(claim, run.instance.type) if claim else 0.0

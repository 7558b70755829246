"""The Controller interface: where the queue lives."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dispatch.model.container import Attempt, Container, Ending, ExecutorRun, Job, Status
from dispatch.model.sizing import Profile, Size
from dispatch.model.use import Use


class ControllerError(Exception):
    """Its text is fit for a log: it holds no token."""


class ControllerRefused(ControllerError):
    """The controller answered no, and changed nothing."""


class ControllerUnavailable(ControllerError):
    """No usable answer came. A write may have been applied, or may still be."""


class Controller(Protocol):
    """Arvados's containers API.

    Every call ends in bounded time and raises only ControllerError. Writes are sent once.
    Pages may be cut short anywhere: only an empty page is the last.
    """

    @property
    def overloaded_at(self) -> float | None:
        """When it last answered 503, by Clock.now."""

    async def identity(self) -> str:
        """What `locked_by` holds for our locks."""

    async def held(self, after: str) -> Sequence[Status]:
        """A page of the containers that we have locked, by UUID, starting past `after`."""

    async def waiting(self, after: Status | None) -> Sequence[Status]:
        """A page of those Queued with priority > 0, highest first, starting past `after`."""

    async def statuses(self, uuids: Sequence[str]) -> Sequence[Status]:
        """A page of the containers named."""

    async def describe(self, uuids: Sequence[str]) -> Sequence[Container]:
        """A page of the containers named. Costly. One that is malformed comes with a `fault`."""

    async def lock(self, uuid: str) -> Status: ...

    async def unlock(self, uuid: str) -> Status: ...

    async def cancel(self, uuid: str) -> Status: ...

    async def set_error(self, uuid: str, error: str) -> None:
        """Sets `runtime_status.error` of a container that we hold."""


class Changes(NamedTuple):
    records: Sequence[tuple[Status, Container]]
    cursor: str
    # For a reader that is far behind: the latest changes, and the head of the queue.
    preview: Sequence[tuple[Status, Container]] = ()


@dataclass(frozen=True, slots=True)
class Charge:
    """What an attempt has used so far. A later one for the same attempt replaces it."""

    attempt: Attempt
    instance_id: str
    price: float  # its share of the instance's, in dollars an hour
    seconds: float
    use: Use = Use()  # noqa: RUF009 (it is a tuple)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one attempt has got. Sending it twice changes nothing."""

    attempt: Attempt
    charge: Charge | None = None  # None if no instance is known to have had it
    started: bool = False  # its command began: Locked becomes Running
    offset: int = 0
    output: bytes = field(default=b"", repr=False)
    ending: Ending | None = None  # sent with the last chunk of output
    image_digest: str = ""  # of the image that it runs, once that is known
    switches: tuple[int, ...] = ()  # those of `output`, as in Printed
    size: Size | None = None  # what it is given, if not simply its request. Sent before it starts.
    executors: tuple[ExecutorRun, ...] = ()  # all that have ended so far


class Receipt(NamedTuple):
    status: Status
    output_size: int  # how much of that attempt's output the controller now has
    learned: tuple[Profile, Size] | None = None  # what its kind needs, now that it has succeeded


@dataclass(frozen=True, slots=True)
class Usage:
    """What an instance has used so far. Seconds count from its creation, and never decrease."""

    instance_id: str
    instance_type: str
    price: float  # dollars an hour, for the seconds since the last Usage
    seconds: float
    boot_seconds: float | None  # so far; None if it booted under an earlier dispatcher
    charges: Sequence[Charge] = ()


class BuiltinController(Controller, Protocol):
    """What the built-in controller adds, since our runner never calls a controller itself."""

    async def changes(self, cursor: str) -> Changes:
        """A page of the containers changed since `cursor`; waits a while if there are none.

        The cursor "" begins with every container that is not final. One that is final may come
        with nothing but its UUID, and one that waits for another does not come at all.
        """

    async def job(self, uuid: str) -> Job:
        """What to run for the present lock. Refused unless the container is Locked."""

    async def report(self, progress: Progress) -> Receipt:
        """Records it durably. An ending makes the container final, or queues it again.

        Progress of an attempt that is over or superseded changes nothing, and is not refused.
        """

    def read_input(self, uuid: str, number: int) -> AsyncIterator[bytes]:
        """The parcel of an upload, or of other containers' outputs. It may say what is missing."""

    async def keep_outputs(self, attempt: Attempt, parcel: AsyncIterator[bytes]) -> str:
        """Records them durably, however long that takes. Returns why not, if they are to blame."""

    async def learned_sizes(self) -> Mapping[Profile, Size]:
        """What each kind has needed. Receipts tell of later changes."""

    async def record_usage(self, usage: Sequence[Usage]) -> None: ...

"""Our copy of the controller's queue, and the changes that we make to it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from math import inf

import structlog

from dispatch.model.clock import Clock
from dispatch.model.container import Container, State, Status
from dispatch.model.controller import Controller, ControllerError, ControllerRefused
from dispatch.model.inbox import Inbox
from dispatch.model.resources import Request
from dispatch.model.turns import in_turns
from dispatch.model.units import format_duration
from dispatch.placement.capacity import Shape
from dispatch.placement.chooser import Chooser
from dispatch.queue.refusals import Refusals

log = structlog.get_logger()

VISITED_AT_ONCE = 1000  # entries, between which other tasks get their turn


@dataclass(slots=True, eq=False, weakref_slot=True)
class Entry:
    """What the mirror knows of one container."""

    status: Status
    container: Container
    shape: Shape
    serial: int  # lower for an older container
    first_seen: float
    first_seen_at: datetime
    as_of: float  # when the latest read that told of it began

    @property
    def queued_at(self) -> datetime:
        return self.container.created_at or self.first_seen_at

    @property
    def fault(self) -> str:
        """Why it cannot run here; blank if it can."""
        return self.container.fault or self.shape.error

    @property
    def type_name(self) -> str:
        return self.shape.types.fitting[0].name if self.shape.types.fitting else ""


@dataclass(slots=True, eq=False)
class Reading:
    """A read that is under way. What it says may already be older than what we know."""

    began: float
    overtaken: dict[str, int] = field(default_factory=dict)  # UUID: the revision learned since

    def is_outdated(self, status: Status) -> bool:
        # Arvados's revisions are all 0, so with it whatever was learned meanwhile wins.
        return status.revision <= self.overtaken.get(status.uuid, -1)


class Mirror:
    def __init__(
        self, controller: Controller, chooser: Chooser, clock: Clock, grace: float = 0
    ) -> None:
        """For `grace` seconds, a new configuration cancels nothing that was queued before it."""
        self.controller = controller
        self.entries: dict[str, Entry] = {}
        self.taken: dict[str, Entry] = {}  # those of the entries that are no longer Queued
        self.counts: Counter[tuple[State, str]] = Counter()  # a pair that empties stays, as 0
        self.queued_since: Counter[datetime] = Counter()  # of the Queued ones that are wanted
        self.identity = ""
        self.held_as_of = -inf  # when the latest whole read of our containers began
        self.refusals = Refusals(controller)
        self._chooser = chooser
        self._clock = clock
        self._grace = grace
        self._configured_at = clock.wall()
        self._grace_ends = clock.now() + grace if grace else -inf
        self._spared: dict[str, None] = {}
        self._serials = count()
        self._readings: dict[str | None, list[Reading]] = {}  # by the one UUID that they are about
        self._subscribers: list[Inbox] = []

    def subscribe(self, inbox: Inbox) -> None:
        self._subscribers.append(inbox)

    def wake_subscribers(self) -> None:
        for inbox in self._subscribers:
            inbox.wake()

    def announce(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            for inbox in self._subscribers:
                inbox.add(uuid)

    async def announce_where(self, matches: Callable[[Entry], bool]) -> None:
        async for entries in in_turns(list(self.entries.values()), VISITED_AT_ONCE):
            self.announce(entry.status.uuid for entry in entries if matches(entry))

    async def lock(self, uuid: str) -> None:
        try:
            self.record(await self.controller.lock(uuid))
        except ControllerError as error:
            # Sent again, a lock that did land would be refused. So ask what became of it.
            status = await self._reread(uuid)
            ours = status and status.state is State.LOCKED and status.locked_by == self.identity
            if isinstance(error, ControllerRefused) or not ours:
                raise

    async def unlock(self, uuid: str) -> None:
        await self._write(uuid, self.controller.unlock(uuid))

    async def cancel(self, uuid: str) -> None:
        # Arvados lets a cancel undo Complete, so look once more just before.
        status = await self._reread(uuid)
        if status and not status.state.final:
            await self._write(uuid, self.controller.cancel(uuid))

    def forget(self, uuid: str) -> None:
        if (entry := self.entries.get(uuid)) and is_over(entry.status):
            self.drop(uuid)

    def record(self, status: Status) -> None:
        """Takes the reply to one of our writes, which wins over every read under way."""
        self._overtake(status.uuid, status.revision)
        entry = self.entries.get(status.uuid)
        if entry and status.revision >= entry.status.revision:
            if status.lock_count is None:
                status = status._replace(lock_count=entry.status.lock_count)
            self._update(entry, status)

    @contextmanager
    def reading(self, only: str | None = None) -> Iterator[Reading]:
        """Name the container if there is `only` one: thousands of such reads may be under way."""
        reading = Reading(self._clock.now())
        self._readings.setdefault(only, []).append(reading)
        try:
            yield reading
        finally:
            self._readings[only].remove(reading)
            if not self._readings[only]:
                del self._readings[only]

    def is_new(self, status: Status) -> bool:
        uuid = status.uuid
        return uuid not in self.entries and uuid not in self.refusals and not is_over(status)

    def absorb(self, reading: Reading, status: Status, container: Container | None = None) -> None:
        """Takes what a read says. Only with its `container` can it add an entry."""
        if reading.is_outdated(status):
            return
        if entry := self.entries.get(status.uuid):
            if status.revision >= entry.status.revision:
                entry.as_of = max(entry.as_of, reading.began)
                self._update(entry, status)
        elif container and self.is_new(status):
            self._add(status, container, reading.began)

    def drop(self, uuid: str) -> None:
        """Every removal comes through here."""
        if entry := self.entries.pop(uuid, None):
            state = entry.status.state
            log.info("dropping container from queue", ContainerUUID=uuid, State=state.value)
            self.taken.pop(uuid, None)
            self._count(entry, -1)
            self._changed(entry.status)

    def choose(self, entry: Entry, request: Request) -> None:
        """Has it placed as that request, which need not be its own."""
        if (shape := self._chooser.choose(request)) is not entry.shape:
            self._count(entry, -1)
            entry.shape = shape
            self._index(entry)
            self._refuse_if_unfit(entry)

    async def choose_again(self, chooser: Chooser) -> None:
        """For when the daemons have changed, and with them the room on each type."""
        self._chooser, self._spared = chooser, {}
        self._configured_at, self._grace_ends = self._clock.wall(), self._clock.now() + self._grace
        async for entries in in_turns(list(self.entries.values()), VISITED_AT_ONCE):
            for entry in entries:
                if entry.status.uuid in self.entries:
                    self.choose(entry, entry.container.request)

    def end_grace_if_due(self) -> None:
        if self._spared and self._clock.now() >= self._grace_ends:
            spared, self._spared = self._spared, {}
            for entry in filter(None, map(self.entries.get, spared)):
                self._refuse_if_unfit(entry)

    async def _write(self, uuid: str, request: Awaitable[Status]) -> None:
        try:
            self.record(await request)
        except ControllerError:
            await self._reread(uuid)
            raise

    async def _reread(self, uuid: str) -> Status | None:
        with self.reading(only=uuid) as reading:
            statuses = await self.controller.statuses([uuid])
            if not statuses and uuid in self.entries and uuid not in reading.overtaken:
                log.warning("container not found by controller (deleted?)", ContainerUUID=uuid)
                self.drop(uuid)
            for status in statuses:
                if status.uuid == uuid:
                    self.absorb(reading, status)
                    return status
        return None

    def _add(self, status: Status, container: Container, as_of: float) -> None:
        shape = self._chooser.choose(container.request)
        fault = container.fault or shape.error
        if fault and status.state is not State.RUNNING and not self._spare(container, fault):
            self.refusals.add(status, fault)
            return
        now, date = self._clock.now(), self._clock.wall()
        entry = Entry(
            status, container, shape, container.number or next(self._serials), now, date, as_of
        )
        self.entries[status.uuid] = entry
        self._index(entry)
        log.info(
            "adding container to queue",
            ContainerUUID=status.uuid,
            State=status.state.value,
            Priority=status.priority,
            InstanceTypes=", ".join(it.name for it in shape.types.eligible),
        )

    def _update(self, entry: Entry, status: Status) -> None:
        if status != entry.status:
            self._count(entry, -1)
            entry.status = status
            self._index(entry)
            self._refuse_if_unfit(entry)

    def _count(self, entry: Entry, change: int) -> None:
        status, since = entry.status, entry.queued_at
        self.counts[status.state, entry.type_name] += change
        if status.state is State.QUEUED and status.priority > 0:
            self.queued_since[since] += change
            if not self.queued_since[since]:
                del self.queued_since[since]

    def _index(self, entry: Entry) -> None:
        status = entry.status
        self._count(entry, +1)
        if status.state is State.QUEUED:
            self.taken.pop(status.uuid, None)
        else:
            self.taken[status.uuid] = entry
        self._changed(status)

    def _refuse_if_unfit(self, entry: Entry) -> None:
        """A container that was mirrored while it ran, or under other daemons, may fit no type."""
        waits = entry.status.state is State.QUEUED and entry.status.priority
        if entry.fault and waits and not self._spare(entry.container, entry.fault):
            self.drop(entry.status.uuid)
            self.refusals.add(entry.status, entry.fault)

    def _spare(self, container: Container, fault: str) -> bool:
        """The fault may be a slip in the configuration, which the operator can still undo."""
        is_older = container.created_at and container.created_at < self._configured_at
        if not is_older or self._clock.now() >= self._grace_ends:
            return False
        if not self._spared:
            log.error(
                "queued containers cannot run under this configuration, and will be cancelled",
                In=format_duration(round(self._grace_ends - self._clock.now())),
                ContainerUUID=container.uuid,
                Reason=fault,
            )
        self._spared[container.uuid] = None
        return True

    def _changed(self, status: Status) -> None:
        self._overtake(status.uuid, status.revision)
        self.announce([status.uuid])

    def _overtake(self, uuid: str, revision: int) -> None:
        for reading in (*self._readings.get(None, ()), *self._readings.get(uuid, ())):
            reading.overtaken[uuid] = max(revision, reading.overtaken.get(uuid, 0))


def is_over(status: Status) -> bool:
    """Whether it neither runs nor wants to."""
    return status.state.final or (status.state is State.QUEUED and not status.priority)

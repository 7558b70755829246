"""Keeps the mirror up to date.

What we hold and what waits are read by separate loops, so that a long queue never delays news of
a running container. Of a long queue only the head is read: the rest could not start yet anyway.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

import structlog

from dispatch.model.clock import Clock
from dispatch.model.container import State, Status
from dispatch.model.controller import ControllerError, ControllerUnavailable
from dispatch.queue.mirror import Mirror, Reading

log = structlog.get_logger()

BATCH = 20
HEAD = 1000  # an update stops after the page that brings it to this many, supervisors aside
RECHECKED = 200  # how many of the entries behind the head an update looks at, in turn
SHORT_QUEUE = 10_000  # up to this many entries that have left the queue are looked up at once
SLOW_UPDATE = 60.0


class Poller:
    def __init__(self, mirror: Mirror, interval: float, clock: Clock) -> None:
        self._mirror = mirror
        self._controller = mirror.controller
        self._interval = interval
        self._clock = clock
        self._head: dict[str, None] = {}
        self._to_recheck: list[str] = []
        self._finished: dict[str, float] = {}  # when each loop last succeeded
        self._errors = dict.fromkeys(["held", "waiting"], "it has not been read yet")

    @property
    def staleness(self) -> str:
        """Why the mirror cannot be trusted just now; blank if it can."""
        if self._errors:
            return next(iter(self._errors.values()))
        age = self._clock.now() - min(self._finished.values())
        return "the controller is slow to answer" if age > self._interval + SLOW_UPDATE else ""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat("held", self.update_held), name="poll held")
            tasks.create_task(self._repeat("waiting", self.update_waiting), name="poll waiting")
            tasks.create_task(self._mirror.refusals.run(), name="refusals")

    async def update_held(self) -> None:
        mirror = self._mirror
        mirror.identity = mirror.identity or await self._controller.identity()
        with mirror.reading() as reading:
            seen: set[str] = set()
            after = ""
            while page := await self._controller.held(after):
                if page[-1].uuid <= after:
                    raise ControllerUnavailable("the controller repeated a page of containers")
                await self._absorb(reading, page)
                seen.update(status.uuid for status in page)
                after = page[-1].uuid
            unseen = [uuid for uuid in mirror.taken if uuid not in seen]
            for uuid in unseen:
                if mirror.taken[uuid].status.state.final and uuid not in reading.overtaken:
                    mirror.drop(uuid)
            await self._fetch_missing(reading, unseen)
            mirror.held_as_of = reading.began

    async def update_waiting(self) -> None:
        self._mirror.end_grace_if_due()
        with self._mirror.reading() as reading:
            head, is_whole_queue = await self._read_head(reading)
            entries = self._mirror.entries
            is_short = is_whole_queue and len(entries) - len(self._mirror.taken) <= SHORT_QUEUE
            suspects = entries if is_short else self._head | self._next_to_recheck()
            missing = [
                uuid
                for uuid in suspects
                if uuid not in head
                and uuid in entries
                and entries[uuid].status.state is State.QUEUED
            ]
            await self._fetch_missing(reading, missing)
            self._head = head

    async def _read_head(self, reading: Reading) -> tuple[dict[str, None], bool]:
        head: dict[str, None] = {}
        supervisors = 0
        after: Status | None = None
        while len(head) - supervisors < HEAD:
            page = await self._controller.waiting(after)
            if not page:
                return head, True
            if page[-1] == after:
                raise ControllerUnavailable("the controller repeated a page of containers")
            await self._absorb(reading, page)
            for status in page:
                entry = self._mirror.entries.get(status.uuid)
                supervisors += bool(entry and entry.shape.supervisor and status.uuid not in head)
                head[status.uuid] = None
            after = page[-1]
        return head, False

    def _next_to_recheck(self) -> dict[str, None]:
        self._to_recheck = self._to_recheck or list(self._mirror.entries)
        turn = dict.fromkeys(self._to_recheck[-RECHECKED:])
        del self._to_recheck[-RECHECKED:]
        return turn

    async def _absorb(self, reading: Reading, page: Sequence[Status]) -> None:
        new = {status.uuid: status for status in page if self._mirror.is_new(status)}
        for status in page:
            self._mirror.absorb(reading, status)
        # An empty answer means that some were deleted. The next update then comes to the rest.
        while new and (containers := await self._controller.describe(list(new))):
            _check_answer(list(new), (container.uuid for container in containers))
            for container in containers:
                self._mirror.absorb(reading, new.pop(container.uuid), container)

    async def _fetch_missing(self, reading: Reading, uuids: list[str]) -> None:
        # Reversed, so that batches come off the end of the list.
        missing = [
            uuid
            for uuid in reversed(uuids)
            if uuid in self._mirror.entries and uuid not in reading.overtaken
        ]
        while batch := missing[-BATCH:]:
            del missing[-BATCH:]
            statuses = await self._controller.statuses(batch)
            answered = _check_answer(batch, (status.uuid for status in statuses))
            for status in statuses:
                self._mirror.absorb(reading, status)
            if answered:  # the reply may have been cut short, so it proves nothing of the rest
                missing += [uuid for uuid in batch if uuid not in answered]
                continue
            for uuid in batch:
                if uuid not in reading.overtaken:
                    log.warning("container not found by controller (deleted?)", ContainerUUID=uuid)
                    self._mirror.drop(uuid)

    async def _repeat(self, name: str, update: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await update()
            except ControllerError as error:
                if self._errors.get(name) != str(error):
                    log.warning("cannot read the queue", Containers=name, error=str(error))
                self._errors[name] = str(error)
            else:
                self._errors.pop(name, None)
                self._finished[name] = self._clock.now()
            self._mirror.wake_subscribers()
            await asyncio.sleep(self._interval)


def _check_answer(asked: Sequence[str], answer: Iterable[str]) -> set[str]:
    uuids = list(answer)
    answered = set(uuids)
    if len(answered) < len(uuids) or not answered.issubset(asked):
        # Such a controller might never answer what we did ask, and the update would never end.
        raise ControllerUnavailable("the controller returned a container that was not asked for")
    return answered

"""Which containers must wait before they are tried again, and why."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

from dispatch.model.backoff import Backoff
from dispatch.model.clock import Clock
from dispatch.model.inbox import Inbox
from dispatch.queue.mirror import Entry

MAX_START_PAUSE = 300.0
# An outage is forgotten after this, in case the container that tests it cannot be placed.
OUTAGE_MEMORY = 2 * MAX_START_PAUSE


@dataclass(slots=True)
class _Outage:
    """A service that containers need, such as an image's registry or a bucket, is down."""

    canary: str  # the one container that keeps trying
    reason: str
    until: float
    waiting: dict[str, None]


def services_of(entry: Entry) -> tuple[str, ...]:
    return entry.container.request.image, *entry.container.services


class Backoffs:
    """Puts a container into `changes` when its pause is over."""

    def __init__(self, changes: Inbox, clock: Clock) -> None:
        self._changes = changes
        self._clock = clock
        self._starts: dict[str, Backoff] = {}  # until it may be started again
        self._operations: dict[str, Backoff] = {}  # until anything may be done about it again
        self._outages: dict[str, _Outage] = {}  # by image, or by one of Container.services

    def why_not_start(self, entry: Entry) -> str:
        """Blank if it may be started."""
        if entry.fault:
            return f"it will be cancelled unless the configuration changes: {entry.fault}"
        uuid, now = entry.status.uuid, self._clock.now()
        if entry.status.not_before and (reason := self._retry_delay(entry, now)):
            return reason
        outages = [*filter(None, map(self._outages.get, services_of(entry)))]
        # Two canaries that each need the other's service must not wait for one another.
        if outages and all(outage.canary != uuid for outage in outages):
            outage = outages[0]
            outage.waiting[uuid] = None
            return outage.reason
        pause = self._starts.get(uuid)
        return pause.reason if pause and pause.active(now) else ""

    def _retry_delay(self, entry: Entry, now: float) -> str:
        due = datetime.fromtimestamp(entry.status.not_before, UTC)
        if (left := (due - self._clock.wall()).total_seconds()) <= 0:
            return ""
        asyncio.get_running_loop().call_at(now + left + 1e-3, self._changes.add, entry.status.uuid)
        return f"it failed, and its retry delay ends at {due:%Y-%m-%d %H:%M:%S} UTC"

    def may_operate(self, uuid: str) -> bool:
        pause = self._operations.get(uuid)
        return not (pause and pause.active(self._clock.now()))

    def last_error(self, uuid: str) -> str:
        """Blank unless the last thing that was done about it failed."""
        return self._operations[uuid].reason if uuid in self._operations else ""

    def start_failed(self, uuid: str, reason: str) -> None:
        pause = self._starts.setdefault(uuid, Backoff(1, MAX_START_PAUSE))
        self._fail(uuid, pause, f"waiting to try again, since {reason}")

    def service_failed(self, uuid: str, service: str, reason: str) -> bool:
        """Others that need it wait, and so buy nothing. Returns whether this is news."""
        is_news = service not in self._outages
        outage = self._outages.setdefault(service, _Outage(uuid, "", 0, {}))
        outage.reason = f"waiting to try again, since {reason}"
        outage.until = self._clock.now() + OUTAGE_MEMORY
        asyncio.get_running_loop().call_at(outage.until, self._expire, service, outage.until)
        self.start_failed(uuid, reason)
        return is_news

    def started(self, entry: Entry) -> None:
        for service in services_of(entry):
            self._service_works(service)

    def _service_works(self, service: str) -> None:
        if outage := self._outages.pop(service, None):
            for uuid in outage.waiting:
                self._changes.add(uuid)

    def operation_failed(self, uuid: str, error: str) -> bool:
        """Returns whether the error differs from the last."""
        pause = self._operations.setdefault(uuid, Backoff(0.5, 30))
        is_news = error != pause.reason
        self._fail(uuid, pause, error)
        return is_news

    def operation_succeeded(self, uuid: str) -> None:
        self._operations.pop(uuid, None)

    def forget(self, uuid: str) -> None:
        self._starts.pop(uuid, None)
        self._operations.pop(uuid, None)
        for service in [service for service, it in self._outages.items() if it.canary == uuid]:
            self._service_works(service)

    def _expire(self, service: str, until: float) -> None:
        if service in self._outages and self._outages[service].until == until:
            self._service_works(service)

    def _fail(self, uuid: str, pause: Backoff, reason: str) -> None:
        pause.fail(self._clock.now(), reason)
        # A timer may fire a little early, when the pause would still seem to be on.
        asyncio.get_running_loop().call_at(pause.until + 1e-3, self._changes.add, uuid)

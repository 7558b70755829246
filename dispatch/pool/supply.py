"""What the cloud's errors, and our own bad luck with a type, allow us to order."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from typing import TypeVar

import structlog

from dispatch.model.backoff import Backoff
from dispatch.model.clock import Clock
from dispatch.model.cloud import (
    BadRequest,
    Cloud,
    CloudError,
    NoCapacity,
    QuotaExceeded,
    RateLimited,
)
from dispatch.model.resources import InstanceType
from dispatch.placement.snapshot import Allowance
from dispatch.pool.stats import Stats

log = structlog.get_logger()

T = TypeVar("T")

CAPACITY_HOLD = 60.0
QUOTA_HOLD = 600.0  # if no instance goes before that: others share the quota, and it can be raised
SPOT_LIFETIME = 1800.0  # a VM reclaimed sooner than this counts against its type


class Supply:
    def __init__(
        self, cloud: Cloud, types: Mapping[str, InstanceType], stats: Stats, clock: Clock
    ) -> None:
        self._cloud = cloud
        self._types = types
        self._stats = stats
        self._clock = clock
        self._throttle = Backoff(1, 60)
        self._creates = Backoff(2, 120)
        self._quota = Backoff(0, 0)
        # By type. Until one of its VMs boots again, a type that is here is bought one at a time.
        self._failing: defaultdict[str, Backoff] = defaultdict(lambda: Backoff(10, 600))
        self._scarce: defaultdict[str, Backoff] = defaultdict(lambda: Backoff(0, 0))
        self._reclaimed: defaultdict[str, Backoff] = defaultdict(lambda: Backoff(300, 3600))
        self._last_reclaim: dict[str, float] = {}
        self._reported: dict[str, str] = {}

    async def call(self, operation: str, request: Callable[[], Awaitable[T]]) -> T:
        """Every call to the cloud comes through here, so that all of them heed a rate limit."""
        while self._throttle.active(self._clock.now()):
            await asyncio.sleep(self._throttle.until - self._clock.now())
        try:
            result = await request()
        except CloudError as error:
            self._stats.operations[operation, True] += 1
            self._stats.cloud_errors[type(error)] += 1
            if isinstance(error, RateLimited):
                pause = min(error.retry_after or 0, QUOTA_HOLD)
                self._throttle.fail(
                    self._clock.now(), f"the cloud is throttling us: {error}", pause
                )
            self._report(operation, error)
            raise
        self._stats.operations[operation, False] += 1
        self._reported.pop(operation, None)
        if not self._throttle.active(self._clock.now()):
            self._throttle.succeed()
        return result

    def created(self) -> None:
        self._creates.succeed()

    def create_failed(self, kind: InstanceType, error: CloudError, pool_is_empty: bool) -> None:
        now = self._clock.now()
        match error:
            case QuotaExceeded():
                reason = f"the cloud's quota has no room for {kind.name}: {error}"
                if type(error) is QuotaExceeded:
                    self._quota.fail(now, reason, CAPACITY_HOLD if pool_is_empty else QUOTA_HOLD)
                else:
                    for other in self._no_smaller(kind, error):
                        self._scarce[other.name].fail(now, reason, CAPACITY_HOLD)
            case NoCapacity():
                reason = f"the cloud has no {kind.name} to give: {error}"
                self._scarce[kind.name].fail(now, reason, CAPACITY_HOLD)
            case BadRequest():
                self._failing[kind.name].fail(now, f"the cloud refuses {kind.name}: {error}", 60)
            case _:
                self._creates.fail(now, f"the cloud cannot create instances: {error}")

    def booted(self, kind: InstanceType) -> None:
        self._failing.pop(kind.name, None)

    def failed(self, kind: InstanceType, reason: str) -> None:
        """A VM of this type was paid for and never did any work."""
        reason = f"the last {kind.name} was of no use: {reason}"
        self._failing[kind.name].fail(self._clock.now(), reason)

    def reclaimed(self, kind: InstanceType, age: float) -> None:
        if age >= SPOT_LIFETIME:
            self._reclaimed.pop(kind.name, None)
            return
        now = self._clock.now()
        hold = self._reclaimed[kind.name]
        if now - max(self._last_reclaim.get(kind.name, -inf), hold.until) < SPOT_LIFETIME:
            hold.fail(now, f"{kind.name} is set aside, since the cloud keeps reclaiming it")
        else:
            hold.succeed()
        self._last_reclaim[kind.name] = now

    def instance_gone(self) -> None:
        self._quota.succeed()

    @property
    def at_quota(self) -> str:
        return self._reason(self._quota)

    @property
    def paused(self) -> str:
        return self._reason(self._throttle) or self._reason(self._creates)

    def withheld(self, kind: InstanceType) -> str:
        holds = (table.get(kind.name) for table in (self._failing, self._scarce, self._reclaimed))
        return next(filter(None, (self._reason(hold) for hold in holds if hold)), "")

    def allowances(self, booting: Callable[[], Counter[str]]) -> dict[str, Allowance]:
        on_trial = booting() if self._failing else Counter()
        allowances = {
            name: Allowance(1 - on_trial[name], f"{hold.reason}; trying one at a time")
            for name, hold in self._failing.items()
        }
        for name in (*self._failing, *self._scarce, *self._reclaimed):
            if name in self._types and (reason := self.withheld(self._types[name])):
                allowances[name] = Allowance(0, reason)
        return allowances

    def next_change(self) -> float:
        holds = [self._throttle, self._creates, self._quota]
        holds += [*self._failing.values(), *self._scarce.values(), *self._reclaimed.values()]
        now = self._clock.now()
        return min((hold.until for hold in holds if hold.active(now)), default=inf)

    def _reason(self, hold: Backoff) -> str:
        return hold.reason if hold.active(self._clock.now()) else ""

    def _no_smaller(self, refused: InstanceType, quota: QuotaExceeded) -> list[InstanceType]:
        def scope(kind: InstanceType) -> str:
            return quota.scope(kind, self._cloud.quota_group(kind))

        return [
            other
            for other in self._types.values()
            if scope(other) == scope(refused) and quota.units(other) >= quota.units(refused)
        ]

    def _report(self, operation: str, error: CloudError) -> None:
        """An error that repeats is logged once."""
        if self._reported.get(operation) != str(error):
            self._reported[operation] = str(error)
            kind = type(error).__name__
            log.warning("cloud error", Operation=operation, Kind=kind, error=str(error))

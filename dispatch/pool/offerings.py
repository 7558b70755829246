"""Which instance types cannot be bought, why, and until when."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf

from dispatch.model.backoff import Backoff
from dispatch.model.cloud import BadRequest, CloudError, NoCapacity, QuotaExceeded, RateLimited
from dispatch.model.resources import InstanceType
from dispatch.placement.snapshot import Allowance, Limit

SHORT_PAUSE = 60.0
LONG_PAUSE = 600.0
MAX_IMAGE_PAUSE = 1800.0
SPOT_LIFETIME = 1800.0  # a VM reclaimed sooner than this counts against its type


class Trouble(StrEnum):
    QUOTA = "quota"
    CAPACITY = "capacity"
    FAILING = "failing"  # the cloud rejects its orders, or its VMs never do any work
    RECLAIMED = "reclaimed"


@dataclass(slots=True)
class _Quota:
    """Clouds do not say how large a quota is, so it is inferred from what they refuse."""

    units: Callable[[InstanceType], int]  # 0 for a type that it does not cover
    pause: Backoff = field(default_factory=lambda: Backoff(SHORT_PAUSE, LONG_PAUSE))
    ceiling: float = inf  # it is no larger than this
    most_used: float = 0.0  # and has been at least this large

    def usage(self, owned: Counter[InstanceType]) -> int:
        return sum(self.units(it) * count for it, count in owned.items())

    def explain(self, wanted: InstanceType) -> str:
        return f"the cloud's quota has no room for {wanted.name}: {self.pause.reason}"


class Offerings:
    def __init__(
        self, types: Mapping[str, InstanceType], quota_group: Callable[[InstanceType], str]
    ) -> None:
        self.revision = 0  # rises with each new restriction, which outdates the unsent orders
        self.throttle = Backoff(1, SHORT_PAUSE)  # for every call to the cloud
        self._types = types
        self._quota_group = quota_group
        self._creates = Backoff(2, 120)
        self._quotas: dict[tuple[type[QuotaExceeded], str], _Quota] = {}
        # By type's name. A type that is failing is bought one at a time, until a VM of it works.
        self._pauses = {
            Trouble.FAILING: defaultdict[str, Backoff](lambda: Backoff(10, LONG_PAUSE)),
            Trouble.CAPACITY: defaultdict(lambda: Backoff(SHORT_PAUSE, SHORT_PAUSE)),
            Trouble.RECLAIMED: defaultdict(lambda: Backoff(300, 3600)),
        }
        self._failing = self._pauses[Trouble.FAILING]
        # By image: the types that have failed with it since it last worked.
        self._suspects: defaultdict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        self._last_reclaim: dict[str, float] = {}

    # What has happened

    def created(self, owned: Counter[InstanceType]) -> None:
        self._creates.succeed()
        for key, quota in list(self._quotas.items()):
            usage = quota.usage(owned)
            quota.most_used = max(quota.most_used, usage)
            if usage > quota.ceiling:  # it has been raised, or others use less of it
                del self._quotas[key]

    def refused(
        self, wanted: InstanceType, error: CloudError, owned: Counter[InstanceType], now: float
    ) -> None:
        """`owned` counts the other instances that the cloud has, or has been asked for."""
        self.revision += 1
        match error:
            case QuotaExceeded():
                self._learn_quota(wanted, error, owned, now)
            case NoCapacity():
                reason = f"the cloud has no {wanted.name} to give: {error}"
                self._pauses[Trouble.CAPACITY][wanted.name].fail(now, reason)
            case BadRequest():
                reason = f"the cloud refuses {wanted.name}: {error}"
                self._failing[wanted.name].fail(now, reason, SHORT_PAUSE)
            case _:
                self._creates.fail(now, f"the cloud cannot create instances: {error}")

    def throttled(self, error: RateLimited, now: float) -> None:
        pause = min(error.retry_after or 0, LONG_PAUSE)
        self.throttle.fail(now, f"the cloud is throttling us: {error}", pause)

    def worked(self, bought: InstanceType) -> None:
        """A new VM of this type has started a container."""
        self._failing.pop(bought.name, None)
        self._suspects.pop(_image_of(bought), None)

    def failed(self, bought: InstanceType, why: str, now: float) -> None:
        """A VM of this type was paid for and never did any work."""
        self.revision += 1
        reason = f"the last {bought.name} was of no use: {why}"
        pause, suspects = self._failing[bought.name], self._suspects[_image_of(bought)]
        suspects[bought.name] = reason
        pause.fail(now, reason)
        # With a broken image every type fails. Together they should cost no more than one would.
        pause.fail(now, reason, at_least=min(pause.pause * len(suspects), MAX_IMAGE_PAUSE))

    def reclaimed(self, bought: InstanceType, age: float, now: float) -> None:
        pause = self._pauses[Trouble.RECLAIMED][bought.name]
        previous = max(self._last_reclaim.get(bought.name, -inf), pause.until)
        if age < SPOT_LIFETIME and now - previous < SPOT_LIFETIME:
            self.revision += 1
            pause.fail(now, f"{bought.name} is set aside, since the cloud keeps reclaiming it")
        else:
            pause.succeed()
        if age < SPOT_LIFETIME:
            self._last_reclaim[bought.name] = now

    # What may be bought

    def paused(self, now: float) -> str:
        """Why nothing at all can be ordered; blank if something can."""
        return next((it.reason for it in (self.throttle, self._creates) if it.active(now)), "")

    def quotas(self, now: float) -> list[Limit]:
        """A quota is forgotten after a pause, since it can be raised, and others share it."""
        return [
            Limit(quota.units, quota.ceiling, quota.explain, "the cloud's quota", quota.most_used)
            for quota in self._quotas.values()
            if quota.pause.active(now)
        ]

    def allowances(self, now: float, untried: Callable[[], Counter[str]]) -> Iterator[Allowance]:
        """`untried` counts, by type, the new instances that have not started a container yet."""
        for _, name, reason in self._paused_types(now):
            yield Allowance({name}, 0, reason)
        on_trial = untried() if self._failing else Counter()
        for name, pause in self._failing.items():
            yield Allowance({name}, 1 - on_trial[name], f"{pause.reason}; trying one at a time")
        for image, suspects in self._suspects.items():
            if len(suspects) > 1:
                rest = {it.name for it in self._types.values() if _image_of(it) == image}
                rest -= suspects.keys()
                reason = f"{next(reversed(suspects.values()))}; trying one at a time"
                yield Allowance(rest, 1 - sum(on_trial[name] for name in rest), reason)

    def troubles(self, now: float, owned: Counter[InstanceType]) -> list[tuple[Trouble, str, str]]:
        """With the name of each type that has one, and the reason. For the metrics."""
        failing = [(Trouble.FAILING, name, pause.reason) for name, pause in self._failing.items()]
        over_quota = [
            (Trouble.QUOTA, name, quota.explain(it))
            for quota in self._quotas.values()
            for name, it in self._types.items()
            if quota.pause.active(now)
            and quota.units(it) > max(quota.ceiling - quota.usage(owned), 0)
        ]
        return [*self._paused_types(now), *failing, *over_quota]

    def next_change(self, now: float) -> float:
        pauses = [self.throttle, self._creates, *(it.pause for it in self._quotas.values())]
        pauses += [pause for table in self._pauses.values() for pause in table.values()]
        return min((pause.until for pause in pauses if pause.active(now)), default=inf)

    def _paused_types(self, now: float) -> Iterator[tuple[Trouble, str, str]]:
        for trouble, table in self._pauses.items():
            yield from ((trouble, name, it.reason) for name, it in table.items() if it.active(now))

    def _learn_quota(
        self, refused: InstanceType, error: QuotaExceeded, owned: Counter[InstanceType], now: float
    ) -> None:
        quota_class = type(error)

        def scope(it: InstanceType) -> str:
            return quota_class.scope(it, self._quota_group(it))

        def units(it: InstanceType) -> int:
            return quota_class.units(it) if scope(it) == scope(refused) else 0

        quota = self._quotas.setdefault((quota_class, scope(refused)), _Quota(units))
        usage = quota.usage(owned)
        quota.ceiling = usage + units(refused) - 1
        # If we hold none of the quota, or less than before, others use it: so try again sooner.
        is_our_own_use = usage and quota.ceiling >= quota.most_used
        quota.pause.longest = LONG_PAUSE if is_our_own_use else SHORT_PAUSE
        quota.most_used = max(quota.most_used, usage)
        quota.pause.fail(now, f"the last order, for {refused.name}, got: {error}")


def _image_of(instance_type: InstanceType) -> tuple[str, str]:
    """An image without a GPU driver is broken only for the types that have GPUs."""
    return instance_type.image, instance_type.gpus.stack

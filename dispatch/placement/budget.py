"""What one scheduling cycle may still buy."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dispatch.config.settings import Settings
from dispatch.model.resources import InstanceType
from dispatch.placement.capacity import TypeSet
from dispatch.placement.fleet import InstanceView
from dispatch.placement.snapshot import Limit, Snapshot

ROUNDING = 1e-9  # a sum of prices is not exact


@dataclass(slots=True)
class _Balance:
    limit: Limit
    left: float
    kept: float = 0.0  # of what is left, for blocked containers
    kept_for: str = ""

    def lacks(self, instance_type: InstanceType) -> float:
        """How much more it would take to buy one. Not positive if one can be bought."""
        cost = self.limit.cost(instance_type)
        return cost and cost - (self.left - self.kept) - ROUNDING


class Budget:
    def __init__(self, settings: Settings, snapshot: Snapshot) -> None:
        self.limits = [*_configured_limits(settings), *snapshot.quotas]
        owned = snapshot.fleet.types
        self._balances = [_Balance(it, it.cap - _total(it, owned)) for it in self.limits]
        self._allowances = list(snapshot.allowances)
        self._allowed: dict[str, bool] = {}

    def allows(self, instance_type: InstanceType) -> bool:
        if instance_type.name not in self._allowed:
            refused = self.unavailable(instance_type) or self._short(instance_type)
            self._allowed[instance_type.name] = not refused
        return self._allowed[instance_type.name]

    def for_sale(self, types: TypeSet) -> list[InstanceType]:
        """Those that can be bought. On demand is among them only if no eligible spot type is."""
        allowed = list(filter(self.allows, types.fitting))
        spot = [it for it in allowed if it.preemptible]
        return spot if spot and spot[0].price <= types.max_price else allowed

    def unavailable(self, instance_type: InstanceType) -> str:
        """Why it cannot be bought, however many instances were retired; blank if it could be."""
        for allowance in self._allowances:
            if allowance.left <= 0 and instance_type.name in allowance.types:
                return allowance.reason
        return ""

    def explain(self, instance_type: InstanceType) -> str:
        """Which limit keeps it from being bought."""
        balance = self._short(instance_type)[0]
        if balance.lacks(instance_type) > balance.kept:
            return balance.limit.explain(instance_type)
        return f"what is left of {balance.limit.name} is kept for container {balance.kept_for}"

    def remaining(self, instance_type: InstanceType) -> float:
        """How many more of this type the limits allow."""
        costs = ((it.limit.cost(instance_type), it.left - it.kept) for it in self._balances)
        return min((left / cost for cost, left in costs if cost), default=float("inf"))

    def spend(self, instance_type: InstanceType) -> None:
        self._allowed.clear()
        for balance in self._balances:
            balance.left -= balance.limit.cost(instance_type)
        self._allowances = [
            it._replace(left=it.left - (instance_type.name in it.types)) for it in self._allowances
        ]

    def victims(
        self, wanted: InstanceType, candidates: Iterable[InstanceView]
    ) -> list[InstanceView] | None:
        """The first candidates whose going would let one be bought. None if all are too few."""
        lacking = [(it.limit, it.lacks(wanted)) for it in self._short(wanted)]
        victims = []
        for view in candidates:
            if any(limit.cost(view.type) for limit, _ in lacking):
                victims.append(view)
                rest = ((limit, lacks - limit.cost(view.type)) for limit, lacks in lacking)
                if not (lacking := [(limit, lacks) for limit, lacks in rest if lacks > 0]):
                    return victims
        return None

    def is_within_reach(self, wanted: InstanceType, beside: Mapping[InstanceType, int]) -> bool:
        """Whether the limits would surely allow it if the pool held only these others."""
        return all(
            limit.cost(wanted) + _total(limit, beside) <= min(limit.cap, limit.certain) + ROUNDING
            for limit in self.limits
            if limit.cost(wanted)
        )

    def keep(self, wanted: InstanceType, victims: Sequence[InstanceView], uuid: str) -> None:
        """Sets aside what buying it will need beyond what the victims give back."""
        self._allowed.clear()
        for balance in self._balances:
            cost = balance.limit.cost
            needed = cost(wanted) - sum(cost(view.type) for view in victims)
            if (amount := min(needed, balance.left - balance.kept)) > 0:
                balance.kept += amount
                balance.kept_for = balance.kept_for or uuid

    def _short(self, instance_type: InstanceType) -> list[_Balance]:
        return [balance for balance in self._balances if balance.lacks(instance_type) > 0]


def _total(limit: Limit, counts: Mapping[InstanceType, int]) -> float:
    return sum(limit.cost(it) * count for it, count in counts.items())


def _configured_limits(settings: Settings) -> Iterator[Limit]:
    if most := settings.containers.cloud_vms.max_instances:
        name = f"MaxInstances ({most})"
        yield Limit(lambda _: 1, most, lambda _: f"the pool is at {name}", name)
    if dollars := settings.dispatch.max_price_per_hour:
        cap = f"MaxPricePerHour (${dollars:g})"

        def explain(it: InstanceType) -> str:
            if it.max_price > dollars:
                return f"{it.name} alone costs more than {cap}"
            return f"the pool is at {cap}, which leaves too little for {it.name}"

        yield Limit(lambda it: it.max_price, dollars, explain, cap)

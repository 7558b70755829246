"""The pool, for the dashboard. The totals follow the pool's events, so a poll scans nothing."""

from itertools import chain, islice
from math import inf
from typing import Literal, NamedTuple, get_args

from dispatch.api.dashboard.lists import Sorts, matches, page_of
from dispatch.api.entries import Json, instance_entry
from dispatch.api.own_metrics import daemon_is_down
from dispatch.controller.browse import Listing
from dispatch.model.resources import Resources
from dispatch.pool.instance import IdleBehavior, Instance, State
from dispatch.scheduler.dispatcher import Dispatcher

MAX_CARDS = 12
MAX_SQUARES = 600
MICRO = 10**6  # prices are summed as whole millionths, so that an empty pool comes to exactly 0

# The overview has room for only so many instances, and prefers them in this order.
Condition = Literal[
    "unreachable", "unready", "held", "draining", "unknown", "running", "idle", "booting", "leaving"
]


class InstanceListing(Listing):
    status: Condition | None = None


class Row(NamedTuple):
    key: int
    id: str
    type: str
    address: str
    condition: str
    price: int
    containers: int
    whole: Resources
    claimed: Resources

    @property
    def cpu(self) -> float:
        return self.claimed.millicores / (self.whole.millicores or 1)


SORTS: Sorts[Row] = {
    "name": lambda row: row.id,
    "type": lambda row: row.type,
    "status": lambda row: row.condition,
    "price": lambda row: row.price,
    "containers": lambda row: row.containers,
    "cpu": lambda row: row.cpu,
}


class Instances:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pool = dispatcher.pool
        self._rows: dict[int, Row] = {}
        self._by_condition: dict[str, dict[int, Row]] = {it: {} for it in get_args(Condition)}
        self._price = 0
        self._whole = self._claimed = Resources()
        self._changed = dict.fromkeys(self._pool.instances.values())
        self._pool.on_event = self._changed.setdefault

    @property
    def listing(self) -> Literal["failed", "lagging", "complete"]:
        """How far the cloud's listings can be trusted to have shown every instance."""
        sync = self._pool.sync
        if sync.error or sync.listed_at == -inf:
            return "failed"
        return "complete" if sync.is_complete else "lagging"

    def totals(self) -> tuple[int, float] | tuple[None, None]:
        """How many there are, and their price. Both are unknown until the cloud has listed them."""
        self._catch_up()
        if self._pool.sync.listed_at == -inf:
            return None, None
        return len(self._rows), self._price / MICRO

    def overview(self) -> Json:
        count, price = self.totals()
        tables, whole, claimed = self._by_condition, self._whole, self._claimed
        first = list(islice(chain.from_iterable(map(dict.values, tables.values())), MAX_SQUARES))
        return {
            "count": count,
            "price": price,
            "listing": self.listing,
            "claimed": {
                "CPU": claimed.millicores / (whole.millicores or 1),
                "RAM": claimed.ram / (whole.ram or 1),
                "GPU": claimed.gpus / (whole.gpus or 1),
            },
            "conditions": self.conditions(),
            "cards": [self._card(row) for row in sorted(first[:MAX_CARDS])],
            "squares": [(row.id, row.condition, round(row.cpu, 2)) for row in sorted(first)],
        }

    def conditions(self) -> dict[str, int]:
        return {name: len(rows) for name, rows in self._by_condition.items() if rows}

    def page(self, wanted: InstanceListing) -> Json:
        self._catch_up()
        table = self._by_condition[wanted.status] if wanted.status else self._rows
        rows = [row for row in table.values() if matches(wanted, row.id, row.type, row.address)]
        return page_of(sorted(rows), wanted, SORTS, self._card) | {
            "conditions": self.conditions(),
            "listing": self.listing,
        }

    def describe(self, instance: Instance) -> Json:
        entry, entries = instance_entry(self._dispatcher, instance), self._dispatcher.mirror.entries
        for claim in entry["claims"]:
            if known := entries.get(claim.get("container_uuid")):
                it = known.container
                claim.update(name=it.name, batch=it.batch, team=it.team)
        shutdown = instance.shutdown
        return entry | {
            "key": instance.key,
            "condition": _condition(instance),
            "leaving_for": shutdown and self._dispatcher.clock.now() - shutdown.since,
            "destroy_refused": bool(shutdown and shutdown.failing),
        }

    def _card(self, row: Row) -> Json:
        return self.describe(self._pool.instances[row.key])

    def _catch_up(self) -> None:
        for instance in self._changed:
            old = self._rows.get(instance.key)
            new = None if instance.state is State.GONE else _row(instance)
            if old and old != new:
                self._add(old, -1)
                del self._rows[old.key], self._by_condition[old.condition][old.key]
            if new and old != new:
                self._add(new, 1)
                self._rows[new.key] = self._by_condition[new.condition][new.key] = new
        self._changed.clear()

    def _add(self, row: Row, sign: int) -> None:
        self._price += sign * row.price
        self._whole = self._whole.plus(row.whole, sign)
        self._claimed = self._claimed.plus(row.claimed, sign)


def _row(instance: Instance) -> Row:
    vm, whole = instance.vm, instance.type.resources if instance.vm else Resources()
    return Row(
        instance.key,
        instance.id,
        instance.type.name,
        vm.address if vm else "",
        _condition(instance),
        0 if instance.state is State.REQUESTED else round(instance.price * MICRO),
        len(instance.live_runs),
        whole,
        Resources.total([Resources(), *(claim.resources for claim in instance.claims.values())]),
    )


def _condition(instance: Instance) -> str:
    """The one word that matters most about it."""
    if instance.shutdown:
        return "leaving"
    if instance.ready_at is not None and instance.failing_since is not None:
        return "unreachable"
    if instance.idle_behavior is not IdleBehavior.RUN:
        return "held" if instance.idle_behavior is IdleBehavior.HOLD else "draining"
    if any(daemon_is_down(instance, name) for name in instance.wanted_daemons):
        return "unready"
    return instance.worker_state.value

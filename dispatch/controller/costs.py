"""Recording what instances and attempts use, and dividing the bill: containers, boot and idle.

An instance's usage sets its bill. Its boot comes out of that first, then its containers' charges,
and what is left was idle. Charges are timed by another clock and priced at another moment, so
they may come to more than there is; then all of that instance's shrink in proportion.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, bindparam, case, func, literal, select

from dispatch.controller.database import Transaction
from dispatch.controller.schema import attempts, containers, instances, past_costs, shares
from dispatch.controller.sql import (
    Condition,
    Int,
    Query,
    Real,
    Row,
    Text,
    Upsert,
    among,
    total,
)
from dispatch.model.controller import Charge, Usage

DOLLAR = 10**9
PARTS = ("containers", "boot", "idle")


def _cost(price: float, seconds: float) -> int:
    return round(price * seconds / 3600 * DOLLAR)


@dataclass
class _Meter:
    """A row of `instances`."""

    id: str
    type: str = ""
    seconds: float = 0.0
    boot_seconds: float = 0.0
    metered: int = 0
    bill: int = 0
    boot: int = 0
    charges: int = 0

    def add_usage(self, usage: Usage) -> None:
        """A usage that is late, or from a dispatcher that knows less, takes nothing back."""
        seconds = max(self.seconds, usage.seconds)
        boot_seconds = min(seconds, max(self.boot_seconds, usage.boot_seconds or 0))
        self.metered += _cost(usage.price, seconds) - _cost(usage.price, self.seconds)
        self.boot += _cost(usage.price, boot_seconds) - _cost(usage.price, self.boot_seconds)
        self.bill, self.boot = self.metered, min(self.metered, self.boot)
        self.type, self.seconds, self.boot_seconds = usage.instance_type, seconds, boot_seconds

    def add_charge(self, amount: int) -> None:
        # The bill runs ahead until the next usage, so that a short container's cost shows at once.
        self.bill = max(self.bill, min(self.bill, self.boot + self.charges) + amount)
        self.charges += amount


_i, _a = instances.c, attempts.c
_METER_COLUMNS = [field.name for field in fields(_Meter)]
_METERS = Query(select(*_i[*_METER_COLUMNS]).where(among(_i.id, "ids")))
_SAVE_METERS = Upsert(instances, [*_METER_COLUMNS, "heard_uptime"])
_ADD_SHARES = Upsert(shares, ["instance", "batch", "charges"], add=True)
_SAVE_CHARGES = Upsert(attempts, ["container", "number", "instance", "price", "seconds", "charge"])
_ADD_PAST_COSTS = Upsert(past_costs, ["part", "batch", "type", "cost"], add=True)
_CHARGED = Query(
    select(*containers.c["uuid", "id", "batch"])
    .add_columns(*_a["number", "instance", "finished_at", "seconds", "charge"])
    .join_from(containers, attempts)
    .where(among(containers.c.uuid, "uuids"))
)


def record(tx: Transaction, charges: Sequence[Charge], usages: Sequence[Usage] = ()) -> None:
    """In a few statements, however many there are."""
    amounts = _save_charges(tx, charges)
    ids = {instance for instance, _ in amounts} | {usage.instance_id for usage in usages}
    meters = {key: _Meter(key) for key in ids}
    meters |= {row[0]: _Meter(*row) for row in _METERS(tx.sql, ids=list(ids))}
    for (instance, _), amount in amounts.items():
        meters[instance].add_charge(amount)
    for usage in usages:
        meters[usage.instance_id].add_usage(usage)
    _SAVE_METERS(tx.sql, [(*vars(meter).values(), tx.uptime) for meter in meters.values()])
    _ADD_SHARES(tx.sql, [(*key, amount) for key, amount in amounts.items()])


def _save_charges(tx: Transaction, charges: Sequence[Charge]) -> Counter[tuple[str, str]]:
    """Returns by how much they have grown, for each instance and batch."""
    latest: dict[tuple[str, int], Charge] = {charge.attempt: charge for charge in charges}
    amounts: Counter[tuple[str, str]] = Counter()
    rows: list[Row] = []
    found = _CHARGED(tx.sql, uuids=[uuid for uuid, _ in latest])
    for uuid, key, batch, number, instance, finished_at, seconds, earlier_cost in found:
        charge = latest.get((uuid, number))
        if not charge or instance not in (None, charge.instance_id):
            continue
        if finished_at and charge.seconds <= seconds:
            continue  # this usage was overtaken by the report of the ending
        cost = _cost(charge.price, charge.seconds)
        amounts[charge.instance_id, batch] += cost - earlier_cost
        rows.append((key, number, charge.instance_id, charge.price, charge.seconds, cost))
    _SAVE_CHARGES(tx.sql, rows)
    return amounts


def scaled(charge: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """What a charge comes to, in a query that joins `instances`."""
    share = sa.cast(charge, Real) / func.nullif(_i.charges, 0, type_=Real) * (_i.bill - _i.boot)
    fits = _i.id.is_(None) | (_i.boot + _i.charges <= _i.bill)
    return case((fits, charge), else_=sa.cast(func.floor(share), Int))


def _parts(which: Condition) -> sa.CompoundSelect[str, str, str, int]:
    """The rows (part, batch, type, cost) of the instances that meet a condition."""
    share = scaled(shares.c.charges)
    charged = select(total(share)).where(shares.c.instance == _i.id).scalar_subquery()
    idle = _i.bill - _i.boot - charged.correlate(instances)

    def part(name: str, batch: Any, cost: sa.ColumnElement[int]) -> sa.Select[str, str, str, int]:
        return select(literal(name, Text), batch, _i.type, total(cost)).where(which)

    no_batch = literal("", Text)
    return sa.union_all(
        part("containers", shares.c.batch, share)
        .join_from(instances, shares)
        .group_by(shares.c.batch, _i.type),
        part("boot", no_batch, _i.boot).group_by(_i.type),
        part("idle", no_batch, case((idle > 0, idle), else_=0)).group_by(_i.type),
    )


_EXPIRED = _i.heard_uptime < bindparam("before")
_EXPIRED_PARTS = Query(_parts(_EXPIRED))
_ALL_PARTS = Query(_parts(sa.true()))
_PAST_PARTS = Query(select(past_costs))


def fold(tx: Transaction, before: float) -> None:
    """Keeps only the totals of the instances last heard of before that uptime."""
    _ADD_PAST_COSTS(tx.sql, _EXPIRED_PARTS(tx.sql, before=before))
    tx.sql.execute(instances.delete().where(_EXPIRED), {"before": before})


def summary(sql: Connection, only_batch: str | None) -> dict[str, Any]:
    """In dollars. Boot and idle time belong to no batch."""
    by_batch: Counter[str] = Counter()
    by_type: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for part, batch, instance_type, cost in (*_ALL_PARTS(sql), *_PAST_PARTS(sql)):
        if only_batch is None or (part, batch) == ("containers", only_batch):
            by_type[instance_type][part] += cost
            if part == "containers":
                by_batch[batch] += cost
    return _in_dollars(sum(by_type.values(), Counter())) | {
        "by_batch": {batch: by_batch[batch] / DOLLAR for batch in sorted(by_batch)},
        "by_type": {name: _in_dollars(by_type[name]) for name in sorted(by_type)},
    }


def _in_dollars(parts: Counter[str]) -> dict[str, Any]:
    return {"total": parts.total() / DOLLAR} | {part: parts[part] / DOLLAR for part in PARTS}

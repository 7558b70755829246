"""Recording what instances and attempts use, and dividing the bill: containers, boot and idle.

An instance's usage sets its bill. Its boot comes out of that first, then its containers' charges,
and what is left was idle. Charges are timed by another clock and priced at another moment, so
they may come to more than there is; then all of that instance's shrink in proportion.
Each change to that division is added to the ledger, under the day on which it is recorded.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import sqlalchemy as sa
from pydantic_core import from_json, to_json
from sqlalchemy import case, func, select

from dispatch.controller import schema
from dispatch.controller.database import Transaction
from dispatch.controller.schema import arrays, attempts, containers, instances, shares
from dispatch.controller.sql import Int, Query, Real, Row, Upsert, among
from dispatch.model.controller import Charge, Usage
from dispatch.model.use import Use

DOLLAR = 10**9


def _cost(price: float, seconds: float) -> int:
    return round(price * seconds / 3600 * DOLLAR)


class Owner(NamedTuple):
    """Whose a charge is."""

    team: str = ""
    batch: str = ""
    labels: str = ""  # the key of a row in `label_sets`, or blank


Line = tuple[str, str, str, str, str]  # of the ledger: a part, an Owner and an instance type
Charges = defaultdict[str, Counter[Owner]]  # by instance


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

    @property
    def covers_charges(self) -> bool:
        return self.boot + self.charges <= self.bill

    def divide(self, charges: Mapping[Owner, int]) -> Counter[Line]:
        """Its bill. While that covers its charges, any of them may be left out of the result."""
        rest = self.bill - self.boot
        idle = rest - self.charges
        if not self.covers_charges:
            charges = {owner: amount * rest // self.charges for owner, amount in charges.items()}
            idle = rest - sum(charges.values())
        parts = {("containers", *owner): amount for owner, amount in charges.items()}
        parts |= {("boot", *Owner()): self.boot, ("idle", *Owner()): idle}
        return Counter({(*key, self.type): amount for key, amount in parts.items()})


_i, _a = instances.c, attempts.c
_METER_COLUMNS = [field.name for field in fields(_Meter)]
_METERS = Query(select(*_i[*_METER_COLUMNS]).where(among(_i.id, "ids")))
_SAVE_METERS = Upsert(instances, [*_METER_COLUMNS, "heard_uptime"])
_SHARES = Query(select(shares).where(among(shares.c.instance, "ids")))
_ADD_SHARES = Upsert(shares, shares.c.keys(), add=True)
_SAVE_CHARGES = Upsert(
    attempts, ["container", "number", "instance", "price", "seconds", "charge", *Use._fields]
)
_SAVE_LABELS = Upsert(schema.label_sets, schema.label_sets.c.keys())
_ADD_TO_LEDGER = Upsert(schema.ledger, schema.ledger.c.keys(), add=True)
_ADD_TO_BATCHES = Upsert(schema.batch_costs, schema.batch_costs.c.keys(), add=True)
_OF_ARRAY = select(arrays.c.spec).where(arrays.c.id == containers.c.array_id).scalar_subquery()
_SPEC = func.coalesce(_OF_ARRAY, containers.c.spec)
_CHARGED = Query(
    select(*containers.c["uuid", "id", "team", "batch"], case((_SPEC.contains('"labels":'), _SPEC)))
    .add_columns(*_a["number", "instance", "finished_at", "seconds", "charge"])
    .join_from(containers, attempts)
    .where(among(containers.c.uuid, "uuids"))
)


def record(tx: Transaction, charges: Sequence[Charge], usages: Sequence[Usage] = ()) -> None:
    """In a few statements, however many there are."""
    added = _save_charges(tx, charges)
    ids = added.keys() | {usage.instance_id for usage in usages}
    before = {key: _Meter(key) for key in ids}
    before |= {row[0]: _Meter(*row) for row in _METERS(tx.sql, ids=list(ids))}
    after = {key: replace(meter) for key, meter in before.items()}
    for key, amounts in added.items():
        after[key].add_charge(amounts.total())
    for usage in usages:
        after[usage.instance_id].add_usage(usage)
    _enter(tx, _changes(tx, before, after, added))
    _SAVE_METERS(tx.sql, [(*vars(meter).values(), tx.uptime) for meter in after.values()])
    _ADD_SHARES(tx.sql, [(key, *owner, it) for key in added for owner, it in added[key].items()])


def _save_charges(tx: Transaction, charges: Sequence[Charge]) -> Charges:
    """Returns by how much they have grown."""
    latest: dict[tuple[str, int], Charge] = {charge.attempt: charge for charge in charges}
    added: Charges = defaultdict(Counter)
    rows: list[Row] = []
    label_sets: dict[str, str] = {}
    found = _CHARGED(tx.sql, uuids=[uuid for uuid, _ in latest])
    for uuid, key, team, batch, spec, number, instance, finished_at, seconds, earlier in found:
        charge = latest.get((uuid, number))
        if not charge or instance not in (None, charge.instance_id):
            continue
        if finished_at and charge.seconds <= seconds:
            continue  # this usage was overtaken by the report of the ending
        cost, digest = _cost(charge.price, charge.seconds), ""
        if labels := spec and from_json(spec).get("labels"):
            text = to_json(dict(sorted(labels.items())))
            digest = hashlib.sha256(text).hexdigest()[:32]
            label_sets[digest] = text.decode()
        added[charge.instance_id][Owner(team, batch, digest)] += cost - earlier
        rows.append(
            (key, number, charge.instance_id, charge.price, charge.seconds, cost, *charge.use)
        )
    _SAVE_CHARGES(tx.sql, rows)
    _SAVE_LABELS(tx.sql, list(label_sets.items()))
    return added


def _changes(
    tx: Transaction, before: dict[str, _Meter], after: dict[str, _Meter], added: Charges
) -> Counter[Line]:
    # Earlier charges are read only if they move, since an instance may have thousands of owners.
    moved = [
        key
        for key, old in before.items()
        if not (old.covers_charges and after[key].covers_charges and old.type == after[key].type)
    ]
    charges: Charges = defaultdict(Counter)
    for key, *owner, amount in _SHARES(tx.sql, ids=moved) if moved else ():
        charges[key][Owner(*owner)] = amount
    changes: Counter[Line] = Counter()
    for key in before:
        changes.subtract(before[key].divide(charges[key]))
        charges[key].update(added.get(key))
        changes.update(after[key].divide(charges[key]))
    return changes


def _enter(tx: Transaction, changes: Counter[Line]) -> None:
    day, by_batch = tx.now[:10], Counter[tuple[str, str]]()
    for (part, team, batch, _, _), cost in changes.items():
        by_batch[team, batch] += cost if part == "containers" else 0
    _ADD_TO_LEDGER(tx.sql, [(day, *line, cost) for line, cost in changes.items() if cost])
    _ADD_TO_BATCHES(tx.sql, [(*key, day, cost) for key, cost in by_batch.items() if cost])


def scaled(charge: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """What a charge comes to, in a query that joins `instances`."""
    share = sa.cast(charge, Real) / func.nullif(_i.charges, 0, type_=Real) * (_i.bill - _i.boot)
    fits = _i.id.is_(None) | (_i.boot + _i.charges <= _i.bill)
    return case((fits, charge), else_=sa.cast(func.floor(share), Int))

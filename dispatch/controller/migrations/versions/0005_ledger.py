"""Keeps costs by day, team and labels, and adds budgets. Earlier costs have a blank day."""

from collections import Counter, defaultdict
from typing import Any

from alembic import op
from sqlalchemy import Column, ForeignKey, text

from dispatch.controller.sql import Int, Real, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    sql = op.get_bind()
    shares = sql.execute(text("SELECT instance, batch, charges FROM shares")).all()
    costs = _costs(shares)
    op.drop_table("shares")
    op.drop_table("past_costs")

    instance: Column[str] = Column(
        "instance", Text, ForeignKey("instances.id", ondelete="CASCADE"), primary_key=True
    )
    rows: list[Any] = [(key, "", batch, "", charges) for key, batch, charges in shares]
    _create("shares", [instance, *_keys("team", "batch", "labels"), _value("charges")], rows)
    rows = [("", part, "", batch, "", name, cost) for (part, batch, name), cost in costs.items()]
    _create(
        "ledger", [*_keys("day", "part", "team", "batch", "labels", "type"), _value("cost")], rows
    )
    _create("batch_costs", [*_keys("team", "batch", "day"), _value("cost")])
    op.create_index("batch_costs_by_day", "batch_costs", ["team", "day"])
    op.execute(
        "INSERT INTO batch_costs SELECT team, batch, day, sum(cost) FROM ledger "
        "WHERE part = 'containers' GROUP BY team, batch, day"
    )
    _create("label_sets", [*_keys("digest"), _value("labels", Text)])
    _create("budgets", [*_keys("team", "batch"), _value("dollars", Real)])


def _costs(shares: Any) -> Counter[tuple[str, str, str]]:
    """By part, batch and type. Until now, those of unpruned instances were derived when read."""
    sql, costs = op.get_bind(), Counter[tuple[str, str, str]]()
    for part, batch, name, cost in sql.execute(
        text("SELECT part, batch, type, cost FROM past_costs")
    ):
        costs[part, batch, name] += cost
    by_instance = defaultdict(list)
    for key, batch, amount in shares:
        by_instance[key].append((batch, amount))
    instances = text("SELECT id, type, bill, boot, charges FROM instances")
    for key, name, bill, boot, charges in sql.execute(instances):
        costs["boot", "", name] += boot
        costs["idle", "", name] += bill - boot
        for batch, amount in by_instance[key]:
            cost = amount if boot + charges <= bill else amount * (bill - boot) // charges
            costs["containers", batch, name] += cost
            costs["idle", "", name] -= cost
    return costs


def _keys(*names: str) -> list[Column[Any]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _value(name: str, type_: Any = Int) -> Column[Any]:
    return Column(name, type_, nullable=False)


def _create(name: str, columns: list[Column[Any]], rows: Any = ()) -> None:
    table = op.create_table(name, *columns, sqlite_with_rowid=False)
    op.bulk_insert(table, [dict(zip(table.c.keys(), row, strict=True)) for row in rows])

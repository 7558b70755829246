"""Summing the ledger by team, batch, label and instance type."""

from collections import Counter, defaultdict
from datetime import date
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, model_validator
from pydantic_core import from_json
from sqlalchemy import Connection, literal, select

from dispatch.controller.costs import DOLLAR
from dispatch.controller.filters import in_scope
from dispatch.controller.schema import label_sets, ledger
from dispatch.controller.spec import Labels
from dispatch.controller.sql import Query, Text, total

PARTS = ("containers", "boot", "idle")


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise ValueError("expected a day, as YYYY-MM-DD") from None


Day = Annotated[date, BeforeValidator(_day)]


class Wanted(BaseModel):
    """Which costs to count."""

    batch: str | None = None
    label: Labels = {}
    by_label: str | None = None
    since: Day | None = None
    until: Day | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is later than until")
        return self


def summary(sql: Connection, wanted: Wanted, scope: str | None) -> dict[str, Any]:
    """In dollars. Boot and idle time belong to no team or batch, and have no labels."""
    by_type: defaultdict[str, Counter[str]] = defaultdict(Counter)
    by_team, by_batch, by_label = Counter[str](), Counter[str](), Counter[str]()
    for part, team, batch, instance_type, stored, cost in _query(wanted, scope)(sql):
        labels = from_json(stored or "{}")
        # Time that was idle when one day ended may be charged to a container on the next. So
        # the idle cost of a range of days can be a little below zero.
        if cost > 0 and wanted.label.items() <= labels.items():
            by_type[instance_type][part] += cost
            if part == "containers":
                by_team[team] += cost
                by_batch[batch] += cost
                by_label[labels.get(wanted.by_label, "")] += cost
    divisions = {"by_team": by_team, "by_batch": by_batch}
    divisions |= {} if wanted.by_label is None else {"by_label": by_label}
    return (
        _in_dollars(sum(by_type.values(), Counter()))
        | {
            key: {it: costs[it] / DOLLAR for it in sorted(costs)}
            for key, costs in divisions.items()
        }
        | {"by_type": {name: _in_dollars(by_type[name]) for name in sorted(by_type)}}
    )


def _query(wanted: Wanted, scope: str | None) -> Query:
    row = ledger.c
    keys = row["part", "team", "batch", "type"]
    if wanted.label or wanted.by_label is not None:
        labels = label_sets.c.labels
        query = select(*keys, labels, total(row.cost)).group_by(*keys, labels)
        query = query.outerjoin_from(ledger, label_sets, row.labels == label_sets.c.digest)
    else:
        query = select(*keys, literal("", Text), total(row.cost)).group_by(*keys)
    if scope is not None or wanted.batch is not None:
        query = query.where(row.part == "containers", in_scope(scope, row.team))
    if wanted.batch is not None:
        query = query.where(row.batch == wanted.batch)
    if wanted.since:
        query = query.where(row.day >= wanted.since.isoformat())
    if wanted.until:
        query = query.where(row.day <= wanted.until.isoformat())
    return Query(query)


def _in_dollars(parts: Counter[str]) -> dict[str, Any]:
    return {"total": parts.total() / DOLLAR} | {part: parts[part] / DOLLAR for part in PARTS}

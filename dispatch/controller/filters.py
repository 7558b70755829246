"""Arvados's `filters` and `order`, as conditions on the containers."""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from dispatch.controller.errors import BadRequest
from dispatch.controller.schema import containers
from dispatch.controller.sql import (
    Condition,
    Int,
    Real,
    Text,
    among,
    unindexed,
)

MAX_TERMS = 20

_c = containers.c
_FINAL = ("Complete", "Cancelled")
HELD = (_c.state == "Locked") | (_c.state == "Running")
NOT_FINAL = sa.and_(*(_c.state != state for state in _FINAL))
FAILED = sa.or_(*(unindexed(_c.state) == it for it in _FINAL)) & _c.exit_code.is_distinct_from(0)

COLUMNS = (
    *("uuid", "state", "priority", "lock_count", "revision", "exit_code", "batch"),
    *("created_at", "modified_at", "started_at", "finished_at", "unmet_dependencies"),
)
_FIELDS: dict[str, sa.ColumnElement[Any]] = {name: _c[name] for name in (*COLUMNS, "name", "team")}
_FIELDS["failed"] = sa.case((FAILED, 1), else_=0)
_NUMERIC = {"priority", "lock_count", "revision", "exit_code", "unmet_dependencies", "failed"}
_TYPES: dict[type, sa.types.TypeEngine[Any]] = {int: Int, float: Real, str: Text}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "!=": sa.ColumnOperators.is_distinct_from,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def in_scope(scope: str | None, team: sa.ColumnElement[str] = _c.team) -> Condition:
    """What a caller with that scope may see. `team` may be the column of another table."""
    return sa.true() if scope is None else team == scope


def parse_filters(filters: Any, identity: str) -> list[Condition]:
    if not isinstance(filters, list) or len(filters) > MAX_TERMS:
        raise BadRequest(f"filters: expected a list of at most {MAX_TERMS} triples")
    return [_condition(triple, identity) for triple in filters]


def _condition(triple: Any, identity: str) -> Condition:
    match triple:
        case ["locked_by_uuid", "=" | "!=" as sign, holder]:
            # Only the root token locks, so this is a matter of state, which has an index.
            same = HELD if holder == identity else ~HELD if holder is None else sa.false()
            return same if sign == "=" else ~same
        case [str(name), "in" | "not in" as sign, list(values)] if name in _FIELDS:
            coerced = [_coerce(name, value) for value in values]
            found = among(_FIELDS[name], [it for it in coerced if not isinstance(it, float)])
            return found if sign == "in" else ~found
        case [str(name), "=" | "!=" as sign, None] if name in _FIELDS:
            return _FIELDS[name].is_(None) if sign == "=" else _FIELDS[name].is_not(None)
        case [str(name), str(sign), value] if name in _FIELDS and sign in _COMPARISONS:
            if (value := _coerce(name, value)) is None:
                return sa.false()
            bound = sa.literal(value, _TYPES[type(value)])
            condition: Condition = _COMPARISONS[sign](_FIELDS[name], bound)
            return condition
        case [str(name), _, _] if name in _FIELDS:
            raise BadRequest(
                f"filters: compare {name} to a value with one of {' '.join(_COMPARISONS)}, "
                "or to a list with 'in' or 'not in'"
            )
    names = ", ".join([*_FIELDS, "locked_by_uuid"])
    raise BadRequest(f"filters: expected [field, operator, value], with a field among {names}")


def _coerce(name: str, value: Any) -> str | float | None:
    """To the field's type, since PostgreSQL compares nothing else."""
    if value is None:
        return None
    if isinstance(value, str | int | float):
        if name not in _NUMERIC:
            return str(value)
        with suppress(ValueError):
            number = value if isinstance(value, int) else float(value)
            if -(2**63) <= number < 2**63:
                return number if number % 1 else int(number)
    raise BadRequest(f"filters: compare {name} to {'a number' if name in _NUMERIC else 'text'}")


def parse_order(order: Any) -> list[sa.ColumnElement[Any]]:
    terms = order.split(",") if isinstance(order, str) else order
    if not isinstance(terms, list) or len(terms) > MAX_TERMS:
        raise BadRequest(f"order: expected a list of at most {MAX_TERMS} fields")
    descending: dict[str, bool] = {}
    for term in terms:
        match str(term).lower().split():
            case [name, *rest] if name in COLUMNS and rest in ([], ["asc"], ["desc"]):
                descending.setdefault(name, rest == ["desc"])
            case _:
                raise BadRequest(f"order: expected FIELD [asc|desc], among {', '.join(COLUMNS)}")
    descending.setdefault("uuid", False)
    return [_ordering(_c[name], desc) for name, desc in descending.items()]


def _ordering(column: sa.Column[Any], descending: bool) -> sa.ColumnElement[Any]:
    if not column.nullable:
        return column.desc() if descending else column.asc()
    return column.desc().nulls_last() if descending else column.asc().nulls_first()

"""Column types and statements that work alike on SQLite and PostgreSQL.

Python's sqlite3 releases the interpreter lock for each row, and may wait 5 ms to get it back from
a busy event loop. So many rows travel as one JSON value: in through `json_table`, out through
`Query`.

SQLAlchemy's `execute` costs several times as much as one of our small statements does. So a
`Statement` has SQLAlchemy compile it once, and then hands it straight to the driver.
"""

import re
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import psycopg
import sqlalchemy as sa
from pydantic_core import from_json, to_json
from sqlalchemy import Connection, func
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import GenericFunction

Row = Sequence[Any]
Condition = sa.ColumnElement[bool]
DRIVER_ERRORS = (sa.exc.DBAPIError, sqlite3.Error, psycopg.Error)
_DIALECTS: dict[str, sa.Dialect] = {
    "sqlite": sa.create_engine("sqlite://", paramstyle="named").dialect,
    "postgresql": sa.create_engine("postgresql+psycopg://").dialect,
}


class _Text(sa.TypeDecorator[str]):
    """PostgreSQL cannot hold a NUL, and would sort by the rules of a language."""

    impl = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd")


Text = _Text()
Int = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
Real = sa.Double[float]().with_variant(sa.REAL(), "sqlite")


class _List(sa.TypeDecorator[Any]):
    """A list as a parameter: an array in PostgreSQL, and JSON in SQLite."""

    impl = sa.types.NullType
    cache_ok = True

    def process_bind_param(self, value: Iterable[Any] | None, dialect: sa.Dialect) -> object:
        values = [it.replace("\0", "\ufffd") if type(it) is str else it for it in value or ()]
        return encode(values) if dialect.name == "sqlite" else values


class _Among(GenericFunction[bool]):
    inherit_cache = True


@compiles(_Among)
def _compile_among(element: _Among, compiler: Any, **options: Any) -> str:
    column, values = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"(({column}) IN (SELECT value FROM json_each({values})))"
    return f"(({column}) = ANY({values}))"


def among(column: sa.ColumnElement[Any], values: str | list[Any]) -> Condition:
    """IN, with one parameter however long the list is. A string is that parameter's name."""
    if isinstance(values, str):
        return _Among(column, sa.bindparam(values, type_=_List()))
    return _Among(column, sa.literal(values, _List()))


class _JsonElements(GenericFunction[Any]):
    name = "json_each"
    inherit_cache = True


@compiles(_JsonElements, "postgresql")
def _json_array_elements(element: _JsonElements, compiler: Any, **options: Any) -> str:
    return f"json_array_elements(CAST({compiler.process(element.clauses, **options)} AS json))"


def json_table(rows: sa.ColumnElement[str], *types: Any) -> list[sa.ColumnElement[Any]]:
    """The columns of a table that is given as a parameter, in the form that `encode` returns."""
    table = _JsonElements(rows).table_valued(sa.column("value", sa.JSON))
    cells = (table.c.value[number].as_string() for number in range(len(types)))
    return [
        cell if isinstance(type_, _Text) else sa.cast(cell, type_)
        for cell, type_ in zip(cells, types, strict=True)
    ]


def encode(rows: Iterable[object]) -> str:
    text = to_json(list(rows)).decode()
    if r"\u0000" not in text:
        return text
    return re.sub(r"\\(u0000|.)", lambda match: "\ufffd" if match[1] == "u0000" else match[0], text)


class _Compiled(NamedTuple):
    text: str
    constants: dict[str, Any]
    converters: dict[str, Callable[[Any], Any]]


class Statement:
    """In an INSERT or UPDATE, a parameter with the name of a column sets that column."""

    def __init__(self, statement: sa.ClauseElement) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    def __call__(self, sql: Connection, /, **parameters: Any) -> list[Row]:
        key = (sql.dialect.name, *parameters)
        if key not in self._compiled:
            self._compiled[key] = self._compile(_DIALECTS[sql.dialect.name], list(parameters))
        text, constants, converters = self._compiled[key]
        parameters |= {name: convert(parameters[name]) for name, convert in converters.items()}
        cursor = driver(sql).execute(text, constants | parameters)
        rows: list[Row] = cursor.fetchall() if cursor.description else []
        return rows

    def _compile(self, dialect: sa.Dialect, given: list[str]) -> _Compiled:
        compiled = self._statement.compile(dialect=dialect, column_keys=given)
        assert isinstance(compiled, sa.sql.compiler.SQLCompiler)
        constants: dict[str, Any] = {}
        converters: dict[str, Callable[[Any], Any]] = {}
        for parameter, name in compiled.bind_names.items():
            convert = parameter.type.dialect_impl(dialect).bind_processor(dialect)
            if name not in given:
                assert not parameter.required, name
                constants[name] = convert(parameter.value) if convert else parameter.value
            elif convert:
                converters[name] = convert
        return _Compiled(compiled.string, constants, converters)


class Query:
    """A SELECT of text and numbers, whose many rows are fetched all at once."""

    def __init__(
        self, select: sa.Select[*tuple[Any, ...]] | sa.CompoundSelect[*tuple[Any, ...]]
    ) -> None:
        self._plain = Statement(select)
        row = func.json_array(*select.subquery().c)
        self._as_json = Statement(sa.select(func.json_group_array(row)))

    def __call__(self, sql: Connection, /, **parameters: Any) -> list[Row]:
        if sql.dialect.name != "sqlite":
            return self._plain(sql, **parameters)
        rows: list[Row] = from_json(self._as_json(sql, **parameters)[0][0])
        return rows


class Upsert:
    """Inserts rows. Where the key exists, it replaces the other columns, or else adds to them."""

    def __init__(self, table: sa.Table, columns: Sequence[str], *, add: bool = False) -> None:
        given = json_table(sa.bindparam("rows"), *(table.c[name].type for name in columns))
        # Without a WHERE, SQLite would take the ON of ON CONFLICT for that of a join.
        select = sa.select(*given).where(sa.true())
        self._statements: dict[str, Statement] = {}
        for name, dialect in ("sqlite", sqlite), ("postgresql", postgresql):
            insert = dialect.insert(table).from_select(columns, select)
            values = {
                column: table.c[column] + insert.excluded[column]
                if add
                else insert.excluded[column]
                for column in columns
                if not table.c[column].primary_key
            }
            self._statements[name] = Statement(
                insert.on_conflict_do_update(index_elements=table.primary_key.columns, set_=values)
            )

    def __call__(self, sql: Connection, rows: Sequence[Row]) -> None:
        if rows:
            self._statements[sql.dialect.name](sql, rows=encode(rows))


def driver(sql: Connection) -> Any:
    """The connection of sqlite3 or psycopg."""
    return sql.connection.dbapi_connection


def total(column: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    """SUM, as a whole number even of no rows."""
    return sa.cast(func.coalesce(func.sum(column), 0), Int)


def unindexed(text: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """The same value, for which the planner cannot choose an index that would scan all history."""
    return text.concat(sa.literal_column("''"))

"""Adds teams and their tokens. What was there belongs to no team."""

from typing import Any

from alembic import op
from sqlalchemy import Column

from dispatch.controller.sql import Int, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("containers", Column("team", Text, nullable=False, server_default=""))
    _add_to_key(
        "batch_counts", ["team"], [_key("batch"), _key("state"), _key("failed", Int)], "count"
    )
    op.create_table(
        "tokens",
        _key("name"),
        *(
            Column(name, Text, nullable=False)
            for name in ("digest", "team", "role", "created_at", "created_by")
        ),
    )


def _key(name: str, type_: Any = Text, *references: Any) -> Column[Any]:
    return Column(name, type_, *references, primary_key=True, autoincrement=False)


def _add_to_key(table: str, blank: list[str], key: list[Column[Any]], amount: str) -> None:
    """SQLite cannot change a primary key, so the table is made again."""
    old = ", ".join([*(column.name for column in key), amount])
    op.execute(f"CREATE TABLE old_rows AS SELECT * FROM {table}")
    op.drop_table(table)
    columns = [*key, *map(_key, blank), Column(amount, Int, nullable=False)]
    op.create_table(table, *columns, sqlite_with_rowid=False)
    blanks = ", ''" * len(blank)
    op.execute(
        f"INSERT INTO {table} ({old}, {', '.join(blank)}) SELECT {old}{blanks} FROM old_rows"
    )
    op.drop_table("old_rows")

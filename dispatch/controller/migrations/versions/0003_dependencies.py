"""Adds arrays, dependencies and counts by batch. Version 2 existed only on SQLite."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy import Column, ForeignKey, Integer, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.alter_column("containers", "false_starts", new_column_name="failed_starts")
    for name in ("unmet_dependencies", "failed_dependencies"):
        op.add_column("containers", Column(name, Integer, nullable=False, server_default="0"))
    op.add_column("containers", Column("array_id", Integer))
    op.add_column("containers", Column("name", Text, nullable=False, server_default=""))
    op.execute("UPDATE containers SET name = ifnull(json_extract(spec, '$.name'), '')")
    op.drop_index("containers_by_state")
    op.create_index(
        "containers_by_state",
        "containers",
        ["state", "unmet_dependencies", sa.text("priority DESC"), "uuid"],
    )
    op.create_table("credentials", Column("content", Text, nullable=False))
    op.create_table(
        "arrays",
        Column("id", Integer, primary_key=True),
        Column("size", Integer, nullable=False),
        Column("first_index", Integer, nullable=False),
        Column("succeeded", Integer, nullable=False, server_default="0"),
        Column("failed", Integer, nullable=False, server_default="0"),
        Column("spec", Text, nullable=False),
    )
    op.create_table(
        "dependencies",
        Column("container", Integer, ForeignKey("containers.id", ondelete="CASCADE"), index=True),
        Column("array_id", Integer, ForeignKey("arrays.id", ondelete="CASCADE"), index=True),
        Column("first_id", Integer, nullable=False),
        Column("last_id", Integer, nullable=False),
    )
    op.create_table(
        "batch_counts",
        Column("batch", Text, primary_key=True),
        Column("state", Text, primary_key=True),
        Column("failed", Integer, primary_key=True),
        Column("count", Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute(
        """
        INSERT INTO batch_counts
        SELECT batch, state, state IN ('Complete', 'Cancelled') AND exit_code IS NOT 0, count(*)
        FROM containers GROUP BY 1, 2, 3
        """
    )

"""Adds TES tasks."""

from alembic import op
from sqlalchemy import Column, ForeignKey

from dispatch.controller.sql import Int, Text

revision = "11"
down_revision = "10"


def _container() -> Column[int]:
    part_of = ForeignKey("containers.id", ondelete="CASCADE")
    return Column("container", Int, part_of, primary_key=True, autoincrement=False)


def upgrade() -> None:
    op.add_column("attempts", Column("executors", Text))
    op.create_table(
        "tasks",
        _container(),
        Column("document", Text, nullable=False),
        Column("contents", Text, nullable=False),
        Column("warnings", Text, nullable=False),
    )
    op.create_table(
        "task_tags",
        _container(),
        Column("key", Text, primary_key=True),
        Column("value", Text, nullable=False),
    )

"""Adds services."""

from alembic import op
from sqlalchemy import Column

from dispatch.controller.sql import Int, Text

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.create_table(
        "services",
        Column("team", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("revision", Int, nullable=False),
        Column("document", Text, nullable=False),
    )

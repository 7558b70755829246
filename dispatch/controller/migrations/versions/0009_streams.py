"""Tells a container's two streams apart, and lets a retry wait. Earlier output is all stdout."""

from alembic import op
from sqlalchemy import Column

from dispatch.controller.sql import Real, Text

revision = "9"
down_revision = "8"


def upgrade() -> None:
    op.add_column("output", Column("switches", Text, nullable=False, server_default=""))
    op.add_column("containers", Column("not_before", Real, nullable=False, server_default="0"))

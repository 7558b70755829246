"""Counts the containers by cause of failure, and those that wait for others."""

from alembic import op
from sqlalchemy import Column

from dispatch.controller.sql import Int, Real, Text

revision = "8"
down_revision = "7"


def upgrade() -> None:
    op.create_table(
        "reason_counts",
        *(Column(name, Text, primary_key=True) for name in ("batch", "team", "reason")),
        Column("exit_code", Int, primary_key=True, autoincrement=False),
        Column("count", Int, nullable=False, server_default="0"),
        Column("latest_uptime", Real, nullable=False, server_default="0"),
        sqlite_with_rowid=False,
    )
    cause = {
        "sqlite": "json_extract(ending, '$.cause')",
        "postgresql": """substring(ending FROM '"cause": ?"([a-z_]+)"')""",
    }[op.get_bind().dialect.name]
    op.execute(
        f"""
        INSERT INTO reason_counts
        SELECT batch, team,
            CASE state WHEN 'Queued' THEN 'blocked' ELSE coalesce({cause}, 'cancelled') END,
            coalesce(exit_code, 0), count(*), coalesce(max(finished_uptime), 0)
        FROM containers
        WHERE state IN ('Complete', 'Cancelled') AND coalesce(exit_code, 1) != 0
            OR state = 'Queued' AND unmet_dependencies > 0
        GROUP BY 1, 2, 3, 4
        """
    )

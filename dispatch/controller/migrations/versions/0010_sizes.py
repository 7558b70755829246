"""Adds what each attempt was given and used, and what has been learned of each kind."""

from alembic import op
from sqlalchemy import Column

from dispatch.controller.sql import Int, Real, Text

revision = "10"
down_revision = "9"


def upgrade() -> None:
    op.add_column("containers", Column("next_ram", Int, nullable=False, server_default="0"))
    for name in ("peak_ram", "peak_scratch", "peak_vram", "millicores", "ram"):
        op.add_column("attempts", Column(name, Int))
    for name in ("cpu_seconds", "gpu_seconds", "run_seconds"):
        op.add_column("attempts", Column(name, Real))
    op.add_column("attempts", Column("size_reason", Text, nullable=False, server_default=""))
    op.add_column("attempts", Column("profile", Text))
    op.create_table(
        "profiles",
        Column("key", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("team", "kind")),
        *(Column(name, Int, nullable=False) for name in ("millicores", "ram")),
        Column("samples", Text, nullable=False),
        Column("heard_uptime", Real, nullable=False),
    )

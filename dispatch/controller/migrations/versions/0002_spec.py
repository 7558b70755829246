"""Version 1 kept each spec in the form of Arvados's records. It existed only on SQLite."""

import json
import sqlite3

from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    sqlite = op.get_bind().connection.driver_connection
    assert isinstance(sqlite, sqlite3.Connection)
    sqlite.create_function("new_spec", 4, _new_spec)
    op.execute("UPDATE containers SET spec = new_spec(spec, submitted_priority, retries, batch)")
    op.execute("ALTER TABLE attempts ADD COLUMN image_digest TEXT NOT NULL DEFAULT ''")


def _new_spec(stored: str, priority: int, retries: int, batch: str) -> str:
    old = json.loads(stored)
    constraints = old.pop("runtime_constraints")
    gpu = constraints.pop("gpu", {})
    moved = {
        "image": old.pop("container_image", ""),
        "scratch": sum(mount["capacity"] for mount in old.pop("mounts", {}).values()),
        "gpus": gpu.get("device_count"),
        "vram": gpu.get("vram"),
        "gpu_stack": gpu.get("stack"),
        "mounts": [":".join(mount) for mount in old.pop("host_mounts", ())],
        "preemptible": bool(old.pop("scheduling_parameters", None)),
        "priority": priority,
        "retries": retries,
        "batch": batch,
    }
    new = old | constraints | {name: value for name, value in moved.items() if value}
    return json.dumps(new, ensure_ascii=False, separators=(",", ":"))

"""From format version 1, which kept each spec in the form of Arvados's records."""

import json
import sqlite3


def upgrade(sql: sqlite3.Connection) -> None:
    sql.create_function("new_spec", 4, _new_spec)
    with sql:
        sql.executescript(
            """
            BEGIN;
            UPDATE containers SET spec = new_spec(spec, submitted_priority, retries, batch);
            ALTER TABLE attempts ADD COLUMN image_digest TEXT NOT NULL DEFAULT '';
            PRAGMA user_version = 2;
            """
        )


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

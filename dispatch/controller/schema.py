"""The tables. A change here needs a migration, and a new VERSION.

Money is in billionths of a dollar, so that sums are exact. "Uptime" is how long the service has
run on this database, by the monotonic clock: unlike the date, it never jumps.
"""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import Column, ForeignKey, Index, Table

from dispatch.controller.sql import Int, Real, Text

VERSION = 11

metadata = sa.MetaData()


def _key(name: str, type_: Any, *references: ForeignKey) -> Column[Any]:
    return Column(name, type_, *references, primary_key=True, autoincrement=False)


def _required(name: str, type_: Any, default: str | None = None) -> Column[Any]:
    return Column(name, type_, nullable=False, server_default=default)


def _part_of(parent: str) -> ForeignKey:
    return ForeignKey(f"{parent}.id", ondelete="CASCADE")


alembic_version = Table("alembic_version", metadata, _key("version_num", sa.String(32)))

counters = Table(
    "counters",
    metadata,
    _required("cluster_id", Text),  # as at creation, so that UUIDs stay in order
    _required("submitted", Int, "0"),
    _required("revision", Int, "0"),
    _required("uptime", Real, "0"),
)

# A copy of credentials.json. Only PostgreSQL has one, for a standby, and so do backups.
credentials = Table("credentials", metadata, _required("content", Text))

containers = Table(
    "containers",
    metadata,
    _key("id", Int),
    Column("uuid", Text, nullable=False, unique=True),
    _required("revision", Int),
    _required("state", Text, "Queued"),
    _required("priority", Int),
    _required("submitted_priority", Int),
    _required("retries", Int),
    _required("lock_count", Int, "0"),
    _required("failures", Int, "0"),
    _required("losses", Int, "0"),
    _required("failed_starts", Int, "0"),
    _required("unmet_dependencies", Int, "0"),
    _required("failed_dependencies", Int, "0"),
    _required("not_before", Real, "0"),
    _required("error", Text, ""),
    Column("ending", Text),  # JSON: cause, exit_code, detail
    Column("exit_code", Int),
    _required("created_at", Text),
    _required("modified_at", Text),
    Column("started_at", Text),
    Column("finished_at", Text),
    _required("submitted_uptime", Real),
    Column("finished_uptime", Real),
    Column("array_id", Int),
    _required("name", Text, ""),
    _required("batch", Text),
    _required("spec", Text),  # JSON; blank for a member of an array, which shares the array's
    _required("team", Text, ""),
    _required("next_ram", Int, "0"),
)
_c = containers.c
_finished = _c.finished_uptime.is_not(None)
Index("containers_by_revision", _c.revision, _c.state)
Index("containers_by_state", _c.state, _c.unmet_dependencies, _c.priority.desc(), _c.uuid)
Index("containers_by_batch", _c.batch, _c.uuid, _c.state, _c.exit_code)
Index(
    "containers_by_finish", _c.finished_uptime, sqlite_where=_finished, postgresql_where=_finished
)

# The members of an array are `size` containers with consecutive ids, from the array's own id.
arrays = Table(
    "arrays",
    metadata,
    _key("id", Int),
    _required("size", Int),
    _required("first_index", Int),
    _required("succeeded", Int, "0"),
    _required("failed", Int, "0"),
    _required("spec", Text),
)

# The containers from `first_id` to `last_id` wait for either one container or one whole array.
dependencies = Table(
    "dependencies",
    metadata,
    Column("container", Int, _part_of("containers"), index=True),
    Column("array_id", Int, _part_of("arrays"), index=True),
    _required("first_id", Int),
    _required("last_id", Int),
)

# Kept up to date by every change, so that counting a batch does not mean reading it.
batch_counts = Table(
    "batch_counts",
    metadata,
    _key("batch", Text),
    _key("state", Text),
    _key("failed", Int),  # 0 or 1
    _key("team", Text),
    _required("count", Int),
    sqlite_with_rowid=False,
)

# Likewise, the containers that did not succeed, by cause, and those that wait for others.
reason_counts = Table(
    "reason_counts",
    metadata,
    _key("batch", Text),
    _key("team", Text),
    _key("reason", Text),
    _key("exit_code", Int),  # 0 if there is none
    _required("count", Int, "0"),
    _required("latest_uptime", Real, "0"),
    sqlite_with_rowid=False,
)

tokens = Table(
    "tokens",
    metadata,
    _key("name", Text),
    _required("digest", Text),
    _required("team", Text),
    _required("role", Text),
    _required("created_at", Text),
    _required("created_by", Text),
)

services = Table(
    "services",
    metadata,
    _key("team", Text),
    _key("name", Text),
    _required("revision", Int),
    _required("document", Text),  # JSON of a model.replicas.Service
)

submissions = Table(
    "submissions",
    metadata,
    _key("key", Text),
    _required("digest", Text),
    _required("first_id", Int),
    _required("count", Int),
    _required("uptime", Real),
    sqlite_with_rowid=False,
)

attempts = Table(
    "attempts",
    metadata,
    _key("container", Int, _part_of("containers")),
    _key("number", Int),
    Column("started_at", Text),
    Column("finished_at", Text),
    Column("ending", Text),
    _required("output_size", Int, "0"),
    Column("instance", Text),
    _required("price", Real, "0"),
    _required("seconds", Real, "0"),
    _required("charge", Int, "0"),
    _required("image_digest", Text, ""),
    *(Column(name, Int) for name in ("peak_ram", "peak_scratch", "peak_vram")),
    *(Column(name, Int) for name in ("millicores", "ram")),  # null: as it asked
    *(Column(name, Real) for name in ("cpu_seconds", "gpu_seconds", "run_seconds")),
    _required("size_reason", Text, ""),
    Column("profile", Text),  # the key of the one that learned from it
    Column("executors", Text),  # JSON: the runs of a TES task's executors
    sqlite_with_rowid=False,
)

# What the latest containers of one team, kind and request have used.
profiles = Table(
    "profiles",
    metadata,
    _key("key", Text),
    _required("team", Text),
    _required("kind", Text),
    _required("millicores", Int),
    _required("ram", Int),
    _required("samples", Text),  # JSON
    _required("heard_uptime", Real),
)

# In the chunks in which it arrived.
output = Table(
    "output",
    metadata,
    _key("container", Int, _part_of("containers")),
    _key("attempt", Int),
    _key("end_offset", Int),
    _required("data", sa.LargeBinary),
    _required("switches", Text, ""),  # as in Printed, with spaces between them
)

# One upload, or what one attempt has stored. It has its digest or its container once it is whole.
bundles = Table(
    "bundles",
    metadata,
    _key("id", Int),
    _required("team", Text),
    _required("folder", Text),  # in Dispatch.Storage, to be deleted with it
    _required("keep_until", Real),  # an uptime before which it is kept although nothing uses it
    Column("digest", Text, index=True),
    Column("container", Int, ForeignKey("containers.id", ondelete="SET NULL"), index=True),
    Column("attempt", Int),
)

bundle_files = Table(
    "bundle_files",
    metadata,
    _key("bundle", Int, _part_of("bundles")),
    _key("name", Text),
    _key("output", Int),
    _required("size", Int),
    _required("executable", Int),
    _required("url", Text),
    _required("start", Int),
    sqlite_with_rowid=False,
)

# The bytes of a bundle's files, end to end, in chunks.
bundle_data = Table(
    "bundle_data",
    metadata,
    _key("bundle", Int, _part_of("bundles")),
    _key("end_offset", Int),
    _required("data", sa.LargeBinary),
)

# Some of the containers from `first_id` to `last_id` have this upload as an input.
upload_uses = Table(
    "upload_uses",
    metadata,
    _key("bundle", Int, _part_of("bundles")),
    _key("first_id", Int),
    _required("last_id", Int),
    sqlite_with_rowid=False,
)

# What the NAME of a from:NAME/PATH means to the containers from `first_id` to `last_id`.
producers = Table(
    "producers",
    metadata,
    _key("first_id", Int),
    _key("reference", Text),
    _required("last_id", Int),
    _required("target", Int),
    Column("size", Int),
    Column("first_index", Int),
    Column("member", Text),
    sqlite_with_rowid=False,
)

# The containers that were created through TES.
tasks = Table(
    "tasks",
    metadata,
    _key("container", Int, _part_of("containers")),
    _required("document", Text),  # JSON: the task as it was accepted, without inline content
    _required("contents", Text),  # JSON: each input's inline content, or null
    _required("warnings", Text),  # JSON: what of it was ignored
)

task_tags = Table(
    "task_tags",
    metadata,
    _key("container", Int, _part_of("containers")),
    _key("key", Text),
    _required("value", Text),
)

instances = Table(
    "instances",
    metadata,
    _key("id", Text),
    _required("type", Text, ""),
    _required("seconds", Real, "0"),
    _required("boot_seconds", Real, "0"),
    _required("metered", Int, "0"),  # up to the last Usage
    _required("bill", Int, "0"),  # the same, or more if later charges show that it ran on
    _required("boot", Int, "0"),
    _required("charges", Int, "0"),  # the sum of its shares
    _required("heard_uptime", Real),
    sqlite_with_rowid=False,
)

shares = Table(
    "shares",
    metadata,
    _key("instance", Text, _part_of("instances")),
    *(_key(name, Text) for name in ("team", "batch", "labels")),
    _required("charges", Int),
    sqlite_with_rowid=False,
)

# What has been spent. It is never pruned.
ledger = Table(
    "ledger",
    metadata,
    _key("day", Text),  # YYYY-MM-DD in UTC; blank if it is from before days were kept
    _key("part", Text),  # containers, boot or idle
    *(_key(name, Text) for name in ("team", "batch", "labels", "type")),
    _required("cost", Int),
    sqlite_with_rowid=False,
)

# The ledger's part "containers" without labels and types, so that budgets are quick to check.
batch_costs = Table(
    "batch_costs",
    metadata,
    *(_key(name, Text) for name in ("team", "batch", "day")),
    _required("cost", Int),
    Index("batch_costs_by_day", "team", "day"),
    sqlite_with_rowid=False,
)

# Labels can be too long for a key, so `shares` and `ledger` hold their digest.
label_sets = Table(
    "label_sets",
    metadata,
    _key("digest", Text),
    _required("labels", Text),  # JSON
    sqlite_with_rowid=False,
)

budgets = Table(
    "budgets",
    metadata,
    _key("team", Text),
    _key("batch", Text),
    _required("dollars", Real),
    sqlite_with_rowid=False,
)

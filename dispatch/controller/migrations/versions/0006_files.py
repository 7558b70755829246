"""Adds uploads and kept outputs."""

from typing import Any

from alembic import op
from sqlalchemy import Column, ForeignKey, LargeBinary

from dispatch.controller.sql import Int, Real, Text

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.create_table(
        "bundles",
        _key("id", Int),
        *_required(team=Text, folder=Text, keep_until=Real),
        Column("digest", Text, index=True),
        Column("container", Int, ForeignKey("containers.id", ondelete="SET NULL"), index=True),
        Column("attempt", Int),
    )
    op.create_table(
        "bundle_files",
        _bundle(),
        _key("name", Text),
        _key("output", Int),
        *_required(size=Int, executable=Int, url=Text, start=Int),
        sqlite_with_rowid=False,
    )
    op.create_table("bundle_data", _bundle(), _key("end_offset", Int), *_required(data=LargeBinary))
    op.create_table(
        "upload_uses",
        _bundle(),
        _key("first_id", Int),
        *_required(last_id=Int),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "producers",
        _key("first_id", Int),
        _key("reference", Text),
        *_required(last_id=Int, target=Int),
        Column("size", Int),
        Column("first_index", Int),
        Column("member", Text),
        sqlite_with_rowid=False,
    )


def _key(name: str, type_: Any, *references: ForeignKey) -> Column[Any]:
    return Column(name, type_, *references, primary_key=True, autoincrement=False)


def _bundle() -> Column[Any]:
    return _key("bundle", Int, ForeignKey("bundles.id", ondelete="CASCADE"))


def _required(**types: Any) -> list[Column[Any]]:
    return [Column(name, type_, nullable=False) for name, type_ in types.items()]

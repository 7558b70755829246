"""The tables of kept files. A bundle is one upload, or what one attempt has stored."""

import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, func, select

from dispatch.controller import containers
from dispatch.controller.database import Transaction
from dispatch.controller.errors import BadRequest
from dispatch.controller.schema import bundle_data, bundle_files, bundles, producers, upload_uses
from dispatch.controller.schema import containers as table
from dispatch.controller.sql import Query, Statement, Upsert, among
from dispatch.model.container import Attempt

UPLOAD_GRACE = 24 * 3600  # for which an upload is kept although no container uses it
PAGE = 2000  # files
DELETED_AT_ONCE = 4  # chunks


class File(NamedTuple):
    name: str
    output: int  # which of its container's outputs found it
    size: int
    executable: int  # 0 or 1
    url: str  # blank if its bytes are in the database
    start: int  # of those bytes, among the bundle's


class Producer(NamedTuple):
    """What the NAME of a from:NAME/PATH stands for."""

    target: int  # the id of a container or an array
    size: int | None  # these two are None unless it is an array
    first_index: int | None
    member: str | None  # what stood in the brackets of NAME[INDEX]


_b, _f, _d, _p, _c = bundles.c, bundle_files.c, bundle_data.c, producers.c, table.c
_NEW = Statement(bundles.insert().inline())
_UPDATE = Statement(bundles.update().where(_b.id == bindparam("key")))
_ADD_FILES = Upsert(bundle_files, ["bundle", *File._fields])
_ADD_DATA = Statement(bundle_data.insert().inline())
_UPLOAD = Statement(
    select(_b.id).where(_b.digest == bindparam("digest"), _b.team == bindparam("team")).limit(1)
)
_OUTPUTS = Statement(
    select(_b.id)
    .join_from(table, bundles, _b.container == _c.id)
    .where(_c.id == bindparam("key"), _b.attempt == _c.lock_count)
)
_FILES = Query(
    select(*_f[*File._fields])
    .where(_f.bundle == bindparam("bundle"), _f.name >= bindparam("name"))
    .where((_f.name > bindparam("name")) | (_f.output > bindparam("output")))
    .where(_f.name < bindparam("before"))
    .order_by(_f.name, _f.output)
    .limit(PAGE)
)
_CHUNK = Statement(
    select(_d.end_offset, _d.data)
    .where(_d.bundle == bindparam("bundle"), _d.end_offset > bindparam("offset"))
    .order_by(_d.end_offset)
    .limit(1)
)
_ADD_PRODUCERS = Upsert(producers, ["first_id", "reference", "last_id", *Producer._fields])
_ADD_USES = Upsert(upload_uses, ["bundle", "first_id", "last_id"])
_PRODUCER = Statement(
    select(*_p[*Producer._fields]).where(
        _p.reference == bindparam("reference"),
        _p.first_id
        == select(func.coalesce(_c.array_id, _c.id))
        .where(_c.id == bindparam("key"))
        .scalar_subquery(),
    )
)
_LAST_CHARACTER = "\U0010ffff"


def begin(tx: Transaction, team: str, folder: str) -> int:
    """Its id is random, so that a slow reader of a deleted bundle never meets another in its place.

    Unless it is finished in time it is deleted, and so is `folder`, a URL.
    """
    key = secrets.randbits(62)
    _NEW(tx.sql, id=key, team=team, folder=folder, keep_until=tx.uptime + UPLOAD_GRACE)
    return key


def add(tx: Transaction, bundle: int, files: Sequence[File], data: bytes, end_offset: int) -> None:
    _ADD_FILES(tx.sql, list({it[:2]: (bundle, *it) for it in files}.values()))
    if data:
        _ADD_DATA(tx.sql, bundle=bundle, end_offset=end_offset, data=data)


def abandon(tx: Transaction, bundle: int) -> None:
    _UPDATE(tx.sql, key=bundle, keep_until=0)


def finish_upload(tx: Transaction, bundle: int, digest: str) -> None:
    _UPDATE(tx.sql, key=bundle, digest=digest, keep_until=tx.uptime + UPLOAD_GRACE)


def finish_outputs(tx: Transaction, bundle: int, attempt: Attempt, folder: str) -> None:
    """From now on it lasts as long as its container."""
    container = containers.load(tx.sql, attempt.uuid).id
    owner = {"container": container, "attempt": attempt.number}
    _UPDATE(tx.sql, key=bundle, folder=folder, keep_until=0, **owner)


def find_upload(sql: Connection, team: str, digest: str) -> int | None:
    return next((key for (key,) in _UPLOAD(sql, team=team, digest=digest)), None)


def renew_upload(tx: Transaction, team: str, digest: str) -> bool:
    """Returns whether it is there."""
    if (bundle := find_upload(tx.sql, team, digest)) is not None:
        finish_upload(tx, bundle, digest)
    return bundle is not None


def use_uploads(tx: Transaction, team: str, lines: Mapping[str, int], ids: range) -> None:
    """Keeps them for as long as any of these containers. `lines` has where each is first named."""
    rows = []
    for digest, line in lines.items():
        if (bundle := find_upload(tx.sql, team, digest)) is None:
            raise BadRequest(f"line {line}: input: there is no upload {digest}: upload it first")
        rows.append((bundle, ids[0], ids[-1]))
    _ADD_USES(tx.sql, rows)


def add_producers(tx: Transaction, rows: Sequence[tuple[int, str, int, Producer]]) -> None:
    """Each has the id of the first container that reads from it, its NAME, and that of the last."""
    _ADD_PRODUCERS(tx.sql, [(*row[:3], *row[3]) for row in rows])


def find_producer(sql: Connection, container: int, reference: str, index: int | None) -> Producer:
    """One member of an array is given as a container."""
    found = Producer._make(_PRODUCER(sql, key=container, reference=reference)[0])
    if found.member is None:
        return found
    wanted = (index or 0) if found.member == "{index}" else int(found.member)
    return Producer(found.target + wanted - (found.first_index or 0), None, None, None)


def find_outputs(sql: Connection, container: int) -> int | None:
    """Those of its latest attempt."""
    return next((key for (key,) in _OUTPUTS(sql, key=container)), None)


def files(sql: Connection, bundle: int, prefix: str = "", after: File | None = None) -> list[File]:
    """A page of those whose names begin so."""
    name, output = after[:2] if after else (prefix, -1)
    rows = _FILES(sql, bundle=bundle, name=name, output=output, before=prefix + _LAST_CHARACTER)
    return list(map(File._make, rows))


def chunk(sql: Connection, bundle: int, offset: int) -> tuple[int, bytes]:
    """The one that holds that byte, and where it begins. It is empty if the bundle has gone."""
    for end, data in _CHUNK(sql, bundle=bundle, offset=offset):
        return end - len(data), bytes(data)
    return offset, b""


def awaited_producers(sql: Connection) -> list[int]:
    """Containers and arrays whose outputs are still to be read, however old they are."""
    waits = exists().where(_c.id.between(_p.first_id, _p.last_id), _c.finished_uptime.is_(None))
    return [key for (key,) in Query(select(_p.target).where(waits).distinct())(sql)]


def release(tx: Transaction) -> list[tuple[int, str]]:
    """Returns some bundles that nothing needs any more, with their folders."""
    for each in upload_uses, producers:
        in_use = exists().where(_c.id.between(each.c.first_id, each.c.last_id))
        tx.sql.execute(each.delete().where(~in_use))
    is_used = exists().where(upload_uses.c.bundle == _b.id)
    unused = select(_b.id, _b.folder).where(
        _b.container.is_(None), _b.keep_until < tx.uptime, ~is_used
    )
    found = [(key, folder) for key, folder in Query(unused.order_by(_b.folder).limit(PAGE))(tx.sql)]
    if found:  # so that no submission finds one that is half deleted
        tx.sql.execute(bundles.update().where(among(_b.id, [*dict(found)])).values(digest=None))
    return found


def delete_some(tx: Transaction, bundle: int) -> bool:
    """Returns whether any of it is left."""
    first = select(_d.end_offset).where(_d.bundle == bundle).limit(DELETED_AT_ONCE)
    some = bundle_data.delete().where(_d.bundle == bundle, _d.end_offset.in_(first.correlate(None)))
    if tx.sql.execute(some).rowcount == DELETED_AT_ONCE:
        return True
    tx.sql.execute(bundles.delete().where(_b.id == bundle))
    return False

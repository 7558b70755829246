"""What an attempt reports while it runs, and its output."""

from typing import Literal, NamedTuple

from sqlalchemy import Connection, bindparam, select

from dispatch.controller import containers, costs, rules
from dispatch.controller.containers import Stored
from dispatch.controller.database import Transaction
from dispatch.controller.schema import attempts, output
from dispatch.controller.sql import Statement
from dispatch.model.controller import Progress

PAGE_BYTES = 2**20
PAGE_CHUNKS = 1000

_ATTEMPT = attempts.c.container == bindparam("key"), attempts.c.number == bindparam("attempt")
_OUTPUT_SIZE = Statement(select(attempts.c.output_size).where(*_ATTEMPT))
_UPDATE = Statement(attempts.update().where(*_ATTEMPT))
_APPEND = Statement(output.insert().inline())
_CHUNKS = (
    select(output.c.end_offset, output.c.data)
    .where(output.c.container == bindparam("key"), output.c.attempt == bindparam("attempt"))
    .where(output.c.end_offset > bindparam("after"))
    .order_by(output.c.end_offset)
)
_FIRST_CHUNK = Statement(_CHUNKS.limit(1))
_PAGE = Statement(_CHUNKS.where(output.c.end_offset <= bindparam("until")).limit(PAGE_CHUNKS))


class OutputPage(NamedTuple):
    data: bytes
    then: Literal["more", "next", "none"]  # of this attempt, a later attempt, or nothing


def report(tx: Transaction, progress: Progress, limits: rules.Limits) -> tuple[Stored, int]:
    """Returns the container, and how much of the attempt's output is kept."""
    stored, number = containers.load(tx.sql, progress.attempt.uuid), progress.attempt.number
    attempt = {"key": stored.id, "attempt": number}
    size = _output_size(tx.sql, attempt)
    # After a gap the ending must wait too, or the VM's copy of the missing part would be deleted.
    if not stored.lifecycle.is_running_attempt(number) or progress.offset > size:
        return stored, size
    if unseen := progress.output[size - progress.offset :]:
        size += len(unseen)
        _APPEND(tx.sql, container=stored.id, attempt=number, end_offset=size, data=unseen)
        _UPDATE(tx.sql, **attempt, output_size=size)
        tx.touched.add(stored.uuid)
    if progress.image_digest:
        _UPDATE(tx.sql, **attempt, image_digest=progress.image_digest)
    if progress.charge:
        costs.record(tx, [progress.charge])
    lifecycle = rules.report(stored.lifecycle, progress, limits)
    return containers.save(tx, stored, lifecycle, started=progress.started), size


def _output_size(sql: Connection, attempt: dict[str, int]) -> int:
    return sum(size for (size,) in _OUTPUT_SIZE(sql, **attempt))


def read_output(sql: Connection, uuid: str, number: int | None, offset: int) -> OutputPage:
    """Of the latest attempt, if `number` is None."""
    stored = containers.load(sql, uuid)
    latest = stored.lifecycle.lock_count
    number = latest if number is None else number
    attempt = {"key": stored.id, "attempt": number}
    size, data = _output_size(sql, attempt), b""
    if offset < size:
        where = attempt | {"after": offset, "until": offset + PAGE_BYTES}
        chunks = _PAGE(sql, **where) or _FIRST_CHUNK(sql, **where)
        data = b"".join(chunk for _, chunk in chunks)[offset - chunks[-1][0] :]
    if offset + len(data) < size:
        return OutputPage(data, "more")
    if number < latest:
        return OutputPage(data, "next")
    return OutputPage(data, "none" if stored.lifecycle.state.final else "more")

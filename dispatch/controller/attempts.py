"""What an attempt reports while it runs, and its output."""

from datetime import datetime
from typing import Literal, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, select

from dispatch.controller import containers, costs, records, rules, sizes
from dispatch.controller.containers import Stored
from dispatch.controller.database import Transaction
from dispatch.controller.schema import attempts, output
from dispatch.controller.sql import Statement
from dispatch.model.container import State
from dispatch.model.controller import Progress
from dispatch.model.printed import Printed, Stream
from dispatch.model.sizing import Profile, Size

PAGE_BYTES = 2**20
PAGE_CHUNKS = 1000

_ATTEMPT = attempts.c.container == bindparam("key"), attempts.c.number == bindparam("attempt")
_OUTPUT_SIZE = Statement(select(attempts.c.output_size).where(*_ATTEMPT))
_UPDATE = Statement(attempts.update().where(*_ATTEMPT))
_SIZES = Statement(
    select(*attempts.c["number", "millicores", "ram"]).where(
        attempts.c.container == bindparam("key"), attempts.c.ram.is_not(None)
    )
)
_APPEND = Statement(output.insert().inline())
_CHUNKS = (
    select(output.c.end_offset, output.c.data, output.c.switches)
    .where(output.c.container == bindparam("key"), output.c.attempt == bindparam("attempt"))
    .where(output.c.end_offset > bindparam("after"))
    .order_by(output.c.end_offset)
)
_FIRST_CHUNK = Statement(_CHUNKS.limit(1))
_PAGE = Statement(_CHUNKS.where(output.c.end_offset <= bindparam("until")).limit(PAGE_CHUNKS))


class OutputPage(NamedTuple):
    data: bytes
    then: Literal["more", "next", "none"]  # of this attempt, a later attempt, or nothing
    end: int  # the offset from which to read on


class Reported(NamedTuple):
    stored: Stored
    output_size: int  # how much of the attempt's output is kept
    learned: tuple[Profile, Size] | None = None


def report(tx: Transaction, progress: Progress, limits: rules.Limits) -> Reported:
    stored, number = containers.load(tx.sql, progress.attempt.uuid), progress.attempt.number
    attempt = {"key": stored.id, "attempt": number}
    size = _output_size(tx.sql, attempt)
    # After a gap the ending must wait too, or the VM's copy of the missing part would be deleted.
    if not stored.lifecycle.is_running_attempt(number) or progress.offset > size:
        return Reported(stored, size)
    unseen = Printed(progress.output, progress.switches).cut(size - progress.offset)
    if unseen.data:
        size += len(unseen.data)
        chunk = {"data": unseen.data, "switches": " ".join(map(str, unseen.switches))}
        _APPEND(tx.sql, container=stored.id, attempt=number, end_offset=size, **chunk)
        _UPDATE(tx.sql, **attempt, output_size=size)
        tx.touched.add(stored.uuid)
    if progress.image_digest:
        _UPDATE(tx.sql, **attempt, image_digest=progress.image_digest)
    if progress.executors:
        _UPDATE(tx.sql, **attempt, executors=to_json(progress.executors).decode())
    if progress.charge:
        costs.record(tx, [progress.charge])
    if progress.size:
        millicores, ram, reason = progress.size
        _UPDATE(tx.sql, **attempt, millicores=millicores, ram=ram, size_reason=reason)
    lifecycle, learned = rules.report(stored.lifecycle, progress, limits), None
    if progress.ending:
        container = records.one(tx.sql, stored.uuid).container()
        given = {number: Size(*amounts) for number, *amounts in _SIZES(tx.sql, key=stored.id)}
        larger = rules.run_larger(stored.lifecycle, progress.ending, container, given.get(number))
        lifecycle = larger or lifecycle
        if sample := rules.lesson(lifecycle, progress, container, given):
            learned = container.profile, sizes.learn(tx, container.profile, sample)
            _UPDATE(tx.sql, **attempt, profile=sizes.key_of(container.profile))
    if lifecycle.state is State.QUEUED and lifecycle.failures > stored.lifecycle.failures:
        spec = records.load_spec(records.one(tx.sql, stored.uuid).spec)
        if spec.retry_delay:
            now = datetime.fromisoformat(tx.now).timestamp()
            lifecycle = rules.delay_retry(lifecycle, spec.retry_delay, now)
    return Reported(containers.save(tx, stored, lifecycle, started=progress.started), size, learned)


def _output_size(sql: Connection, attempt: dict[str, int]) -> int:
    return sum(size for (size,) in _OUTPUT_SIZE(sql, **attempt))


def read_output(
    sql: Connection,
    uuid: str,
    number: int | None,
    offset: int,
    stream: Stream | None = None,
    until: int | None = None,
) -> OutputPage:
    """Of the latest attempt, if `number` is None. Offsets count both streams."""
    stored = containers.load(sql, uuid)
    latest = stored.lifecycle.lock_count
    number = latest if number is None else number
    attempt = {"key": stored.id, "attempt": number}
    size, printed = _output_size(sql, attempt), Printed()
    if offset < size:
        where = attempt | {"after": offset, "until": offset + PAGE_BYTES}
        chunks = _PAGE(sql, **where) or _FIRST_CHUNK(sql, **where)
        printed = Printed.joined(
            Printed(data, tuple(map(int, it.split()))) for _, data, it in chunks
        )
        start = chunks[-1][0] - len(printed.data)
        printed = printed.cut(offset - start, None if until is None else max(until, offset) - start)
    data, end = printed.only(stream), offset + len(printed.data)
    if end < size:
        return OutputPage(data, "more", end)
    if number < latest:
        return OutputPage(data, "next", end)
    return OutputPage(data, "none" if stored.lifecycle.state.final else "more", end)

"""Applying the rules to stored containers, and to the containers that depend on them."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, case, func, select

from dispatch.controller import reasons, rules
from dispatch.controller.database import Transaction
from dispatch.controller.errors import NotFound
from dispatch.controller.rules import Lifecycle
from dispatch.controller.schema import arrays, attempts, containers, dependencies
from dispatch.controller.sql import Int, Query, Row, Statement, Text, among
from dispatch.model.container import Cause, Ending, State, Status

CHUNK = 2000  # containers in one statement

Rule = Callable[[Lifecycle], Lifecycle]


class Stored(NamedTuple):
    id: int
    uuid: str
    revision: int
    modified_at: str
    array_id: int | None
    name: str
    team: str
    batch: str
    lifecycle: Lifecycle

    def status(self, lock_holder: str) -> Status:
        life = self.lifecycle
        locked_by = lock_holder if life.state.held else None
        return Status(
            self.uuid,
            life.state,
            life.priority,
            locked_by,
            life.lock_count,
            self.revision,
            life.not_before,
            life.next_ram,
            life.losses,
        )


class Change(NamedTuple):
    before: Stored
    after: Lifecycle


class DependencyChange(NamedTuple):
    """What to add to the counts of unmet and failed dependencies, for a range of containers."""

    first_id: int
    last_id: int
    unmet: int
    failed: int
    dependency: str  # its name, for the ending of those that it makes fail


_c = containers.c
_STORED = select(
    *(_c[name] for name in Stored._fields[:-1]),
    *(_c["priority" if name == "wanted" else name] for name in Lifecycle._fields),
)
_ONE = Statement(_STORED.where(_c.uuid == bindparam("uuid")))
_BY_UUID = Query(_STORED.where(among(_c.uuid, "uuids")))
_BY_ID = Query(_STORED.where(among(_c.id, "ids")))

_COPIED = [*(name for name in Lifecycle._fields if name in _c), "priority", "exit_code"]
_STARTED_AT = bindparam("new_started_at", type_=Text)
_UPDATE = Statement(
    containers.update()
    .where(among(_c.id, "ids"))
    .values(
        revision=_c.id + bindparam("revision_offset", type_=Int),
        started_at=case((bindparam("keep_start"), func.coalesce(_c.started_at, _STARTED_AT))),
    )
)
_NEW_ATTEMPT = Statement(attempts.insert().inline())
_UPDATE_ATTEMPT = Statement(
    attempts.update()
    .where(among(attempts.c.container, "ids"), attempts.c.number == bindparam("attempt"))
    .values(started_at=func.coalesce(attempts.c.started_at, _STARTED_AT))
)
_d = dependencies.c
_DEPENDENTS = Query(select(_d.container, _d.first_id, _d.last_id).where(among(_d.container, "ids")))
_ARRAY_DEPENDENTS = Query(select(_d.first_id, _d.last_id).where(_d.array_id == bindparam("key")))
_COUNT_IN_ARRAY = Statement(
    arrays.update()
    .where(arrays.c.id == bindparam("key"))
    .values(
        succeeded=arrays.c.succeeded + bindparam("more_succeeded"),
        failed=arrays.c.failed + bindparam("more_failed"),
    )
    .returning(arrays.c.size, arrays.c.succeeded, arrays.c.failed)
)


def load(sql: Connection, uuid: str) -> Stored:
    if rows := _ONE(sql, uuid=uuid):
        return _stored(rows[0])
    raise NotFound(uuid)


def load_by_uuid(sql: Connection, uuids: Sequence[str]) -> Iterator[Stored]:
    """Leaves out those that have been pruned."""
    return map(_stored, _BY_UUID(sql, uuids=uuids))


def load_by_id(sql: Connection, ids: Sequence[int]) -> Iterator[Stored]:
    """Leaves out those that have been pruned."""
    for start in range(0, len(ids), CHUNK):
        yield from map(_stored, _BY_ID(sql, ids=ids[start : start + CHUNK]))


def apply(tx: Transaction, uuid: str, rule: Rule) -> Stored:
    stored = load(tx.sql, uuid)
    return save(tx, stored, rule(stored.lifecycle))


def save(tx: Transaction, stored: Stored, new: Lifecycle, *, started: bool = False) -> Stored:
    if new == stored.lifecycle:
        return stored
    change = Change(stored, new)
    _write(tx, [change], started)
    saved = stored._replace(revision=tx.revision, lifecycle=new)
    update_dependents(tx, _effects(tx, [change]))
    return saved


def apply_to_each(tx: Transaction, uuids: Sequence[str], rule: Rule) -> list[Change]:
    """Returns the changes, with those to dependents. A pruned container is passed over."""
    found = load_by_uuid(tx.sql, uuids)
    changes = [Change(it, new) for it in found if (new := rule(it.lifecycle)) != it.lifecycle]
    _write(tx, changes)
    return changes + update_dependents(tx, _effects(tx, changes))


def update_dependents(tx: Transaction, pending: list[DependencyChange]) -> list[Change]:
    """A failure, or its retry, spreads one level of dependents at a time."""
    done = []
    while pending:
        totals: dict[int, tuple[int, int, str]] = {}
        for first_id, last_id, unmet, failed, name in _merged(pending):
            for key in range(first_id, last_id + 1):
                unmet_so_far, failed_so_far, failed_name = totals.get(key, (0, 0, ""))
                failed_name = failed_name or (name if failed > 0 else "")
                totals[key] = unmet_so_far + unmet, failed_so_far + failed, failed_name
        ids, pending = sorted(totals), []
        for start in range(0, len(ids), CHUNK):
            changes = [
                Change(it, rules.update_dependencies(it.lifecycle, *totals[it.id]))
                for it in load_by_id(tx.sql, ids[start : start + CHUNK])
            ]
            _write(tx, changes)
            pending += _effects(tx, changes)
            done += [it for it in changes if it.after.state is not it.before.lifecycle.state]
    return done


def _merged(changes: Iterable[DependencyChange]) -> Iterable[DependencyChange]:
    """One for each range, so that many changes to one large array visit its members once."""
    merged: dict[tuple[int, int], DependencyChange] = {}
    for change in changes:
        if earlier := merged.get(change[:2]):
            change = (earlier if earlier.failed > 0 else change)._replace(
                unmet=earlier.unmet + change.unmet, failed=earlier.failed + change.failed
            )
        merged[change[:2]] = change
    return merged.values()


def _effects(tx: Transaction, changes: Iterable[Change]) -> list[DependencyChange]:
    """What these changes mean to the containers that wait for them, or for their arrays."""
    outcomes: dict[int, tuple[int, int, str]] = {}
    in_arrays: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for before, after in changes:
        succeeded = after.succeeded - before.lifecycle.succeeded
        failed = after.failed - before.lifecycle.failed
        if succeeded or failed:
            outcomes[before.id] = -succeeded, failed, before.name or before.uuid
            if before.array_id is not None:
                counts = in_arrays[before.array_id, before.name]
                counts["succeeded"] += succeeded
                counts["failed"] += failed
    rows = _DEPENDENTS(tx.sql, ids=list(outcomes)) if outcomes else ()
    effects = [DependencyChange(first, last, *outcomes[key]) for key, first, last in rows]
    for (key, name), counts in in_arrays.items():
        more = {"key": key, "more_succeeded": counts["succeeded"], "more_failed": counts["failed"]}
        [(size, succeeded, failed)] = _COUNT_IN_ARRAY(tx.sql, **more)
        # An array succeeds with its last member, and counts as failed while any member does.
        effect = -(succeeded == size), (failed > 0) - (failed > counts["failed"])
        if any(effect):
            rows = _ARRAY_DEPENDENTS(tx.sql, key=key)
            effects += [DependencyChange(first, last, *effect, name) for first, last in rows]
    return effects


def _write(tx: Transaction, changes: Iterable[Change], started: bool = False) -> None:
    """Containers that change in the same way, as those of a batch do, share one statement."""
    groups: defaultdict[tuple[Lifecycle, Lifecycle, str], list[Stored]] = defaultdict(list)
    for stored, new in changes:
        now = max(tx.now, stored.modified_at)  # so it ends after it starts, whatever the date does
        groups[stored.lifecycle, new, now].append(stored)
    counted: list[tuple[str, str, Lifecycle, int]] = []
    for (old, new, now), group in groups.items():
        _update(tx, [it.id for it in group], old, new, now, started)
        for (team, batch), count in Counter((it.team, it.batch) for it in group).items():
            tx.counts[team, batch, old.state, old.failed] -= count
            tx.counts[team, batch, new.state, new.failed] += count
            counted += (team, batch, old, -count), (team, batch, new, count)
        tx.touched.update(it.uuid for it in group)
    reasons.count(tx, counted)


def _update(
    tx: Transaction, ids: list[int], old: Lifecycle, new: Lifecycle, now: str, started: bool
) -> None:
    ending = new.ending and to_json(new.ending).decode()
    shared = {"ids": ids, "ending": ending, "new_started_at": now if started else None}
    # Only the columns that change, so that the indexes of the others are left alone.
    values = {
        name: getattr(new, name) for name in _COPIED if getattr(new, name) != getattr(old, name)
    }
    values |= shared | {
        "revision_offset": tx.take_revisions(max(ids) - min(ids) + 1) - min(ids),
        "modified_at": now,
        "keep_start": new.state is not State.QUEUED,
    }
    if new.state.final != old.state.final:
        values["finished_at"] = now if new.state.final else None
        values["finished_uptime"] = tx.uptime if new.state.final else None
    _UPDATE(tx.sql, **values)
    if new.lock_count > old.lock_count:
        for key in ids:
            _NEW_ATTEMPT(tx.sql, container=key, number=new.lock_count)
    elif old.state.held:
        attempt = {"attempt": new.lock_count, "finished_at": now if ending else None}
        _UPDATE_ATTEMPT(tx.sql, **shared, **attempt)


def _stored(row: Row) -> Stored:
    return Stored._make((*row[:8], _lifecycle(*row[8:])))


@lru_cache(maxsize=256)
def _lifecycle(*columns: object) -> Lifecycle:
    """From the columns of _STORED, which has `priority` in place of `wanted`."""
    life = Lifecycle._make(columns)
    life = life._replace(state=State(life.state), wanted=bool(life.wanted))
    if not life.ending:
        return life
    fields = json.loads(str(life.ending))
    return life._replace(ending=Ending(Cause(fields.pop("cause")), **fields))

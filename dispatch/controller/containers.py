"""Applying the rules to stored containers, and keeping a record of each attempt."""

import json
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import NamedTuple

from dispatch.controller import metering, output, rules
from dispatch.controller.database import Transaction
from dispatch.controller.errors import NotFound
from dispatch.controller.rules import Lifecycle, Limits
from dispatch.controller.spec import Spec
from dispatch.model.container import Attempt, Cause, Ending, Job, State, Status
from dispatch.model.controller import ControllerRefused, Progress

Rule = Callable[[Lifecycle], Lifecycle]


class Stored(NamedTuple):
    id: int
    uuid: str
    revision: int
    modified_at: str
    lifecycle: Lifecycle

    def status(self, lock_holder: str) -> Status:
        state, priority, lock_count = (
            self.lifecycle.state,
            self.lifecycle.priority,
            self.lifecycle.lock_count,
        )
        locked_by = lock_holder if state.held else None
        return Status(self.uuid, state, priority, locked_by, lock_count, self.revision)


def load(sql: sqlite3.Connection, uuid: str) -> Stored:
    row = sql.execute(
        """
        SELECT id, revision, modified_at, submitted_priority, retries, state, priority, ending,
            lock_count, failures, losses, false_starts, error
        FROM containers WHERE uuid = ?
        """,
        (uuid,),
    ).fetchone()
    if not row:
        raise NotFound(uuid)
    key, revision, modified_at, submitted_priority, retries, state, priority, ending, *rest = row
    lifecycle = Lifecycle(submitted_priority, retries, State(state), priority > 0, *rest)
    if ending:
        fields = json.loads(ending)
        lifecycle = lifecycle._replace(ending=Ending(Cause(fields.pop("cause")), **fields))
    return Stored(key, uuid, revision, modified_at, lifecycle)


def apply(tx: Transaction, uuid: str, rule: Rule) -> Stored:
    stored = load(tx.sql, uuid)
    return _save(tx, stored, rule(stored.lifecycle))


def apply_to_each(tx: Transaction, uuids: Sequence[str], rule: Rule) -> int:
    """Returns how many it changed. One that has been pruned meanwhile is passed over."""
    before = tx.revision
    for uuid in uuids:
        try:
            apply(tx, uuid, rule)
        except NotFound:
            continue
    return tx.revision - before


def report(tx: Transaction, progress: Progress, limits: Limits) -> tuple[Stored, int]:
    """Returns the container, and how much of the attempt's output is kept."""
    stored, number = load(tx.sql, progress.attempt.uuid), progress.attempt.number
    size = output.size(tx.sql, stored.id, number)
    # After a gap the ending must wait too, or the VM's copy of the missing part would be deleted.
    if not stored.lifecycle.is_running_attempt(number) or progress.offset > size:
        return stored, size
    if unseen := progress.output[size - progress.offset :]:
        size = output.append(tx.sql, stored.id, number, size, unseen)
        tx.touched.add(stored.uuid)
    if progress.image_digest:
        tx.sql.execute(
            "UPDATE attempts SET image_digest = ? WHERE container = ? AND number = ?",
            (progress.image_digest, stored.id, number),
        )
    if progress.charge:
        metering.record_charges(tx, [progress.charge])
    lifecycle = rules.report(stored.lifecycle, progress, limits)
    return _save(tx, stored, lifecycle, started=progress.started), size


def job(sql: sqlite3.Connection, uuid: str) -> Job:
    row = sql.execute(
        "SELECT state, lock_count, spec FROM containers WHERE uuid = ?", (uuid,)
    ).fetchone()
    if not row:
        raise NotFound(uuid)
    if row["state"] != State.LOCKED:
        raise ControllerRefused(f"the container is {row['state']}, not Locked")
    return Spec.load(row["spec"]).job(Attempt(uuid, row["lock_count"]))


def _save(tx: Transaction, stored: Stored, new: Lifecycle, started: bool = False) -> Stored:
    old = stored.lifecycle
    if new == old:
        return stored
    now = max(tx.now, stored.modified_at)  # so it ends after it starts, whatever the date does
    values = new._asdict() | {
        "id": stored.id,
        "revision": tx.take_revisions(),
        "priority": new.priority,
        "exit_code": new.exit_code,
        "ending": new.ending and json.dumps(asdict(new.ending)),
        "now": now,
        "started_at": now if started else None,
        "finished_at": now if new.state.final else None,
        "finished_uptime": tx.uptime if new.state.final else None,
    }
    tx.sql.execute(
        """
        UPDATE containers SET
            revision = :revision, state = :state, priority = :priority, lock_count = :lock_count,
            failures = :failures, losses = :losses, false_starts = :failed_starts, error = :error,
            ending = :ending, exit_code = :exit_code, modified_at = :now,
            started_at = iif(:state = 'Queued', NULL, coalesce(started_at, :started_at)),
            finished_at = :finished_at, finished_uptime = :finished_uptime
        WHERE id = :id
        """,
        values,
    )
    if new.lock_count > old.lock_count:
        tx.sql.execute("INSERT INTO attempts (container, number) VALUES (:id, :lock_count)", values)
    elif old.state.held:
        tx.sql.execute(
            """
            UPDATE attempts SET started_at = coalesce(started_at, :started_at), ending = :ending,
                finished_at = iif(:ending NOT NULL, :now, NULL)
            WHERE container = :id AND number = :lock_count
            """,
            values,
        )
    tx.touched.add(stored.uuid)
    return stored._replace(revision=tx.revision, modified_at=now, lifecycle=new)

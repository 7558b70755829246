"""Taking in new containers: all of a submission or none, and once however often it is sent."""

import asyncio
import hashlib
from typing import NamedTuple

from dispatch.controller.admission import Submission
from dispatch.controller.database import Transaction
from dispatch.model.controller import ControllerRefused


class Uuids(NamedTuple):
    """Numbers keep them in order; a suffix keeps them apart from those of a lost database."""

    pattern: str
    ids: range

    @classmethod
    def of(cls, cluster_id: str, key: str, first: int, count: int) -> "Uuids":
        suffix = hashlib.sha256(key.encode()).hexdigest()[:5]
        return cls(f"{cluster_id}-dz642-%010d{suffix}", range(first, first + count))

    async def listed(self) -> list[str]:
        uuids: list[str] = []
        while ids := self.ids[len(uuids) : len(uuids) + 10_000]:
            uuids += [self.pattern % number for number in ids]
            await asyncio.sleep(0)
        return uuids


def store(tx: Transaction, submission: Submission, key: str) -> Uuids:
    cluster_id, submitted = tx.sql.execute("SELECT cluster_id, submitted FROM counters").fetchone()
    earlier = tx.sql.execute("SELECT * FROM submissions WHERE key = ?", (key,)).fetchone()
    if earlier:
        if earlier["digest"] != submission.digest:
            raise ControllerRefused("this Idempotency-Key was used for other containers")
        return Uuids.of(cluster_id, key, earlier["first_id"], earlier["count"])

    uuids = Uuids.of(cluster_id, key, submitted + 1, submission.count)
    for count, rows in submission.pieces:
        _insert(tx, uuids.pattern, submitted + 1, tx.take_revisions(count), rows.decode())
        submitted += count
    tx.sql.execute("UPDATE counters SET submitted = ?", (submitted,))
    tx.sql.execute(
        "INSERT INTO submissions VALUES (?, ?, ?, ?, ?)",
        (key, submission.digest, uuids.ids.start, submission.count, tx.uptime),
    )
    return uuids


def _insert(tx: Transaction, pattern: str, first_id: int, revision: int, rows: str) -> None:
    tx.sql.execute(
        """
        INSERT INTO containers (
            id, uuid, revision, created_at, modified_at, submitted_uptime,
            priority, submitted_priority, retries, batch, spec)
        SELECT ?1 + key, printf(?2, ?1 + key), ?3 + key, ?4, ?4, ?5,
            json_extract(value, '$[0]'), json_extract(value, '$[0]'), json_extract(value, '$[1]'),
            json_extract(value, '$[2]'), json_extract(value, '$[3]')
        FROM json_each(?6)
        """,
        (first_id, pattern, revision, tx.now, tx.uptime, rows),
    )

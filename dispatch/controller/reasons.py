"""How many containers ended for each cause, and how many wait for others.

Every change keeps these counts up to date, so that showing them reads no containers.
"""

from collections import Counter
from collections.abc import Iterable

from dispatch.controller.database import Transaction
from dispatch.controller.rules import Lifecycle
from dispatch.controller.schema import reason_counts
from dispatch.controller.sql import Upsert
from dispatch.model.container import Cause, State

BLOCKED = "blocked"

_KEY = ["team", "batch", "reason", "exit_code"]
_ADD = Upsert(reason_counts, [*_KEY, "count"], add=True)
_SET_LATEST = Upsert(reason_counts, [*_KEY, "latest_uptime"])


def count(tx: Transaction, changes: Iterable[tuple[str, str, Lifecycle, int]]) -> None:
    """Each change is a team, a batch, a lifecycle, and how many more containers have it."""
    counts: Counter[tuple[str, str, str, int]] = Counter()
    for team, batch, life, more in changes:
        if life.failed:
            cause = life.ending.cause if life.ending else Cause.CANCELLED
            counts[team, batch, cause, life.exit_code or 0] += more
        elif life.state is State.QUEUED and life.unmet_dependencies:
            counts[team, batch, BLOCKED, 0] += more
    _ADD(tx.sql, [(*key, more) for key, more in counts.items() if more])
    _SET_LATEST(tx.sql, [(*key, tx.uptime) for key, more in counts.items() if more > 0])

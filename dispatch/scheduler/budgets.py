"""Which teams and batches have spent their budgets, and so must wait."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache

import structlog

from dispatch.model.budget import Account, Budget
from dispatch.model.container import Container
from dispatch.model.inbox import Inbox
from dispatch.pool.instance import Run
from dispatch.queue.mirror import Mirror
from dispatch.scheduler.backend import price_of

log = structlog.get_logger()

NEARLY_SPENT = 0.8

_shared_account = lru_cache(maxsize=1024)(Account)  # one object for all that wait, to save memory


class Budgets:
    """A container's room is free before its cost is recorded, so that cost is counted here too."""

    def __init__(self, mirror: Mirror, changes: Inbox) -> None:
        self.recorded: Mapping[Account, Budget] = {}
        self._mirror = mirror
        self._changes = changes
        self._ending: dict[str, tuple[Account, float]] = {}  # by UUID, until they are recorded
        self._ended: list[tuple[Account, float]] = []  # recorded, but perhaps not yet read back

    def account_of(self, container: Container) -> Account:
        """It names the batch only if that has a budget, so that other batches share groups."""
        own = _shared_account(container.team, container.batch)
        return own if own in self.recorded else _shared_account(container.team)

    def observe(self, uuid: str, container: Container | None, run: Run | None) -> None:
        if self.recorded and container and run and not run.alive:
            cost = price_of(run) * run.process.seconds / 3600
            self._ending[uuid] = self.account_of(container), cost
        elif uuid in self._ending:
            self._ended.append(self._ending.pop(uuid))

    def spent(self) -> dict[Account, str]:
        """The accounts whose budgets are spent, each with the reason to give."""
        unrecorded: defaultdict[Account, float] = defaultdict(float)
        for account, cost in (*self._ending.values(), *self._ended):
            for each in {account, Account(account.team)}:
                unrecorded[each] += cost
        return {
            account: f"{account.describe(budget.dollars)} is spent"
            for account, budget in self.recorded.items()
            if budget.spent + unrecorded.get(account, 0) >= budget.dollars
        }

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[dict[Account, Budget]]:
        """The caller fills in what the controller has recorded."""
        covered, recorded = len(self._ended), dict[Account, Budget]()
        yield recorded
        del self._ended[:covered]
        earlier, self.recorded = self.recorded, recorded
        if regrouped := {it for it in earlier.keys() ^ recorded.keys() if it.batch}:
            await self._mirror.announce_where(
                lambda entry: (entry.container.team, entry.container.batch) in regrouped
            )
        if covered or recorded != earlier:
            self._changes.wake()
        for account, budget in recorded.items():
            _warn(account, budget, earlier[account].used if account in earlier else 0)


def _warn(account: Account, budget: Budget, used_before: float) -> None:
    for threshold, message in (1, "budget spent"), (NEARLY_SPENT, "budget nearly spent"):
        if budget.active and used_before < threshold <= budget.used:
            log.warning(
                message,
                Team=account.team,
                Batch=account.batch,
                Budget=budget.dollars,
                Spent=budget.spent,
            )
            return

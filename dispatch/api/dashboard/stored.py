"""The containers, batches and costs that the built-in controller has stored."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from dispatch.api.dashboard.lists import Sorts, matches, page_of
from dispatch.api.entries import Json
from dispatch.api.http import Refusal
from dispatch.config.teams import Team
from dispatch.controller import browse, records, sizes
from dispatch.controller.auth import Caller
from dispatch.controller.browse import ContainerListing, Listing, Status
from dispatch.controller.errors import NotFound, StorageError
from dispatch.controller.files import stored_outputs
from dispatch.controller.store import Store
from dispatch.model.files import StoredFile
from dispatch.placement.chooser import Chooser

T = TypeVar("T")

OVERVIEW_ROWS = 8
MAX_CAUSES = 50
MAX_STEPS = 50
REUSE = 20  # the result of a slow query is used for this many times as long as the query took
IN_LISTS = [
    *("name", "batch", "team", "state", "priority", "submitted_priority", "exit_code", "ending"),
    *("created_at", "finished_at", "cost", "after", "array_index", "unmet_dependencies"),
]


class BatchListing(Listing):
    status: Status | None = None  # those that have such a container


BATCH_SORTS: Sorts[Json] = {
    "name": lambda it: it["batch"].casefold(),
    "team": lambda it: it["team"],
    "submitted": lambda it: it["submitted_at"] or "",
    "containers": lambda it: it["counts"].total() - it["counts"]["blocked"],
    "failed": lambda it: it["counts"]["failed"],
    "cost": lambda it: it["cost"],
}
FILE_SORTS: Sorts[StoredFile] = {"name": lambda it: it.path, "size": lambda it: it.size}


class Stored:
    def __init__(self, store: Store, chooser: Chooser) -> None:
        self._store = store
        self._chooser = chooser
        self._reused: dict[Hashable, tuple[float, Any]] = {}  # only the reading thread uses this

    async def statuses(self, scope: str | None) -> Counter[str]:
        return await self._read(partial(browse.statuses, scope=scope))

    async def overview(self, caller: Caller) -> Json:
        def read(sql: Connection) -> Json:
            batches = self._batches(sql, caller)
            batches.sort(key=lambda it: not (it["counts"]["waiting"] or it["counts"]["running"]))
            return {
                "counts": browse.statuses(sql, caller.scope),
                "failures": browse.failures(sql, caller.scope, None, OVERVIEW_ROWS),
                "batches": {"items": batches[:OVERVIEW_ROWS], "count": len(batches)},
                "bill": self._reuse(browse.bill, sql, caller.scope)[0],
            }

        return await self._read(read)

    async def containers(self, wanted: ContainerListing, caller: Caller) -> Json:
        view = records.View.selecting(IN_LISTS, self._store.lock_holder, caller)
        query = partial(browse.find_containers, wanted=wanted, scope=caller.scope, view=view)
        return await self._read(query)

    async def container(self, uuid: str, caller: Caller) -> Json:
        view = records.View.selecting(None, self._store.lock_holder, caller)

        def read(sql: Connection) -> Json:
            records.check_known(sql, [uuid], caller.scope)
            return view.records(sql, [records.one(sql, uuid)])[0]

        record = await self._read(read)
        record.pop("environment", None)  # a screen is often shared, and variables may be private
        return record

    async def files(self, uuid: str, wanted: Listing, caller: Caller) -> Json:
        def read(sql: Connection) -> Json:
            records.check_known(sql, [uuid], caller.scope)
            return page_of(self._reuse(stored_outputs, sql, uuid), wanted, FILE_SORTS, asdict)

        return await self._read(read)

    async def teams(self, configured: Mapping[str, Team], caller: Caller) -> list[Json]:
        """Those of the config, and any other that has work or costs."""
        batches: defaultdict[str, list[Json]] = defaultdict(list)
        for batch in await self._read(partial(self._batches, caller=caller)):
            batches[batch["team"]].append(batch)
        return [
            {
                "team": name,
                "share": configured[name].share if name in configured else None,
                "counts": sum((it["counts"] for it in batches[name]), Counter[str]()),
                "cost": sum(it["cost"] for it in batches[name]),
            }
            for name in sorted(filter(caller.sees, configured.keys() | batches.keys()))
        ]

    async def batches(self, wanted: BatchListing, caller: Caller) -> Json:
        def read(sql: Connection) -> Json:
            found = [
                it
                for it in self._batches(sql, caller)
                if matches(wanted, it["batch"])
                and (not wanted.status or it["counts"][wanted.status])
            ]
            return page_of(found, wanted, BATCH_SORTS, dict)

        return await self._read(read)

    async def batch(self, name: str, caller: Caller) -> Json:
        """It has an item for each team that has a batch of that name."""

        def read(sql: Connection) -> Json:
            steps = self._reuse(browse.steps, sql, name, caller.scope)
            kinds = self._reuse(sizes.report, sql, self._chooser, name, caller.scope)
            return {
                "items": [it for it in self._batches(sql, caller) if it["batch"] == name],
                "steps": steps if len(steps) <= MAX_STEPS else [],
                "failures": browse.failures(sql, caller.scope, name, MAX_CAUSES),
                "sizes": kinds[:MAX_STEPS],
            }

        return await self._read(read)

    def _batches(self, sql: Connection, caller: Caller) -> list[Json]:
        """The newest first. Of one whose containers have all been pruned, only the cost is left."""
        counts = browse.batch_statuses(sql, caller.scope)
        dates = self._reuse(browse.last_submitted, sql, caller.scope)
        _, costs = self._reuse(browse.bill, sql, caller.scope)
        batches = [
            {
                "team": team,
                "batch": name,
                "counts": counts.get((team, name), Counter()),
                "submitted_at": dates.get((team, name)),
                "cost": costs.get((team, name), 0),
            }
            for team, name in counts.keys() | costs.keys()
        ]
        return sorted(batches, key=_recency, reverse=True)

    def _reuse(self, query: Callable[..., T], sql: Connection, *arguments: Hashable) -> T:
        began, key = time.monotonic(), (query, *arguments)
        self._reused = {key: it for key, it in self._reused.items() if it[0] > began}
        if key not in self._reused:
            result = query(sql, *arguments)
            self._reused[key] = began + REUSE * (time.monotonic() - began), result
        found: T = self._reused[key][1]
        return found

    async def _read(self, query: Callable[[Connection], T]) -> T:
        try:
            return await self._store.database.browse(query)
        except NotFound as error:
            raise Refusal(404, str(error)) from None
        except StorageError as error:
            raise Refusal(503, str(error)) from None


def _recency(batch: Json) -> tuple[bool, bool, str, str, str]:
    """A batch that has containers but no date is newer than the dates that are being reused."""
    date = batch["submitted_at"]
    return bool(batch["counts"]), not date, date or "", batch["batch"], batch["team"]

"""The containers as the scheduler knows them: why they wait, and, with Arvados, all of them."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from math import inf

from dispatch.api.dashboard.lists import Sorts, first_pages, matches
from dispatch.api.entries import Json, container_entry
from dispatch.api.waiting import Stretch, stretches
from dispatch.controller.auth import Caller
from dispatch.controller.browse import EXAMPLES, PAGE, ContainerListing
from dispatch.model.container import State
from dispatch.model.turns import in_turns
from dispatch.queue.mirror import Entry
from dispatch.scheduler.dispatcher import Dispatcher

SEARCHED_AT_ONCE = 2000
_STATUS = {State.QUEUED: "waiting", State.LOCKED: "running", State.RUNNING: "running"}

SORTS: Sorts[Entry] = {
    "name": lambda entry: (entry.container.name or entry.status.uuid).casefold(),
    "batch": lambda entry: entry.container.batch.casefold(),
    "status": lambda entry: _STATUS.get(entry.status.state, ""),
    "priority": lambda entry: entry.status.priority,
    "submitted": lambda entry: entry.serial,
}


class Queue:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._mirror = dispatcher.mirror

    def statuses(self) -> Counter[str] | None:
        """None until the controller has answered."""
        counts: Counter[str] = Counter()
        for (state, _), count in self._mirror.counts.items():
            counts[_STATUS.get(state, "")] += count
        return counts if self._mirror.held_as_of > -inf else None

    def reasons(self, caller: Caller) -> list[Json]:
        """The commonest first."""
        groups: dict[str, Json] = {}
        for _, reason, _, size, uuids in self._stretches(caller):
            group = groups.setdefault(reason, {"reason": reason, "count": 0, "first": []})
            group["count"] += size
            group["first"] += [
                {"uuid": entry.status.uuid, "name": entry.container.name}
                for entry in self._entries(islice(uuids, EXAMPLES - len(group["first"])), caller)
            ]
        return sorted(groups.values(), key=lambda group: -group["count"])

    async def page(self, wanted: ContainerListing, caller: Caller) -> Json:
        entries, count = self._mirror.entries, len(self._mirror.entries)
        uuids: Iterator[str] = iter(entries)
        if wanted.waiting_for is not None:
            found = [it for it in self._stretches(caller) if it.reason == wanted.waiting_for]
            uuids, count = chain(*(it.uuids for it in found)), sum(it.size for it in found)
        if wanted.q or wanted.sort or wanted.status or wanted.batch is not None:
            shown, count = await self._search(list(uuids), wanted, caller)
        else:
            shown = list(self._entries(islice(uuids, wanted.offset, wanted.offset + PAGE), caller))
        return {"items": [self.record(entry) for entry in shown], "count": count}

    def record(self, entry: Entry) -> Json:
        shown = container_entry(self._dispatcher, entry)
        return {**shown["container"], **self.scheduling(entry.status.uuid)}

    def scheduling(self, uuid: str) -> Json:
        """What the scheduler can add to a record."""
        if not (entry := self._mirror.entries.get(uuid)):
            return {}
        scheduler, runs = self._dispatcher.scheduler, self._dispatcher.pool.runs.get(uuid)
        return {
            "phase": scheduler.phase(uuid),
            "scheduling_status": scheduler.explain(uuid),
            "instance": runs[-1].instance.id if runs else "",
            "instance_types": [it.name for it in entry.shape.types.eligible],
        }

    async def _search(
        self, uuids: list[str], wanted: ContainerListing, caller: Caller
    ) -> tuple[list[Entry], int]:
        best: list[Entry] = []
        count = 0
        async for some in in_turns(uuids, SEARCHED_AT_ONCE):
            found = [it for it in self._entries(iter(some), caller) if _is_wanted(it, wanted)]
            best, count = first_pages([*best, *found], wanted, SORTS), count + len(found)
        return best[wanted.offset :], count

    def _stretches(self, caller: Caller) -> Iterator[Stretch]:
        return (it for it in stretches(self._dispatcher.scheduler) if caller.sees(it.team))

    def _entries(self, uuids: Iterator[str], caller: Caller) -> Iterator[Entry]:
        entries = map(self._mirror.entries.get, uuids)
        return (it for it in entries if it and caller.sees(it.container.team))


def _is_wanted(entry: Entry, wanted: ContainerListing) -> bool:
    container = entry.container
    return (
        wanted.status in (None, _STATUS.get(entry.status.state, ""))
        and wanted.batch in (None, container.batch)
        and matches(wanted, container.uuid, container.name, container.batch)
    )

"""Both controllers in memory, with what their users can do to them.

Each tells `watch` of every change of state: (uuid, before, after).
"""

from dataclasses import dataclass

from dispatch.controller import rules
from dispatch.model.container import Attempt, Container, Job, State, Status
from dispatch.model.controller import ControllerRefused
from dispatch.model.files import Input
from dispatch.sim.controller import IDENTITY, MemoryController


class Builtin(MemoryController):
    def __init__(self, settings, watch):
        super().__init__(settings)
        self.unfinished = {}
        self._watch = watch
        self._producer = None

    def add(self, work):
        uuid = work.container.uuid
        reads = work.is_consumer and self._producer in self.records
        inputs = (Input("it", f"from:{self._producer}/it"),) if reads else ()
        job = Job(Attempt(uuid, 0), ("work",), secrets=work.secrets, inputs=inputs)
        self.submit(work.container, work.priority, work.retries, job)
        if not self.records[uuid].status.state.final:
            self.unfinished[uuid] = self.records[uuid]
        self._producer = uuid if work.program.parcel else self._producer

    def change(self, uuid, lifecycle):
        before = self.records[uuid].lifecycle.state
        status = super().change(uuid, lifecycle)
        if status.state.final:
            self.unfinished.pop(uuid, None)
        else:
            self.unfinished[uuid] = self.records[uuid]
        if status.state is not before:
            self._watch(uuid, before, status.state)
        return status

    def set_priority(self, uuid, priority):
        lifecycle = self.records[uuid].lifecycle
        changed = lifecycle._replace(submitted_priority=priority)
        self.change(uuid, changed if priority else rules.cancel(lifecycle))

    def retry(self, uuid):
        self.change(uuid, rules.retry(self.records[uuid].lifecycle))


@dataclass
class Row:
    container: Container
    priority: int
    state: State = State.QUEUED
    lock_count: int = 0
    error: str = ""

    @property
    def status(self):
        holder = IDENTITY if self.state.held else None
        return Status(self.container.uuid, self.state, self.priority, holder, self.lock_count)


class Arvados:
    """It numbers no changes, leaves lock_count out of a lock's reply, and will cancel anything."""

    overloaded_at = None

    def __init__(self, settings, watch):
        self.records = {}
        self.unfinished = {}
        self._most_locks = settings.containers.max_dispatch_attempts
        self._watch = watch

    def add(self, work):
        uuid = work.container.uuid
        self.records[uuid] = self.unfinished[uuid] = Row(work.container, work.priority)

    def set_priority(self, uuid, priority):
        self.records[uuid].priority = priority

    def delete(self, uuid):
        del self.records[uuid], self.unfinished[uuid]

    def state(self, uuid):
        return self.records[uuid].state if uuid in self.records else None

    def move(self, uuid, state):
        row = self.records[uuid]
        if state is State.QUEUED and row.lock_count >= self._most_locks:
            state, row.error = State.CANCELLED, "MaxDispatchAttempts"
        elif state is State.QUEUED:
            row.error = ""
        before, row.state = row.state, state
        if state.final:
            self.unfinished.pop(uuid, None)
        if state is not before:
            self._watch(uuid, before, state)
        return row.status

    async def identity(self):
        return IDENTITY

    async def held(self, after):
        rows = self.unfinished.items()
        return sorted(row.status for uuid, row in rows if row.state.held and uuid > after)

    async def waiting(self, after):
        rows = [it for it in self.unfinished.values() if it.state is State.QUEUED and it.priority]
        line = sorted((row.status for row in rows), key=_place)
        return [status for status in line if not after or _place(status) > _place(after)]

    async def statuses(self, uuids):
        return [self.records[uuid].status for uuid in sorted(uuids) if uuid in self.records]

    async def describe(self, uuids):
        return [self.records[uuid].container for uuid in sorted(uuids) if uuid in self.records]

    async def lock(self, uuid):
        row = self._row(uuid, State.QUEUED)
        if not row.priority:
            raise ControllerRefused("422: its priority is 0")
        row.lock_count += 1
        return self.move(uuid, State.LOCKED)._replace(lock_count=None)

    async def unlock(self, uuid):
        self._row(uuid, State.LOCKED)
        return self.move(uuid, State.QUEUED)._replace(lock_count=None)

    async def cancel(self, uuid):
        self._row(uuid, *State)
        return self.move(uuid, State.CANCELLED)

    async def set_error(self, uuid, error):
        self._row(uuid, State.LOCKED, State.RUNNING).error = error

    def _row(self, uuid, *states):
        if self.state(uuid) not in states:
            raise ControllerRefused(f"it is {self.state(uuid) or 'unknown'}")
        return self.records[uuid]


def _place(status):
    return -status.priority, status.uuid

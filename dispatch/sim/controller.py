"""The built-in controller, in memory. Its rules are the real one's."""

import asyncio
from bisect import bisect_left, bisect_right, insort
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dispatch.config.settings import Settings
from dispatch.controller import rules
from dispatch.model.container import Attempt, Container, Job, State, Status
from dispatch.model.controller import (
    Changes,
    Charge,
    ControllerRefused,
    Progress,
    Receipt,
    Usage,
)
from dispatch.model.sizing import MAX_SAMPLES, Profile, Sample, Size, suggest
from dispatch.runner.wire import OUTPUT_PIECE

IDENTITY = "zzzzz-gj3su-000000000000000"
PAGE = 1000


@dataclass(slots=True)
class Record:
    container: Container
    lifecycle: rules.Lifecycle
    job: Job
    revision: int = 0
    output: dict[int, bytes] = field(default_factory=dict)  # by attempt
    parcels: dict[int, bytes] = field(default_factory=dict)  # its kept outputs, likewise
    dependents: list[str] = field(default_factory=list)  # those that read them
    sizes: dict[int, Size] = field(default_factory=dict)

    @property
    def status(self) -> Status:
        lifecycle = self.lifecycle
        locked_by = IDENTITY if lifecycle.state.held else None
        return Status(
            self.container.uuid,
            lifecycle.state,
            lifecycle.priority,
            locked_by,
            lifecycle.lock_count,
            self.revision,
            lifecycle.not_before,
            lifecycle.next_ram,
            lifecycle.losses,
        )


class MemoryController:
    """A BuiltinController. `submit` and `change` are what its users do."""

    overloaded_at: float | None = None

    def __init__(self, settings: Settings) -> None:
        containers = settings.containers
        self.records: dict[str, Record] = {}
        self.usage: dict[str, Usage] = {}
        self.charges: dict[Attempt, Charge] = {}
        self._samples: dict[Profile, list[Sample]] = {}
        self._limits = rules.Limits(containers.max_dispatch_attempts, containers.max_retry_attempts)
        self._poll_seconds = containers.cloud_vms.poll_interval
        self._held: set[str] = set()
        self._waiting: list[tuple[int, str]] = []  # sorted, with the priority negated
        self._changes: list[str] = []  # the UUID that each revision changed
        self._changed = asyncio.Event()

    def submit(
        self, container: Container, priority: int = 500, retries: int = 0, job: Job | None = None
    ) -> None:
        job = job or Job(Attempt(container.uuid, 0), command=())
        record = Record(container, rules.Lifecycle(priority, retries), job)
        self.records[container.uuid] = record
        self._index(record)
        for producer in (self.records[it.producer] for it in job.inputs):
            producer.dependents.append(container.uuid)
            unmet, failed = not producer.lifecycle.succeeded, producer.lifecycle.failed
            self._update_dependent(container.uuid, unmet, failed, producer)

    def _update_dependent(self, uuid: str, unmet: int, failed: int, producer: Record) -> None:
        name = producer.container.uuid
        self.change(uuid, rules.update_dependencies(self._lifecycle(uuid), unmet, failed, name))

    def change(self, uuid: str, lifecycle: rules.Lifecycle) -> Status:
        record = self.records[uuid]
        if lifecycle != record.lifecycle:
            self._held.discard(uuid)
            if key := _queue_key(record):
                del self._waiting[bisect_left(self._waiting, key)]
            before, record.lifecycle = record.lifecycle, lifecycle
            self._index(record)
            unmet, failed = before.succeeded - lifecycle.succeeded, lifecycle.failed - before.failed
            for dependent in record.dependents:
                self._update_dependent(dependent, unmet, failed, record)
        return record.status

    async def identity(self) -> str:
        return IDENTITY

    async def held(self, after: str) -> Sequence[Status]:
        return await self.statuses(sorted(uuid for uuid in self._held if uuid > after)[:PAGE])

    async def waiting(self, after: Status | None) -> Sequence[Status]:
        start = bisect_right(self._waiting, (-after.priority, after.uuid)) if after else 0
        return await self.statuses([uuid for _, uuid in self._waiting[start : start + PAGE]])

    async def statuses(self, uuids: Sequence[str]) -> Sequence[Status]:
        return [self.records[uuid].status for uuid in uuids if uuid in self.records]

    async def describe(self, uuids: Sequence[str]) -> Sequence[Container]:
        return [self.records[uuid].container for uuid in uuids if uuid in self.records]

    async def lock(self, uuid: str) -> Status:
        return self.change(uuid, rules.lock(self._lifecycle(uuid)))

    async def unlock(self, uuid: str) -> Status:
        return self.change(uuid, rules.unlock(self._lifecycle(uuid), self._limits))

    async def cancel(self, uuid: str) -> Status:
        return self.change(uuid, rules.set_cancelled(self._lifecycle(uuid)))

    async def set_error(self, uuid: str, error: str) -> None:
        self.change(uuid, rules.set_error(self._lifecycle(uuid), error))

    async def changes(self, cursor: str) -> Changes:
        start = int(cursor or 0)
        if start == len(self._changes):
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_seconds):
                    await self._changed.wait()
        page = self._changes[start : start + PAGE]
        changed = (self.records[uuid] for uuid in dict.fromkeys(page))
        records = (it for it in changed if not it.lifecycle.unmet_dependencies)
        return Changes([(it.status, it.container) for it in records], str(start + len(page)))

    async def job(self, uuid: str) -> Job:
        lifecycle = self._lifecycle(uuid)
        if lifecycle.state is not State.LOCKED:
            raise ControllerRefused(f"{uuid} is {lifecycle.state}")
        return replace(self.records[uuid].job, attempt=Attempt(uuid, lifecycle.lock_count))

    async def report(self, progress: Progress) -> Receipt:
        uuid, number = progress.attempt
        lifecycle, record, learned = self._lifecycle(uuid), self.records[uuid], None
        after, outputs = rules.report(lifecycle, progress, self._limits), record.output
        if lifecycle.is_running_attempt(number):
            output = outputs.get(number, b"")
            if progress.offset > len(output):
                return Receipt(record.status, len(output))
            if progress.output:
                outputs[number] = output + progress.output[len(output) - progress.offset :]
            if progress.charge:
                self.charges[progress.attempt] = progress.charge
            if progress.size:
                record.sizes[number] = progress.size
            if progress.ending:
                container, given = record.container, record.sizes.get(number)
                after = rules.run_larger(lifecycle, progress.ending, container, given) or after
                if sample := rules.lesson(after, progress, container, record.sizes):
                    learned = container.profile, self.learn(container.profile, sample)
        return Receipt(self.change(uuid, after), len(outputs.get(number, b"")), learned)

    def learn(self, profile: Profile, sample: Sample) -> Size:
        self._samples[profile] = [*self._samples.get(profile, ()), sample][-MAX_SAMPLES:]
        return suggest(profile, self._samples[profile])

    async def learned_sizes(self) -> Mapping[Profile, Size]:
        return {profile: suggest(profile, samples) for profile, samples in self._samples.items()}

    async def read_input(self, uuid: str, number: int) -> AsyncIterator[bytes]:
        """Every input is another container's output."""
        producer = self.records[self.records[uuid].job.inputs[number].producer]
        parcel = producer.parcels[producer.lifecycle.lock_count]
        for start in range(0, len(parcel), OUTPUT_PIECE):
            yield parcel[start : start + OUTPUT_PIECE]

    async def keep_outputs(self, attempt: Attempt, parcel: AsyncIterator[bytes]) -> str:
        if attempt.number not in (kept := self.records[attempt.uuid].parcels):
            kept[attempt.number] = b"".join([piece async for piece in parcel])
        return ""

    async def record_usage(self, usage: Sequence[Usage]) -> None:
        self.usage.update((each.instance_id, each) for each in usage)

    def _lifecycle(self, uuid: str) -> rules.Lifecycle:
        if uuid not in self.records:
            raise ControllerRefused(f"no container {uuid}")
        return self.records[uuid].lifecycle

    def _index(self, record: Record) -> None:
        uuid = record.container.uuid
        if record.lifecycle.state.held:
            self._held.add(uuid)
        if key := _queue_key(record):
            insort(self._waiting, key)
        self._changes.append(uuid)
        record.revision = len(self._changes)
        self._changed.set()


def _queue_key(record: Record) -> tuple[int, str] | None:
    lifecycle = record.lifecycle
    waits = lifecycle.state is State.QUEUED and lifecycle.priority
    is_ready = waits and not lifecycle.unmet_dependencies
    return (-lifecycle.priority, record.container.uuid) if is_ready else None

"""The loop: reconcile what has changed, plan, and act. A pass never waits for I/O."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from weakref import WeakSet

from dispatch.model.container import Cause, State
from dispatch.model.host import Phase
from dispatch.model.inbox import Inbox
from dispatch.model.units import format_duration
from dispatch.placement.capacity import Shape
from dispatch.placement.fair_share import TeamLoads
from dispatch.placement.fleet import Tenant
from dispatch.placement.history import History
from dispatch.placement.pending import Pending, PendingQueue
from dispatch.placement.planner import plan
from dispatch.placement.snapshot import Allowance, Buy, Plan, Retire, Snapshot, Start
from dispatch.pool import events as ev
from dispatch.pool.instance import Delivery, Run
from dispatch.pool.pool import Pool
from dispatch.queue.mirror import Entry
from dispatch.queue.poller import Poller
from dispatch.scheduler.backend import Backend, SyncState
from dispatch.scheduler.budgets import Budgets
from dispatch.scheduler.executor import Executor
from dispatch.scheduler.parked import Parked, Why
from dispatch.scheduler.reconcile import Action, Step, reconcile

RECONCILED_AT_ONCE = 250  # between which other tasks get their turn
# These keep a pass short, and the calls that it makes from timing out behind one another.
MAX_LOCKS_UNDER_WAY = 200
MAX_UNSENT_ORDERS = 200
MAX_BOOTING = 1000
MAX_ACTIONS = MAX_LOCKS_UNDER_WAY + MAX_UNSENT_ORDERS

# Waits between a wake-up and the pass, so that more changes can gather. It is given the
# duration of the last pass.
Pace = Callable[[float], Awaitable[None]]


class Scheduler:
    def __init__(self, backend: Backend, poller: Poller, pool: Pool) -> None:
        self.pending = PendingQueue()
        self.parked = Parked()
        self.plan = Plan()
        self._changes = Inbox()
        self.executor = Executor(backend, pool, self._changes)
        self.budgets = Budgets(backend.mirror, self._changes)
        self.team_loads = TeamLoads()
        self._backend = backend
        self._mirror = backend.mirror
        self._clock = backend.clock
        self._poller = poller
        self._pool = pool
        self._history = History()
        self._locks_stale_at = self._clock.now() + backend.settings.containers.stale_lock_timeout
        self._undecided: dict[str, None] = {}  # to look at again when the sync state changes
        self._supervisors: set[str] = set()  # those that have a run
        self._warned_of: WeakSet[Run] = WeakSet()
        self._sync = self._sync_state()
        self._mirror.subscribe(self._changes)
        pool.subscribe(self._changes)

    async def run(self, pace: Pace = asyncio.sleep) -> None:
        took = 0.0
        async with self.executor.tasks:
            while True:
                await self._changes.wait(self._next_review())
                await pace(took)
                while len(self._changes) > RECONCILED_AT_ONCE:
                    self.executor.take(self._reconcile(RECONCILED_AT_ONCE))
                    await asyncio.sleep(0)
                began = self._clock.now()
                self.executor.take(self._reconcile())
                self._carry_out(self._make_plan())
                took = self._clock.now() - began

    def catch_up(self) -> bool:
        """Takes the steps that need no plan, without waiting for a pass. False if none was due."""
        due = bool(self._changes)
        if due:
            self.executor.take(self._reconcile())
        return due

    def decide(self) -> tuple[list[Step], Plan]:
        """What a pass would do about what has changed since the last call. Nothing is sent."""
        return self._reconcile(), self._make_plan()

    def phase(self, uuid: str) -> str:
        runs = self._pool.runs.get(uuid)
        if not runs:
            entry = self._mirror.entries.get(uuid)
            return "running" if entry and entry.status.state is State.RUNNING else "waiting"
        run = runs[-1]
        if run.alive:
            return run.phase.value
        # Until its result is recorded, it stays as it was last shown.
        return (Phase.STOPPING if run.stop_reason else Phase.RUNNING).value

    def explain(self, uuid: str) -> str:
        """In plain words, why it waits or where it is."""
        if runs := self._pool.runs.get(uuid):
            if not runs[-1].alive and (error := self.executor.backoffs.last_error(uuid)):
                return f"it has ended, but its result cannot be recorded yet: {error}"
            transfer, where = runs[-1].process.transfer, f"on instance {runs[-1].instance.id}"
            if transfer.step and not runs[-1].stop_reason:
                return f"{transfer.step} {where}: {transfer.detail}".removesuffix(": ")
            return f"{self.phase(uuid)} {where}"
        if place := self.pending.find(uuid):
            group, position = place
            wait = self.plan.waits.get(group)
            return (wait and wait.explain(position)) or "about to be placed"
        return self.parked.reason(uuid)

    # Reconciling

    def _sync_state(self) -> SyncState:
        return SyncState(
            self._mirror.identity,
            self._mirror.held_as_of,
            self._pool.surveyed_at,
            self._clock.now() >= self._locks_stale_at,
            self._pool.listed_are_probed(since=self._locks_stale_at),
        )

    def _reconcile(self, limit: int | None = None) -> list[Step]:
        """Brings our own tables up to date, and returns the steps that reach beyond them."""
        sync, uuids, steps = self._sync_state(), self._changes.take(limit), []
        if sync != self._sync:
            self._sync = sync
            uuids = list(self._undecided | dict.fromkeys(uuids))
        for uuid in uuids:
            runs = self._pool.runs.get(uuid, ())
            if all(run.is_evicted for run in runs):
                self._backend.resize(uuid)
            entry = self._mirror.entries.get(uuid)
            step = reconcile(uuid, entry, runs, sync, self._backend)
            self._index(step, entry, runs)
            self._meter(uuid, entry, runs[-1] if runs else None)
            if step.action is Action.DESCRIBE and entry and step.run:
                self._pool.handle(
                    step.run.instance, ev.Described(step.run, _tenant(entry, step.run))
                )
            elif step.action is Action.CONFIRM and entry and step.run:
                self._pool.handle(step.run.instance, ev.Confirmed(step.run))
                self.executor.backoffs.started(entry)
            elif step.action is Action.WARN and step.run:
                self._warn_of_unknown(step.run)
            elif step.action is Action.FORGET:
                self._mirror.forget(uuid)
            elif step.action not in (Action.NOTHING, Action.WAIT, Action.PLACE):
                steps.append(step)
        if sync.surveyed_at is None:
            unfound = (uuid not in self._pool.runs for uuid in self._mirror.taken)
            self._pool.expect_work(sync.held_as_of == -inf or any(unfound))
        return steps

    def _index(self, step: Step, entry: Entry | None, runs: Sequence[Run]) -> None:
        uuid, executor = step.uuid, self.executor
        self._undecided.pop(uuid, None)
        self.parked.remove(uuid)
        self._supervisors.discard(uuid)
        if runs and entry and entry.shape.supervisor:
            self._supervisors.add(uuid)
        if not entry and not runs:
            executor.backoffs.forget(uuid)
        if step.action in (Action.WAIT, Action.WARN):
            self._undecided[uuid] = None
        placeable = entry and step.action is Action.PLACE
        reason = executor.backoffs.why_not_start(entry) if entry and placeable else ""
        if entry and (reason or (step.action is Action.WAIT and step.reason)):
            why = Why(reason or step.reason, entry.container.team, entry.status.state.held)
            self.parked.put(uuid, why)
        # One that is being evicted already counts as demand, so that its next VM boots meanwhile.
        evicted = any(run.is_evicted for run in runs)
        if entry and (evicted or (placeable and not reason and uuid not in executor.busy)):
            rank, kind = -entry.status.priority, entry.container.kind
            account = self.budgets.account_of(entry.container)
            self.pending.put(
                Pending(rank, entry.serial, uuid, entry.first_seen, entry.shape, kind, account)
            )
        else:
            self.pending.remove(uuid)
        if entry and entry.shape.service:  # a replica says nothing of run times or of demand
            return
        if entry and (uuid in self.pending or (runs and runs[-1].alive)):
            self._history.arrived(uuid, entry.shape, entry.container.kind, self._clock.now())
        else:
            self._history.left(uuid, self._clock.now(), _run_time(runs[-1]) if runs else None)

    def _warn_of_unknown(self, run: Run) -> None:
        if run not in self._warned_of:
            self._warned_of.add(run)
            run.instance.log.error(
                "a container that the database does not know is running, and will be stopped",
                ContainerUUID=run.uuid,
                In=format_duration(self._backend.unknown_grace),
                Hint="is this an old copy of the database? If so, stop the service to save it",
            )

    def _meter(self, uuid: str, entry: Entry | None, run: Run | None) -> None:
        self.budgets.observe(uuid, entry.container if entry else None, run)
        if entry and run and run.alive:
            self.team_loads.started(uuid, entry.container.team, entry.shape, self._clock.now())
        else:
            self.team_loads.ended(uuid, self._clock.now())

    # Planning

    def _make_plan(self) -> Plan:
        self.plan = plan(self._backend.settings, self.snapshot(), self._history)
        return self.plan

    def snapshot(self) -> Snapshot:
        now, pool, fleet = self._clock.now(), self._pool, self._pool.fleet
        settings, locks = self._backend.settings, self.executor.locks
        allowances = list(pool.offerings.allowances(now, pool.untried))
        if reason := self._why_not_buy(now):
            allowances.insert(0, Allowance(settings.instance_types, 0, reason))
        elif locks.reason:  # one instance is enough to find out whether locks work again
            allowances.append(
                Allowance(settings.instance_types, 1 - len(fleet.views), locks.reason)
            )
        more = min(MAX_UNSENT_ORDERS - len(fleet.unsent), MAX_BOOTING - len(fleet.coming))
        allowances.append(Allowance(settings.instance_types, more, "many are already on their way"))
        return Snapshot(
            now,
            self.pending,
            fleet,
            pool.capacities,
            pool.offerings.quotas(now),
            allowances,
            self._backend.admission(fleet.containers, len(self._supervisors), len(fleet.views)),
            pool.stats.boot_seconds(),
            no_starting=locks.reason if locks.active(now) else "",
            # After a brief failure, the instances would only have to be bought again.
            no_retiring=locks.active(now) and locks.pause < locks.longest,
            max_starts=MAX_LOCKS_UNDER_WAY - self.executor.locks_under_way,
            team_loads=self.team_loads.at(now),
            over_budget=self.budgets.spent(),
        )

    def _why_not_buy(self, now: float) -> str:
        sync = self._pool.sync
        if staleness := self._poller.staleness:
            return f"nothing is bought while the queue cannot be read: {staleness}"
        if now < self.executor.locks_distrusted_until:
            return self.executor.locks.reason
        if sync.error:
            return f"the cloud cannot list instances: {sync.error}"
        if sync.listed_at == -inf:
            return "the cloud has not listed our instances yet"
        return self._pool.offerings.paused(now)

    def _next_review(self) -> float:
        executor, now = self.executor, self._clock.now()
        moments = (executor.locks.until, executor.locks_distrusted_until, self._locks_stale_at)
        later = (moment for moment in moments if moment > now)
        return min(self.plan.review_at, self._pool.offerings.next_change(now), *later)

    def _carry_out(self, decided: Plan) -> None:
        pool, now = self._pool, self._clock.now()
        for action in decided.actions[:MAX_ACTIONS]:  # each brings on another pass
            match action:
                case Start(uuid, key) if uuid not in pool.runs:
                    entry, instance = self._mirror.entries[uuid], pool.instances[key]
                    self.pending.remove(uuid)
                    pool.handle(
                        instance, ev.Claimed(uuid, Tenant(entry.shape, entry.container.kind, now))
                    )
                    self.executor.launch(instance.runs[-1])
                case Buy(instance_type, reason):
                    pool.buy(instance_type, reason)
                case Retire(key, reason):
                    pool.handle(pool.instances[key], ev.Retired(reason))


def _tenant(entry: Entry, found: Run) -> Tenant:
    """A container whose record cannot be read is taken to need its whole instance."""
    whole = Shape(found.instance.type.resources)
    shape = whole if entry.container.fault else entry.shape
    return Tenant(shape, entry.container.kind, found.since - found.process.seconds)


def _run_time(run: Run) -> float | None:
    """For how long it held its room, unless something cut it short."""
    ending = run.process.ending
    causes = (Cause.START_FAILED, Cause.BAD_IMAGE, Cause.SERVICE_UNAVAILABLE)
    never_ran = run.delivery is Delivery.UNSENT or (ending and ending.cause in causes)
    stopped = run.instance.shutdown or (run.stop_reason and not run.outlived)
    if run.exited_at is None or never_ran or stopped:
        return None
    return max(run.exited_at - run.since, run.process.seconds)

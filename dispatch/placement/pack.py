"""Policy: pack. It spends less than the baseline, for about the same waits, by three ideas:

1. Pack what waits, and then choose the type (`purchases`).
2. Keep an idle instance while recent demand says that it would be used (`keep_until`).
3. Wait for room that is about to be freed, rather than buy (`defer`).

Times are measured in boots, since one boot is what a container waits under the baseline.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from heapq import heappop, heappush
from itertools import islice
from math import ceil, exp, inf, log2, sqrt
from operator import attrgetter, mul
from statistics import fmean
from typing import Any

from dispatch.config.settings import Settings
from dispatch.model.resources import InstanceType, Resources
from dispatch.model.units import format_duration
from dispatch.placement.budget import Budget
from dispatch.placement.capacity import Shape, TypeSet
from dispatch.placement.fleet import Availability, InstanceView
from dispatch.placement.history import History
from dispatch.placement.pending import Group, Pending
from dispatch.placement.policy import Cursor, Demand, Node, Nodes, Policy, Purchase
from dispatch.placement.snapshot import Obstacle, Snapshot

# An instance is billed until its last container ends. Each doubling of its price counts as this
# much more expensive, times the spread of the run times on it.
SIZE_PENALTY = 0.5
# A type above MaximumPriceFactor is used only if the work that waits fills this much of it.
MIN_FILL = 0.8
# Failing that, only for as long as other work is expected to fill this much of it.
WELL_USED = 0.5
# An idle instance is kept while it would have been used in this share of recent boots...
MIN_USE = 0.25
# ...where the weight of a past boot fades over this many...
MEMORY = 5.0
# ...but for no more than this many times TimeoutIdle.
MAX_IDLE = 5.0
# Run times are forecast by this quantile of their kind's, since a wrong guess costs a second wait.
QUANTILE = 0.8
# For the same reason, freed room is counted on only within this part of a boot.
HORIZON = 0.5
# Short work may overtake a container of the same priority for this many boots.
OVERTAKE = 1.0
# A kind that has never finished is taken to run this many times as long as the others, and to
# have this spread.
NEW_LENGTH = 2.0
NEW_SPREAD = 0.5
# Forecasts are reviewed this often, and containers that arrive this close together count as one.
STEP = 0.25

INSTANT = 1e-3
MAX_FORECASTS = 250  # instances, so that a cycle stays short in a pool of thousands


class Timeline:
    """When the containers on one node are expected to free their room, in seconds from now."""

    def __init__(self, node: Node, ready_in: float) -> None:
        self.node = node
        self.ready_in = ready_in
        self.loads: list[tuple[float, float]] = []  # the usual time left, and the worth
        self._at = ready_in
        self._freed = Resources()  # by then, and not booked again
        self._ends: list[tuple[float, Resources]] = []

    def expect(self, seconds: float, needs: Resources, count: int = 1) -> None:
        heappush(self._ends, (seconds, Resources().plus(needs, count)))

    def well_used_for(self) -> float:
        """For how long enough will run on it to justify its price."""
        remaining = 0.0
        for seconds, worth in sorted(self.loads, reverse=True):
            remaining += worth
            if remaining >= WELL_USED * self.node.view.type.price:
                return seconds
        return 0.0

    def frees_room_by(self, horizon: float) -> bool:
        return any(self._freed) or bool(self._ends and self._ends[0][0] <= horizon)

    def book(self, needs: Resources, count: int, run_time: float, horizon: float) -> int:
        """Books room for up to `count` containers that can start by then. Returns for how many."""
        node, left = self.node, count
        while left > 0 and self._at <= horizon:
            room = node.capacity.free.plus(self._freed).holds(needs) if any(self._freed) else 0
            if room:
                places, turns = _in_turns(left, room, 1 + int((horizon - self._at) / run_time))
                left -= places * turns
                # What the freed room does not cover comes out of the room that is free now.
                balance = self._freed.minus(needs, places)
                self._freed = Resources.envelope([balance, Resources()])
                node.set_aside(self._freed.minus(balance))
                self.expect(self._at + turns * run_time, needs, places)
            elif self._ends and self._ends[0][0] <= horizon:
                at, freed = heappop(self._ends)
                self._at, self._freed = max(at, self._at), self._freed.plus(freed)
            else:
                break
        return count - max(left, 0)


def _in_turns(count: int, room: int, max_turns: int) -> tuple[int, int]:
    """How many places to use, and how many containers run in each, one after another."""
    places = min(room, ceil(count / max_turns))
    return places, min(max_turns, ceil(count / places))


class Pack(Policy):
    def __init__(
        self, settings: Settings, snapshot: Snapshot, nodes: Nodes, budget: Budget, history: History
    ) -> None:
        super().__init__(settings, snapshot, nodes, budget)
        self._history = history
        self._now, self._boot = snapshot.now, history.boot
        self._patience = settings.dispatch.patience
        # 1 with no Patience. The more there is, the less a wrong forecast matters.
        self._caution = self._boot / (self._boot + self._patience)
        self._run_times: dict[str | None, list[float]] = {}
        self._timelines: dict[Node, Timeline] = {}
        self._freeing: dict[Timeline, None] = {}  # those that free room while anyone may still wait
        self._has_forecast = False  # for every ready instance

    # 1. Pack, then choose the type

    def purchases(self, demands: list[Demand]) -> Iterator[Purchase]:
        """Fills one instance of each type, largest containers first, and takes the best value."""
        turns = {it: self._turns(it.cursor.group, it.first, self._boot) for it in demands}
        total = sum(it.count for it in demands)
        # If a limit may leave some without an instance, those must be the last in the queue.
        if all(self.budget.remaining(it.shape.types.eligible[-1]) >= total for it in demands):
            demands = sorted(demands, key=lambda it: (it.first.rank, -it.shape.worth))
        for position, first in enumerate(demands):
            while first.count:
                types = self.budget.for_sale(first.shape.types)
                offers = [self._offer(it, demands[position:], turns) for it in types]
                best = min(filter(None, offers), key=lambda offer: offer[0], default=None)
                if best is None:
                    break
                yield best[1]

    def _offer(
        self, instance_type: InstanceType, demands: Sequence[Demand], turns: dict[Demand, int]
    ) -> tuple[float, Purchase] | None:
        """What it would cost for each dollar's worth of work that it takes."""
        node, price, types = (
            self.new_node(instance_type),
            instance_type.price,
            demands[0].shape.types,
        )
        served, worth, spread, wanted = [], 0.0, 0.0, 0.0
        for demand in demands:
            shape, places = demand.shape, ceil(demand.count / turns[demand])
            wanted += places * shape.worth
            fits = places and instance_type.name in shape.types.names
            if fits and (places := min(places, node.holds(shape))):
                node.take(shape, places)
                served.append((demand, min(places * turns[demand], demand.count)))
                worth += places * shape.worth
                # Over several turns, long and short runs even out.
                each = self._spread(demand.cursor.group.kind) / sqrt(turns[demand])
                spread += places * shape.worth * each
        if not (
            served and served[0][0] is demands[0] and _is_affordable(instance_type, types, worth)
        ):
            return None
        if not worth:
            return price, Purchase(node, served, "it is the cheapest type that can be had")
        penalty = _size_penalty(instance_type, types, spread / worth)
        # When the limits allow only a few more instances, small ones would leave work waiting.
        shortage = max(wanted / (self.budget.remaining(instance_type) * price), 1)
        reason = (
            f"it is the best value for what waits, which fills {min(worth / price, 1):.0%} of it"
        )
        return round(price * penalty * shortage / worth, 9), Purchase(node, served, reason)

    def usable_types(self, group: Group) -> Sequence[InstanceType]:
        return group.shape.types.fitting

    def accepts(self, cursor: Cursor, node: Node) -> bool:
        """A long, small container must not keep an expensive instance up by itself."""
        group, instance_type = cursor.group, node.view.type
        waiting = self._worth_waiting[instance_type.name]
        if _is_affordable(instance_type, group.shape.types, waiting) or not self.offers(group):
            return True
        run_time = self._time_left(group.kind)
        extension = run_time - self._timeline(node).well_used_for()
        alone = group.shape.types.fitting[0].price * (self._boot + run_time)
        return instance_type.price * extension <= alone

    @cached_property
    def _worth_waiting(self) -> dict[str, float]:
        """By type, of the containers that fit it."""
        by_set: dict[TypeSet, float] = {}
        for group in self.snapshot.pending.groups.values():
            types = group.shape.types
            by_set[types] = by_set.get(types, 0) + len(group.members) * group.shape.worth
        return {
            name: sum(worth for types, worth in by_set.items() if name in types.names)
            for name in self.snapshot.capacities
        }

    # 2. Keep the n-th idle instance while it would be used often enough

    def keep_until(self, idle: Sequence[Node]) -> Sequence[float]:
        if not idle or self.snapshot.boot is None:
            return super().keep_until(idle)
        demand = _RecentDemand(self._history, self._now)
        for instance_type, dollars in self._spare_room(set(idle)).items():
            demand.serve(instance_type, dollars, is_paid_for=True)
        # Even with no demand, it stays for TimeoutIdle less a boot, or briefly if that is less.
        moment = min(STEP * self._boot, self.timeout_idle)
        at_least = max(max(self.timeout_idle - self._boot, moment) - self._patience, 0)
        moments = []
        for view in (node.view for node in idle):
            since = view.idle_since or 0.0
            until = since + at_least
            if self.budget.unavailable(view.type):  # it could not be replaced
                until = since + self.timeout_idle
            if demand.use_of(view.type, view.type.price) >= MIN_USE / self._caution:
                demand.serve(view.type, view.type.price)
                review = min(self._now + STEP * self._boot, since + MAX_IDLE * self.timeout_idle)
                until = max(until, review)
            moments.append(until)
        return moments

    def _spare_room(self, idle: set[Node]) -> dict[InstanceType, float]:
        """In dollars an hour, on the instances that stay in any case."""
        spare: dict[InstanceType, float] = defaultdict(float)
        for availability in (Availability.READY, Availability.COMING):
            for view in self.snapshot.fleet.having(availability):
                if (node := self.nodes[view.key]) not in idle:
                    spare[view.type] += view.type.price * node.capacity.free_part(view.empty)
        return spare

    # 3. Wait for room that is about to be freed

    def order(self, cursor: Cursor) -> tuple[Any, ...]:
        """Short work goes first for a while, since the room that it takes is soon free again."""
        head = cursor.head
        if self._now - head.since >= OVERTAKE * self._boot + self._patience:
            return head.rank, 0.0, head
        run_time = self._time_left(cursor.group.kind, quantile=0.5)
        return head.rank, min(run_time, self._boot + self._patience), head

    def batch_size(self, cursor: Cursor) -> int:
        """Containers that may wait until different times are handled apart."""
        count, head, members = super().batch_size(cursor), cursor.head, cursor.group.members
        if count == 1 or not self.offers(cursor.group):
            return count
        cut = max(head.since + STEP * self._boot, self._now - self._boot - self._patience)
        first, end = cursor.position, cursor.position + count
        return bisect_left(members, cut, first + 1, end, key=lambda it: it.since) - first

    def defer(self, cursor: Cursor, count: int) -> int:
        group, head, left = cursor.group, cursor.head, count
        if not self._may_wait(group, head):
            return 0
        ready = () if self._has_forecast else self.snapshot.fleet.having(Availability.READY)
        for view in islice(ready, MAX_FORECASTS):
            self._timeline(self.nodes[view.key])
        self._has_forecast = True
        usable = (it for it in self._freeing if it.node.view.type.name in group.shape.types.names)
        for timeline in sorted(usable, key=attrgetter("ready_in"))[:MAX_FORECASTS]:
            node, horizon = timeline.node, self._horizon(head, timeline.ready_in)
            if node.reserved:
                continue
            if timeline.frees_room_by(horizon) and self.accepts(cursor, node):
                left -= timeline.book(group.shape.needs, left, self._time_left(group.kind), horizon)
            if not left:
                break
        if left < count:
            limit = format_duration(round(self._boot + self._patience))
            cursor.wait.obstacle = Obstacle.ROOM_EXPECTED
            cursor.wait.reason = f"waiting up to {limit} for room that is about to be freed"
            self.review_at = self._now + STEP * self._boot
        return count - left

    def put(self, cursor: Cursor, node: Node, shape: Shape, count: int) -> int:
        """One place may serve several short containers, one after another."""
        timeline, kind = self._timeline(node), cursor.group.kind
        max_turns = self._turns(cursor.group, cursor.head, timeline.ready_in) if count > 1 else 1
        places, turns = _in_turns(count, node.holds(shape), max_turns)
        node.take(shape, places)
        ends_in = timeline.ready_in + turns * self._time_left(kind)
        self._expect(timeline, ends_in, shape.needs, places)
        timeline.loads.append((self._time_left(kind, quantile=0.5), places * shape.worth))
        if turns > 1:
            self.review_at = self._now + STEP * self._boot
        return min(count, places * turns)

    def _may_wait(self, group: Group, pending: Pending) -> bool:
        shape = group.shape  # forecasts are of amounts, and know nothing of ports or stops
        simple = shape.needs.millicores and not (
            shape.ports or shape.avoid_stopping or shape.supervisor
        )
        in_time = self._now < pending.since + self._boot + self._patience
        return bool(simple and in_time and self.offers(group))

    def _horizon(self, pending: Pending, ready_in: float) -> float:
        """Within how many seconds room must be freed, on a node that is ready in so many."""
        allowed = pending.since + self._boot + self._patience - self._now
        forecast = max(min(allowed, self._boot) - ready_in, 0)
        return allowed - (1 - HORIZON) * forecast * self._caution

    def _turns(self, group: Group, pending: Pending, ready_in: float) -> int:
        """How many of the group can start in one place, before their time to wait is up."""
        if not self._may_wait(group, pending):
            return 1
        seconds = max(self._horizon(pending, ready_in) - ready_in, 0)
        return 1 + int(seconds / self._time_left(group.kind))

    def _timeline(self, node: Node) -> Timeline:
        if node not in self._timelines:
            timeline = self._timelines[node] = Timeline(node, self._ready_in(node.view))
            for tenant in node.view.tenants:
                if tenant.shape.service:  # it will not end, or takes as long to stop as it likes
                    timeline.loads.append((inf if tenant.lasts else 0.0, tenant.shape.worth))
                    continue
                ends_in = self._time_left(tenant.kind, tenant.since)
                self._expect(timeline, ends_in, tenant.shape.needs)
                usual = self._time_left(tenant.kind, tenant.since, quantile=0.5)
                timeline.loads.append((usual, tenant.shape.worth))
        return self._timelines[node]

    def _expect(self, timeline: Timeline, seconds: float, needs: Resources, count: int = 1) -> None:
        timeline.expect(seconds, needs, count)
        if seconds <= self._boot + self._patience:
            self._freeing[timeline] = None

    def _ready_in(self, view: InstanceView) -> float:
        if view.availability is Availability.READY:
            return 0.0
        elapsed = 0.0 if view.ordered_at is None else self._now - view.ordered_at
        return max(self._boot - elapsed, 0.0)

    # Run times

    def _samples(self, kind: str | None) -> list[float]:
        if kind not in self._run_times:
            factor = 1 if self._history.knows(kind) else NEW_LENGTH
            samples = self._history.run_times(kind) or [self._boot]
            self._run_times[kind] = [factor * seconds for seconds in samples]
        return self._run_times[kind]

    def _time_left(
        self, kind: str | None, since: float | None = None, quantile: float = 0
    ) -> float:
        """Going by the runs that lasted longer. If none did, it is taken to be half done."""
        samples, elapsed = self._samples(kind), 0.0 if since is None else self._now - since
        quantile = quantile or 0.5 + (QUANTILE - 0.5) * self._caution
        first = bisect_right(samples, elapsed)
        if first == len(samples):
            return max(elapsed, INSTANT)
        return samples[first + int((len(samples) - first) * quantile)] - elapsed

    def _spread(self, kind: str | None) -> float:
        """The standard deviation of its run times, as a part of what an instance is billed."""
        samples = self._samples(kind)
        if len(samples) < 3 or not self._history.knows(kind):
            return NEW_SPREAD
        mean = fmean(samples)
        return sqrt(fmean([(it - mean) ** 2 for it in samples])) / (mean + self._boot)


class _RecentDemand:
    """How far demand rose within each recent boot, less what the instances so far would serve."""

    def __init__(self, history: History, now: float) -> None:
        windows = [window for window in history.windows if any(window.rise.values())]
        ages = ((now - window.start) / history.boot for window in windows)
        self._weights = [exp(-age / MEMORY) / MEMORY for age in ages]
        self._rises = [dict(window.rise) for window in windows]

    def use_of(self, instance_type: InstanceType, dollars: float) -> float:
        """The share of that much room that would have been used, averaged over the boots."""
        used = (
            min(sum(self._served_by(instance_type, it).values()), dollars) for it in self._rises
        )
        return sum(map(mul, self._weights, used)) / (dollars or 1)

    def serve(self, instance_type: InstanceType, dollars: float, is_paid_for: bool = False) -> None:
        for rise in self._rises:
            left = dollars
            for types, amount in self._served_by(instance_type, rise, is_paid_for).items():
                rise[types] -= min(left, amount)
                left -= min(left, amount)

    @staticmethod
    def _served_by(
        instance_type: InstanceType, rise: dict[TypeSet, float], is_paid_for: bool = False
    ) -> dict[TypeSet, float]:
        return {
            types: amount
            for types, amount in rise.items()
            if amount > 0 and instance_type.name in types.names
            if is_paid_for or _is_affordable(instance_type, types, amount)
        }


def _size_penalty(instance_type: InstanceType, types: TypeSet, spread: float) -> float:
    cheapest = types.fitting[0].price
    return 1 + SIZE_PENALTY * spread * log2(instance_type.price / cheapest) if cheapest else 1


def _is_affordable(instance_type: InstanceType, types: TypeSet, worth: float) -> bool:
    """For work of that worth, whose containers fit those types."""
    return instance_type.price <= types.max_price or worth >= MIN_FILL * instance_type.price

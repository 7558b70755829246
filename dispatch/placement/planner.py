"""One scheduling cycle: a snapshot in, actions and reasons out.

It goes down the pending queue by fair share, priority and the policy's order. Each container takes
room on a ready instance, or else room that is on its way. Instances are then bought for the rest
together. A container that a limit blocks gets a reservation, and what is left idle is retired.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, starmap
from math import inf

from dispatch.config.settings import Settings
from dispatch.model.budget import Account
from dispatch.model.resources import InstanceType
from dispatch.model.text import counted
from dispatch.placement.budget import Budget
from dispatch.placement.capacity import Shape, TypeSet
from dispatch.placement.fair_share import Turns
from dispatch.placement.fleet import Availability, InstanceView
from dispatch.placement.history import History
from dispatch.placement.pack import Pack
from dispatch.placement.policy import Cursor, Demand, Node, Nodes, Policy
from dispatch.placement.replicas import spread
from dispatch.placement.snapshot import Buy, Obstacle, Plan, Retire, Snapshot, Start, Wait
from dispatch.placement.supervisors import SupervisorShare

TOO_MANY_CONTAINERS = "as many containers are running as the controller and the quota allow"
TOO_MANY_SUPERVISORS = "as many workflow runners are running as SupervisorFraction allows"
# An order uses up budget, which can change the next cycle's choices so that it looks unneeded.
# Were it cancelled at once, the cycle after that would place it again, and so on without a pause.
MIN_ORDER_AGE = 1.0
# Containers that are bought for together. More would pack no better, and would make a cycle go
# through a long queue before it found that the limits allow no more instances.
ENOUGH_TO_PACK = 2000


def plan(settings: Settings, snapshot: Snapshot, history: History) -> Plan:
    history.boot = snapshot.boot or history.boot
    nodes, budget = Nodes(snapshot), Budget(settings, snapshot)
    if settings.dispatch.policy == "pack":
        return _Cycle(Pack(settings, snapshot, nodes, budget, history)).run()
    return _Cycle(Policy(settings, snapshot, nodes, budget)).run()


class _EnoughStarts(Exception):
    """The cycle has started as many containers as the snapshot allows."""


class _Cycle:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._snapshot, self._nodes, self._budget = policy.snapshot, policy.nodes, policy.budget
        self._fleet = self._snapshot.fleet
        self._plan = Plan()
        self._admitted = self._snapshot.admission.containers
        self._supervisors = SupervisorShare(self._snapshot, self._budget)
        self._demands: list[Demand] = []  # that have not been bought for yet
        self._unbought = 0  # the containers in those
        self._planned: list[Node] = []  # bought in this cycle, and not full
        self._with_room: dict[tuple[Availability, Shape], list[Node]] = {}  # as the cycle began
        self._blocked: dict[Cursor, None] = {}
        self._reservations: dict[TypeSet, tuple[Demand, InstanceType | None]] = {}

    def run(self) -> Plan:
        groups, reason = self._snapshot.pending.groups.values(), self._snapshot.no_starting
        self._plan.waits = {group: Wait(reason=reason) for group in groups}
        with suppress(_EnoughStarts):
            if not reason:
                self._serve_in_order(starmap(Cursor, self._plan.waits.items()))
                self._buy()
            if not self._snapshot.no_retiring:
                self._retire_unused()
        self._plan.review_at = min(self._plan.review_at, self._policy.review_at)
        return self._plan

    # Placing

    def _serve_in_order(self, cursors: Iterable[Cursor]) -> None:
        turns = Turns(filter(self._is_within_budget, cursors), self._policy)
        while turns:
            cursor, max_count = turns.take()
            served = 0 if cursor in self._blocked else self._serve(cursor, max_count)
            self._admitted -= served
            cursor.position += served
            again = cursor not in self._blocked and cursor.position < len(cursor.group.members)
            turns.finish(cursor, served, again=again)

    def _is_within_budget(self, cursor: Cursor) -> bool:
        spent, account = self._snapshot.over_budget, cursor.group.account
        if reason := spent.get(Account(account.team)) or spent.get(account):
            self._block(cursor, Obstacle.BUDGET, reason)
        return not reason

    def _serve(self, cursor: Cursor, max_count: int) -> int:
        """Finds room for the head of a group, or blocks the group. Returns for how many."""
        head = cursor.head
        if self._admitted <= 0:
            self._block(cursor, Obstacle.CONCURRENCY, TOO_MANY_CONTAINERS)
        elif head.shape.supervisor and not self._supervisors.left:
            self._block(cursor, Obstacle.CONCURRENCY, TOO_MANY_SUPERVISORS)
        elif head.shape.service:
            return self._serve_replicas(cursor)
        elif node := self._next_node(cursor, Availability.READY):
            if len(self._plan.actions) >= self._snapshot.max_starts:
                raise _EnoughStarts
            self._plan.actions.append(Start(head.uuid, node.view.key))
            self._supervisors.add(node, head.shape)
            return self._policy.put(cursor, node, head.shape, 1)
        else:
            batch = 1 if head.shape.supervisor else self._policy.batch_size(cursor)
            return self._serve_later(cursor, min(batch, max_count, self._admitted))
        return 0

    def _serve_later(self, cursor: Cursor, count: int) -> int:
        shape, left = cursor.group.shape, count - self._policy.defer(cursor, count)
        while left and (
            node := self._next_node(cursor, Availability.COMING) or self._next_planned(cursor)
        ):
            taken = self._policy.put(cursor, node, shape, left)
            self._expect(cursor, node, taken)
            left -= taken
        if not left:
            return count
        demand = Demand(cursor, cursor.head, left)
        self._demands.append(demand)
        self._unbought += left
        # A blocked container must get its reservation before those behind it are served, and a
        # supervisor's instance must be known before the next supervisor is placed.
        is_urgent = shape.supervisor or not self._policy.offers(cursor.group)
        if is_urgent or self._unbought >= ENOUGH_TO_PACK:
            self._buy()
            return count - demand.count
        return count

    def _serve_replicas(self, cursor: Cursor) -> int:
        """The policy is not asked, since its forecasts are of containers that end."""
        self._buy()  # for those ahead of them
        group, shape, policy = cursor.group, cursor.head.shape, self._policy
        names = {it.name for it in policy.usable_types(group)}
        nodes = [
            self._nodes[view.key]
            for availability in (Availability.READY, Availability.COMING)
            for view in self._fleet.with_room(availability, names, shape.needs)
        ]
        nodes += (node for node in self._planned if node.view.type.name in names)
        hosts = self._fleet.hosts.get(shape.service, {}).values()
        places = spread(
            shape,
            hosts,
            nodes,
            lambda: next(map(policy.new_node, policy.offers(group)), None),
            compact=shape.compact,
        )
        replicas = group.members[cursor.position :][: self._admitted]
        for served, replica in enumerate(replicas):
            if len(self._plan.actions) >= self._snapshot.max_starts:
                raise _EnoughStarts
            if not (place := next(places, None)):
                self._refuse(Demand(cursor, replica, len(replicas) - served))
                return served
            node, is_new = place
            if is_new:
                self._planned.append(node)
                reason = f"for replica {replica.uuid}: it is the cheapest type that can be had"
                self._order(node.view.type, reason)
            if node.view.availability is Availability.READY:
                self._plan.actions.append(Start(replica.uuid, node.view.key))
            else:
                self._expect(cursor, node, 1)
        return len(replicas)

    def _next_node(self, cursor: Cursor, availability: Availability) -> Node | None:
        """The fullest instance that has room, so that the emptiest ones can be retired."""
        shape = cursor.head.shape if availability is Availability.READY else cursor.group.shape
        if availability not in cursor.candidates:
            if (availability, shape) not in self._with_room:
                names = {it.name for it in self._policy.usable_types(cursor.group)}
                views = self._fleet.with_room(availability, names, shape.needs)
                views.sort(key=filling_order, reverse=True)
                self._with_room[availability, shape] = [self._nodes[view.key] for view in views]
            cursor.candidates[availability] = self._with_room[availability, shape].copy()
        nodes = cursor.candidates[availability]
        while nodes and not self._suits(cursor, nodes[-1], shape):
            nodes.pop()
        return nodes[-1] if nodes else None

    def _next_planned(self, cursor: Cursor) -> Node | None:
        group = cursor.group
        usable = (it for it in self._planned if it.view.type in self._policy.usable_types(group))
        return next((node for node in usable if self._suits(cursor, node, group.shape)), None)

    def _suits(self, cursor: Cursor, node: Node, shape: Shape) -> bool:
        if node.capacity.free.millicores < shape.needs.millicores:  # the usual case, told quickly
            return False
        fits = node.holds(shape) and self._supervisors.allows(node, shape)
        return bool(fits) and self._policy.accepts(cursor, node)

    def _expect(self, cursor: Cursor, node: Node, count: int) -> None:
        cursor.wait.expected += count
        cursor.wait.expected_on = cursor.wait.expected_on or node.view.type.name
        self._supervisors.add(node, cursor.group.shape)

    # Buying

    def _buy(self) -> None:
        demands, self._demands, self._unbought = self._demands, [], 0
        wanting = []
        for demand in demands:
            if demand.shape.supervisor and not self._may_add_supervisor(demand):
                self._block(demand.cursor, Obstacle.CONCURRENCY, TOO_MANY_SUPERVISORS)
            else:
                wanting.append(demand)
        for node, served, why in self._policy.purchases(wanting):
            if node.capacity.free.millicores:
                self._planned.append(node)
            for demand, count in served:
                demand.count -= count
                self._expect(demand.cursor, node, count)
            containers = counted(sum(count for _, count in served), "container")
            self._order(
                node.view.type, f"for {containers}, such as {served[0][0].first.uuid}: {why}"
            )
        for demand in wanting:
            if demand.count:
                self._refuse(demand)

    def _order(self, instance_type: InstanceType, reason: str) -> None:
        self._budget.spend(instance_type)
        self._plan.actions.append(Buy(instance_type, reason))

    def _may_add_supervisor(self, demand: Demand) -> bool:
        cheapest = self._policy.new_node(demand.shape.types.fitting[0])
        return self._supervisors.allows(cheapest, demand.shape)

    def _refuse(self, demand: Demand) -> None:
        """Says why nothing can be bought, and keeps those behind it from starving it."""
        shape, budget, capacities = demand.shape, self._budget, self._snapshot.capacities
        types = [it for it in shape.types.eligible if capacities[it.name].holds(shape)]
        wanted = next((it for it in types if not budget.unavailable(it)), None)
        if wanted:
            obstacle, why = Obstacle.QUOTA, budget.explain(wanted)
        elif types:
            obstacle, why = Obstacle.CANNOT_BUY, budget.unavailable(types[0])
        else:
            obstacle, why = (
                Obstacle.CANNOT_BUY,
                "the daemons in force leave too little on a new one",
            )
        closed = [f"{count} {how}" for how, count in self._fleet.closed.items() if how and count]
        aside = f" ({', '.join(closed)})" if closed else ""
        self._block(demand.cursor, obstacle, f"{self._lack(shape)}{aside}, and {why}")
        if shape.types not in self._reservations:
            self._reservations[shape.types] = demand, wanted
            self._reserve(demand, wanted)

    def _lack(self, shape: Shape) -> str:
        if shape.ports:
            for view in self._fleet.with_room(Availability.READY, shape.types.names, shape.needs):
                if taken := shape.ports & self._nodes[view.key].capacity.taken_ports:
                    return f"no instance has room with port {min(taken)} free"
        return "no instance has room"

    def _block(self, cursor: Cursor, obstacle: Obstacle, reason: str) -> None:
        cursor.wait.obstacle, cursor.wait.reason = obstacle, reason
        self._blocked[cursor] = None

    # Reserving

    def _reserve(self, demand: Demand, wanted: InstanceType | None) -> None:
        """For the first blocked container of its set of types. Nothing is preempted for it.

        `wanted` is the type that retiring other instances would let us buy, if there is one.
        """
        if wanted and self._replace(demand, wanted, self._spare_instances()):
            return
        names = {it.name for it in self._policy.usable_types(demand.cursor.group)}

        def could_hold_it(view: InstanceView) -> bool:
            return not self._nodes[view.key].reserved and view.could_hold(demand.shape)

        pinned = Counter(view.type for view in self._fleet.pinned.values())  # never given up
        if view := self._fleet.nearest(names, demand.shape, could_hold_it):
            self._nodes[view.key].reserved = True
            # It may yet get a new instance sooner, as those of other types fall idle.
            rivals = {
                it: n if it.name in names else pinned[it] for it, n in self._fleet.types.items()
            }
            if wanted and self._budget.is_within_reach(wanted, beside=rivals):
                self._budget.keep(wanted, [], demand.first.uuid)
        elif wanted and self._budget.is_within_reach(wanted, beside=pinned):
            busy = chain(*map(self._fleet.having, (Availability.READY, Availability.COMING)))
            staying = self._fleet.supervising.keys() | self._fleet.pinned
            others = (it for it in busy if it.key not in staying)
            # An unsent order comes last. The last cycle found budget for it beside the same
            # victims, so the next would only place it again.
            emptiest = sorted(others, key=lambda it: (it.unsent, len(it.tenants), it.key))
            self._replace(demand, wanted, chain(self._fleet.leaving.values(), emptiest))

    def _replace(
        self, demand: Demand, wanted: InstanceType, candidates: Iterable[InstanceView]
    ) -> bool:
        """Lets the first of these instances go, if that makes room in the budget for `wanted`."""
        free = (view for view in candidates if not self._nodes[view.key].reserved)
        victims = self._budget.victims(wanted, free)
        if victims is None:
            return False
        self._budget.keep(wanted, victims, demand.first.uuid)
        for node in (self._nodes[view.key] for view in victims):
            node.reserved = True
            if node.view.idle_since is not None and not node.used:
                reason = f"it makes way for a {wanted.name}, which {demand.first.uuid} needs"
                self._retire(node.view, reason)
        return True

    def _spare_instances(self) -> Iterable[InstanceView]:
        return chain(self._fleet.leaving.values(), (node.view for node in self._unused()))

    # Retiring

    def _retire_unused(self) -> None:
        # A reservation is for one container. For the rest of its group, only spare instances go.
        for demand, wanted in self._reservations.values():
            for _ in range(demand.count - 1 if wanted else 0):
                if not (wanted and self._replace(demand, wanted, self._spare_instances())):
                    break
        self._keep_warm()
        idle = []
        for node in self._unused():
            if node.view.unsent:
                self._retire(node.view, "it is no longer needed")
            else:
                idle.append(node)
        idle.sort(key=lambda node: filling_order(node.view))
        for node, until in zip(idle, self._policy.keep_until(idle), strict=True):
            self._retire(node.view, "it is idle", not_before=max(until, node.view.kept_until))

    def _retire(self, view: InstanceView, reason: str, not_before: float = -inf) -> None:
        if view.unsent and view.idle_since is not None:
            not_before = view.idle_since + MIN_ORDER_AGE
        if not_before <= self._snapshot.now:
            self._plan.actions.append(Retire(view.key, reason))
        else:
            self._plan.review_at = min(self._plan.review_at, not_before)

    def _keep_warm(self) -> None:
        """Keeps and buys WarmInstances, with what is left once the containers have been served."""
        settings, fleet = self._policy.settings, self._fleet
        for name, count in settings.dispatch.warm_instances.items():
            views = chain(fleet.idle.values(), fleet.having(Availability.COMING))
            keys = dict.fromkeys(it.key for it in views if it.type.name == name and not it.tenants)
            empty = [it for key in keys if not ((it := self._nodes[key]).used or it.reserved)]
            for node in sorted(empty, key=lambda it: filling_order(it.view))[:count]:
                node.reserved = True
            wanted, lacking = settings.instance_types[name], count - len(empty)
            while lacking > 0 and self._budget.allows(wanted) and not self._plan.at_quota:
                self._order(wanted, "to be kept ready, as WarmInstances asks")
                lacking -= 1

    def _unused(self) -> Iterable[Node]:
        nodes = (self._nodes[key] for key in self._fleet.idle)
        return (node for node in nodes if not (node.used or node.reserved))


def filling_order(view: InstanceView) -> tuple[bool, int, float, int]:
    return view.unsent, -len(view.tenants), view.type.price, view.key

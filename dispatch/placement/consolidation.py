"""Whether the replicas on an instance would fit elsewhere for clearly less."""

from collections import Counter
from functools import partial
from itertools import islice

from dispatch.config.settings import Settings
from dispatch.placement.budget import Budget
from dispatch.placement.capacity import Shape
from dispatch.placement.fleet import Availability, InstanceView
from dispatch.placement.policy import Node, Nodes, Policy
from dispatch.placement.replicas import is_clearly_less, spread
from dispatch.placement.snapshot import Snapshot


def has_only_replicas(view: InstanceView) -> bool:
    return view.availability is Availability.READY and all(it.lasts for it in view.tenants)


def cheaper_price(settings: Settings, snapshot: Snapshot, source: InstanceView) -> float | None:
    """What would be paid in place of this instance, if that is clearly less than its price.

    It places the replicas as the planner would. An instance that has no replica yet counts in
    full, since they would keep it after its other work had gone.
    """
    fleet, nodes, budget = snapshot.fleet, Nodes(snapshot), Budget(settings, snapshot)
    policy = Policy(settings, snapshot, nodes, budget)
    others = [nodes[it.key] for it in fleet.having(Availability.READY) if it is not source]
    added: dict[Node, None] = {}

    def new_node(shape: Shape) -> Node | None:
        types = (it for it in shape.types.eligible if budget.allows(it))
        return next((node for node in map(policy.new_node, types) if node.holds(shape)), None)

    for shape, count in Counter(it.shape for it in source.tenants).items():
        hosts = [it for it in fleet.hosts[shape.service].values() if it is not source]
        usable = shape.types.fitting if settings.dispatch.policy == "pack" else shape.types.eligible
        candidates = [node for node in others if node.view.type in usable]
        places = spread(shape, hosts, candidates, partial(new_node, shape), compact=True)
        homes = []
        for node, is_new in islice(places, count):
            homes.append(node.view)
            if is_new:
                budget.spend(node.view.type)
                others.append(node)
            if node.view.key not in fleet.pinned:
                added[node] = None
        spread_over = len({*map(id, hosts + homes)})
        if len(homes) < count or spread_over < min(len(hosts) + 1, 2):
            return None
    price = sum(node.view.type.price for node in added)
    return price if is_clearly_less(price, source.type.price) else None

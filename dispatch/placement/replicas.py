"""Where a service's replicas go. A replica never ends, so it keeps its instance for good."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from heapq import heapify, heappop, heappush
from typing import Any

from dispatch.placement.capacity import Shape
from dispatch.placement.fleet import Availability, InstanceView
from dispatch.placement.policy import Node

# A price is clearly less than another if it is at most this part of it.
CLEARLY_LESS = 0.75


def is_clearly_less(price: float, other: float) -> bool:
    return price < other and price <= CLEARLY_LESS * other


def spread(
    shape: Shape,
    hosts: Iterable[InstanceView],
    nodes: Iterable[Node],
    new_node: Callable[[], Node | None],
    *,
    compact: bool,
) -> Iterator[tuple[Node, bool]]:
    """Takes room for one replica after another. Yields where, and whether that must be bought.

    `hosts` are the instances that have such replicas already, and `new_node` is what can be
    bought just now. It is bought sooner than leave all the replicas on one instance, or keep a
    large instance for one replica's sake.
    """
    counts = Counter[int]()  # by id, since a planned instance has no key
    for view in hosts:
        if view.availability in (Availability.READY, Availability.COMING):
            counts[id(view)] = sum(
                it.lasts and it.shape.service == shape.service for it in view.tenants
            )
    offer = new_node()
    price = (offer.view.type if offer else shape.types.fitting[0]).price

    def ranked(node: Node) -> tuple[Any, ...]:
        view = node.view
        is_the_only_host = len(counts) == 1 and id(view) in counts
        is_too_large = is_clearly_less(price, view.type.price) and not _is_needed(view, compact)
        is_late = view.availability is not Availability.READY
        order = counts[id(view)], -len(view.tenants), view.unsent, view.type.price, view.key
        return is_the_only_host, is_too_large, is_late, order, serials[node], node

    serials = {node: serial for serial, node in enumerate(nodes) if node.holds(shape)}
    heap = sorted(map(ranked, serials))
    while True:
        bought = new_node() if not heap or any(heap[0][:2]) else None
        if not (bought or heap):
            return
        node = bought or heappop(heap)[-1]
        node.take(shape, 1)
        serials.setdefault(node, -len(serials))
        counts[id(node.view)] += 1
        if node.holds(shape):
            heappush(heap, ranked(node))
        if counts[id(node.view)] == 1 and len(counts) == 2:  # the first is no longer the only host
            heap = [ranked(it[-1]) for it in heap]
            heapify(heap)
        yield node, bool(bought)


def _is_needed(view: InstanceView, compact: bool) -> bool:
    """Whether batch work pays for the instance now, or a replica there needs one of its price."""
    if not compact and any(not it.shape.service for it in view.tenants):
        return True
    types = (it.shape.types.fitting for it in view.tenants if it.lasts)
    return any(not is_clearly_less(each[0].price, view.type.price) for each in types if each)

"""SupervisorFraction. A supervisor runs until its children have, so it must leave them room."""

from dispatch.model.resources import InstanceType, Resources
from dispatch.placement.budget import Budget
from dispatch.placement.capacity import Shape
from dispatch.placement.fleet import InstanceView
from dispatch.placement.policy import Node
from dispatch.placement.snapshot import Snapshot


class SupervisorShare:
    """For one cycle. The instances that run supervisors may take a fraction of each limit."""

    def __init__(self, snapshot: Snapshot, budget: Budget) -> None:
        self.left = max(snapshot.admission.supervisors, 0)
        self._admission = snapshot.admission
        self._limits = budget.limits
        self._hosts: dict[object, tuple[InstanceType, Resources]] = {}
        for view in snapshot.fleet.supervising.values():
            for tenant in view.tenants:
                self._count(view, tenant.shape)

    def allows(self, node: Node, shape: Shape) -> bool:
        if not (shape.supervisor and self._hosts):
            return True
        hosts = self._hosts | {id(node.view): self._with(node.view, shape)}
        types, fraction = [it for it, _ in hosts.values()], self._admission.supervisor_fraction
        if len(types) <= fraction * self._admission.instances and all(
            sum(map(limit.cost, types)) <= fraction * limit.cap for limit in self._limits
        ):
            return True
        # Even one instance is more than their share, so they get that fraction of its room.
        _, taken = hosts[id(node.view)]
        pairs = zip(taken, node.view.empty.free, strict=True)
        return len(hosts) == 1 and all(used <= fraction * whole for used, whole in pairs)

    def add(self, node: Node, shape: Shape) -> None:
        self.left -= shape.supervisor
        self._count(node.view, shape)

    def _count(self, view: InstanceView, shape: Shape) -> None:
        if shape.supervisor:
            self._hosts[id(view)] = self._with(view, shape)

    def _with(self, view: InstanceView, shape: Shape) -> tuple[InstanceType, Resources]:
        _, taken = self._hosts.get(id(view), (view.type, Resources()))
        return view.type, taken.plus(shape.needs)

"""A pending queue and some instances, laid out for one scheduling cycle."""

from dispatch.model.resources import Request
from dispatch.placement.capacity import new_capacities
from dispatch.placement.chooser import Chooser
from dispatch.placement.fleet import Availability, Fleet, InstanceView, Tenant
from dispatch.placement.history import History
from dispatch.placement.pending import Pending, PendingQueue
from dispatch.placement.planner import plan
from dispatch.placement.snapshot import Admission, Buy, Retire, Snapshot, Start
from tests.support.settings import make_settings


class Table:
    def __init__(self, policy, types):
        self.policy, self.pending, self.fleet = policy, PendingQueue(), Fleet()
        self.configure(types)

    def configure(self, types, Daemons=None, **cloud_vms):
        dispatch = {"Policy": self.policy, "Daemons": Daemons}
        containers = {"CloudVMs": cloud_vms}
        self.use(make_settings(InstanceTypes=types, Containers=containers, Dispatch=dispatch))

    def use(self, settings):
        self.settings, self.chooser = settings, Chooser(settings)
        self.capacities = new_capacities(settings, settings.daemons)

    def wait(self, uuid, vcpus=1, priority=1, **request):
        shape = self.chooser.choose(Request(vcpus * 1000, **request))
        self.pending.put(Pending(-priority, len(self.pending), uuid, 0, shape, ""))

    def instance(self, name="medium", availability=Availability.READY, busy=0):
        """`busy`: how many containers of one vCPU it has."""
        key, empty, shape = (
            len(self.fleet.views),
            self.capacities[name],
            self.chooser.choose(Request(1000)),
        )
        view = InstanceView(
            key,
            self.settings.instance_types[name],
            availability,
            empty,
            empty.after(shape, busy),
            tenants=(Tenant(shape, "", -1000),) * busy,
            idle_since=0.0 if availability is Availability.READY and not busy else None,
        )
        self.fleet.put(view)
        return key

    def decide(self, **admission):
        """Returns the instance on which each container starts."""
        snapshot = Snapshot(
            0, self.pending, self.fleet, self.capacities, admission=Admission(**admission)
        )
        self.plan = plan(self.settings, snapshot, History())
        actions = self.plan.actions
        self.bought = [it.type.name for it in actions if isinstance(it, Buy)]
        self.retired = [it.instance for it in actions if isinstance(it, Retire)]
        return {it.uuid: it.instance for it in actions if isinstance(it, Start)}

    def reason(self, uuid):
        group, position = self.pending.find(uuid)
        return self.plan.waits[group].explain(position)

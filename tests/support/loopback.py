"""The loopback cloud from outside: what a test sees of it, and the faults that it can stage."""

from contextlib import contextmanager
from pathlib import Path

from dispatch.cloud.loopback.client import Machines
from dispatch.cloud.loopback.processes import ProcessTable, marks
from tests.support.waiting import until


class Loopback(Machines):
    """`with Loopback(state_directory) as cloud:` destroys every VM at the end.

    Calls block, and the VMs are in another process, so they are safe on an event loop too.
    `list()` gives records, with `id`, `address`, `port`, `tags` and `root` (the VM's directory).
    """

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.destroy_all()

    def ids(self):
        return [vm.id for vm in self.list()]

    def crash(self, vm_id):
        """As a spot reclaim does: no warning, and gone from listings on return."""
        self.destroy(vm_id, abruptly=True)
        until(lambda: vm_id not in self.ids())

    def cut(self, vm_id):
        """Drops its connections. New ones work."""
        with self.unreachable(vm_id):
            pass

    @contextmanager
    def unreachable(self, vm_id):
        self.set_reachable(vm_id, False)
        try:
            yield
        finally:
            if any(vm.id == vm_id and not vm.destroyed for vm in self.list()):
                self.set_reachable(vm_id, True)

    def destroy_all(self):
        def none_left():
            return not [self.destroy(vm_id) for vm_id in self.ids()]

        until(none_left)


def processes(*vms):
    """The pids of these VMs' live processes. Records of VMs that have gone will do."""
    table = ProcessTable()
    return sorted(found.pid for vm in vms for found in table.find(marks(vm.id, vm.address)))


def path_on(vm, path):
    """Where one of the VM's private paths, such as the runner's directory, really is."""
    return Path(f"{vm.root}{path}")

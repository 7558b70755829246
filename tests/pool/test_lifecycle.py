"""The state machine by itself: events in, commands out, with no loop and no clock."""

from structlog.testing import capture_logs

from dispatch.model.cloud import CloudError, NoCapacity, Order, Vm
from dispatch.model.host import HostRefused, HostUnreachable, Report
from dispatch.placement.capacity import full_capacity
from dispatch.placement.fleet import Availability
from dispatch.pool import events as ev
from dispatch.pool import lifecycle
from dispatch.pool.due import Environment
from dispatch.pool.instance import Conditions, Instance, State
from dispatch.pool.offerings import Offerings
from dispatch.pool.rollout import Rollout
from dispatch.pool.stats import Stats
from tests.support.settings import make_settings
from tests.support.world import MENU

SETTINGS = make_settings(InstanceTypes=MENU, Containers={"CloudVMs": {"TimeoutProbe": "100s"}})
SMALL = SETTINGS.instance_types["small"]
ORDER, VM = Order("token", SMALL, {}, "", ""), Vm("vm-1", "small", {}, "127.0.0.2")
BOOT_PROBE, PROBE = ev.Probe(boot=True), ev.Probe(boot=False)


class Machine:
    def __init__(self):
        self.instance = Instance(
            0, SMALL, State.REQUESTED, full_capacity(SMALL, SETTINGS), "", 0, 0
        )
        offerings = Offerings(SETTINGS.instance_types, lambda it: "")
        self.environment = Environment(
            SETTINGS.containers.cloud_vms, 30, 0, Rollout([]), offerings, Stats()
        )
        assert self.take(ev.Requested(ORDER, "for a test")) == [ev.Create(ORDER)]
        self.take(ev.OrderSent())

    def take(self, event, at=0):
        """Returns the requests that it makes."""
        conditions = Conditions(at, False, False, 0, listing_lag=60)
        commands = lifecycle.handle(self.instance, event, conditions, self.environment)
        return [command for command in commands if isinstance(command, ev.Request)]

    def answer(self, request, outcome=None, at=0):
        error, result = (outcome, None) if isinstance(outcome, Exception) else (None, outcome)
        return self.take(ev.Done(request, at, error, result), at)


def ready():
    machine = Machine()
    assert machine.answer(ev.Create(ORDER), VM) == [BOOT_PROBE]
    assert machine.answer(BOOT_PROBE) == [PROBE]
    machine.answer(PROBE, Report(boot_id="first"))
    assert machine.instance.state is State.READY
    return machine


def test_an_unanswered_create_is_sent_again_once_the_listings_have_had_time_to_show_it():
    machine = Machine()

    assert machine.answer(ev.Create(ORDER), CloudError("timed out")) == []
    assert machine.take(ev.Tick(), at=60) == []
    assert machine.take(ev.Tick(), at=65) == [ev.Create(ORDER)]


def test_why_a_vm_was_bought_is_logged_though_the_reply_to_its_create_was_lost():
    machine = Machine()
    machine.answer(ev.Create(ORDER), CloudError("timed out"))

    with capture_logs() as logs:
        machine.take(ev.Listed(VM))
        machine.take(ev.Listed(VM))

    assert [(it["event"], it["Reason"]) for it in logs] == [("created instance", "for a test")]


def test_a_refused_create_leaves_nothing():
    machine = Machine()

    assert machine.answer(ev.Create(ORDER), NoCapacity("sold out")) == []
    assert machine.instance.state is State.GONE


def test_an_answer_cancels_a_shutdown_for_silence_until_the_cloud_has_accepted_the_destroy():
    machine = ready()
    machine.answer(PROBE, HostUnreachable("no route"))
    assert not machine.take(ev.Tick(), at=100), "it must be asked once more"
    _, destroy = machine.answer(PROBE, HostUnreachable("no route"), at=100)

    machine.answer(PROBE, Report(boot_id="first"), at=101)
    assert machine.instance.state is State.READY

    machine.answer(destroy, at=102)
    assert machine.instance.state is State.DESTROYING


def test_a_vm_that_has_rebooted_takes_no_work_until_its_boot_probe_passes_again():
    machine = ready()

    assert machine.answer(PROBE, Report(boot_id="second")) == [BOOT_PROBE]
    (retry,) = machine.answer(BOOT_PROBE, HostRefused("no scratch disk"))
    assert retry.boot and not machine.instance.may_start

    machine.answer(retry)
    assert machine.instance.may_start


def test_a_rebooted_vm_counts_as_room_on_its_way_while_it_answers_and_may_yet_boot():
    def availability(at):
        return machine.instance.view(Conditions(at, False, False, 0, 60), cloud_vms).availability

    machine, cloud_vms = ready(), SETTINGS.containers.cloud_vms
    machine.answer(PROBE, Report(boot_id="second"), at=1000)

    (retry,) = machine.answer(BOOT_PROBE, HostRefused("still setting up"), at=1001)
    assert availability(1001) is Availability.COMING
    assert availability(1001 + cloud_vms.timeout_booting) is Availability.CLOSED

    machine.answer(retry, HostUnreachable("no route"), at=1002)
    assert availability(1002) is Availability.CLOSED

"""A World whose controller is Arvados, with crunch-run on its VMs."""

from functools import partial

from dispatch.model.container import Container
from dispatch.model.resources import Request
from dispatch.sim.machine import Program
from tests.faults.diary import Diary
from tests.faults.dice import Dice
from tests.faults.machines import CrunchRunHost, CrunchRunMachine
from tests.faults.queues import Arvados
from tests.faults.scenario import Work
from tests.support.world import FOREVER, GB, MENU, World


class ArvadosWorld(World):
    def __init__(self, types=None, dispatch=None, **cloud_vms):
        types = types or {"large": MENU["large"]}
        super().__init__(types, {"Controller": "arvados"} | (dispatch or {}), False, **cloud_vms)
        dice = Dice(0, Diary())
        dice.calm()
        dice.seed(0)  # so that a new kind of fault does not change the stories
        self.controller = Arvados(self.settings, lambda *change: None)
        self.cloud.make_machine = partial(CrunchRunMachine, self.controller, dice)
        self.cloud.connect = lambda vm, *_: CrunchRunHost(self.cloud.every_machine[vm.id])
        self.start()

    def submit(self, uuid, seconds=FOREVER, *, vcpus=1, priority=500, **request):
        self.programs[uuid] = Program(seconds)
        container = Container(uuid, Request(vcpus * 1000, GB, **request))
        self.controller.add(Work(container, self.programs[uuid], priority))

    def state(self, uuid):
        return self.controller.state(uuid)

"""Plausible bugs, planted in memory one at a time, to show that the simulation can fail."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from dispatch.backends.native.backend import NativeBackend
from dispatch.cloud.orders import Tagging
from dispatch.placement import budget, planner
from dispatch.pool import due, lifecycle
from dispatch.pool.instance import Instance
from dispatch.pool.offerings import Offerings
from dispatch.pool.pool import Pool
from dispatch.queue import mirror
from dispatch.scheduler import reconcile
from dispatch.scheduler.backoffs import Backoffs
from dispatch.scheduler.executor import Executor
from tests.faults.diary import Diary
from tests.faults.dice import Dice
from tests.faults.scenario import Scenario


class Bug(NamedTuple):
    function: Callable
    right: str  # a part of its source
    wrong: str
    breaks: tuple[int, ...]  # any of these promises
    needs: tuple[str, ...] = ()  # faults and traits; a seed that lacks one is not worth running
    first: int = 0  # the seed from which to search, where the search from 0 is long

    def seeds(self):
        return (seed for seed in count(self.first) if traits(seed).issuperset(self.needs))


def traits(seed):
    scenario, dice = Scenario(seed), Dice(seed, Diary())
    has = {"daemons": scenario.daemons, "lag": scenario.listing_lag, "crowd": scenario.has_crowd}
    has["cap"] = scenario.sections["Dispatch"]["MaxPricePerHour"]
    mode = "standalone" if scenario.standalone else "arvados"
    return {mode, *filter(has.get, has), *dice.chances, *dice.mishaps}


BUGS = {
    "success is reported without the outputs": Bug(
        NativeBackend.report,
        "ending and process.transfer.parcel_size",
        "False",
        breaks=(11,),
        needs=("standalone",),
    ),
    "room is released on TERM": Bug(
        Instance.claims.fget,
        "if run.process.claim",
        "if run.process.claim and not run.stop_reason",
        breaks=(2,),
        needs=("user: cancels one that runs",),
    ),
    "room is not released on exit": Bug(
        Instance.claims.fget, "self.live_runs", "self.runs", breaks=(3,)
    ),
    "one listing is trusted": Bug(
        lifecycle._Step._unlisted,
        "instance.failing_since is not None and long_absent",
        "True",
        breaks=(4,),
        needs=("lag", "cloud: busy VM is not listed"),
    ),
    "the wait for daemons is skipped": Bug(
        Instance.daemons_ready.fget,
        "status and status.ready and not status.stopping",
        "status",
        breaks=(5,),
        needs=("daemons",),
    ),
    "daemons stop before their containers": Bug(
        due._daemon_changes,
        "not (instance.shutdown and instance.live_runs)",
        "True",
        breaks=(5,),
        needs=("daemons",),
        first=204,
    ),
    "a poll overwrites a lock": Bug(
        mirror.Reading.is_outdated,
        "status.revision <= self.overtaken.get(status.uuid, -1)",
        "False",
        breaks=(1, 4, 10),
        needs=("arvados", "controller: slow reply"),
        first=272,
    ),
    "a restart does not wait for the probes": Bug(
        Pool._note_survey, "self._unaccounted or not self.sync.is_complete", "False", breaks=(1, 4)
    ),
    "a probe overrules a start that came after it": Bug(
        lifecycle._Step._take_processes, "asked > run.delivery_at", "True", breaks=(1, 2, 4)
    ),
    "a drain does not wait for results": Bug(
        due.deadlines, "not run.on_vm", "not run.alive", breaks=(4,), needs=("standalone",)
    ),
    "TimeoutProbe never pauses": Bug(
        lifecycle._Step._apply_deadlines,
        "self.conditions.network_suspect",
        "False",
        breaks=(4,),
        needs=("dispatcher: cut off from several busy VMs",),
        first=92,
    ),
    "the ending is sent before all the output": Bug(
        NativeBackend.report,
        "not output or offset + len(output) >= process.output_size",
        "True",
        breaks=(4,),
        needs=("standalone",),
    ),
    "every container gets the first GPUs": Bug(
        Instance.free_gpus.fget, "gpu not in taken", "True", breaks=(2,)
    ),
    "a container that was found holds no room": Bug(
        lifecycle._Step._run_event,
        "claim=tenant.shape.claim(tuple(gpus))",
        "claim=Claim()",
        breaks=(2,),
        needs=("arvados",),
    ),
    "the set id is not checked": Bug(
        Tagging.is_ours, "self.read(vm, Tag.SET_ID) == self._set_id", "True", breaks=(6,)
    ),
    "a failed destroy is not sent again": Bug(
        lifecycle._Step._done, "retry.fail(self.now)", "retry.until = inf", breaks=(6, 9)
    ),
    "a container is given every secret": Bug(
        NativeBackend.prepare,
        "secrets.items() if name in job.secrets",
        "secrets.items()",
        breaks=(7,),
        needs=("standalone",),
    ),
    "nothing is reserved for a large container": Bug(
        planner._Cycle._refuse,
        "shape.types not in self._reservations",
        "False",
        breaks=(8,),
        needs=("crowd",),
    ),
    "an earlier dispatcher's locks are kept": Bug(
        reconcile._without_process, "Action.UNLOCK", "Action.NOTHING", breaks=(9,)
    ),
    "start backoffs are never forgotten": Bug(
        Backoffs.forget, "self._starts.pop(uuid, None)", "", breaks=(9,)
    ),
    "a failed start is tried again at once": Bug(
        Executor._dismiss, "started is False", "False", breaks=(10,)
    ),
    "boot failures do not back off": Bug(
        Offerings.failed,
        "self._failing[bought.name]",
        "Backoff(0, 0)",
        breaks=(10,),
        needs=("vm: never boots",),
    ),
    "a broken image counts as a good boot": Bug(
        lifecycle._Step._take_report,
        "self._shut_down(ShutdownCause.BOOT_FAILED, report.broken)",
        "self._shut_down(ShutdownCause.UNNEEDED, report.broken)",
        breaks=(10,),
        needs=("image: has no engine",),
    ),
    "a VM is priced by the present config": Bug(
        Tagging.type_of,
        "self.read(vm, Tag.BOUGHT_AS)",
        "describe(types.get(name, blank))",
        breaks=(10,),
        needs=("cap", "config: types are renamed", "config: prices are cut"),
        first=792,
    ),
    "a pass does not count what it has just bought": Bug(
        budget.Budget.spend, "balance.limit.cost(instance_type)", "0", breaks=(10,)
    ),
}


@contextmanager
def planted(bug):
    function, code = bug.function, bug.function.__code__
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(bug.right) == 1, f"{function.__qualname__} has changed: plant the bug anew"
    module = compile(source.replace(bug.right, bug.wrong), "<planted bug>", "exec")
    (function.__code__,) = (it for it in module.co_consts if inspect.iscode(it))
    try:
        yield
    finally:
        function.__code__ = code

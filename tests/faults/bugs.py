"""Plausible bugs, planted in memory one at a time, to show that the simulation can fail."""

import inspect
import textwrap
from collections.abc import Callable
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from dispatch.cloud import orders
from dispatch.placement import dealing, ledger, market
from dispatch.pool import census, commander, instance, keeper, pool, supply
from dispatch.queue import mirror
from dispatch.scheduler import executor, operations, reconcile
from tests.faults.diary import Diary
from tests.faults.dice import Dice
from tests.faults.scenario import Scenario


class Bug(NamedTuple):
    function: Callable
    right: str  # a part of its source
    wrong: str
    breaks: tuple[int, ...]  # any of these promises
    needs: tuple[str, ...] = ()  # faults and traits; a seed that lacks one is not worth running

    def seeds(self):
        return (seed for seed in count() if traits(seed).issuperset(self.needs))


def traits(seed):
    scenario, dice = Scenario(seed), Dice(seed, Diary())
    has = {"daemons": scenario.daemons, "lag": scenario.listing_lag, "crowd": scenario.has_crowd}
    mode = "standalone" if scenario.standalone else "arvados"
    return {mode, *filter(has.get, has), *dice.chances, *dice.mishaps}


BUGS = {
    "room is released on TERM": Bug(
        pool.Pool.stop,
        "run.stop_reason = reason",
        "run.stop_reason = reason; run.instance.release(run)",
        breaks=(2,),
        needs=("user: cancels one that runs",),
    ),
    "room is not released on exit": Bug(
        instance.Instance.release, "self.ledger.release(holder)", "None", breaks=(3,)
    ),
    "one listing is trusted": Bug(
        census.Census._absent,
        "instance.failing_since is not None and asked > instance.absent_since + lag",
        "True",
        breaks=(4,),
        needs=("lag", "cloud: busy VM is not listed"),
    ),
    "the wait for daemons is skipped": Bug(
        instance.Instance.daemons_ready.fget,
        "status and status.ready and not status.stopping",
        "status",
        breaks=(5,),
        needs=("daemons",),
    ),
    "daemons stop before their containers": Bug(
        commander.Commander._commands,
        "not (instance.shutdown and instance.live_runs)",
        "True",
        breaks=(5,),
        needs=("daemons",),
    ),
    "a poll overwrites a lock": Bug(
        mirror.Reading.is_outdated,
        "status.revision <= self.overtaken.get(status.uuid, -1)",
        "False",
        breaks=(1, 4, 10),
        needs=("arvados", "controller: slow reply"),
    ),
    "a restart does not wait for the probes": Bug(
        pool.Pool._note_survey,
        "self._unaccounted or not self._census.is_complete",
        "False",
        breaks=(1, 4),
    ),
    "a probe overrules a start that came after it": Bug(
        instance.Instance._absorb_processes, "asked > run.delivery_at", "True", breaks=(1, 2, 4)
    ),
    "a drain does not wait for results": Bug(
        keeper.Keeper._deadlines,
        "not run.on_vm",
        "not run.alive",
        breaks=(4,),
        needs=("standalone",),
    ),
    "TimeoutProbe never pauses": Bug(
        keeper.Keeper._deadlines,
        "self._context.fault_may_be_ours()",
        "False",
        breaks=(4,),
        needs=("dispatcher: cut off from several busy VMs",),
    ),
    "the ending is sent before all the output": Bug(
        executor.Executor.report,
        "not output or offset + len(output) >= process.output_size",
        "True",
        breaks=(4,),
        needs=("standalone",),
    ),
    "every container gets the first GPUs": Bug(
        ledger.Room.claim_for, "self.gpus[: shape.gpus]", "tuple(range(shape.gpus))", breaks=(2,)
    ),
    "a container that was found holds no room": Bug(
        pool.Pool.size, "run.instance.claim(run, claim)", "", breaks=(2,), needs=("arvados",)
    ),
    "the set id is not checked": Bug(
        orders.Tagging.is_ours, "self.read(vm, Tag.SET_ID) == self._set_id", "True", breaks=(6,)
    ),
    "a failed destroy is not sent again": Bug(
        keeper.Keeper._destroy,
        "self._destroying.fail(self._clock.now())",
        "self._destroying.until = inf",
        breaks=(6, 9),
    ),
    "a container is given every secret": Bug(
        executor.Executor._launch_of,
        "for name in job.secrets",
        "for name in self.settings.secrets",
        breaks=(7,),
        needs=("standalone",),
    ),
    "nothing makes way for a large container": Bug(
        dealing.Pass._do_without_buying,
        "not self._made_way",
        "False",
        breaks=(8,),
        needs=("crowd",),
    ),
    "an earlier dispatcher's locks are kept": Bug(
        reconcile._without_process, "Do.UNLOCK", "Do.NOTHING", breaks=(9,)
    ),
    "setbacks are never forgotten": Bug(
        operations.Operations.forget, "self._setbacks.pop(uuid, None)", "", breaks=(9,)
    ),
    "a failed start is tried again at once": Bug(
        operations.Operations._learn_from, "failed and queued_again", "False", breaks=(10,)
    ),
    "boot failures do not back off": Bug(
        supply.Supply.failed,
        "self._failing[kind.name].fail(self._clock.now(), reason)",
        "",
        breaks=(10,),
        needs=("vm: never boots",),
    ),
    "a pass does not count what it has just bought": Bug(
        market.Market.buy, "self._instances += 1", "", breaks=(10,)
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

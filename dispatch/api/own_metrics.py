"""The metrics that only dispatch has."""

from collections.abc import Iterator

from dispatch.api.exposition import Family, gather_families
from dispatch.api.management import read_errors
from dispatch.api.waiting import waiting_counts
from dispatch.model import cloud
from dispatch.model.host import Phase
from dispatch.model.resources import Resources
from dispatch.pool.instance import Instance
from dispatch.pool.pool import Pool
from dispatch.pool.stats import Durations
from dispatch.scheduler.dispatcher import Dispatcher

ERROR_KINDS = {
    cloud.RateLimited: "rate_limit",
    cloud.QuotaExceeded: "quota",
    cloud.NoCapacity: "capacity",
    cloud.BadCredentials: "credentials",
    cloud.BadRequest: "bad_request",
}


async def own_metrics(dispatcher: Dispatcher, lag: Durations) -> list[Family]:
    return await gather_families(
        "dispatch",
        _use(dispatcher.pool),
        _measured_use(dispatcher.pool),
        _containers(dispatcher),
        _teams(dispatcher),
        _daemons(dispatcher.pool),
        _troubles(dispatcher),
        [Family("summary", "loop_lag_seconds", "How late the event loop's timers fire.", lag)],
    )


def utilisation(pool: Pool) -> dict[str, float]:
    """The part of each resource that is claimed, over the instances that are paid for."""
    paid = [view for view in pool.fleet.views.values() if pool.instances[view.key].vm]
    whole = Resources.total([Resources(), *(view.type.resources for view in paid)])
    free = (view.capacity.free for view in paid)
    unclaimed = (it if min(it) >= 0 else Resources.envelope([it, Resources()]) for it in free)
    used = whole.minus(Resources.total([Resources(), *unclaimed]))
    return {
        "cpu": used.millicores / (whole.millicores or 1),
        "ram": used.ram / (whole.ram or 1),
        "gpu": used.gpus / (whole.gpus or 1),
    }


def daemon_is_down(instance: Instance, name: str) -> bool:
    status = instance.daemons.get(name)
    wanted = instance.ready_at is not None and name in instance.wanted_daemons
    return wanted and not (status and status.ready)


def _use(pool: Pool) -> Iterator[Family]:
    yield Family("counter", "spent_dollars_total", "What instances have cost.", pool.spent())
    yield Family(
        "gauge",
        "utilisation_ratio",
        "The part of the pool that containers and daemons have claimed.",
        utilisation(pool),
        ("resource",),
    )


def _measured_use(pool: Pool) -> Iterator[Family]:
    running = [run.process for runs in pool.runs.values() for run in runs if run.alive]
    for name, what in (("ram", "RAM"), ("scratch", "scratch"), ("vram", "GPU memory")):
        yield Family(
            "gauge",
            f"containers_peak_{name}_bytes",
            f"The most {what} that each running container has used, summed.",
            sum(getattr(process.use, f"peak_{name}") or 0 for process in running),
        )
    for name in ("cpu_seconds", "gpu_seconds"):
        yield Family(
            "counter",
            f"containers_{name}_total",
            f"The {name[:3].upper()} time that containers used, counted when they end.",
            pool.stats.ended_use[name],
        )


def _containers(dispatcher: Dispatcher) -> Iterator[Family]:
    waiting = waiting_counts(dispatcher.scheduler)
    yield Family("gauge", "containers_waiting", "Containers that wait.", waiting, ("reason",))
    runs = (run for runs in dispatcher.pool.runs.values() for run in runs)
    yield Family(
        "gauge",
        "containers_stopping",
        "Containers that were told to stop, and still hold their room.",
        sum(run.phase is Phase.STOPPING for run in runs),
    )


def _teams(dispatcher: Dispatcher) -> Iterator[Family]:
    budgets = dispatcher.scheduler.budgets.recorded.items()
    yield Family(
        "gauge",
        "budget_used_ratio",
        "The part of a team's month, or of an unfinished batch's budget, that is spent.",
        {(batch, team): it.used for (team, batch), it in budgets if it.active},
        ("batch", "team"),
    )


def _daemons(pool: Pool) -> Iterator[Family]:
    names, instances = pool.rollout.daemons, pool.instances.values()
    yield Family(
        "gauge",
        "daemons_down",
        "Instances that have booted, on which the daemon is not ready.",
        {name: sum(daemon_is_down(instance, name) for instance in instances) for name in names},
        ("daemon",),
    )
    yield Family(
        "gauge",
        "daemon_update_halted",
        "1 if the daemon's new version failed, and is not being rolled out.",
        {name: int(name in pool.rollout.halted) for name in names},
        ("daemon",),
    )


def _troubles(dispatcher: Dispatcher) -> Iterator[Family]:
    errors = dict.fromkeys([*ERROR_KINDS.values(), "other"], 0)
    for error, count in dispatcher.pool.stats.cloud_errors.items():
        kinds = (kind for base, kind in ERROR_KINDS.items() if issubclass(error, base))
        errors[next(kinds, "other")] += count
    yield Family("counter", "cloud_errors_total", "Failed calls to the cloud.", errors, ("kind",))
    pool = dispatcher.pool
    notices = pool.stats.spot_notices
    yield Family("counter", "spot_notices_total", "Notices that a spot VM will be taken.", notices)
    troubles = pool.offerings.troubles(dispatcher.clock.now(), pool.fleet.types)
    available = dispatcher.settings.instance_types.keys() - {name for _, name, _ in troubles}
    yield Family(
        "gauge",
        "instance_type_unavailable",
        "1 for each type that cannot be bought, or only one at a time.",
        {("", name, ""): 0 for name in sorted(available)} | dict.fromkeys(troubles, 1),
        ("cause", "instance_type", "reason"),
    )
    yield Family(
        "gauge",
        "view_stale",
        "1 while the queue or the cloud cannot be read.",
        {source: int(bool(why)) for source, why in read_errors(dispatcher).items()},
        ("source",),
    )

"""The metrics that arvados-dispatch-cloud has, under its names."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, product
from typing import Protocol, runtime_checkable

from dispatch.api.exposition import Family, gather_families
from dispatch.api.waiting import waiting_counts
from dispatch.model.container import State
from dispatch.placement.snapshot import Obstacle
from dispatch.pool.instance import IdleBehavior, Instance, WorkerState
from dispatch.pool.stats import Stats
from dispatch.scheduler.dispatcher import Dispatcher

CATEGORIES = ("inuse", "hold", "booting", "unknown", "idle")
BOOT_OUTCOMES = ("success", "failure", "aborted", "disappeared")
OPERATIONS = ("Create", "List", "Destroy", "SetTags")


@runtime_checkable
class HasSubnets(Protocol):
    """The EC2 driver, which is not imported unless it is used."""

    instances_by_subnet: Mapping[str, int]
    starts: Mapping[tuple[str, bool], int]


async def arvados_metrics(dispatcher: Dispatcher) -> list[Family]:
    return await gather_families(
        "arvados_dispatchcloud",
        _containers(dispatcher),
        _limits(dispatcher),
        _instances(dispatcher),
        _probes(dispatcher),
        _events(dispatcher.pool.stats),
        _lifetimes(dispatcher.pool.stats),
        _subnets(dispatcher.cloud) if isinstance(dispatcher.cloud, HasSubnets) else (),
    )


def _longest_wait(dispatcher: Dispatcher) -> float:
    mirror, now = dispatcher.mirror, dispatcher.clock.wall()
    locked = (
        entry.queued_at
        for uuid, entry in mirror.taken.items()
        if entry.status.state is State.LOCKED and entry.status.priority > 0
        if uuid not in dispatcher.pool.runs
    )
    return (now - min(chain([now], mirror.queued_since, locked))).total_seconds()


def _containers(dispatcher: Dispatcher) -> Iterator[Family]:
    waiting = waiting_counts(dispatcher.scheduler)
    yield Family(
        "gauge",
        "queue_entries",
        "Containers in the queue, by state and first eligible type.",
        dispatcher.mirror.counts,
        ("state", "instance_type"),
    )
    running = sum(len(instance.live_runs) for instance in dispatcher.pool.instances.values())
    yield Family("gauge", "containers_running", "Containers that have a process.", running)
    yield Family(
        "gauge",
        "containers_allocated_not_started",
        "Containers that wait for an instance on its way.",
        waiting[Obstacle.BOOTING],
    )
    yield Family(
        "gauge",
        "containers_not_allocated_over_quota",
        "Containers that a quota or a limit keeps waiting.",
        waiting[Obstacle.QUOTA] + waiting[Obstacle.CONCURRENCY],
    )
    yield Family(
        "gauge",
        "containers_longest_wait_time_seconds",
        "Age of the oldest container that waits.",
        _longest_wait(dispatcher),
    )
    yield Family(
        "summary",
        "containers_time_from_queue_to_crunch_run_seconds",
        "From a container's creation to its start.",
        dispatcher.scheduler.executor.time_to_start,
    )


def _limits(dispatcher: Dispatcher) -> Iterator[Family]:
    scheduler, pool, clock = dispatcher.scheduler, dispatcher.pool, dispatcher.clock
    yield Family(
        "gauge",
        "max_concurrent_containers",
        "How many containers may run at once; 0 is any number.",
        dispatcher.backend.max_containers,
    )
    last = dispatcher.mirror.controller.overloaded_at
    moment = 0 if last is None else round(clock.wall().timestamp() - (clock.now() - last))
    yield Family("gauge", "last_503_time", "When the controller last answered 503.", moment)
    full = 0 < dispatcher.settings.containers.cloud_vms.max_instances <= len(pool.instances)
    at_quota = full or scheduler.plan.at_quota or bool(pool.offerings.quotas(clock.now()))
    yield Family("gauge", "at_quota", "1 while a quota or a limit forbids buying.", int(at_quota))


def category_of(instance: Instance) -> str:
    if instance.live_runs:
        return "inuse"
    if instance.idle_behavior is IdleBehavior.HOLD:
        return "hold"
    return instance.worker_state.value if instance.worker_state in CATEGORIES else "idle"


def _instances(dispatcher: Dispatcher) -> Iterator[Family]:
    instances = [(category_of(it), it) for it in dispatcher.pool.instances.values()]

    def total(name: str, words: str, amount: Callable[[Instance], float]) -> Family:
        sums = dict.fromkeys(CATEGORIES, 0.0)
        for category, instance in instances:
            sums[category] += amount(instance)
        return Family("gauge", name, words, sums, ("category",))

    none = dict.fromkeys(product(CATEGORIES, dispatcher.settings.instance_types), 0)
    counts = none | Counter((category, instance.type.name) for category, instance in instances)
    yield Family("gauge", "instances_total", "Instances.", counts, ("category", "instance_type"))
    yield total("instances_price", "Dollars an hour.", lambda it: it.price)
    yield total("vcpus_total", "The instances' vCPUs.", lambda it: it.type.vcpus)
    yield total("memory_bytes_total", "The instances' RAM.", lambda it: it.type.ram)


def _probes(dispatcher: Dispatcher) -> Iterator[Family]:
    now, pool = dispatcher.clock.now(), dispatcher.pool
    ages = sorted(now - max(it.probed_at, it.since) for it in pool.instances.values()) or [0.0]
    words = "time since an instance's last good probe."
    yield Family("gauge", "probe_age_seconds_max", f"The longest {words}", ages[-1])
    median = ages[(len(ages) - 1) // 2]
    yield Family("gauge", "probe_age_seconds_median", f"The median {words}", median)
    yield Family(
        "summary",
        "instances_run_probe_duration_seconds",
        "How long probes take.",
        {"success": pool.stats.good_probes, "fail": pool.stats.failed_probes},
        ("outcome",),
    )


def _events(stats: Stats) -> Iterator[Family]:
    boots = {outcome: stats.boot_outcomes[outcome] for outcome in BOOT_OUTCOMES}
    yield Family("counter", "boot_outcomes", "How boots have ended.", boots, ("outcome",))
    gone = {state.value: stats.disappeared[state.value] for state in WorkerState}
    yield Family("counter", "instances_disappeared", "Instances that have gone.", gone, ("state",))
    calls = {
        (operation, int(failed)): stats.operations[operation, failed]
        for operation, failed in product(OPERATIONS, (False, True))
    }
    labels = ("operation", "error")
    yield Family("counter", "driver_operations", "Calls to the cloud.", calls, labels)


def _lifetimes(stats: Stats) -> Iterator[Family]:
    yield Family(
        "summary",
        "instances_time_to_ssh_seconds",
        "From ordering an instance to its first answer over SSH.",
        stats.time_to_ssh,
    )
    yield Family(
        "summary",
        "instances_time_to_ready_for_container_seconds",
        "From an instance's first answer over SSH until it can take work.",
        stats.time_to_ready,
    )
    yield Family(
        "summary",
        "instances_time_from_shutdown_request_to_disappearance_seconds",
        "From the decision to shut an instance down until it has gone.",
        stats.time_to_disappear,
    )


def _subnets(cloud: HasSubnets) -> Iterator[Family]:
    counts = cloud.instances_by_subnet
    yield Family("gauge", "ec2_instances", "Instances in each subnet.", counts, ("subnet_id",))
    yield Family(
        "counter",
        "ec2_instance_starts_total",
        "Attempts to start an instance in each subnet.",
        {(subnet, int(ok)): count for (subnet, ok), count in cloud.starts.items()},
        ("subnet_id", "success"),
    )

"""What we know of an instance and of its containers. Only `lifecycle.handle` changes these."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from math import inf
from typing import NamedTuple

import structlog

from dispatch.config.arvados_sections import CloudVms
from dispatch.model.backoff import Backoff
from dispatch.model.cloud import Order, Tag, Vm
from dispatch.model.container import Attempt, Cause
from dispatch.model.host import Daemon, DaemonStatus, Host, Launch, Phase, Process
from dispatch.model.resources import Claim, InstanceType, Resources
from dispatch.placement.capacity import Capacity, Shape
from dispatch.placement.fleet import Availability, InstanceView, Tenant

log = structlog.get_logger()


class State(Enum):
    REQUESTED = auto()  # waits for its turn to be ordered
    CREATING = auto()  # ordered, and neither the reply nor a listing has shown its VM
    FOUND = auto()  # in a listing, and not yet probed: anything may be running on it
    BOOTING = auto()
    READY = auto()
    STOPPING = auto()  # its daemons are stopped, and then the cloud is asked to destroy it
    DESTROYING = auto()  # the cloud has accepted that
    GONE = auto()


class WorkerState(StrEnum):
    """The states that the management API shows, which are arvados-dispatch-cloud's."""

    UNKNOWN = "unknown"
    BOOTING = "booting"
    IDLE = "idle"
    RUNNING = "running"
    SHUTDOWN = "shutdown"


class IdleBehavior(StrEnum):
    RUN = "run"
    HOLD = "hold"  # takes no work, and goes only if it is killed
    DRAIN = "drain"  # takes no work, and goes once it is empty


class ShutdownCause(Enum):
    UNNEEDED = auto()  # idle, drained or in the way
    KILLED = auto()
    BOOT_FAILED = auto()
    UNREACHABLE = auto()
    VANISHED = auto()  # unreachable, and absent from the listings
    POWERED_OFF = auto()


@dataclass(slots=True, eq=False)
class Shutdown:
    cause: ShutdownCause
    reason: str
    since: float
    interrupted: WorkerState
    accepted_at: float = inf  # when the cloud first accepted the destroy
    failing: bool = False  # the cloud refused the last destroy


class Delivery(Enum):
    """How far a start command has got. Only once it is SETTLED does an absent process count."""

    UNSENT = auto()
    SENDING = auto()
    UNANSWERED = auto()
    MISSED = auto()  # unanswered, and a later probe does not show it; it may still land
    SETTLED = auto()


@dataclass(slots=True, eq=False, weakref_slot=True)
class Run:
    """One container on one instance, from its claim until its result has been dealt with."""

    instance: "Instance"
    process: Process  # the latest that we know
    since: float  # when it was claimed or found
    tenant: Tenant | None = None  # None if it was found, until the queue has described it

    launch: Launch | None = None  # kept only while it may have to be sent again
    delivery: Delivery = Delivery.UNSENT
    delivery_at: float = -inf  # a probe sent before this knows nothing of that delivery
    commands_in_flight: int = 0
    in_doubt_until: float = -inf  # a command that had no answer may land until then
    refusal: str = ""  # the host's, to start it
    start_was_cut: bool = False  # the host may have had only a part of the start command
    confirmed: bool = False  # the controller has it as Running

    stop_reason: str = ""
    outlived: bool = False  # its container was no longer held when we came to stop it
    stop_answered_at: float | None = None
    ignores_stop: bool = False  # for longer than TimeoutTERM
    exited_at: float | None = None
    on_vm: bool = True  # false once the VM has nothing of it left to collect

    @property
    def attempt(self) -> Attempt:
        return self.process.attempt

    @property
    def uuid(self) -> str:
        return self.process.attempt.uuid

    @property
    def alive(self) -> bool:
        """Whether it has a process, or may yet."""
        return self.exited_at is None

    @property
    def is_evicted(self) -> bool:
        """Whether a spot notice is ending it, so that it will need room elsewhere."""
        if not self.instance.reclaimed or self.stop_reason or self.delivery is Delivery.UNSENT:
            return False
        if self.tenant and self.tenant.shape.service:  # its successor is another container
            return False
        return self.process.ending is None or self.process.ending.cause is Cause.VM_LOST

    @property
    def will_not_die(self) -> bool:
        return self.alive and (self.ignores_stop or self.process.stuck)

    @property
    def phase(self) -> Phase:
        return Phase.STOPPING if self.stop_reason and self.alive else self.process.phase


class Conditions(NamedTuple):
    """What an instance's fate depends on, beyond its own record."""

    now: float
    work_unaccounted_for: bool  # a container may be on an instance that we have not probed
    network_suspect: bool  # the cloud or most instances do not answer, so the fault may be ours
    min_probe_interval: float  # which keeps the whole pool within MaxProbesPerSecond
    listing_lag: float  # for how long listings may leave out a VM that exists
    min_retry_interval: float = 0.0  # which keeps those whose probes fail within it too


# For this long, containers wait for a host whose daemon is down instead of having another bought.
DAEMON_GRACE = 60.0


@dataclass(slots=True, eq=False)
class Instance:
    key: int
    type: InstanceType  # as it was bought, whatever the config says now
    state: State
    empty: Capacity  # with nothing on it, not even daemons
    secret: str = field(repr=False)
    since: float  # when the cloud was asked for it, or when it was found
    last_busy: float

    # In the cloud
    order: Order | None = None  # None if it was found
    bought_for: str = ""  # the planner's reason
    create_in_doubt: bool = False  # a create has failed in a way that may have made a VM
    vm: Vm | None = None
    age_when_found: float = 0.0
    absent_since: float | None = None  # from complete listings
    unsaved_tags: dict[Tag, str] = field(default_factory=dict)
    idle_behavior: IdleBehavior = IdleBehavior.RUN
    drain_reason: str = ""
    outdated: str = ""  # why the config no longer describes it. It drains even if it is resumed
    vacating: bool = False  # its replicas are moving to cheaper room. A restart forgets this
    reclaimed: bool = False  # the cloud has given notice that it will take this spot VM back
    resumed_at: float = -inf  # or seen to have rebooted. Its timeouts start afresh from then
    replica_exited_at: float = -inf  # when one last exited unasked; its successor needs the room
    shutdown: Shutdown | None = None

    # Probes
    host: Host | None = None
    booted: bool = False  # the boot probe has passed since the VM last started
    boot_id: str = ""
    boot_error: str = ""
    answered_at: float | None = None  # when it first answered over SSH
    ready_at: float | None = None
    probed_at: float = -inf  # when the last good probe was sent
    failing_since: float | None = None
    failed_at: float = -inf  # when a probe last failed
    probe_pause: float = 0.0  # which doubles while probes fail
    probe_error: str = ""
    excused_at: float = -inf  # when its silence was last put down to our own network

    # Containers
    runs: list[Run] = field(default_factory=list)
    # A probe that was sent before an attempt was removed from the VM may still show it.
    collected: dict[Attempt, float] = field(default_factory=dict)  # when each was removed
    last_container: str = ""
    failed_starts: list[str] = field(default_factory=list)  # since the last that succeeded
    has_worked: bool = False

    # Daemons
    daemons: dict[str, DaemonStatus] = field(default_factory=dict)
    wanted_daemons: dict[str, Daemon] = field(default_factory=dict)
    daemon_claims: dict[str, Claim] = field(default_factory=dict)
    # Those that were sent and that no probe could have shown yet, and when each was answered.
    sent_daemons: dict[tuple[str, Claim], float] = field(default_factory=dict)
    updating: str = ""  # the daemon whose turn it is to be replaced here
    daemons_down_since: float | None = None

    # The commands that are still wanted, and when each may be sent again.
    retries: dict[Hashable, Backoff] = field(default_factory=dict)
    command_error: str = ""  # the latest that was logged

    @property
    def id(self) -> str:
        return self.vm.id if self.vm else ""

    @property
    def log(self) -> structlog.typing.FilteringBoundLogger:
        return log.bind(Instance=self.id, InstanceType=self.type.name)  # type: ignore[no-any-return]

    @property
    def worker_state(self) -> WorkerState:
        if self.shutdown:
            return WorkerState.SHUTDOWN
        if self.state is State.READY:
            busy = any(run.on_vm for run in self.runs)
            return WorkerState.RUNNING if busy else WorkerState.IDLE
        return WorkerState.UNKNOWN if self.state is State.FOUND else WorkerState.BOOTING

    @property
    def accounted_for(self) -> bool:
        """Whether we know all that runs on it."""
        return self.order is not None or self.probed_at > -inf

    @property
    def live_runs(self) -> list[Run]:
        return [run for run in self.runs if run.alive]

    @property
    def claims(self) -> dict[Run | str, Claim]:
        """Who holds what: daemons by name, and containers until their processes have gone."""
        held = {run: run.process.claim for run in self.live_runs if run.process.claim}
        return {**self.daemon_claims, **held}  # type: ignore[dict-item]

    @property
    def capacity(self) -> Capacity:
        return self.empty.without(self.claims.values(), slots=len(self.live_runs))

    @property
    def free_gpus(self) -> tuple[int, ...]:
        if not self.type.gpus.count:
            return ()
        taken = {gpu for claim in self.claims.values() for gpu in claim.gpus}
        return tuple(gpu for gpu in range(self.type.gpus.count) if gpu not in taken)

    @property
    def capacity_is_known(self) -> bool:
        """A container found under crunch-run has no claim until the queue has described it."""
        return all(run.process.claim for run in self.live_runs)

    def has_room_for(self, daemon: str) -> bool:
        """Whether that daemon's claim fits beside all the others."""
        claims = self.claims
        claim, rest = claims.pop(daemon), self.empty.without(claims.values())
        fits = rest.free.covers(claim.resources) and claim.ports.isdisjoint(rest.taken_ports)
        return fits and self.capacity_is_known

    @property
    def daemons_ready(self) -> bool:
        statuses = (self.daemons.get(name) for name in self.wanted_daemons)
        return all(status and status.ready and not status.stopping for status in statuses)

    @property
    def may_start(self) -> bool:
        """Whether a container that already has its claim here may be started."""
        return self.state is State.READY and self.booted and self.daemons_ready

    @property
    def unready_reason(self) -> str:
        for name in self.wanted_daemons if not self.probe_error else ():
            status = self.daemons.get(name)
            if not (status and status.ready):
                return f"daemon {name} is not ready" + (f": {status.detail}" if status else "")
        return self.probe_error

    @property
    def awaits_listing(self) -> bool:
        """Whether it waits for something that only a listing can tell."""
        if self.shutdown:
            return self.state is State.DESTROYING
        lost = self.failing_since is not None and self.ready_at is not None
        no_address = self.state in (State.CREATING, State.BOOTING) and not self.host
        return lost or no_address or self.absent_since is not None

    @property
    def price(self) -> float:
        """In dollars an hour: the current spot price, where the cloud tells it."""
        return self.vm.prices[-1].per_hour if self.vm and self.vm.prices else self.type.price

    def age(self, now: float) -> float:
        """For how long it has been billed."""
        end = min(now, self.shutdown.accepted_at) if self.shutdown else now
        return self.age_when_found + end - self.since

    def spent(self, now: float) -> float:
        """Dollars since this process ordered or found it."""
        return self.price * (self.age(now) - self.age_when_found) / 3600 if self.vm else 0.0

    def view(self, conditions: Conditions, settings: CloudVms) -> InstanceView:
        """As the planner sees it."""
        live, unsent = self.live_runs, self.state is State.REQUESTED
        availability, closed = self._availability(conditions, settings.timeout_booting)
        idle = self.worker_state is WorkerState.IDLE and self.idle_behavior is IdleBehavior.RUN
        return InstanceView(
            self.key,
            self.type,
            availability,
            self.empty.without(self.daemon_claims.values()),
            self.capacity,
            tenants=tuple(map(_tenant, live)),
            stopping=any(run.phase is Phase.STOPPING for run in live),
            closed=closed,
            ordered_at=self.since if self.order and not unsent else None,
            unsent=unsent,
            idle_since=self.last_busy if idle or unsent else None,
            kept_until=max(self.resumed_at, self.replica_exited_at) + settings.timeout_idle,
        )

    def _availability(
        self, conditions: Conditions, boot_timeout: float
    ) -> tuple[Availability, str]:
        now, failing = conditions.now, self.failing_since is not None
        if self.shutdown and not self.shutdown.failing:
            return Availability.LEAVING, ""
        if self.shutdown:
            closed = "that the cloud fails to destroy"
        elif self.idle_behavior is not IdleBehavior.RUN:
            closed = "on hold" if self.idle_behavior is IdleBehavior.HOLD else "draining"
        elif self.vacating:
            closed = "being consolidated"
        elif self.state is State.FOUND and failing:
            # It counts as booting only if it is young, and no missing container could be on it.
            if self.age(now) < boot_timeout and not conditions.work_unaccounted_for:
                return Availability.COMING, ""
            closed = "unreachable"
        elif self.state is not State.READY:
            return Availability.COMING, ""
        elif failing:
            # After a reboot, one that answers but fails its boot probe is as good as a new one.
            if self.probe_error == self.boot_error and now < self.resumed_at + boot_timeout:
                return Availability.COMING, ""
            closed = "unreachable"
        elif not self.capacity_is_known:
            closed = "running containers that the queue has not described"
        elif self.may_start and not self.updating:
            return Availability.READY, ""
        elif now - (self.daemons_down_since or now) < DAEMON_GRACE:
            return Availability.COMING, ""
        else:
            closed = "with a daemon down"
        return Availability.CLOSED, closed


def _tenant(run: Run) -> Tenant:
    if run.tenant:
        retired = run.tenant.shape.service and run.phase is Phase.STOPPING
        return run.tenant._replace(retired=True) if retired else run.tenant
    claim = run.process.claim
    return Tenant(Shape(claim.resources if claim else Resources()), "", run.since)

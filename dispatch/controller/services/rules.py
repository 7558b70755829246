"""How a service may change. Each rule maps a Service to the next one, with no I/O and no clock."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dispatch.model.container import Cause, Ending
from dispatch.model.host import Health
from dispatch.model.replicas import Failure, Outcome, Replica, Service, Stage, Version
from dispatch.model.units import format_duration

MAX_FAILED_STARTS = 3
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 300.0
STEADY_AFTER = 60.0  # a replica that fails after being ready for this long is not in a crash loop


@dataclass(frozen=True, slots=True)
class Observation:
    """What the queue and the pool show of one replica. The default is that they show nothing."""

    outcome: Outcome | None = None  # set once its container is final
    lost: bool = False  # the attempt that was ready has ended, or is being stopped
    ending: Ending | None = None  # of that attempt
    health: Health | None = None  # None unless it runs on an instance that answers
    silent: bool = False  # its instance has not answered for a while, though most others do
    evicted: bool = False  # its instance is being emptied
    consolidated: bool = False  # and that is to save money
    reclaimed: bool = False  # or because the cloud is about to take it
    placed_at: float | None = None
    detail: str = ""  # why it is not ready
    attempt: int = 0
    instance: str = ""
    host: str = ""
    price: float = 0.0  # of its part of the instance, in dollars an hour

    @property
    def is_down(self) -> bool:
        return bool(self.outcome) or self.lost or self.health is Health.FAILED


Observations = Mapping[str, Observation]


def deploy(service: Service, version: Version, *, restart: bool = False) -> Service:
    """A file that differs only in its counts and times keeps its version, and so its replicas."""
    service = replace(service, undone=None, undeployed=False, pause=0.0, paused_until=0.0)
    target, stable = service.target, service.stable
    if target and not restart and version.runs_the_same_as(target):
        return replace(service, target=replace(version, number=target.number))
    if stable and not restart and version.runs_the_same_as(stable):
        return replace(service, target=None, stable=replace(version, number=stable.number))
    number = service.last_number + 1
    target = replace(version, number=number)
    return replace(service, target=target, last_number=number, failed_starts=0, last_failure=None)


def undeploy(service: Service) -> Service:
    """The version stays, with no replicas, for the sake of its `deregistration_delay`."""
    stable = service.current and replace(service.current, replicas=0)
    return replace(service, stable=stable, target=None, undone=None, undeployed=True)


def is_listed(replica: Replica, seen: Observation) -> bool:
    """Whether discovery gives it out. One that has not been probed since a restart stays in."""
    return replica.stage is Stage.READY and not (seen.is_down or seen.silent)


def advance(service: Service, observations: Observations, now: float) -> Service:
    step = _Step(service, observations, now)
    for replica in service.replicas:
        step.observe(replica)
    step.undo_if_failed()
    step.retire()
    step.finish_deploy()
    return step.with_new_replicas()


class _Step:
    def __init__(self, service: Service, observations: Observations, now: float) -> None:
        self._service = service
        self._replicas = {it.uuid: it for it in service.replicas}
        self._seen = observations
        self._now = now
        self._late: Failure | None = None  # a replica of the target that has passed ready_timeout

    @property
    def _version(self) -> Version:
        return self._service.current or Version("", replicas=0)

    # Taking in what has happened

    def observe(self, replica: Replica) -> None:
        seen = self._seen[replica.uuid]
        if seen.is_down and replica.is_active:
            self._fail(replica, _why_down(seen), its_own_fault=_is_its_own_fault(seen))
        elif replica.stage is Stage.STARTING and seen.health is Health.READY:
            place = replace(replica, attempt=seen.attempt, instance=seen.instance, host=seen.host)
            self._move(place, Stage.READY)
        elif replica.stage is Stage.STARTING:
            self._check_timeout(replica, seen)
        if seen.outcome:
            del self._replicas[replica.uuid]
            self._service = replace(self._service, spent=self._service.spent + seen.outcome.cost)

    def _check_timeout(self, replica: Replica, seen: Observation) -> None:
        """A deploy must end. Otherwise a replica may wait for room, as its successor would too."""
        is_target, timeout = self._is_target(replica), self._version.ready_timeout
        since = replica.since if is_target else seen.placed_at
        if since is not None and self._now - since >= timeout:
            reason = f"was not ready in {format_duration(timeout)}: {seen.detail}".rstrip(": ")
            if is_target:
                self._late = Failure(replica.version, f"a replica {reason}", replica.uuid)
            else:
                self._fail(replica, reason, its_own_fault=True)

    def _fail(self, replica: Replica, reason: str, *, its_own_fault: bool) -> None:
        self._retire(replica)
        service = self._service
        if replica.version != self._version.number:
            return
        was_steady = replica.stage is Stage.READY and self._now - replica.since >= STEADY_AFTER
        if self._now >= service.paused_until:  # replicas that fail together count as one failure
            pause = FIRST_PAUSE if was_steady else max(2 * service.pause, FIRST_PAUSE)
            pause = min(pause, LONGEST_PAUSE)
            service = replace(service, pause=pause, paused_until=self._now + pause)
        self._service = replace(
            service,
            last_failure=Failure(replica.version, f"a replica {reason}", replica.uuid),
            failed_starts=service.failed_starts + (its_own_fault and self._is_target(replica)),
        )

    def undo_if_failed(self) -> None:
        service, failure = self._service, self._late
        if service.target and service.failed_starts >= MAX_FAILED_STARTS and service.last_failure:
            reason = f"{service.failed_starts} starts failed; last, {service.last_failure.reason}"
            failure = replace(service.last_failure, reason=reason)
        if not failure:
            return
        if not service.stable and self._available():
            # There is nothing to go back to, and a few replicas are better than none.
            service = replace(service, stable=service.target)
        else:
            service = replace(service, undone=failure, pause=0.0, paused_until=0.0)
        self._service = replace(service, target=None, last_failure=failure)

    # Stopping

    def retire(self) -> None:
        version = self._version
        self._relist(version.minimum - len(self._available()))
        leaving = self._in(Stage.LEAVING)  # only these are out of the list already
        keepers = self._first_to_go(filter(self._is_keeper, self._replicas.values()))
        excess = keepers[: max(len(keepers) - version.replicas, 0)]
        others = (it for it in self._replicas.values() if it.is_active and not self._is_keeper(it))
        available = {it.uuid for it in self._available()}
        for replica in [*self._first_to_go(others), *excess]:
            if replica.stage is Stage.STARTING or len(available) >= version.minimum + (
                replica.uuid in available
            ):
                available.discard(replica.uuid)
                self._retire(replica)
        for replica in leaving:
            may_be_needed = len(available) < version.minimum and not self._is_useless(replica)
            if self._now - replica.since >= version.deregistration_delay and not may_be_needed:
                self._move(replica, Stage.STOPPING)

    def _relist(self, lacking: int) -> None:
        """A successor may fail just after it was ready, while the old replica is still leaving."""
        for replica in [it for it in self._in(Stage.LEAVING) if self._works(it)][: max(lacking, 0)]:
            self._move(replica, Stage.READY)

    def _retire(self, replica: Replica) -> None:
        seen = self._seen[replica.uuid]
        has_clients = replica.stage is Stage.READY and not (seen.lost or seen.outcome)
        self._move(replica, Stage.LEAVING if has_clients else Stage.STOPPING)

    def _first_to_go(self, replicas: Iterable[Replica]) -> list[Replica]:
        """Those that serve least, then those that share an instance, so that the rest is spread."""
        crowd = Counter(it.instance for it in self._in(Stage.READY))
        stable = self._service.stable and self._service.stable.number
        crowding = {}
        for replica in (replicas := list(replicas)):
            crowding[replica.uuid] = crowd[replica.instance]
            crowd[replica.instance] -= 1

        def rank(it: Replica) -> tuple[object, ...]:
            seen = self._seen[it.uuid]
            is_safe = self._works(it), not seen.evicted, it.version == stable
            return it.stage is Stage.READY, is_safe, -crowding[it.uuid], it.uuid

        return sorted(replicas, key=rank)

    # Starting

    def finish_deploy(self) -> None:
        if not (target := self._service.target):
            return
        running = (it for it in self._replicas.values() if it.stage is not Stage.STOPPING)
        all_new = all(it.version == target.number for it in running)
        if all_new and len(self._available()) >= target.replicas:
            self._service = replace(self._service, stable=target, target=None, last_failure=None)

    def with_new_replicas(self) -> Service:
        """One that is stopping takes no part of the surge, however long it takes.

        Nor does one under a spot notice, which leaves no time to replace them in turn.
        """
        version, replicas = self._version, self._replicas.values()
        running = [it for it in replicas if it.stage is not Stage.STOPPING]
        running = [it for it in running if not self._seen[it.uuid].reclaimed]
        count = min(
            version.replicas - sum(map(self._is_keeper, running)),
            version.replicas + version.max_surge - sum(not self._is_useless(it) for it in running),
        )
        if self._now < self._service.paused_until:
            count = 0
        compact = any(self._seen[it.uuid].consolidated for it in running)
        new = Replica("", version.number, version.health.port, compact, since=self._now)
        return replace(self._service, replicas=(*replicas, *[new] * count))

    # Helpers

    def _move(self, replica: Replica, stage: Stage) -> None:
        self._replicas[replica.uuid] = replace(replica, stage=stage, since=self._now)

    def _in(self, stage: Stage) -> list[Replica]:
        return [it for it in self._replicas.values() if it.stage is stage]

    def _available(self) -> list[Replica]:
        """Unlike those that are listed, only the replicas that are known to work."""
        return [it for it in self._in(Stage.READY) if self._works(it)]

    def _works(self, replica: Replica) -> bool:
        seen = self._seen[replica.uuid]
        return seen.health is Health.READY and not seen.is_down

    def _is_useless(self, replica: Replica) -> bool:
        return self._seen[replica.uuid].is_down or self._seen[replica.uuid].silent

    def _is_keeper(self, replica: Replica) -> bool:
        """Whether it needs no successor."""
        seen = self._seen[replica.uuid]
        may_stay = not (seen.evicted or seen.silent)
        return replica.is_active and replica.version == self._version.number and may_stay

    def _is_target(self, replica: Replica) -> bool:
        return bool(self._service.target) and replica.version == self._version.number


def _ending(seen: Observation) -> Ending | None:
    return seen.outcome.ending if seen.outcome else seen.ending


def _is_its_own_fault(seen: Observation) -> bool:
    if ending := _ending(seen):
        return ending.cause not in (Cause.VM_LOST, Cause.CANCELLED)
    return seen.health is Health.FAILED and not seen.reclaimed


def _why_down(seen: Observation) -> str:
    if not (ending := _ending(seen)):
        return f"is unhealthy: {seen.detail}" if seen.health is Health.FAILED else "was lost"
    how = f"exit code {ending.exit_code}" if ending.cause is Cause.EXIT else ending.cause.value
    return f"ended ({how}): {ending.detail}".removesuffix(": ")

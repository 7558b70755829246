"""Arvados as a backend. crunch-run updates its container's record itself, and knows no attempts."""

from math import inf
from sys import maxsize

import structlog

from dispatch.config.settings import Settings
from dispatch.model.clock import Clock
from dispatch.model.container import State, Status
from dispatch.model.controller import Controller
from dispatch.model.host import Launch
from dispatch.placement.snapshot import Admission
from dispatch.pool.instance import Run
from dispatch.queue.mirror import Entry
from dispatch.scheduler.backend import Backend, SyncState, price_of

log = structlog.get_logger()

QUIET_AFTER_503 = 60.0


class ArvadosBackend(Backend):
    def __init__(self, settings: Settings, controller: Controller, clock: Clock) -> None:
        super().__init__(settings, controller, clock)
        self._cloud_vms = cloud_vms = settings.containers.cloud_vms
        self.late_command_window = cloud_vms.timeout_term
        self.max_containers = cloud_vms.initial_quota_estimate or cloud_vms.max_instances
        self._expected_quota = cloud_vms.initial_quota_estimate or inf
        self._overloaded_at = -inf

    def is_current(self, status: Status, run: Run) -> bool:
        return status.state.held

    def is_up_to_date(self, entry: Entry, moment: float) -> bool:
        # crunch-run sets the final state just before it exits, so only a later poll is believed.
        return entry.as_of > moment

    def may_unlock(self, sync: SyncState) -> bool:
        # A crunch-run that we do not know of gives up once its container is unlocked.
        return sync.surveyed_at is not None or sync.locks_are_stale

    def may_still_run(self, queued: Status, sync: SyncState) -> bool:
        if not queued.lock_count or sync.surveyed_at is not None:
            return False
        # Upstream leaves many containers Locked. They need not sit out minutes of listing lag.
        return not (sync.locks_are_stale and sync.listed_are_probed)

    async def prepare(self, entry: Entry, run: Run) -> Launch:
        assert run.process.claim
        alone = self._cloud_vms.max_running_containers_per_instance == 1
        price = run.instance.price if alone else price_of(run)
        return Launch(run.attempt, entry.container.request, run.process.claim, price)

    async def unlock(self, entry: Entry) -> None:
        await self.mirror.unlock(entry.status.uuid)

    async def give_up(self, entry: Entry, reason: str) -> None:
        log.warning("cancelling container", ContainerUUID=entry.status.uuid, Reason=reason)
        await self.mirror.cancel(entry.status.uuid)

    def did_start(self, entry: Entry | None, run: Run) -> bool | None:
        # A poll often shows crunch-run's last word before a probe shows its exit. The stop that
        # we then send is not what ended it.
        if run.stop_reason and not run.outlived:
            return None
        # crunch-run puts back a container that it cannot start, or whose input was cut short.
        if entry and entry.status.state is State.QUEUED:
            return None if run.start_was_cut else False
        return True

    def admission(self, containers: int, supervisors: int, instances: int) -> Admission:
        """The cap falls when the controller answers 503, and creeps up while it does not."""
        overloaded_at = self.mirror.controller.overloaded_at
        if overloaded_at is not None and overloaded_at > self._overloaded_at:
            self._overloaded_at, self.max_containers = overloaded_at, max(containers - 1, 1)
        elif self.max_containers and self.clock.now() - self._overloaded_at > QUIET_AFTER_503:
            self.max_containers = max(self.max_containers, containers * 11 // 10 + 1)
        self._expected_quota = max(self._expected_quota, instances)
        cap, fraction = self.max_containers or maxsize, self._cloud_vms.supervisor_fraction
        if not fraction:
            return Admission(cap - containers)
        max_supervisors = max(int(cap * fraction), 1)
        return Admission(
            cap - containers, max_supervisors - supervisors, fraction, self._expected_quota
        )

"""How many containers may run at once without overloading Arvados, or starving workflows."""

from math import inf
from sys import maxsize

from dispatch.config.settings import Settings

QUIET_AFTER_503 = 60.0


class Concurrency:
    def __init__(self, settings: Settings) -> None:
        cloud_vms = settings.containers.cloud_vms
        first = cloud_vms.initial_quota_estimate or cloud_vms.max_instances
        self.cap = 0 if settings.standalone else first  # 0: none
        self.overloaded_at = -inf
        self._applies = not settings.standalone
        # Under pack an instance holds many containers, so a quota of instances says little.
        self._follows_quota = settings.dispatch.policy == "arvados"
        self._supervisor_fraction = cloud_vms.supervisor_fraction
        self._max_instances = cloud_vms.max_instances or maxsize
        self._within_quota = 0  # the most instances that we have had since the quota was last met

    def adjust(
        self, now: float, running: int, overloaded_at: float | None, instances: int, at_quota: bool
    ) -> None:
        if not self._applies:
            return
        if overloaded_at is not None and overloaded_at > self.overloaded_at:
            self.overloaded_at = overloaded_at
            self.cap = max(running - 1, 1)
        elif self.cap and now - self.overloaded_at > QUIET_AFTER_503:
            self.cap = max(self.cap, running * 11 // 10 + 1)
        if not self._follows_quota:
            return
        if at_quota:
            self._within_quota = instances
            self.cap = max(min(self.cap or instances, instances), 1)
        elif self._within_quota:
            self._within_quota = max(self._within_quota, instances)
            self.cap = min(self.cap, self._within_quota + 1)

    def containers_left(self, running: int) -> int:
        return self.cap - running if self.cap else maxsize

    def supervisors_left(self, running: int) -> int:
        """If supervisors could take every place, their children would never run."""
        if not (self.cap and self._supervisor_fraction):
            return maxsize
        # The cap grows past MaxInstances, and a supervisor may need a whole instance.
        places = min(self.cap, self._max_instances)
        return max(int(places * self._supervisor_fraction), 1) - running

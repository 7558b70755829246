"""What the pool shares with the tasks that look after each instance."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from dispatch.cloud.orders import Tagging
from dispatch.config.arvados_sections import CloudVms
from dispatch.model.clock import Clock
from dispatch.model.cloud import Cloud
from dispatch.model.host import Connect
from dispatch.model.inbox import Inbox
from dispatch.pool.instance import Instance
from dispatch.pool.lifecycle import WorkerState
from dispatch.pool.rollout import Rollout
from dispatch.pool.stats import Stats
from dispatch.pool.supply import Supply


@dataclass(eq=False)
class Context:
    settings: CloudVms
    stop_timeout: float
    clock: Clock
    cloud: Cloud
    connect: Connect
    tagging: Tagging
    supply: Supply
    rollout: Rollout
    stats: Stats
    creates: asyncio.Semaphore
    instances: dict[int, Instance]
    remove: Callable[[Instance, str], None]
    list_soon: Inbox = field(default_factory=Inbox)
    listed_at: float = -inf  # when the latest complete listing was asked for
    listing_error: str = ""
    work_unaccounted_for: bool = True  # a container may be on an instance that we have not probed

    def fault_may_be_ours(self) -> bool:
        """When the cloud or most instances do not answer, our own network is the likely cause."""
        up = [
            instance.failing_since is not None
            for instance in self.instances.values()
            if instance.state not in (WorkerState.BOOTING, WorkerState.SHUTDOWN)
        ]
        return bool(self.listing_error) or sum(up) > max(1, len(up) / 2)

    def paced(self, interval: float) -> float:
        """An interval between one instance's probes that keeps all within MaxProbesPerSecond."""
        return max(interval, len(self.instances) / self.settings.max_probes_per_second)

"""The whole dispatcher, over whichever backend, cloud and hosts it is given."""

import asyncio
from random import Random

from dispatch.config.settings import Settings
from dispatch.model.cloud import Cloud
from dispatch.model.host import Connect
from dispatch.placement.chooser import Chooser
from dispatch.pool.pool import Pool
from dispatch.queue.poller import Poller
from dispatch.scheduler.backend import Backend
from dispatch.scheduler.scheduler import Pace, Scheduler


class Dispatcher:
    def __init__(
        self,
        backend: Backend,
        cloud: Cloud,
        connect: Connect,
        *,
        set_id: str,
        public_key: str,
        rng: Random,
    ) -> None:
        self.backend = backend
        self.cloud = cloud
        self.clock = backend.clock
        self.mirror = backend.mirror
        self.poller = Poller(
            self.mirror, self.settings.containers.cloud_vms.poll_interval, self.clock
        )
        self.pool = Pool(
            self.settings,
            cloud,
            connect,
            set_id=set_id,
            public_key=public_key,
            late_command_window=backend.late_command_window,
            clock=self.clock,
            rng=rng,
        )
        self.scheduler = Scheduler(backend, self.poller, self.pool)

    @property
    def settings(self) -> Settings:
        return self.backend.settings

    async def run(self, pace: Pace = asyncio.sleep) -> None:
        """Until cancelled. If any part fails, all stop and the error is raised."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.watch(), name="watch")
            tasks.create_task(self.scheduler.run(pace), name="scheduler")
            tasks.create_task(self.backend.record_usage(self.pool), name="accounts")

    async def watch(self) -> None:
        """Follows the queue and the instances, without scheduling."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.pool.run(), name="pool")
            tasks.create_task(self.poller.run(), name="queue")
            tasks.create_task(self.backend.follow_queue(), name="follow changes")

    async def reconfigure(self, settings: Settings) -> None:
        """Takes new daemons, secrets, spot prices and WarmInstances, and nothing else."""
        self.backend.settings = settings
        self.pool.configure(settings.daemons)
        await self.mirror.choose_again(Chooser(settings))

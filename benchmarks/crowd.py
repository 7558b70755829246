"""The `dispatch` command for scale.py: past the first VMs, the cloud and its hosts are in memory.

It takes the number of VMs to leave on the loopback cloud from $REAL_VMS. While the file $OUTAGE
exists, no VM answers. Like timed_dispatch, it prints each stall of its loop.
"""

import asyncio
import os
from pathlib import Path
from unittest.mock import patch

from benchmarks import timed_dispatch
from dispatch.model.clock import Clock
from dispatch.model.host import HostUnreachable
from dispatch.service import serve
from dispatch.sim.cloud import MemoryCloud
from dispatch.sim.machine import Program, Software

SLEEP = Software(lambda machine, launch: Program(float(launch.job.command[1])))
BOOT_SECONDS = 5
CALL_SECONDS = 0.01


class Crowd:
    """A Cloud. What it does not define is the loopback cloud's."""

    def __init__(self, loopback, memory: MemoryCloud) -> None:
        self.memory, self._loopback = memory, loopback
        self._real_left = int(os.environ["REAL_VMS"])
        memory.boot_seconds = BOOT_SECONDS

    def __getattr__(self, name: str):
        return getattr(self._loopback, name)

    async def create(self, order):
        self._real_left -= 1
        if self._real_left >= 0:
            return await self._loopback.create(order)
        await asyncio.sleep(CALL_SECONDS)
        return await self.memory.create(order)

    async def list(self):
        return [*await self._loopback.list(), *await self.memory.list()]

    async def set_tags(self, vm_id: str, tags) -> None:
        await self._owner(vm_id).set_tags(vm_id, tags)

    async def destroy(self, vm_id: str) -> None:
        await self._owner(vm_id).destroy(vm_id)

    def _owner(self, vm_id: str):
        return self.memory if vm_id in self.memory.every_machine else self._loopback


class Severable:
    """A Host whose probes fail during the outage."""

    def __init__(self, host) -> None:
        self._host = host

    def __getattr__(self, name: str):
        return getattr(self._host, name)

    async def probe(self, prices=()):
        if Path(os.environ["OUTAGE"]).exists():
            raise HostUnreachable("the network is down")
        return await self._host.probe(prices)


def main() -> None:
    make_cloud, connector, clouds = serve.make_cloud, serve.connector, []

    def make_crowd(settings, set_id: str) -> Crowd:
        memory = MemoryCloud(settings, set_id, Clock(), SLEEP)
        clouds.append(memory)
        return Crowd(make_cloud(settings, set_id), memory)

    def connect_to_either(settings, credentials):
        over_ssh = connector(settings, credentials)

        def connect(vm, *rest) -> Severable:
            in_memory = vm.id in clouds[0].every_machine
            return Severable((clouds[0].connect if in_memory else over_ssh)(vm, *rest))

        return connect

    with patch.multiple(serve, make_cloud=make_crowd, connector=connect_to_either):
        timed_dispatch.main()


if __name__ == "__main__":
    main()

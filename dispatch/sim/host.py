"""The Host of a Machine."""

import asyncio
from collections.abc import Sequence

from dispatch.model.cloud import Price
from dispatch.model.container import Attempt
from dispatch.model.host import Daemon, HostUnreachable, Launch, Report
from dispatch.model.printed import Printed
from dispatch.sim.machine import Machine

CONNECT_TIMEOUT = 90.0
OUTPUT_CHUNK = 64 * 1024


class MemoryHost:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._session: int | None = None
        self._changes_seen = -1

    async def boot(self) -> None:
        # As a TCP connection does, this gets through when the VM comes up.
        left = self._machine.booted_at - asyncio.get_running_loop().time()
        if left > 0:
            await asyncio.sleep(min(left, CONNECT_TIMEOUT))
        self._reach()

    async def probe(self, prices: Sequence[Price] = ()) -> Report:
        machine = self._reach()
        if self._session != machine.session:
            machine.session = self._session = machine.session + 1
        self._changes_seen = machine.changes
        return machine.report()

    async def news(self) -> None:
        while self._changes_seen == self._machine.changes:
            self._machine.changed.clear()
            await self._machine.changed.wait()

    async def start(self, launch: Launch) -> None:
        self._in_session().start(launch)

    async def stop(self, attempt: Attempt) -> None:
        self._in_session().stop(attempt)

    async def output(self, attempt: Attempt, offset: int) -> Printed:
        task = self._in_session().tasks.get(attempt)
        return Printed(task.output[offset : offset + OUTPUT_CHUNK] if task else b"")

    async def send_input(self, attempt: Attempt, number: int, offset: int, piece: bytes) -> None:
        self._in_session().receive(attempt, number, offset, piece)

    async def parcel(self, attempt: Attempt, offset: int) -> bytes:
        task = self._in_session().tasks.get(attempt)
        return task.parcel[offset : offset + OUTPUT_CHUNK] if task else b""

    async def collect(self, attempt: Attempt) -> None:
        self._in_session().collect(attempt)

    async def run_daemon(self, daemon: Daemon) -> None:
        self._in_session().run_daemon(daemon)

    async def stop_daemon(self, name: str) -> None:
        self._in_session().stop_daemon(name)

    def close(self) -> None:
        """Keeps the session, since commands that were already sent may still arrive."""

    def _reach(self) -> Machine:
        if not self._machine.answers:
            raise HostUnreachable("no answer")
        return self._machine

    def _in_session(self) -> Machine:
        if self._session != self._reach().session:
            raise HostUnreachable("the session has ended")
        return self._machine

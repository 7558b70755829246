"""The detached process that holds every VM of one directory. client.py starts it."""

import asyncio
import json
import os
import resource
import secrets
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import asyncssh

from dispatch.cloud.loopback import records
from dispatch.cloud.loopback.machine import Endpoint, Machine, make_root, unquoted_path
from dispatch.cloud.loopback.processes import Reaper
from dispatch.cloud.loopback.records import Record

GRACE = 2.0  # from TERM to KILL: time for a runner to remove its engine's containers
WATCH_INTERVAL = 0.25
MAX_REQUEST = 1 << 20


class Server:
    def __init__(self, directory: Path, tasks: asyncio.TaskGroup) -> None:
        self._directory = directory
        self._tasks = tasks
        self._machines: dict[str, Machine] = {}
        self._reaper = Reaper()
        self._clients = 0
        self._stopping = False
        self._operations: dict[str, Callable[..., Awaitable[object]]] = {
            "ping": self._ping,
            "create": self._create,
            "set_tags": self._set_tags,
            "set_reachable": self._set_reachable,
            "destroy": self._destroy,
        }

    async def serve(self, lock: int, control: socket.socket) -> None:
        """Returns when no VM is left. A signal, or the loss of its directory, destroys them all."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        await self._take_over()
        async with await asyncio.start_unix_server(self._answer, sock=control, limit=MAX_REQUEST):
            while True:
                await asyncio.sleep(WATCH_INTERVAL)
                if not self._machines and not self._clients:
                    return
                if self._stopping or os.fstat(lock).st_nlink == 0:
                    for vm_id in list(self._machines):
                        await self._destroy(vm_id)

    def _stop(self) -> None:
        self._stopping = True

    async def _take_over(self) -> None:
        """Takes over from a server that was killed. Its VMs see only a network outage."""
        for record in records.load_all(self._directory):
            endpoint = None
            with suppress(OSError):
                endpoint = Endpoint(record.address, record.port)
            machine = self._machines[record.id] = Machine(
                self._directory / record.id, record, endpoint
            )
            if record.destroyed or not (self._directory / record.id).is_dir():
                self._tear_down(machine, GRACE)
            else:
                with suppress(OSError):  # it stays unreachable, so the pool will destroy it
                    await machine.listen()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        try:
            arguments = json.loads(await reader.readline())
            reply = {"result": await self._operations[arguments.pop("operation")](**arguments)}
        except (OSError, ValueError) as error:
            reply = {"error": str(error)}
        finally:
            self._clients -= 1
        writer.write(json.dumps(reply).encode() + b"\n")
        writer.close()

    async def _ping(self) -> int:
        return os.getpid()

    async def _create(self, token: str, user_data: str, port: int, **fields: Any) -> object:
        for machine in self._machines.values():
            if machine.record.token == token:
                return asdict(machine.record)
        asyncssh.import_public_key(fields["public_key"])
        endpoint = Endpoint.anywhere(port)
        directory = self._directory / f"lo-{secrets.token_hex(6)}"
        record = Record(
            id=directory.name,
            token=token,
            address=endpoint.address,
            port=endpoint.port,
            created_at=time.time(),
            host_key=asyncssh.generate_private_key("ssh-ed25519").export_private_key().decode(),
            root=str(unquoted_path(directory)),
            **fields,
        )
        machine = self._machines[record.id] = Machine(directory, record, endpoint)
        try:
            records.save(self._directory, record)
            make_root(directory)
            await machine.listen()
            await machine.boot(user_data)
        except (OSError, ValueError):
            await self._destroy(record.id)
            raise
        return asdict(record)

    async def _set_tags(self, vm_id: str, tags: dict[str, str]) -> None:
        machine = self._find(vm_id)
        record = replace(machine.record, tags=machine.record.tags | tags)
        records.save(self._directory, record)
        machine.record = record

    async def _set_reachable(self, vm_id: str, reachable: bool) -> None:
        self._find(vm_id).set_reachable(reachable)

    async def _destroy(self, vm_id: str, abruptly: bool = False) -> None:
        if (machine := self._machines.get(vm_id)) and not machine.record.destroyed:
            self._tear_down(machine, 0 if abruptly else GRACE)

    def _find(self, vm_id: str) -> Machine:
        if vm_id not in self._machines:
            raise ValueError(f"there is no VM {vm_id}")
        return self._machines[vm_id]

    def _tear_down(self, machine: Machine, grace: float) -> None:
        async def finish() -> None:
            await machine.tear_down(self._reaper, grace)
            records.record_path(self._directory, machine.record.id).unlink(missing_ok=True)
            del self._machines[machine.record.id]

        machine.record = replace(machine.record, destroyed=True)
        with suppress(OSError):  # a full disk or a lost directory must not keep it alive
            records.save(self._directory, machine.record)
        self._tasks.create_task(finish())


async def main(directory: Path, lock: int, control: socket.socket) -> None:
    async with asyncio.TaskGroup() as tasks:
        await Server(directory, tasks).serve(lock, control)


if __name__ == "__main__":
    if os.fork():  # whoever started us need not wait for our end
        os._exit(0)
    # A busy VM takes six descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2]), socket.socket(fileno=int(sys.argv[3]))))

"""Stands in for the runner on each of a thousand loopback VMs, at the wire.

A real session and its first supervisor take 13 MB and a quarter of a second of CPU, which a
thousand VMs do not have between them here. So each VM's `python3` is a relay to this one server.
SSH, the shell commands and every message are real. A container `sleep N` is a timer.
"""

import asyncio
import socket
import time
from contextlib import suppress

from dispatch.runner.attempts import describe
from dispatch.runner.processes import BOOT
from dispatch.runner.record import Ending, Record
from dispatch.runner.wire import Json, decode, encode

RELAY = """#!/bin/bash
exec 3<>/dev/tcp/127.0.0.1/{port}
echo "$DISPATCH_INSTANCE_ID" >&3
cat <&3 &
cat >&3
kill $!
"""


class Runner:
    def __init__(self) -> None:
        self._attempts: dict[str, Record] = {}
        self._sequence = 0

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer, self._announced = writer, True
        writer.write(encode({"id": 0, "result": None}))
        while line := await reader.readline():
            request = decode(line)
            writer.write(encode({"id": request["id"], "result": self._handle(request)}))

    def _handle(self, request: Json) -> Json | None:
        match request:
            case {"op": "probe"}:
                self._announced = False
                processes = [describe(name, known, 0) for name, known in self._attempts.items()]
                return {"report": {"processes": processes}, "sequence": self._sequence}
            case {"op": "start", "name": name, "spec": {"command": ["sleep", seconds]} as spec}:
                now = time.monotonic()
                self._attempts[name] = Record(BOOT, now, spec["claim"], started=now)
                asyncio.get_running_loop().call_later(int(seconds), self._end, name, int(seconds))
                self._announce()
            case {"op": "collect", "name": name}:
                self._attempts.pop(name, None)
            case _:
                raise ValueError(f"{request['op']} is not emulated")
        return None

    def _end(self, name: str, seconds: float) -> None:
        ended = self._attempts[name]._replace(ending=Ending("exit", 0), seconds=seconds)
        self._attempts[name] = ended
        self._announce()

    def _announce(self) -> None:
        if not self._announced and not self._writer.is_closing():
            self._announced = True
            self._sequence += 1
            self._writer.write(encode({"news": self._sequence}))


def serve(listener: socket.socket) -> None:
    runners: dict[bytes, Runner] = {}

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with suppress(ConnectionError):
            await runners.setdefault(await reader.readline(), Runner()).converse(reader, writer)
        writer.close()

    async def forever() -> None:
        await (await asyncio.start_server(accept, sock=listener)).serve_forever()

    asyncio.run(forever())

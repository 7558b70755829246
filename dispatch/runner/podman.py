"""Podman's own API, which `podman system service` serves.

Each container gets a service of its own, in its own directory. A VM then needs no podman.socket,
one service's failure costs one container, and podman 4 can be seen to run out of memory: it says
so only by leaving a file named `oom` in the service's working directory.
"""

from __future__ import annotations

import os
import re
import signal
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http.client import HTTPResponse
from pathlib import Path

from .container_options import Options
from .engine_api import Engine, EngineDown, EngineError, EngineTimeout, GiveUp, State
from .event_loop import EventLoop, after
from .files import read
from .gpus import amd_nodes
from .logins import Login, as_header, names_registry
from .processes import Identity, identify
from .vm import Vm
from .wire import Json

SOCKET = "podman.sock"
IDLE_SECONDS = 60  # after which a service that nobody ended exits by itself
CPU_PERIOD = 100_000
PROGRESS_BYTES = 256 * 2**10


class Podman(Engine):
    prefix = "/v4.0.0/libpod"

    def __init__(self, vm: Vm, directory: Path, loop: EventLoop) -> None:
        super().__init__(vm)
        self._directory = directory
        self._loop: EventLoop | None = loop
        self._service: Identity | None = None

    def connect(self, connection: socket.socket) -> None:
        try:
            self._dial(connection)
        except (FileNotFoundError, ConnectionRefusedError):
            if not self._loop:
                raise
            self._start_service(self._loop, connection)

    def _dial(self, connection: socket.socket) -> None:
        # A socket's path may have only 107 bytes, which a loopback VM's directory can exceed.
        directory = os.open(self._directory, os.O_PATH)
        try:
            connection.connect(f"/proc/self/fd/{directory}/{SOCKET}")
        finally:
            os.close(directory)
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self._service = identify(struct.unpack("3i", peer)[0])

    def _start_service(self, loop: EventLoop, connection: socket.socket) -> None:
        address, late = f"unix:///proc/self/cwd/{SOCKET}", after(self.vm.engine_timeout)
        command = ["podman", "system", "service", f"--time={IDLE_SECONDS}", address]
        with os.fdopen(os.memfd_create("podman"), "rb") as printed:
            both = printed.fileno()
            service = loop.spawn(command, os.environ, self._directory, both, both)
            while service.status is None and not late():
                loop.wait(0.01)
                with suppress(FileNotFoundError, ConnectionRefusedError):
                    return self._dial(connection)
            service.kill()
            if service.status is None:
                raise EngineTimeout(self.note_hang("system service"))
            said = os.pread(printed.fileno(), 500, 0).decode(errors="replace").strip()
            raise EngineDown(f"podman does not start: {said}")

    def block_on_reads(self) -> None:
        super().block_on_reads()
        self._loop = None  # a new service would hide that the old one took output with it

    def close(self) -> None:
        if self._service and self._loop:
            service = self._service
            service.signal(signal.SIGKILL)
            self._loop.pause(1, lambda: not service.alive())
        for name in (SOCKET, "oom"):
            with suppress(OSError):
                (self._directory / name).unlink()

    def create(self, name: str, options: Options) -> str:
        body = {"name": name, **self.describe(options)}
        return str(self.call("POST", "/containers/create", body=body)["Id"])

    def describe(self, options: Options) -> Json:
        limits: Json = {"pids": {"limit": -1}}  # the default of 2,048 counts threads too
        if options.millicores:
            limits["cpu"] = {"quota": options.millicores * CPU_PERIOD // 1000, "period": CPU_PERIOD}
        if options.cpu_shares:
            limits.setdefault("cpu", {})["shares"] = options.cpu_shares
        if options.ram:
            limits["memory"] = {"limit": options.ram, "swap": options.ram}
        return {
            "image": options.image,
            "entrypoint": None if options.use_entrypoint else [],
            "command": options.command,
            "env": options.environment,
            "httpproxy": False,
            "work_dir": options.workdir,
            "create_working_dir": True,
            "user": options.user,
            "labels": options.labels,
            "init": True,
            "stdin": options.has_stdin,
            "log_configuration": {"driver": "none"},
            "resource_limits": limits,
            "shm_size": options.shm or None,
            "r_limits": [
                {"type": name, "soft": limit, "hard": limit}
                for name, limit in options.ulimits.items()
            ],
            "portmappings": [
                {
                    "host_ip": self.vm.address,
                    "host_port": port,
                    "container_port": port,
                    "protocol": protocol,
                }
                for port, protocol in options.ports
            ],
            "mounts": [
                {
                    "type": "bind",
                    "source": str(it.source),
                    "destination": it.path,
                    "options": ["rbind", "ro" if it.read_only else "rw"],
                }
                for it in options.mounts
            ],
            "devices": [{"path": path} for path in self._devices(options.gpus)],
        }

    def _devices(self, gpus: Sequence[int]) -> list[str]:
        if gpus and self.vm.gpu_stack == "rocm":
            return amd_nodes(gpus)
        return [f"nvidia.com/gpu={device}" for device in gpus]

    def inspect(self, container: str) -> State:
        state = super().inspect(container)
        return state._replace(out_of_memory=True) if (self._directory / "oom").exists() else state

    def pull(self, image: str, login: Login | None, give_up: GiveUp) -> None:
        headers = {}
        if login:
            # Podman may look for a short name in several registries, and the login is Docker Hub's.
            headers = as_header(login if names_registry(image) else {"docker.io": login})
        reply = self.open("POST", "/images/pull", {"reference": image}, None, headers, give_up)
        for message in self.stream(reply):
            if failure := message.get("error"):
                raise EngineError(failure)

    def pull_progress(self) -> int:
        """Podman reports nothing while a layer downloads, so this counts what it has read."""
        counters = read(Path(f"/proc/{self._service.pid}/io")) if self._service else b""
        found = re.search(rb"rchar: (\d+)", counters)
        return int(found[1]) // PROGRESS_BYTES if found else 0

    def follow(self, container: str) -> tuple[list[HTTPResponse], Iterator[Json]]:
        return [], self._facts(container)

    def _facts(self, container: str) -> Iterator[Json]:
        pause = 0.01
        while not (state := self.inspect(container)).ended:
            if state.unstarted or pause > 1:
                return
            time.sleep(pause)
            pause *= 2
        yield {"out_of_memory": state.out_of_memory, "exit_code": state.exit_code}

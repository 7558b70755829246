"""Docker's API. Paths have no version, since no one version suits both Docker 20 and Docker 29."""

from __future__ import annotations

import json
import os
import signal
import socket
from collections.abc import Iterator, Sequence
from http.client import HTTPResponse

from .container_options import Options
from .engine_api import Engine, EngineDown, EngineError, GiveUp
from .event_loop import after
from .gpus import amd_nodes, nvidia_nodes
from .logins import Login, as_header
from .wire import Json

DEFAULT_HOST = "unix:///var/run/docker.sock"
PING_TIMEOUT = 1.0
_STOP_SIGNALS = (str(signal.SIGTERM.value), str(signal.SIGKILL.value))


class Docker(Engine):
    stops_containers_on_restart = True
    _pull_messages = 0

    def connect(self, connection: socket.socket) -> None:
        host = os.environ.get("DOCKER_HOST") or DEFAULT_HOST
        if not host.startswith("unix://"):
            raise EngineDown("DOCKER_HOST must be a unix:// socket")
        connection.connect(host.removeprefix("unix://"))

    def ping(self) -> None:
        self.open("GET", "/_ping", give_up=after(PING_TIMEOUT)).close()

    def create(self, name: str, options: Options) -> str:
        created = self.call("POST", "/containers/create", {"name": name}, self.describe(options))
        return str(created["Id"])

    def describe(self, options: Options) -> Json:
        ports = {
            f"{port}/{protocol}": [{"HostIp": self.vm.address, "HostPort": str(port)}]
            for port, protocol in options.ports
        }
        return {
            "Image": options.image,
            # An empty list would mean the image's own entrypoint.
            "Entrypoint": None if options.use_entrypoint else [""],
            "Cmd": options.command or None,
            "Env": [f"{name}={value}" for name, value in options.environment.items()],
            "WorkingDir": options.workdir,
            "User": options.user,
            "Labels": options.labels,
            "OpenStdin": options.has_stdin,
            "StdinOnce": options.has_stdin,
            "StopSignal": "SIGTERM",
            "ExposedPorts": {port: {} for port in ports},
            "HostConfig": {
                "Init": True,
                "LogConfig": {"Type": "none"},
                "NanoCpus": options.millicores * 10**6,
                "CpuShares": options.cpu_shares,
                "Memory": options.ram,
                "MemorySwap": options.ram,
                "ShmSize": options.shm,
                "Ulimits": [
                    {"Name": name, "Soft": limit, "Hard": limit}
                    for name, limit in options.ulimits.items()
                ],
                "PortBindings": ports,
                "Binds": [
                    f"{it.source}:{it.path}:{'ro' if it.read_only else 'rw'}"
                    for it in options.mounts
                ],
                **self._devices(options.gpus),
            },
        }

    def _devices(self, gpus: Sequence[int]) -> Json:
        if not gpus:
            return {}
        if self.vm.gpu_stack == "rocm":
            return {"Devices": list(map(_device, amd_nodes(gpus)))}
        # NVIDIA's hook grants devices without telling systemd, which takes them away again at
        # its next daemon-reload unless they are listed as well.
        request = {"DeviceIDs": list(map(str, gpus)), "Capabilities": [["gpu"]]}
        return {"DeviceRequests": [request], "Devices": list(map(_device, nvidia_nodes(gpus)))}

    def pull(self, image: str, login: Login | None, give_up: GiveUp) -> None:
        last = image.rpartition("/")[2]
        tagged = image if ":" in last else f"{image}:latest"  # with no tag, it pulls every tag
        headers = as_header(login) if login else {}
        reply = self.open("POST", "/images/create", {"fromImage": tagged}, None, headers, give_up)
        for message in self.stream(reply):
            self._pull_messages += 1
            if failure := message.get("errorDetail", {}).get("message") or message.get("error"):
                raise EngineError(failure)

    def pull_progress(self) -> int:
        return self._pull_messages

    def follow(self, container: str) -> tuple[list[HTTPResponse], Iterator[Json]]:
        """Only its events tell an exit apart from a stop by a daemon that is shutting down."""
        filters = {"container": [container], "event": ["kill", "oom", "die"]}
        # `since` adds past events: Docker sends the reply's headers before it subscribes.
        events = self.open("GET", "/events", {"since": 1, "filters": json.dumps(filters)})
        return [events], self._facts(events)

    def _facts(self, events: HTTPResponse) -> Iterator[Json]:
        for event in self.stream(events):
            action, attributes = event["Action"], event["Actor"]["Attributes"]
            if action == "kill" and attributes.get("signal") in _STOP_SIGNALS:
                yield {"signalled": True}
            elif action == "oom":
                yield {"out_of_memory": True}
            elif action == "die":
                yield {"exit_code": int(attributes["exitCode"])}
                return


def _device(path: str) -> Json:
    return {"PathOnHost": path, "PathInContainer": path, "CgroupPermissions": "rwm"}

"""Blocking calls to the server of one directory, which is started when it is needed."""

import fcntl
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import tenacity

from dispatch.cloud.loopback import records
from dispatch.cloud.loopback.records import Record
from dispatch.model.cloud import CloudError
from dispatch.runner import metadata

TIMEOUT = 60.0
# All that a VM gets of our environment: enough to find programs, and the container engine.
INHERITED = (
    "PATH",
    "HOME",
    "LANG",
    "CONTAINERS_CONF",
    "DOCKER_HOST",
    "XDG_RUNTIME_DIR",
    *metadata.VARIABLES.values(),
)


class Machines:
    """The VMs of one state directory, whatever their set. Raises OSError and CloudError."""

    def __init__(self, state_directory: Path) -> None:
        self.directory = state_directory.resolve() / "loopback"

    def create(
        self,
        *,
        token: str,
        provider_type: str,
        tags: Mapping[str, str],
        user_data: str,
        public_key: str,
        port: int = 0,
    ) -> Record:
        """Port 0 is any free one."""
        fields = self._call(
            "create",
            token=token,
            provider_type=provider_type,
            tags=dict(tags),
            user_data=user_data,
            public_key=public_key,
            port=port,
            environment=_inherited(*INHERITED),
        )
        return Record(**fields)

    def list(self) -> list[Record]:
        found = records.load_all(self.directory)
        if found:
            self.server_pid()  # restarts a killed server, without which the VMs are unreachable
        return found

    def server_pid(self) -> int:
        return int(self._call("ping"))

    def set_tags(self, vm_id: str, tags: Mapping[str, str]) -> None:
        self._call("set_tags", vm_id=vm_id, tags=dict(tags))

    def set_reachable(self, vm_id: str, reachable: bool) -> None:
        self._call("set_reachable", vm_id=vm_id, reachable=reachable)

    def destroy(self, vm_id: str, *, abruptly: bool = False) -> None:
        """It stays listed until its processes and files have gone."""
        self._call("destroy", vm_id=vm_id, abruptly=abruptly)

    # A server may be on its way in or out, and every operation is safe to repeat.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((ConnectionError, FileNotFoundError)),
        wait=tenacity.wait_exponential(0.02, max=1),
        stop=tenacity.stop_after_attempt(15),
        reraise=True,
    )
    def _call(self, operation: str, **arguments: object) -> Any:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(TIMEOUT)
            self._connect(connection)
            connection.sendall(json.dumps({"operation": operation, **arguments}).encode() + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError(f"its server did not answer: see {self.directory}/server.log")
        reply = json.loads(line)
        if "error" in reply:
            raise CloudError(f"loopback: {reply['error']}")
        return reply["result"]

    def _connect(self, connection: socket.socket) -> None:
        self.directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as stack:
            directory = os.open(self.directory, os.O_DIRECTORY)
            stack.callback(os.close, directory)
            # A socket's own path may be only 107 bytes long.
            path = Path(f"/proc/self/fd/{directory}/server.sock")
            lock = stack.enter_context((self.directory / "server.lock").open("ab"))
            with suppress(BlockingIOError):  # a server holds it
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._start_server(lock.fileno(), path)
            connection.connect(str(path))

    def _start_server(self, lock: int, path: Path) -> None:
        """Hands it the lock and a socket that already listens, so that callers simply queue."""
        records.load_all(self.directory)  # raises here, where the user sees the error
        path.unlink(missing_ok=True)
        log_path = self.directory / "server.log"
        with socket.socket(socket.AF_UNIX) as control, log_path.open("wb") as log:
            control.bind(str(path))
            control.listen()
            descriptors = (lock, control.fileno())
            program = [sys.executable, "-Wignore", "-m", f"{__package__}.server"]
            starter = subprocess.run(
                [*program, self.directory, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                cwd=Path(__file__).parents[3],  # so that it imports this copy of dispatch
                env=_inherited("PYTHONPATH", "LD_LIBRARY_PATH", "HOME"),
                start_new_session=True,
            )
        if starter.returncode:
            raise CloudError(f"the loopback cloud's server did not start: see {log_path}")


def _inherited(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}

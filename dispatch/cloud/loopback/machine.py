"""One VM, inside the server: its address, its directory and its SSH endpoint."""

import asyncio
import errno
import os
import re
import secrets
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, STDOUT

import asyncssh

from dispatch.cloud.loopback.processes import ADDRESS_MARK, Reaper, marks
from dispatch.cloud.loopback.records import Record
from dispatch.cloud.loopback.session import Session
from dispatch.model.cloud import SECRET_FILE

# What each VM must have to itself. In commands and user data, these move under its directory.
PRIVATE_PATHS = (SECRET_FILE, "/var/lib/dispatch-runner", "/tmp/arvados-crunch-run")
PRIVATE_PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, PRIVATE_PATHS))})")
BOOT_WAIT = 1.0


class Endpoint:
    """An address that no other VM on this machine has, and a listening socket on it."""

    def __init__(self, address: str, port: int) -> None:
        # The kernel frees an abstract name with its holder, so a killed server leaves no claim.
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0dispatch-loopback-{address}")
            self.socket = socket.create_server((address, port))
        except OSError:
            self._claim.close()
            raise
        self.address, self.port = self.socket.getsockname()

    @classmethod
    def anywhere(cls, port: int) -> "Endpoint":
        tries_left = 10
        while True:
            # 127.0.0.0/16 is left to the machine's own services.
            address = "127." + ".".join(str(1 + secrets.randbelow(254)) for _ in range(3))
            try:
                return cls(address, port)
            except OSError as error:
                tries_left -= 1
                if error.errno != errno.EADDRINUSE or not tries_left:
                    raise

    def close(self) -> None:
        self.socket.close()
        self._claim.close()


def unquoted_path(directory: Path) -> Path:
    """A path to the directory that needs no shell quoting, and can stand in PATH."""
    if re.fullmatch(r"[\w/.-]+", str(directory), re.ASCII):
        return directory
    return Path("/tmp", f"dispatch-{directory.name}")


def make_root(root: Path) -> None:
    for path in (*PRIVATE_PATHS, "/bin/python3"):
        Path(f"{root}{path}").parent.mkdir(parents=True, exist_ok=True)
    # The one on PATH may be too old, or a version manager's slow shim.
    (root / "bin/python3").symlink_to(Path(sys.executable).resolve())


def localize(script: str, root: str) -> str:
    return PRIVATE_PATH.sub(lambda match: root + match[0], script)


def _is_our_link(path: Path) -> bool:
    return path.is_symlink() and path.lstat().st_uid == os.geteuid()


def _remove_tree(directory: Path) -> None:
    """Also the directories that a container made read-only."""
    for parent, names, _ in os.walk(directory):
        for child in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not child.is_symlink():
                    child.chmod(0o700)
    shutil.rmtree(directory, ignore_errors=True)


class Machine:
    def __init__(self, directory: Path, record: Record, endpoint: Endpoint | None) -> None:
        """It has no endpoint if another VM took its address while no server was running."""
        self.record = record
        self.reachable = True
        self.connections: set[asyncssh.SSHServerConnection] = set()
        self._directory = directory
        self._endpoint = endpoint
        self._listener: asyncssh.SSHAcceptor | None = None

    async def boot(self, user_data: str) -> None:
        """Returns when the script ends, or soon, so that most VMs pass their first probe."""
        script = self._directory / "user-data"
        script.write_text(localize(user_data, self.record.root))
        with (self._directory / "user-data.log").open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                "/bin/sh",
                script,
                stdin=DEVNULL,
                stdout=log,
                stderr=STDOUT,
                cwd=self._directory,
                env=self._environment(),
                start_new_session=True,
            )
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), BOOT_WAIT)

    async def listen(self) -> None:
        root = Path(self.record.root)
        # Anyone may write in /tmp, and a link that is another user's could lead anywhere.
        if root != self._directory and not _is_our_link(root):
            root.symlink_to(self._directory)
        if self._endpoint:
            self._listener = await asyncssh.listen(
                sock=self._endpoint.socket,
                server_factory=lambda: SshServer(self),
                server_host_keys=[asyncssh.import_private_key(self.record.host_key)],
                authorized_client_keys=asyncssh.import_authorized_keys(self.record.public_key),
                encoding=None,
                allow_pty=False,
                agent_forwarding=False,
                config=None,
                gss_host=None,
                x509_trusted_certs=None,
            )

    async def spawn(self, command: str, pipes: asyncio.SubprocessProtocol) -> None:
        if self.record.destroyed:
            raise OSError("the VM is shutting down")
        await asyncio.get_running_loop().subprocess_exec(
            lambda: pipes,
            "/bin/sh",
            "-c",
            localize(command.removeprefix("sudo "), self.record.root),
            cwd=self._directory,
            env=self._environment(),
            start_new_session=True,
        )

    def set_reachable(self, reachable: bool) -> None:
        self.reachable = reachable
        if not reachable:
            for connection in list(self.connections):
                connection.abort()

    async def tear_down(self, reaper: Reaper, grace: float) -> None:
        self.set_reachable(False)
        if self._listener:
            self._listener.close()
        ours = marks(self.record.id, self.record.address)
        if not self._endpoint:
            del ours[ADDRESS_MARK]
        await reaper.end(ours, grace)
        await asyncio.to_thread(_remove_tree, self._directory)
        if _is_our_link(root := Path(self.record.root)):
            root.unlink()
        if self._endpoint:
            self._endpoint.close()

    def _environment(self) -> dict[str, str]:
        record = self.record
        path = f"{record.root}/bin:{record.environment.get('PATH', os.defpath)}"
        return {**record.environment, "PATH": path, **marks(record.id, record.address)}


class SshServer(asyncssh.SSHServer):
    """One connection to a machine. It accepts the order's key, under any user name."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._machine.connections.add(conn)
        if not self._machine.reachable:
            asyncio.get_running_loop().call_soon(conn.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._machine.connections.discard(self._connection)

    def session_requested(self) -> Session:
        return Session(self._machine.spawn)

"""One SSH connection to one VM, used only once the VM has shown its instance secret."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import asyncssh

from dispatch.model.cloud import SECRET_COPY, SECRET_FILE
from dispatch.model.host import HostRefused, HostUnreachable
from dispatch.model.text import one_line

Connection = asyncssh.SSHClientConnection
Channel = asyncssh.SSHClientProcess[bytes]

CONNECT_TIMEOUT = 30.0
COMMAND_TIMEOUT = 60.0
KEEPALIVE_INTERVAL = 15.0  # a silent peer is dropped after four
MAX_COMMANDS = 8  # sshd allows ten channels by default; the rest are for `open`
CHANNEL_RETRY_PAUSE = 0.05
MAX_OUTPUT = 16 << 20
SHOWN_STDERR = 1000


class Ssh:
    """Connects on demand, and again after a loss. Calls may overlap."""

    def __init__(
        self, address: str, port: int, user: str, key: asyncssh.SSHKey, instance_secret: str
    ) -> None:
        self.address = address
        self._port = port
        self._user = user
        self._key = key
        self._secret = instance_secret.encode()
        self._trusted_key: asyncssh.SSHKey | None = None
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None
        self._turns = asyncio.Semaphore(MAX_COMMANDS)

    async def run(
        self,
        command: str,
        stdin: bytes = b"",
        *,
        as_root: bool = True,
        timeout: float = COMMAND_TIMEOUT,
    ) -> bytes:
        """Its standard output. `timeout` counts from the command's turn, and drops the connection.

        Root's rights reach only the first simple command: wrap a compound one in `sh -c`.
        """
        connection = await self.connect()
        async with self._turns, _deadline(connection, timeout):
            return await _run(connection, self._as_root(command) if as_root else command, stdin)

    async def open(self, command: str) -> Channel:
        """Starts a command as root. The caller owns the channel, and meets asyncssh's errors."""
        connection = await self.connect()
        async with _deadline(connection, COMMAND_TIMEOUT):
            return await _start(connection, self._as_root(command))

    async def connect(self) -> Connection:
        """The verified connection. Callers who wait together share one try, and its failure."""
        if self._connection and not self._connection.is_closed():
            return self._connection
        if not self._connecting or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect(), name=f"ssh {self.address}")
            # Every caller may have left by the time that it fails.
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        connecting = self._connecting
        await asyncio.wait([connecting])
        if connecting.cancelled():
            raise HostUnreachable("the SSH connection was closed")
        return connecting.result()

    def duplicate(self) -> "Ssh":
        """Another connection to the same VM, which trusts the same host key."""
        other = Ssh(self.address, self._port, self._user, self._key, self._secret.decode())
        other._trusted_key = self._trusted_key
        return other

    def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._connection:
            self._connection.abort()
        self._connecting = self._connection = None

    def _as_root(self, command: str) -> str:
        return command if self._user == "root" else f"sudo {command}"

    async def _connect(self) -> Connection:
        connection = await self._dial()
        try:
            host_key = connection.get_server_host_key()
            # A VM with no SECRET_COPY loses its secret at a reboot, so a key is proved only once.
            if host_key is None or host_key != self._trusted_key:
                await self._check_secret(connection)
                self._trusted_key = host_key
        except BaseException:
            connection.abort()
            raise
        self._connection = connection
        return connection

    async def _dial(self) -> Connection:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                return await asyncssh.connect(
                    self.address,
                    self._port,
                    username=self._user,
                    client_keys=[self._key],
                    preferred_auth="publickey",
                    known_hosts=None,  # the instance secret vouches for the key
                    # Nothing is taken from the account that the dispatcher runs as.
                    config=None,
                    agent_path=None,
                    gss_host=None,
                    x509_trusted_certs=None,
                    # asyncssh's first choice, ChaCha20, costs it more CPU for each packet.
                    encryption_algs="^aes128-gcm@openssh.com",
                    compression_algs=["none"],
                    keepalive_interval=KEEPALIVE_INTERVAL,
                )
        except (OSError, ValueError, asyncssh.Error) as error:
            place = f"{self._user}@{self.address}:{self._port}"
            raise HostUnreachable(f"cannot log in to {place}: {_describe(error)}") from None

    async def _check_secret(self, connection: Connection) -> None:
        if not self._secret:
            raise HostUnreachable("the instance has no secret to check its host key by")
        try:
            async with _deadline(connection, CONNECT_TIMEOUT):
                try:
                    shown = await _run(connection, self._as_root(f"cat {SECRET_FILE}"), b"")
                except HostRefused:  # the VM may have rebooted
                    shown = await _run(connection, self._as_root(f"cat {SECRET_COPY}"), b"")
        except HostRefused as error:
            raise HostUnreachable(f"cannot read the instance secret: {error}") from None
        if not hmac.compare_digest(shown, self._secret):
            raise HostUnreachable("the host showed the wrong instance secret")


@asynccontextmanager
async def _deadline(connection: Connection, seconds: float) -> AsyncIterator[None]:
    """Turns any failure of the connection, or lateness, into HostUnreachable."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except (OSError, asyncssh.Error) as error:
        # While its command lives, nothing less makes sshd give a channel back.
        connection.abort()
        await connection.wait_closed()  # or the next call would take it for a live one
        raise HostUnreachable(f"no whole answer over SSH: {_describe(error)}") from None


async def _start(connection: Connection, command: str) -> Channel:
    while True:
        try:
            return await connection.create_process(command, encoding=None)
        except asyncssh.ChannelOpenError as error:
            # sshd frees channels a moment after they close, and may be set to allow fewer than
            # we use. The command has not been sent, so it is safe to ask again.
            if connection.is_closed() or error.code == asyncssh.OPEN_REQUEST_SESSION_FAILED:
                raise
            await asyncio.sleep(CHANNEL_RETRY_PAUSE)


async def _run(connection: Connection, command: str, stdin: bytes) -> bytes:
    channel = await _start(connection, command)
    try:
        with suppress(BrokenPipeError):  # it ended without reading
            channel.stdin.write(stdin)
            channel.stdin.write_eof()
        stdout, stderr = await asyncio.gather(_read(channel.stdout), _read(channel.stderr))
        await channel.wait_closed()
    finally:
        channel.close()
    # A status can overtake the last of the output, so it alone does not prove the reply whole.
    if channel.returncode is None or connection.is_closed():
        raise ConnectionError("the connection was lost")
    if channel.returncode != 0:
        ending = "exit status" if channel.returncode > 0 else "signal"
        # The usual boot probe says "starting" or "degraded", and on its standard output.
        said = one_line((stderr or stdout)[-SHOWN_STDERR:].decode(errors="replace"))
        raise HostRefused(f"{ending} {abs(channel.returncode)}: {said}".removesuffix(": "))
    return stdout


async def _read(stream: asyncssh.SSHReader[bytes]) -> bytes:
    output = bytearray()
    while piece := await stream.read(MAX_OUTPUT):
        output += piece
        if len(output) > MAX_OUTPUT:
            raise ConnectionError(f"the output passed {MAX_OUTPUT >> 20} MiB")
    return bytes(output)


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return one_line(str(error)[:SHOWN_STDERR])

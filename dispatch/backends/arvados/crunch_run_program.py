"""The crunch-run program on one VM: how it gets there, and what it is called."""

import asyncio
import hashlib
import re
import shlex
from contextlib import suppress
from typing import Protocol

import asyncssh

from dispatch.backends.ssh import COMMAND_TIMEOUT, Channel, Ssh
from dispatch.model.host import HostRefused, HostUnreachable

# Arvados's one binary acts as crunch-run under this name, whatever follows the tilde.
NAME = "crunch-run~"
PIECE = 256 << 10
_INTACT = re.compile(rf"^([0-9a-f]{{32}})  .*/{NAME}\1$", re.MULTILINE)


class Program(Protocol):
    async def provide(self, ssh: Ssh) -> str | None:
        """The command that runs it, as shell text; None if the VM has never had it."""


class Installed:
    """It is on the image."""

    def __init__(self, command: str) -> None:
        self._command = command

    async def provide(self, ssh: Ssh) -> str:
        return self._command


class LeftBehind:
    """Whichever copy another dispatcher has deployed."""

    def __init__(self, directory: str) -> None:
        self._prefix = _prefix(directory)

    async def provide(self, ssh: Ssh) -> str | None:
        intact = await _intact_copies(ssh, f"{self._prefix}*")
        return self._prefix + intact[0] if intact else None


class Deployed:
    """Copied to each VM that lacks it, from the one copy that we hold."""

    def __init__(self, directory: str, binary: bytes) -> None:
        self._binary = memoryview(binary)
        self._md5 = hashlib.md5(binary, usedforsecurity=False).hexdigest()
        self._directory = shlex.quote(directory)
        self._path = _prefix(directory) + self._md5

    async def provide(self, ssh: Ssh) -> str:
        if self._md5 not in await _intact_copies(ssh, self._path):
            await self._upload(ssh)
        return self._path

    async def _upload(self, ssh: Ssh) -> None:
        # Never in place: an upload whose connection was lost may hold its file open for hours,
        # and nothing can run that file meanwhile.
        script = (
            f"draft={self._directory}/.upload.$$; trap 'rm -f \"$draft\"' EXIT;"
            f' mkdir -p {self._directory} && cat >"$draft"'
            f' && md5sum <"$draft" | grep -q ^{self._md5}'
            f' && chmod 755 {self._directory} "$draft" && mv "$draft" {self._path}'
        )
        channel = await ssh.open(f"sh -c {shlex.quote(script)}")
        try:
            with suppress(BrokenPipeError):  # its status and its words say why
                await self._send(channel)
            async with asyncio.timeout(COMMAND_TIMEOUT):
                said = await channel.stderr.read(1000)
                await channel.wait_closed()
        except (OSError, asyncssh.Error):
            ssh.close()
            raise HostUnreachable("the upload of crunch-run stalled or was cut") from None
        finally:
            channel.close()
        if channel.returncode is None:
            raise HostUnreachable("the upload of crunch-run was cut")
        if channel.returncode != 0:
            raise HostRefused(f"cannot deploy crunch-run: {said.decode(errors='replace')!a}")

    async def _send(self, channel: Channel) -> None:
        """In pieces, or asyncssh would buffer all 100 MB for each VM."""
        for start in range(0, len(self._binary), PIECE):
            channel.stdin.write(bytes(self._binary[start : start + PIECE]))
            async with asyncio.timeout(COMMAND_TIMEOUT):
                await channel.stdin.drain()
            await asyncio.sleep(0)  # a drain that need not wait does not yield
        channel.stdin.write_eof()


def _prefix(directory: str) -> str:
    return f"{shlex.quote(directory)}/{NAME}"


async def _intact_copies(ssh: Ssh, pattern: str) -> list[str]:
    """The hashes of the files that are what their names say."""
    try:
        output = await ssh.run(f"md5sum {pattern}", as_root=False)
    except HostRefused:
        return []
    return _INTACT.findall(output.decode(errors="replace"))

"""dispatch exec and ssh. The messages are described in dispatch/runner/terminal.py."""

import asyncio
import base64
import os
import signal
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

import click

from dispatch.cli.client import controller_client
from dispatch.cli.options import with_settings
from dispatch.client.connection import Connection, ServiceError
from dispatch.model.text import printable
from dispatch.runner.wire import Decoder, Json, encode

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse as Socket

    from dispatch.config.settings import Settings

FAILED = 255  # as for OpenSSH, so that scripts can tell it from most commands' own
READ_SIZE = 2**16
KEEPALIVE_INTERVAL = 30  # proxies close idle connections

no_tty = click.option("--no-tty", "-T", is_flag=True, help="Use pipes, even from a terminal.")


@click.command()
@click.argument("uuid")
@click.argument("command", nargs=-1, required=True)
@no_tty
@with_settings
def exec(settings: "Settings", uuid: str, command: Sequence[str], no_tty: bool) -> None:
    """Run a command in a running container.

    For a shell: dispatch exec UUID -- sh
    """
    _enter(settings, f"/dispatch/v1/containers/{quote(uuid, safe='')}/exec", command, no_tty)


@click.command()
@click.argument("instance")
@click.argument("command", nargs=-1)
@no_tty
@with_settings
def ssh(settings: "Settings", instance: str, command: Sequence[str], no_tty: bool) -> None:
    """Open a root shell on an instance, or run a command there."""
    _enter(settings, f"/dispatch/v1/ssh?{urlencode({'instance_id': instance})}", command, no_tty)


def _enter(settings: "Settings", target: str, command: Sequence[str], no_tty: bool) -> None:
    connection = controller_client(settings)
    on_terminal = not no_tty and os.isatty(0) and os.isatty(1)
    try:
        status = asyncio.run(_converse(connection, target, command, on_terminal))
    except ServiceError as error:
        click.echo(f"Error: {error}", err=True)
        status = FAILED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    raise SystemExit(status)


async def _converse(
    connection: Connection, target: str, command: Sequence[str], on_terminal: bool
) -> int:
    request: Json = {"command": command}
    if on_terminal:
        request |= {"size": _size(), "term": os.environ.get("TERM", "")}
    async with connection.websocket(target) as socket:
        with suppress(ConnectionError):  # a refusal is waiting to be read
            await socket.send_bytes(encode(request))
        senders = [_send_input(socket), _keep_alive(socket)]
        if on_terminal:
            senders.append(_send_sizes(socket))
        tasks = [asyncio.create_task(sender) for sender in senders]
        try:
            with _raw_terminal() if on_terminal else nullcontext():
                return await _receive(socket)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)  # `_receive` tells of a loss


async def _send_input(socket: "Socket") -> None:
    while data := await _read_input():
        await socket.send_bytes(encode({"input": base64.b64encode(data).decode()}))
    await socket.send_bytes(encode({"input": None}))


async def _read_input() -> bytes:
    """Standard input stays in blocking mode, since other programs share it."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    with suppress(OSError):  # a file cannot be watched, and need not be
        loop.add_reader(0, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(0)
    await asyncio.sleep(0)
    try:
        return os.read(0, READ_SIZE)
    except OSError:
        return b""


async def _send_sizes(socket: "Socket") -> None:
    resized = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized.set)
    while await resized.wait():
        resized.clear()
        await socket.send_bytes(encode({"size": _size()}))


async def _keep_alive(socket: "Socket") -> None:
    while True:
        await asyncio.sleep(KEEPALIVE_INTERVAL)
        await socket.ping()


async def _receive(socket: "Socket") -> int:
    decoder = Decoder()
    async for frame in socket:
        for message in decoder.feed(frame.data) if isinstance(frame.data, bytes) else ():
            if "error" in message:
                raise ServiceError(printable(str(message["error"])))
            if "status" in message:
                return int(message["status"])
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                stream.buffer.write(base64.b64decode(message.get(name, "")))
                stream.buffer.flush()
    raise ServiceError("the connection was lost before the command ended")


@contextmanager
def _raw_terminal() -> Iterator[None]:
    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, saved)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows, columns

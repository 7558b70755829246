"""`dispatch exec` and `dispatch ssh`: a command in a container or on the VM, with a user attached.

The service passes JSON lines between the user and us. The user sends `command` first, with `size`
and `term` to have a terminal, and then `input` (null at its end) or a new `size`. We send `stdout`
and `stderr`, and last `status` or `error`. Bytes are in base64.
"""

from __future__ import annotations

import base64
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import record
from .container_engine import container_name
from .detach import drain
from .files import read
from .processes import Identity, become_subreaper, descendants
from .session import send
from .vm import Vm
from .wire import Decoder, Json, Refusal

READ_SIZE = 2**16
POLL_MILLISECONDS = 200


def serve_terminal(vm: Vm, attempt: str) -> None:
    """With no attempt, the command runs on the VM itself."""
    try:
        messages = _messages()
        send({"status": _run(vm, attempt, next(messages, {}), messages)})
    except Refusal as refusal:
        send({"error": str(refusal)})
    except (KeyError, IndexError, TypeError, ValueError, struct.error):
        send({"error": "the request cannot be understood"})


def _messages() -> Iterator[Json]:
    decoder = Decoder()
    while data := os.read(sys.stdin.fileno(), READ_SIZE):
        yield from decoder.feed(data)


def _run(vm: Vm, attempt: str, request: Json, messages: Iterator[Json]) -> int:
    command, size = request["command"], request.get("size")
    main = None
    if not attempt:
        options = _on_the_vm(command)
    elif (known := _running(vm, attempt)).engine == "process":
        main = Identity(*known.main or ())
        options = _beside(main, command)
    else:
        flags = ["--interactive", *(["--tty", "--env=TERM"] if size else [])]
        name = container_name(vm.attempts / attempt)
        options = {"args": [known.engine, "exec", *flags, name, *command], "env": dict(os.environ)}
    if size:
        options["env"]["TERM"] = request.get("term") or "dumb"
    try:
        child = Command(options, size)
    except OSError as error:
        _send_bytes("stderr", f"dispatch: {options['args'][0]}: {error.strerror}\n".encode())
        return 127 if isinstance(error, FileNotFoundError) else 126
    threading.Thread(target=child.feed, args=[messages], daemon=True).start()
    try:
        return child.relay_output(lambda: main is None or main.alive())
    finally:
        child.hang_up()
        if main:  # as under an engine, nothing of a container may outlive it
            for process in descendants([os.getpid()]):
                process.signal(signal.SIGKILL)


def _running(vm: Vm, attempt: str) -> record.Record:
    known = record.load(vm.attempts / attempt)
    if known.started is None or known.ending:
        raise Refusal("the container is not running")
    return known


def _on_the_vm(command: Sequence[str]) -> dict[str, Any]:
    """One word is a script for the shell, as with ssh. Several are never split or expanded."""
    shell = os.environ.get("SHELL") or "/bin/sh"
    if len(command) < 2:
        command = [shell, "-c", *command] if command else [shell, "-l"]
    return {"args": command, "env": dict(os.environ)}


def _beside(main: Identity, command: Sequence[str]) -> dict[str, Any]:
    """With the environment, directory and user of a container under the process engine."""
    proc = Path(f"/proc/{main.pid}")
    variables = os.fsdecode(read(proc / "environ")).split("\0")
    try:
        owner, directory = proc.stat(), (proc / "cwd").readlink()
    except OSError:
        raise Refusal("the container is not running") from None
    options = {
        "args": command,
        "env": dict(each.split("=", 1) for each in variables if "=" in each),
        "cwd": directory,
    }
    if owner.st_uid != os.geteuid():
        options.update(user=owner.st_uid, group=owner.st_gid, extra_groups=[])
    return options


class Command:
    """With a `size`, in rows and columns, it runs on a terminal, and otherwise on pipes."""

    def __init__(self, options: dict[str, Any], size: Sequence[int] | None) -> None:
        self._on_terminal = bool(size)
        self._child_ended = become_subreaper()
        if size:
            self._input, theirs = os.openpty()
            self._resize(size)
            self._outputs = {self._input: "stdout"}
            ends = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
            options = {**options, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY)}
        else:
            (stdin, self._input), (out, stdout), (err, stderr) = (os.pipe() for _ in range(3))
            self._outputs = {out: "stdout", err: "stderr"}
            ends = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        self._process = subprocess.Popen(**{**options, **ends}, start_new_session=True)
        for descriptor in set(ends.values()):
            os.close(descriptor)

    def feed(self, messages: Iterator[Json]) -> None:
        with suppress(KeyError, TypeError, ValueError, struct.error):
            for message in messages:
                with suppress(OSError):  # it has closed its input
                    self._obey(message)
        self.hang_up()

    def _obey(self, message: Json) -> None:
        if "size" in message:
            self._resize(message["size"])
        elif message["input"] is not None:
            data = base64.b64decode(message["input"])
            while data:
                data = data[os.write(self._input, data) :]
        elif not self._on_terminal:
            os.close(self._input)
            self._input = -1

    def _resize(self, size: Sequence[int]) -> None:
        fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def hang_up(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGHUP)

    def relay_output(self, container_lives: Callable[[], bool]) -> int:
        """Returns its exit status, without waiting for what it has left in the background."""
        poll = select.poll()
        poll.register(self._child_ended, select.POLLIN)
        poll.register(sys.stdin, 0)  # only to hear of a hang-up, while `feed` is blocked
        for descriptor in self._outputs:
            poll.register(descriptor, select.POLLIN)
        while True:
            status = self._process.poll()
            ready = dict(poll.poll(POLL_MILLISECONDS if status is None else 0))
            if ready.pop(self._child_ended, None):
                drain(self._child_ended)
            if sys.stdin.fileno() in ready:
                raise Refusal("the connection was closed")
            if not container_lives():
                raise Refusal("the container has ended")
            if status is not None and not ready:
                return status if status >= 0 else 128 - status
            for descriptor in ready:
                if data := _read(descriptor):
                    _send_bytes(self._outputs[descriptor], data)
                else:
                    poll.unregister(descriptor)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, READ_SIZE)
    except OSError:  # how a terminal says that its other end is closed
        return b""


def _send_bytes(stream: str, data: bytes) -> None:
    send({stream: base64.b64encode(data).decode()})

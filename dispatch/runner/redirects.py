"""An executor's standard streams as files of its container.

The relay does the copying, so that an image needs no shell.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from .container_options import Mount
from .volumes import locate, make_directory
from .wire import Json
from .workload import NotStarted

STREAMS = ("stdin", "stdout", "stderr")  # in the order of their numbers


class Redirects:
    """The open files. They are opened while nothing of the container runs to swap them."""

    def __init__(self, spec: Json, mounts: Sequence[Mount]) -> None:
        """Raises NotStarted, with exit code 1 as in a shell."""
        self.failure = ""
        self.attachment: int | None = None  # the socket on which the engine takes standard input
        self._paths = {number: spec[name] for number, name in enumerate(STREAMS) if spec.get(name)}
        self._files: dict[int, BinaryIO] = {}
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for number, path in self._paths.items():
                try:
                    self._files[number] = self._open(number, locate(mounts, path, number > 0))
                except OSError as error:
                    raise NotStarted("exit", self._describe(number, error), 1) from None
            on_failure.pop_all()

    def _open(self, number: int, place: Path) -> BinaryIO:
        if place.exists() and not place.is_file():  # a container may make a device or a FIFO
            raise OSError("it is not a file")
        if number == 0:
            return place.open("rb")
        if number == 2 and 1 in self._files and self._files[1].name == str(place):
            return self._files[1]
        make_directory(place.parent)
        # Not for appending: Cromwell's script writes the same bytes to the same file itself.
        file = place.open("wb")
        with suppress(PermissionError):
            place.chmod(0o666)  # each image chooses its user
        return file

    @property
    def descriptors(self) -> list[int]:
        files = [file.fileno() for file in self._files.values()]
        return files if self.attachment is None else [*files, self.attachment]

    def feed(self) -> None:
        """Starts to send standard input, if there is any."""
        if self.attachment is not None:
            threading.Thread(target=self._send, args=[self.attachment], daemon=True).start()

    def _send(self, descriptor: int) -> None:
        with socket.socket(fileno=descriptor) as connection:
            connection.setblocking(True)
            try:
                connection.sendfile(self._files[0])
            except ConnectionError:
                pass  # it has ended without reading all of it
            except OSError as error:
                self.failure = self._describe(0, error)
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

    def copy(self, number: int, data: bytes) -> None:
        if number in self._files and not self.failure:
            try:
                self._files[number].write(data)
                self._files[number].flush()
            except OSError as error:
                self.failure = self._describe(number, error)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _describe(self, number: int, error: OSError) -> str:
        return f"{STREAMS[number]}: {self._paths[number][:300]}: {error.strerror or error}"

"""The session's side of daemons: it writes what is wanted, and sees that each has a supervisor."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .daemon_files import describe
from .daemon_supervisor import keep_running
from .detach import StatusFifos, start_supervisor, wake
from .files import read_json, remove_tree, write_atomically
from .vm import DAEMON_NAME, Vm, entries
from .wire import Json, encode


class Daemons:
    def __init__(self, vm: Vm, status_fifos: StatusFifos, announce: Callable[[], None]) -> None:
        self._vm = vm
        self._status_fifos = status_fifos
        self._announce = announce
        self._known: dict[str, Json] = {}
        self._unwatched: set[str] = set()
        for directory in entries(vm.daemons, DAEMON_NAME):
            self._refresh(directory.name)

    def describe(self) -> list[Json]:
        for name in list(self._unwatched):
            self._refresh(name)
        return list(self._known.values())

    def run(self, name: str, spec: Json) -> None:
        directory = self._vm.daemons / name
        directory.mkdir(mode=0o700, exist_ok=True)
        write_atomically(directory / "wanted", encode(spec))
        wake(directory)
        self._refresh(name)

    def stop(self, name: str) -> None:
        directory = self._vm.daemons / name
        if directory.exists():
            (directory / "wanted").unlink(missing_ok=True)
            wake(directory)
            self._refresh(name)

    def _refresh(self, name: str) -> None:
        self._unwatched.add(name)
        with suppress(OSError):  # each probe tries again
            self._ensure_supervisor(name)
            self._unwatched.discard(name)
        status = describe(self._vm.daemons / name)
        if status != self._known.get(name):
            self._announce()
        if status:
            self._known[name] = status
        else:
            self._known.pop(name, None)

    def _ensure_supervisor(self, name: str) -> None:
        directory = self._vm.daemons / name
        while directory.exists():
            if self._status_fifos.supervised(directory, partial(self._refresh, name)):
                return
            if not read_json(directory / "wanted") and not read_json(directory / "status"):
                remove_tree(directory)
                return
            start_supervisor(self._vm, directory, partial(keep_running, self._vm, directory))

"""The process that keeps one daemon running, updates it, and undoes an update that fails."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from .daemon_files import target
from .detach import Fifos
from .engines import await_stop, kill, make_workload
from .event_loop import EventLoop, after
from .files import flush, read_json, write_atomically
from .health_check import excerpt
from .output import RotatingOutput
from .processes import Identity, identify
from .vm import Vm
from .wire import Json, encode
from .workload import NotStarted, Workload

FIRST_BACKOFF = 0.5
MAX_BACKOFF = 60.0
READY_COMMAND_TIMEOUT = 30.0
# A daemon must run this long to count as ready, since a bad config takes a moment to make it exit.
SETTLE = 0.5
SETTLE_AFTER_UPDATE = 2.0


def keep_running(vm: Vm, directory: Path, fifos: Fifos) -> None:
    supervisor = DaemonSupervisor(vm, directory, fifos)
    supervisor.clear_leftovers()
    supervisor.run()


class DaemonSupervisor:
    def __init__(self, vm: Vm, directory: Path, fifos: Fifos) -> None:
        self._vm = vm
        self._directory = directory
        self._loop = EventLoop(directory, fifos, RotatingOutput(directory / "output.log"))
        self._status = read_json(directory / "status")
        self._target = target(directory, self._status)

    def clear_leftovers(self) -> None:
        """Ends a copy that a killed supervisor or an earlier boot left: we cannot supervise it."""
        if engine := self._status.get("engine"):
            workload = make_workload(self._vm, engine, self._directory, self._loop)
            main = self._status.get("main")
            workload.adopt(Identity(*main) if main else None)
            self._end(workload, self._status["stop_timeout"])

    def run(self) -> None:
        backoff, failure = FIRST_BACKOFF, ""
        while (spec := self._current_target()) and not self._loop.terminated:
            steady = after(MAX_BACKOFF)
            failure = self._run_once(spec, failure)
            if not failure:
                backoff = FIRST_BACKOFF
            elif self._is_update(spec):
                self._reject(spec, failure)
                failure = ""
            else:
                backoff = FIRST_BACKOFF if steady() else backoff
                self._publish(detail=f"{failure}; restarting in {backoff:g}s")
                self._loop.pause(backoff, partial(self._superseded, spec))
                backoff = min(2 * backoff, MAX_BACKOFF)
        if not self._loop.terminated:
            (self._directory / "proven").unlink(missing_ok=True)
            (self._directory / "status").unlink(missing_ok=True)

    def _run_once(self, spec: Json, last_failure: str) -> str:
        """Returns once all its processes have gone, with what went wrong; empty if superseded."""
        self._publish(
            **{key: spec[key] for key in ("version", "claim", "engine", "stop_timeout")},
            supervisor=identify(os.getpid()),
            main=None,
            ready=False,
            detail=f"{last_failure}; restarting" if last_failure else "starting",
        )
        workload = make_workload(self._vm, spec["engine"], self._directory, self._loop)
        try:
            failure = self._follow(workload, spec)
        except (NotStarted, OSError, ValueError) as error:
            failure = f"it could not start: {error}"
        failure = "" if self._superseded(spec) else failure
        self._publish(ready=False, detail=failure or "stopping")
        self._end(workload, spec["stop_timeout"])
        return failure

    def _follow(self, workload: Workload, spec: Json) -> str:
        def over() -> bool:
            return self._superseded(spec) or workload.finished()

        update, late = self._is_update(spec), after(spec["start_timeout"])
        workload.prepare(spec, lambda: self._superseded(spec))
        workload.start(spec)
        self._publish(main=workload.main)
        if update or not spec["ready_command"]:
            self._loop.pause(SETTLE_AFTER_UPDATE if update else SETTLE, over)
        interval = 0.05
        while not over() and (problem := self._why_unready(workload, spec)):
            if update and late():
                return f"it was not ready within {spec['start_timeout']:g}s: {problem}"
            self._publish(detail=problem)
            self._loop.pause(interval, over)
            interval = min(1.5 * interval, 1.0)
        if not over():
            self._prove(spec)
        while not over():
            self._loop.wait()
        ending = workload.ending()
        return ending.detail or f"it exited with status {ending.exit_code}"

    def _why_unready(self, workload: Workload, spec: Json) -> str:
        """Empty if it is ready."""
        if not spec["ready_command"]:
            return ""
        late = after(min(READY_COMMAND_TIMEOUT, spec["start_timeout"]))
        status, said = workload.check(
            spec["ready_command"], lambda: late() or self._superseded(spec)
        )
        if status == 0:
            return ""
        outcome = "did not end in time" if status is None else f"exited with status {status}"
        return f"its ReadyCommand {outcome}: {excerpt(said, spec)}".removesuffix(": ")

    def _prove(self, spec: Json) -> None:
        if self._is_update(spec):
            self._status.update(rejected="", rejection="")
        with suppress(OSError):
            write_atomically(self._directory / "proven", encode(spec))
            flush(self._directory / "proven")
        self._publish(ready=True, detail="")

    def _reject(self, spec: Json, failure: str) -> None:
        version = spec["version"]
        self._publish(rejected=version, rejection=f"version {version} was undone: {failure}")
        self._target = target(self._directory, self._status)

    def _end(self, workload: Workload, stop_timeout: float) -> None:
        if not self._loop.terminated and not workload.finished():
            workload.signal(signal.SIGTERM)
            await_stop(workload, time.monotonic() + stop_timeout)
        kill(workload, lambda: self._publish(detail="it has outlived SIGKILL"))
        self._loop.copy_output()
        workload.remove()

    def _is_update(self, spec: Json) -> bool:
        return read_json(self._directory / "proven").get("version") not in (None, spec["version"])

    def _current_target(self) -> Json:
        if self._loop.woken:
            self._loop.woken = False
            self._target = target(self._directory, self._status)
        return self._target

    def _superseded(self, spec: Json) -> bool:
        return self._loop.terminated or self._current_target().get("version") != spec["version"]

    def _publish(self, **facts: object) -> None:
        status = {**self._status, **facts}
        if status == self._status:
            return
        self._status = status
        try:
            write_atomically(self._directory / "status", encode(status))
        except OSError:
            # Better no status, which reads as not ready, than an old one that says ready.
            (self._directory / "status").unlink(missing_ok=True)
        self._loop.notify()

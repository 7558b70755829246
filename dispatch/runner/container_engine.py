"""A workload in a container, under Docker or podman.

What its supervisor and its relay learn goes in a file of notes, for any later supervisor: `id`,
the `init`, `monitor` and `relay` processes, and the facts of `Engine.follow`.
"""

from __future__ import annotations

import hashlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from .blame import start_failure
from .container_options import SCRATCH, options_of
from .docker import Docker
from .engine_api import Engine, EngineDown, EngineError, EngineTimeout, State
from .event_loop import EventLoop, Result, Streak, after
from .files import append_line, read, read_json, remove_tree
from .gauges import Cgroup, Reading
from .images import ImageFetcher, check_name
from .podman import Podman
from .processes import Identity, identify, in_cgroup, parent_of
from .record import Ending
from .redirects import Redirects
from .relay import relay
from .vm import Vm
from .volumes import with_volumes
from .wire import Json, encode
from .workload import GOING_DOWN, MARKER, NotStarted, Workload, ending_of

T = TypeVar("T")

RETRY_PAUSE = 0.5
VOLUMES = "volumes"


def container_name(directory: Path) -> str:
    """The hash keeps apart the containers of loopback VMs, which share one engine."""
    return f"dispatch-{directory.name}-{hashlib.sha256(os.fsencode(directory)).hexdigest()[:8]}"


class Container(Workload):
    def __init__(self, vm: Vm, directory: Path, loop: EventLoop) -> None:
        super().__init__(vm, directory, loop)
        self._engine: Engine = Docker(vm) if vm.engine == "docker" else Podman(vm, directory, loop)
        self._engine.wait = loop.wait_for
        self._name = container_name(directory)
        self._notes_file = directory / "container"
        self._cpu_seconds = self._cpu_of_earlier_commands = 0.0
        self._forget()

    def _forget(self) -> None:
        self._notes: Json = {}
        self._redirects = Redirects({}, ())
        self._created = False  # true as soon as we have asked for that
        self._signalled = False  # by us
        self._ending: Ending | None = None
        self._cgroup: Cgroup | None = None
        self._time_to_ask = after(0)
        self._unanswered, self._end_unreported = Streak(), Streak()

    def prepare(self, spec: Json, unwanted: Callable[[], bool]) -> None:
        check_name(spec["image"])
        options = options_of(self.vm, spec, self.scratch, self._variables(spec))
        fetcher = ImageFetcher(self._engine, self.loop, spec, unwanted)
        try:
            image = self._through_a_restart(fetcher.fetch, unwanted)
        except EngineDown as error:
            raise NotStarted("start_failed", str(error)) from None
        # By its id, since a neighbour's pull may move the tag before the container is created.
        self._options, self.image_digest = options._replace(image=image.id), image.digest
        self.scratch.mkdir(exist_ok=True)
        self.scratch.chmod(0o1777)  # the image chooses the user
        mounts = with_volumes(options.mounts, spec, self.directory / VOLUMES)
        self._options = self._options._replace(mounts=mounts)

    def _variables(self, spec: Json) -> dict[str, str]:
        gpus = spec["claim"]["gpus"]
        # Inside, the devices that it was given are numbered from 0.
        own = self.own_variables(gpus if self.vm.loopback else range(len(gpus)))
        if self.vm.gpu_stack == "cuda" and not self.vm.loopback:
            # CUDA's images say "all", which NVIDIA's runtime would obey.
            own["NVIDIA_VISIBLE_DEVICES"] = ",".join(map(str, gpus)) or "void"
        return {"TMPDIR": SCRATCH, **spec["environment"], **own, MARKER: SCRATCH}

    def start(self, spec: Json) -> None:
        self._redirects = Redirects(spec, self._options.mounts)
        try:
            with closing(self._redirects):
                self._through_a_restart(self._create)
            self._start()
        except EngineError as error:
            raise self._failed(start_failure(self.vm.engine, str(error), error.status)) from None
        except (EngineDown, OSError) as error:
            raise self._failed(NotStarted("start_failed", str(error))) from None

    def _create(self) -> None:
        if self._created:  # by a request whose answer was lost, perhaps
            with suppress(EngineError):
                self._engine.remove(self._name)
        self._created = True
        self._notes = {"id": self._engine.create(self._name, self._options)}
        self._notes["redirected"] = bool(self._redirects.descriptors)
        self._notes_file.write_bytes(encode(self._notes))
        self._start_relay()

    def _start(self) -> None:
        try:
            self._engine.start(self._name)
        except EngineDown as error:  # it may have run, so this must not be called a failed start
            self._abandon(str(error))
        else:
            self._confirm_start()

    def _confirm_start(self) -> None:
        with suppress(EngineDown, EngineError):
            state = self._engine.inspect(self._name)
            if state.unstarted:
                self._abandon("its supervisor was killed before it could start")
            self._note_processes(state)

    def _failed(self, failure: NotStarted) -> NotStarted:
        self._stop_relay()
        self._ending = failure.ending
        return failure

    def _start_relay(self, running: bool = False) -> None:
        with ExitStack() as stack:
            attached = stack.enter_context(self._engine.attach(self._name))
            if not running and self._options.has_stdin:
                stdin = stack.enter_context(self._engine.attach_stdin(self._name))
                self._redirects.attachment = stdin.fileno()
            streams, facts = self._engine.follow(self._notes["id"])
            held = [stack.enter_context(stream).fileno() for stream in streams]
            if running and self._engine.inspect(self._name).ended:
                return  # Docker would keep the attachment open, for the container's next start
            files = (self.loop.output, self.loop.errors), self._notes_file, self._redirects
            work = partial(relay, self._engine, attached, facts, *files)
            held += self._redirects.descriptors
            self.child = self.loop.fork(work, self.vm.crash_log, attached.fileno(), *held)
        self._note(relay=identify(self.child.pid), gap_marked=False)

    def _note_processes(self, state: State) -> None:
        # The pid may be of another pid namespace, or another machine's, as with Docker Desktop.
        if state.pid and in_cgroup(state.id, [state.pid]):
            self._note(init=identify(state.pid), monitor=parent_of(state.pid))
            self._watch_processes()

    def _watch_processes(self) -> None:
        init = self._process("init")
        self.loop.wake_at_end_of(self._process("monitor"))
        self.loop.wake_at_end_of(init)  # to read its cgroup once more, before that is removed
        if init and init.alive():
            self._cgroup = Cgroup(read(Path(f"/proc/{init.pid}/cgroup")))

    def measure(self) -> Reading | None:
        cgroup = self._cgroup
        if self.is_ending():
            self._cgroup = None
        if not (reading := cgroup and cgroup.read()):
            return None
        self._cpu_seconds = self._cpu_of_earlier_commands + reading.cpu_seconds
        return Reading(reading.ram, self._cpu_seconds)

    def is_ending(self) -> bool:
        return self._cgroup is not None and self._has_died("init")

    def adopt(self, main: Identity | None) -> None:
        self._created = True
        self._notes = read_json(self._notes_file)
        if not self._notes:  # release 0.1 has no notes, and `docker run` in place of a relay
            super().adopt(main)
        elif "init" not in self._notes:
            self._confirm_start()
        self._watch_processes()

    def check(self, command: Sequence[str], give_up: Callable[[], bool]) -> Result:
        # Not by the API, through which podman keeps a process for five minutes after each check.
        return self.loop.run([self.vm.engine, "exec", self._name, *command], os.environ, give_up)

    def finished(self) -> bool:
        return self.gone()

    def gone(self) -> bool:
        if self._created and not self._ending:
            self._ending = self._look()
        return not self._created or self._ending is not None

    def _look(self) -> Ending | None:
        """How it ended; None while any of it may be running."""
        # Checked in this order, since a healthy monitor exits just after its container does.
        if self._has_died("monitor") and self._is_alive("init"):
            self._abandon(f"{self.vm.engine}'s monitor of it was killed")
        if self._relaying():
            if self._end_unreported.lasts(self._has_died("init"), self.vm.engine_timeout):
                self._abandon(f"{self.vm.engine} did not report its end")
            return None
        self._notes.update(read_json(self._notes_file))
        if "lost" in self._notes:
            return None if self._kill_directly(signal.SIGKILL) else self._lost(self._notes["lost"])
        if "exit_code" in self._notes:
            return self._exited(self._notes["exit_code"], self._notes.get("out_of_memory", False))
        if self._notes.get("redirected"):  # a new relay would leave a gap in the files
            self._abandon(f"the link to {self.vm.engine} broke while its streams were copied")
            return None
        if not self._time_to_ask():
            return None
        self._time_to_ask = after(RETRY_PAUSE)
        try:
            return self._recover()
        except (EngineDown, EngineError, OSError) as error:
            return self._without_engine(str(error))

    def _recover(self) -> Ending | None:
        """The relay has gone without seeing the container end."""
        state = self._engine.inspect(self._name)
        if state.unstarted:
            return self._lost(f"{self.vm.engine} has no record that it ran")
        if state.ended and not self._notes:  # release 0.1's client has copied the output
            return self._exited(state.exit_code, state.out_of_memory)
        if state.ended and self._engine.stops_containers_on_restart:
            return self._lost(f"it ended while {self.vm.engine} was restarting or out of reach")
        self._mark_gap()
        if state.ended:
            return self._exited(state.exit_code, state.out_of_memory)
        self._note(id=state.id)
        self._note_processes(state)
        self._start_relay(running=True)
        self._unanswered = Streak()
        return None

    def _without_engine(self, why: str) -> Ending | None:
        """With live-restore, a container outlasts a restart of Docker."""
        overdue = self._unanswered.lasts(True, self.vm.engine_timeout)
        if overdue or ("id" in self._notes and not self._processes()):
            self._abandon(why)
        return None

    def _abandon(self, why: str) -> None:
        """Has it killed, and run again: its output or its exit status can no longer be had."""
        if "lost" not in self._notes:
            self._note(lost=why)
        self._kill_directly(signal.SIGKILL)
        self._stop_relay()

    def _exited(self, code: int, out_of_memory: bool) -> Ending:
        if self._notes.get("signalled") and not self._signalled:
            return Ending("vm_lost", None, f"{self.vm.engine} stopped it, as it does to restart")
        if code < 0:
            return self._lost(f"{self.vm.engine} lost track of how it ended")
        if not self.vm.loopback and _is_shutting_down():
            return GOING_DOWN
        if code and out_of_memory:
            return Ending("out_of_memory", code, "it used more RAM than it asked for")
        if not code and (reason := self._notes.get("redirect_failed")):
            return Ending("exit", 1, reason)
        if code and (reason := self._notes.get("not_executed")):
            code = 127 if "No such file" in reason else 126
            return Ending("exit", code, f"its command cannot be run in its image: {reason}")
        return ending_of(128 - code if 128 < code <= 128 + signal.SIGRTMAX else code)

    def _lost(self, why: str) -> Ending:
        if "relay" in self._notes:
            self._mark_gap()
        return Ending("vm_lost", None, why)

    def _mark_gap(self) -> None:
        if not self._notes.get("gap_marked"):
            self.loop.mark(f"output may be missing here: the link to {self.vm.engine} broke")
            self._note(gap_marked=True)

    def signal(self, number: int) -> None:
        self._signalled = True
        try:
            self._engine.kill(self._name, signal.Signals(number).name)
        except EngineError:
            pass  # it has ended, or is about to
        except EngineDown:
            self._kill_directly(number)

    def _kill_directly(self, number: int) -> bool:
        """Returns whether anything of it was there."""
        processes = self._processes()
        for process in processes:
            process.signal(number)
        return bool(processes)

    def _processes(self) -> list[Identity]:
        if init := self._process("init"):  # the kernel ends the others along with it
            return [init] if init.alive() else []
        return in_cgroup(self._notes["id"]) if "id" in self._notes else []

    def ending(self) -> Ending:
        return self._ending or Ending("vm_lost", None, "it was never created")

    def reset(self) -> None:
        self._remove_container()
        self._forget()
        self._cpu_of_earlier_commands = self._cpu_seconds
        super().reset()

    def remove(self) -> None:
        self._remove_container()
        remove_tree(self.directory / VOLUMES)
        super().remove()

    def _remove_container(self) -> None:
        if self._created:
            with suppress(EngineDown, EngineError):
                self._through_a_restart(partial(self._engine.remove, self._name))
        self._engine.close()
        with suppress(OSError):
            self._notes_file.unlink()
        remove_tree(self.directory / "auth")  # where release 0.1 kept a login during a pull

    def _through_a_restart(
        self, action: Callable[[], T], unwanted: Callable[[], bool] = lambda: False
    ) -> T:
        down = Streak()
        while True:
            try:
                return action()
            except EngineTimeout:
                raise
            except EngineDown:
                if down.lasts(True, self.vm.engine_grace) or unwanted() or self.loop.terminated:
                    raise
            self.loop.pause(RETRY_PAUSE)

    def _relaying(self) -> bool:
        if self.child:
            return self.child.status is None
        return not self.unsupervised.gone() if self.unsupervised else self._is_alive("relay")

    def _stop_relay(self) -> None:
        if process := self._process("relay"):
            process.signal(signal.SIGKILL)

    def _process(self, role: str) -> Identity | None:
        return Identity(*self._notes[role]) if self._notes.get(role) else None

    def _is_alive(self, role: str) -> bool:
        process = self._process(role)
        return process is not None and process.alive()

    def _has_died(self, role: str) -> bool:
        return self._process(role) is not None and not self._is_alive(role)

    def _note(self, **facts: object) -> None:
        self._notes.update(facts)
        with suppress(OSError):
            append_line(self._notes_file, encode(facts))


def _is_shutting_down() -> bool:
    """systemd may stop a container before its supervisor, and the command may then exit with 0."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["systemctl", "is-system-running"]
        return subprocess.run(command, capture_output=True, timeout=10).stdout == b"stopping\n"
    return False

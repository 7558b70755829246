"""The process that runs one attempt to its end, whether or not a dispatcher is connected."""

from __future__ import annotations

import errno
import math
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import executors, meter, record, spot
from .daemon_files import unready_daemons
from .detach import Fifos
from .engines import kill, make_workload
from .event_loop import EventLoop
from .files import flush, size_of
from .health_check import HealthCheck
from .output import HEAD, SWITCHES, TAIL, CappedOutput
from .processes import BOOT, Identity
from .record import Ending
from .staging import SUCCEEDED, Staging
from .vm import Vm
from .wire import Json
from .workload import GOING_DOWN, NOT_TEXT, STATUS_LOST, TOO_LONG, NotStarted, ending_of

# Results of shorter runs are not synced to disk: if a crash loses one, it is cheap to run again.
FLUSH_AFTER = 5.0
SHUTDOWN_GRACE = 0.5
COLLECTION_TIME = 3.0  # before a spot VM is taken, for the last of the output to be fetched
REAPING_GRACE = 2.0  # for the session to note the status of a container that it inherited

CANCELLED = Ending("cancelled", None, "stopped by the dispatcher")
RECLAIMED = Ending("vm_lost", None, "the cloud reclaimed its spot VM")
REBOOTED = Ending("vm_lost", None, "the VM rebooted")
CORRUPT = Ending("vm_lost", None, "its record on the VM is corrupt")
# Not vm_lost, which would repeat a command that has finished. Docker also uses 255 for this.
ENDED_UNSEEN = Ending("exit", 255, STATUS_LOST.detail)
NEVER_LAUNCHED = Ending("start_failed", None, "its supervisor was killed before it could start")
OUTPUT_CUT = (
    f"its output was cut between the first {HEAD >> 20}MiB and the last {TAIL >> 20}MiB: "
    "write data to a file, and name that with --output"
)


def supervise(vm: Vm, directory: Path, spec: Json | None, fifos: Fifos) -> bool:
    """With no spec, it takes over from a supervisor that has died, and starts nothing.

    Returns whether this process is fit to supervise another attempt.
    """
    output = CappedOutput(vm.output(directory.name), directory / SWITCHES)
    loop = EventLoop(directory, fifos, output)
    supervisor = Supervisor(vm, directory, loop, output)
    supervisor.conclude(supervisor.run(spec) if spec else supervisor.take_over())
    loop.close()
    return loop.childless and not loop.terminated


class Supervisor:
    def __init__(self, vm: Vm, directory: Path, loop: EventLoop, output: CappedOutput) -> None:
        self._vm = vm
        self._directory = directory
        self._record = record.load(directory)
        self._output = output
        self._loop = loop
        self._workload = make_workload(vm, self._record.engine or vm.engine, directory, self._loop)
        self._staging = Staging(vm, directory, loop, self._interruption)
        self._meter: meter.Meter | None = None
        self._reclaimed_at = spot.reclaimed_at(vm)

    def run(self, spec: Json) -> Ending:
        try:
            spec = self._staging.lay_out(spec)
        except OSError as error:
            return Ending("start_failed", None, f"the VM could not start it: {error}")
        run = self._run_executors if spec.get("executors") else self._run_command
        return self._store_outputs(run(spec))

    def _store_outputs(self, ending: Ending) -> Ending:
        if not self._staging.has_outputs:
            return ending
        self._note(ran=ending)
        if self._meter:
            self._meter.finish()  # the upload is no part of its run time
        return self._staging.store(ending)

    def _run_executors(self, spec: Json) -> Ending:
        first, *later = specs = executors.specs_of(spec)
        self._note(ignore_errors=[each["ignore_error"] for each in specs])
        ending = self._end_executor(self._run_command(first, later))
        for each in later:
            if ending != SUCCEEDED:
                break
            self._workload.reset()
            # Its image was fetched before the first began.
            ending = self._end_executor(self._run_command({**each, "pull": "missing"}))
        return ending

    def _end_executor(self, ending: Ending) -> Ending:
        runs, ignore_errors = self._record.executors, self._record.ignore_errors
        if not runs or "exit_code" in runs[-1]:  # it was never launched
            return ending
        self._loop.copy_output()
        self._note(executors=executors.ended(runs, ending, self._output_size()))
        self._loop.notify()
        number = len(runs)
        return executors.outcome(ending, number, len(ignore_errors), ignore_errors[number - 1])

    def _run_command(self, spec: Json, later: Sequence[Json] = ()) -> Ending:
        try:
            self._launch(spec, later)
        except NotStarted as failure:
            ending = failure.ending
        except OSError as error:
            ending = Ending("start_failed", None, f"the VM could not start it: {error}")
            ending = TOO_LONG if error.errno == errno.E2BIG else ending
        except ValueError:  # not shown, since its text might quote a secret
            ending = NOT_TEXT
        else:
            return self._follow(spec)
        self._kill()
        if ending.cause == "exit":  # as in a shell, this counts as a run of the command
            self._output.write(f"dispatch: {ending.detail}\n".encode(errors="replace"))
            self._note(started=self._record.started or time.monotonic())
        return self._interruption() or ending

    def _launch(self, spec: Json, later: Sequence[Json]) -> None:
        # The images of later executors too, so that a bad one is found before any work is done.
        for each in (*later, spec):
            self._workload.prepare(each, lambda: self._interruption() is not None)
        if self._record.started is None:
            before_inputs = time.monotonic() - self._record.accepted
            self._staging.fetch()
            self._await_daemons(time.monotonic() - before_inputs + spec["start_timeout"])
            record.add(self._directory, launched=True, image_digest=self._workload.image_digest)
        elif reason := self._interruption():
            raise NotStarted.of(reason)
        if self._record.ignore_errors:
            offset = self._output_size()
            self._note(executors=executors.begun(self._record.executors, offset), main=None)
        self._workload.start(spec)
        self._note(started=self._record.started or time.monotonic(), main=self._workload.main)
        self._loop.notify()

    def _output_size(self) -> int:
        return size_of(self._vm.output(self._directory.name))

    def _await_daemons(self, deadline: float) -> None:
        self._loop.wait(0)
        while not self._interruption():
            unready = ", ".join(unready_daemons(self._vm))
            if not unready:
                return
            if time.monotonic() >= deadline:
                raise NotStarted("start_failed", f"daemons not ready by StartTimeout: {unready}")
            self._loop.wait(0.1)
        raise NotStarted("start_failed", "interrupted")

    def take_over(self) -> Ending:
        before = self._record
        self._workload.adopt(Identity(*before.main) if before.main else None)
        self._staging.adopt()
        if before.ending:
            return Ending(*before.ending)
        if before.boot and before.boot != BOOT:
            self._kill()
            return REBOOTED
        if before.ran:
            return self._store_outputs(Ending(*before.ran))
        if before.boot and not before.launched:
            self._kill()
            return self._interruption() or NEVER_LAUNCHED
        if before.ignore_errors and not executors.last_is_running(before):
            self._kill()
            return self._interruption() or executors.REST_FORGOTTEN
        if before.boot and before.started is None:
            self._note(started=time.monotonic())
        ending = self._end_executor(self._follow({}))
        return self._store_outputs(ending) if before.boot else CORRUPT

    def _follow(self, spec: Json) -> Ending:
        devices = self._record.claim["gpus"] if self._record.claim else ()
        so_far = meter.load(self._directory)  # under an earlier supervisor
        self._meter = self._meter or meter.Meter(self._workload, devices, so_far)
        started, limit = self._record.started, self._record.time_limit
        deadline = started + limit if started is not None and limit else math.inf
        check = HealthCheck(self._workload, self._record.health_check, self._record.health, spec)
        while not self._workload.finished():
            if reason := self._interruption():
                return self._stop(reason)
            if time.monotonic() >= deadline:
                return self._stop(Ending("time_limit", None, f"ran past its limit of {limit:g}s"))
            if self._is_reclaimed_within(spot.REPLICA_FAILS):
                news = check.fail("the cloud is about to reclaim its spot VM")
            else:
                news = check.run_if_due(self._is_over)
            if news:
                self._note(**news)
                self._loop.notify()
            self._loop.wait(min(deadline, check.due, self._meter.update()) - time.monotonic())
        self._kill()
        ending = self._how_it_ended()
        if ending.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL):
            # A shutdown signals every process, and may have reached the container before us.
            self._loop.pause(SHUTDOWN_GRACE, lambda: self._loop.terminated)
        if self._loop.terminated:  # even after 0, which may be the command's answer to TERM
            return GOING_DOWN
        return ENDED_UNSEEN if ending is STATUS_LOST else ending

    def _is_over(self) -> bool:
        return self._interruption() is not None or self._workload.finished()

    def _how_it_ended(self) -> Ending:
        ending = self._workload.ending()
        if ending is not STATUS_LOST or not self._record.main:
            return ending
        self._loop.pause(REAPING_GRACE, lambda: record.load(self._directory).status is not None)
        status = record.load(self._directory).status
        return ending if status is None else ending_of(status)

    def _interruption(self) -> Ending | None:
        if self._loop.woken:
            self._loop.woken = False
            self._reclaimed_at = spot.reclaimed_at(self._vm)
            if record.load(self._directory).cancelled:
                self._record = self._record._replace(cancelled=True)
        if self._record.cancelled:
            return CANCELLED
        is_serving = self._record.health != "starting"  # only a replica ever is
        if self._is_reclaimed_within(spot.REPLICA_STOPS if is_serving else math.inf):
            return RECLAIMED
        return GOING_DOWN if self._loop.terminated else None

    def _is_reclaimed_within(self, seconds: float) -> bool:
        return self._reclaimed_at is not None and self._reclaimed_at - time.monotonic() <= seconds

    def _stop(self, reason: Ending) -> Ending:
        since = self._record.stopping
        if since is None:
            since = time.monotonic()
            self._note(stopping=since)
            self._loop.notify()
            self._workload.signal(signal.SIGTERM)
        deadline = since + self._record.stop_timeout
        # If the time is too short for both, the checkpoint matters more than the output.
        if self._reclaimed_at and self._reclaimed_at - since > 2 * COLLECTION_TIME:
            deadline = min(deadline, self._reclaimed_at - COLLECTION_TIME)
        self._loop.pause(deadline - time.monotonic(), self._workload.gone)
        self._kill()
        if reason.cause == "vm_lost":
            return reason
        return reason._replace(exit_code=self._how_it_ended().exit_code)

    def _kill(self) -> None:
        def on_stuck() -> None:
            self._note(stuck=True)
            self._loop.notify()

        kill(self._workload, on_stuck)

    def conclude(self, ending: Ending) -> None:
        self._note(ending=ending)  # first, since a later supervisor could not work it out
        use = self._meter.finish() if self._meter else None
        self._loop.copy_output()
        self._workload.remove()  # before the last of the output, which may need the room
        self._staging.remove()
        self._output.finish()
        details = [ending.detail, OUTPUT_CUT if self._output.was_cut else ""]
        if self._output.lost:
            details.append(f"{self._output.lost} bytes of its output were lost to the VM's disk")
        ending = ending._replace(detail="; ".join(filter(None, details)))
        seconds = time.monotonic() - self._record.accepted if self._record.boot == BOOT else 0.0
        if seconds >= FLUSH_AFTER:
            flush(self._vm.output(self._directory.name))
            flush(self._directory / SWITCHES)
            flush(self._directory / "record")
        result = {"ending": ending, "use": use, "seconds": seconds}
        while not self._try_to_add(**result) and not self._loop.terminated:
            self._loop.pause(1)

    def _note(self, **facts: Any) -> None:
        """A disk that fails is no reason to stop watching the container."""
        self._record = self._record._replace(**facts)
        self._try_to_add(**facts)

    def _try_to_add(self, **facts: object) -> bool:
        with suppress(OSError):
            record.add(self._directory, **facts)
            return True
        return not self._directory.exists()

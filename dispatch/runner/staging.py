"""The supervisor's side of inputs and outputs: it runs each transfer, and can interrupt it."""

from __future__ import annotations

import errno
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import record, transfers
from .container_options import SCRATCH
from .detach import wake
from .event_loop import EventLoop
from .file_names import KEPT, BadFile, Unavailable, covers, service_of
from .file_tree import FileTree, lay_out
from .files import read_json, remove_tree, write_atomically
from .processes import Identity, identify
from .record import Ending
from .vm import Vm
from .wire import Json, encode
from .workload import NotStarted

FOLDER, PARCEL = "staging", "outputs"  # in the attempt's directory
STDIN_PATH = "/.dispatch-stdin"  # in a container
FETCHING, STORING = "fetching inputs", "storing outputs"

SUCCEEDED = Ending("exit", 0)
NO_RCLONE = Ending(
    "unsatisfiable",
    None,
    "the VM has no rclone to reach buckets with: put it in the image, or set Dispatch.PrepareImage",
)
LOGINS_FORGOTTEN = Ending("vm_lost", None, "its supervisor was killed before it stored its outputs")
_VM_FAULTS = (errno.EIO, errno.EROFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN)


class Staging:
    def __init__(
        self, vm: Vm, directory: Path, loop: EventLoop, interruption: Callable[[], Ending | None]
    ) -> None:
        self._vm = vm
        self._directory = directory
        self._folder = directory / FOLDER
        self._loop = loop
        self._interruption = interruption
        self._files: Json = {}
        self._transfer: Json = {}

    @property
    def has_outputs(self) -> bool:
        return bool(self._files.get("outputs"))

    def lay_out(self, spec: Json) -> Json:
        """Returns the spec with the mounts, directory and stdin that its files need."""
        if not spec.get("files"):
            return spec
        self._folder.mkdir()
        files, spec = spec["files"], dict(spec)
        paths = [each["path"] for each in (*files["inputs"], *files["outputs"])]
        stdin = self._folder / transfers.STDIN
        if "" in paths:
            stdin.touch()
        if spec["engine"] == "process":
            mounts = {spec["workdir"]: spec["workdir"]} if spec["workdir"] else {}
            spec["stdin"] = str(stdin) if "" in paths else ""
        else:
            # Not its own mounts, in which another container could swap a file for a link.
            mounts = lay_out(spec, self._folder)
            if "" in paths:
                mounts[STDIN_PATH], spec["stdin"] = str(stdin), STDIN_PATH
            spec["workdir"] = spec["workdir"] or (SCRATCH if any(paths) else "")
            spec["mounts"] = [*spec["mounts"], *((source, path) for path, source in mounts.items())]
        self._files = {
            **files,
            "mounts": mounts,
            "workdir": spec["workdir"],
            "is_process": spec["engine"] == "process",
            "umask": 0o022 if spec["engine"] == "process" and not spec["user"] else 0,
        }
        # For a later supervisor. Logins are secrets, and so may an input's URL be.
        write_atomically(self._folder / "plan", encode({**self._files, "logins": {}, "inputs": []}))
        return spec

    def adopt(self) -> None:
        """Takes over from a supervisor that has died."""
        self._files = read_json(self._folder / "plan")
        if worker := record.load(self._directory).transferrer:
            _kill_group(Identity(*worker))

    def fetch(self) -> None:
        """Once the scratch directory exists. Raises NotStarted."""
        files = self._files
        if files.get("logins") and not shutil.which("rclone"):
            raise NotStarted.of(NO_RCLONE)
        if not (files.get("inputs") or files.get("logins")):
            return
        accepted = record.load(self._directory).accepted
        fetcher = transfers.Fetcher(
            files, self._tree(), self._folder, self._vm.inputs, accepted, self._tell
        )
        if failure := self._run(FETCHING, fetcher.fetch, "input_failed", "start_failed"):
            raise NotStarted.of(failure)

    def store(self, ending: Ending) -> Ending:
        """Returns how the attempt ends, given how its command did."""
        files, succeeded = self._files, ending[:2] == SUCCEEDED[:2]
        ran = ending.cause in ("exit", "signal", "out_of_memory")
        if not (succeeded or (ran and any(each["on_failure"] for each in files["outputs"]))):
            return ending
        if transfers.bucket_outputs(files) and not files["logins"]:
            return LOGINS_FORGOTTEN if succeeded else ending
        parcel = self._directory / PARCEL
        work = partial(transfers.store, files, self._tree(), parcel, succeeded, self._tell)
        failure = self._run(STORING, work, "output_failed", "vm_lost")
        if failure and not succeeded:
            detail = filter(None, [ending.detail, f"an output was not stored: {failure.detail}"])
            return ending._replace(detail="; ".join(detail))
        return failure or ending

    def remove(self) -> None:
        if self._files:
            remove_tree(self._folder)

    def _tree(self) -> FileTree:
        scratch = os.path.realpath(self._directory / "scratch")
        own = scratch if self._files["is_process"] else SCRATCH
        return FileTree({own: scratch, **self._files["mounts"]}, self._files["workdir"] or own)

    def _run(self, step: str, work: Callable[[], None], cause: str, vm_cause: str) -> Ending | None:
        """Returns why it failed. The cause is `vm_cause` if the VM is to blame."""
        self._transfer = {"step": step}
        try:
            record.add(self._directory, transfer=self._transfer, transferred=None)
            job = partial(self._work, work, cause, vm_cause)
            worker = self._loop.fork(job, self._vm.crash_log)
            worker.is_helper = True
        except OSError as error:
            return _failure(error, cause, vm_cause)
        while worker.status is None:
            self._loop.notify()
            if self._interruption():
                worker.kill()
            self._loop.wait()
        outcome = record.load(self._directory).transferred
        if outcome is None:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            return self._interruption() or Ending(vm_cause, None, f"it broke off while {step}")
        return Ending(*outcome) if outcome else None

    def _work(self, work: Callable[[], None], cause: str, vm_cause: str) -> None:
        os.umask(self._files["umask"])
        record.add(self._directory, transferrer=identify(os.getpid()))
        outcome: Ending | tuple[()] = ()
        down = ""
        try:
            work()
        except Unavailable as error:
            outcome = Ending("service_unavailable", None, str(error))
            is_kept = self._files["storage_root"] and covers(self._files["storage_root"], error.url)
            down = KEPT if is_kept else service_of(error.url)
        except (BadFile, OSError) as error:
            outcome = _failure(error, cause, vm_cause)
        size = self._transfer.get("parcel_size", 0)
        # The service has yet to take a parcel, and that is part of storing.
        left = {"step": STORING if size else "", "parcel_size": size, "down": down}
        record.add(self._directory, transfer=left, transferred=outcome)
        os.killpg(0, signal.SIGKILL)  # with any thread or rclone that is still at work

    def _tell(self, **news: object) -> None:
        if any(self._transfer.get(name) != value for name, value in news.items()):
            self._transfer = {**self._transfer, **news}
            record.add(self._directory, transfer=self._transfer)
            wake(self._directory)


def _failure(error: BadFile | OSError, cause: str, vm_cause: str) -> Ending:
    if isinstance(error, BadFile):
        return Ending(cause, None, str(error))
    advice = "; ask for more scratch" if error.errno == errno.ENOSPC else ""
    is_vms = error.errno in _VM_FAULTS
    return Ending(vm_cause if is_vms else cause, None, f"{error.strerror or error}{advice}")


def _kill_group(leader: Identity) -> None:
    if leader.alive():
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)


def receive(directory: Path, number: int, offset: int, data: bytes) -> None:
    """In the session. An empty piece ends the parcel, and one at offset 0 begins it anew."""
    parcel = transfers.inbox(directory / FOLDER, number)
    draft = parcel.with_suffix(".part")
    with draft.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(data)
    if not data:
        draft.replace(parcel)

"""Getting an image onto the VM, with as few requests to its registry as possible."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from .blame import pull_failure
from .engine_api import Engine, EngineError, EngineTimeout
from .event_loop import EventLoop, after
from .files import read_json, write_atomically
from .logins import Login, LoginError, find_login, registry_of
from .processes import BOOT
from .role_logins import role_login
from .wire import Json, encode
from .workload import NotStarted

MAX_STALL = 60.0
FIRST_BACKOFF = 2.0
MAX_BACKOFF = 60.0
_NAME = re.compile(r"\w[\w.:@-]*(/\w[\w.:@-]*)*", re.ASCII)


class Image(NamedTuple):
    id: str
    digest: str  # its manifest's, as in NAME@DIGEST; its id if it came from no registry


class Pull(NamedTuple):
    """The latest pull of an image on this VM. Its supervisors share it through a file."""

    boot: str = ""
    began: float = 0.0
    ended: float = 0.0
    login: str = ""  # a hash of where the login came from: a new one deserves a new try
    cause: str = ""  # blank if it succeeded
    detail: str = ""
    backoff: float = 0.0


def check_name(image: str) -> None:
    if not _NAME.fullmatch(image):
        problem = f"{image[:200]!r} is not the name of an image" if image else "it has no image"
        raise NotStarted("bad_image", problem)


class ImageFetcher:
    def __init__(
        self, engine: Engine, loop: EventLoop, spec: Json, unwanted: Callable[[], bool]
    ) -> None:
        self._engine = engine
        self._loop = loop
        self._spec = spec
        self._unwanted = unwanted
        self._name: str = spec["image"]
        self._asked = time.monotonic()
        self._always = spec.get("pull") == "always" and "@" not in self._name
        self._login = _hash(spec["registry_auth"])
        self._file = engine.vm.pulls / _hash(self._name)

    def fetch(self) -> Image:
        """Raises NotStarted or EngineDown."""
        if not self._always and (image := self._local()):
            return image
        with self._locked(self._file.with_suffix(".lock")):
            last = Pull(**read_json(self._file))
            if last.boot != BOOT or last.login != self._login:
                last = Pull()
            fresh = not self._always or (last.began >= self._asked and not last.cause)
            if fresh and (image := self._local()):
                return image
            if last.cause and self._asked < last.ended + last.backoff:
                raise NotStarted(last.cause, last.detail)
            self._pull_and_share(last.backoff)
        if image := self._local():
            return image
        raise NotStarted("start_failed", f"{self._name} is not on the VM, though it was pulled")

    def _local(self) -> Image | None:
        found = self._engine.image(self._name)
        return Image(found["Id"], _digest(self._name, found)) if found else None

    @contextmanager
    def _locked(self, lock: Path) -> Iterator[None]:
        lock.parent.mkdir(exist_ok=True)
        with lock.open("ab") as file:
            while not _try_to_lock(file.fileno()):
                self._check_wanted()
                self._loop.wait(0.1)
            yield

    def _pull_and_share(self, last_backoff: float) -> None:
        pull = Pull(BOOT, time.monotonic(), login=self._login)
        failure = self._pull()
        if failure:
            cause, _, detail = failure.ending
            backoff = min(max(2 * last_backoff, FIRST_BACKOFF), MAX_BACKOFF)
            waits = cause == "service_unavailable"
            pull = pull._replace(cause=cause, detail=detail, backoff=backoff if waits else 0.0)
        with suppress(OSError):
            write_atomically(self._file, encode(pull._replace(ended=time.monotonic())._asdict()))
        if failure:
            raise failure

    def _pull(self) -> NotStarted | None:
        login, problem = None, self._spec.get("registry_auth_error", "")
        try:
            login = self._find_login()
        except LoginError as error:
            problem = str(error)  # the image may be public, so the pull is still worth a try
        stalled = _stall_detector(self._engine.pull_progress, self._spec["start_timeout"])
        try:
            self._engine.pull(self._name, login, lambda: self._unwanted() or stalled())
        except EngineTimeout:
            self._check_wanted()
            self._engine.image(self._name)  # raises if the engine hangs, and not the registry
            return NotStarted("service_unavailable", f"the pull of {self._name} stalled")
        except EngineError as error:
            return pull_failure(self._name, str(error), login is not None, problem)
        return None

    def _find_login(self) -> Login | None:
        # The metadata service of a loopback VM would be that of the user's own machine.
        if self._spec.get("role") and not self._engine.vm.loopback:
            return role_login(self._spec["role"], registry_of(self._name))
        return find_login(self._name, self._spec["registry_auth"])

    def _check_wanted(self) -> None:
        if self._unwanted():
            raise NotStarted("start_failed", "interrupted")


def _stall_detector(progress: Callable[[], int], start_timeout: float) -> Callable[[], bool]:
    """A pull may run past StartTimeout for as long as it keeps moving."""
    timeout = min(MAX_STALL, start_timeout)
    late, idle, seen = after(start_timeout), after(timeout), progress()

    def stalled() -> bool:
        nonlocal idle, seen
        if (now := progress()) != seen:
            idle, seen = after(timeout), now
        return late() and idle()

    return stalled


def _digest(name: str, image: Json) -> str:
    if "@" in name:
        return name.partition("@")[2]
    repository = re.sub(r":[^/]*$", "", name)
    known = [each.partition("@") for each in image.get("RepoDigests") or ()]
    # An image that has been in several repositories may have another digest in each.
    own = [it for where, _, it in known if f"/{where}".endswith(f"/{repository}")]
    candidates = [image.get("Digest"), *own, *(digest for _, _, digest in known), image["Id"]]
    return str(next(filter(None, candidates)))


def _try_to_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]

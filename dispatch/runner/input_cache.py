"""One copy of each input for the whole VM. Containers get copies of it, so none can spoil it."""

from __future__ import annotations

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .file_names import Unavailable, shown
from .files import read_json, remove_tree, write_atomically
from .processes import BOOT
from .wire import encode

SHARE_OF_FREE_DISK = 0.5  # so the cache shrinks to nothing as containers fill the disk


class Cached:
    """An entry that is locked. `data` is a file or a directory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.data = folder / "data"
        self.about = read_json(folder / "about")
        if self.about.get("boot") != BOOT:  # nothing is synced, so a crash may have damaged it
            self.about = {}

    @property
    def version(self) -> str | None:
        return self.about.get("version")

    def fill(self, version: str, fetch: Callable[[Path], None]) -> None:
        self._empty()
        try:
            fetch(self.data)
        except BaseException:
            self._empty()
            raise
        files = [self.data] if self.data.is_file() else self.data.rglob("*")
        self.note(version=version, size=sum(it.stat().st_size for it in files))

    def note(self, **facts: object) -> None:
        self.about.update(facts, boot=BOOT)
        write_atomically(self.folder / "about", encode(self.about))

    def copy_to(self, place: Path) -> None:
        """It is moved instead if there is no room for it to stay."""
        size = self.about["size"]
        stays = size <= SHARE_OF_FREE_DISK * (shutil.disk_usage(self.folder).free - size)
        if not stays:
            (self.folder / "about").unlink()
        _merge(self.data, place, shutil.copy if stays else shutil.move)

    def _empty(self) -> None:
        self.about = {}
        (self.folder / "about").unlink(missing_ok=True)
        for path in self.folder.iterdir():
            remove_tree(path) if path.is_dir() else path.unlink()


def _merge(source: Path, place: Path, transfer: Callable[[Path, Path], object]) -> None:
    if source.is_dir():
        place.mkdir(exist_ok=True)
        for inner in source.iterdir():
            _merge(inner, place / inner.name, transfer)
    else:
        place.unlink(missing_ok=True)
        transfer(source, place)


@contextmanager
def locked(cache: Path, key: str) -> Iterator[Cached]:
    """Those who waited for the lock share its holder's outage, and do not each time out in turn."""
    asked, folder = time.monotonic(), cache / key
    while (descriptor := _lock(folder, fcntl.LOCK_EX)) is None:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        entry = Cached(folder)
        if entry.about.get("failed_at", 0) > asked:
            raise Unavailable(*entry.about["failure"])
        try:
            yield entry
        except Unavailable as error:
            entry.note(failed_at=time.monotonic(), failure=[shown(error.url), error.why])
            raise
        os.utime(folder)
    finally:
        os.close(descriptor)


def _lock(folder: Path, how: int) -> int | None:
    """None if it is not there, or was deleted while we waited."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, how)
        if os.path.samestat(os.fstat(descriptor), folder.stat()):
            return descriptor
    os.close(descriptor)
    return None


def trim(cache: Path) -> None:
    """Deletes what was used longest ago, until the rest is within its share."""
    with suppress(OSError):
        room = SHARE_OF_FREE_DISK * shutil.disk_usage(cache).free
        for folder in sorted(cache.iterdir(), key=lambda it: -it.stat().st_mtime):
            about = read_json(folder / "about")
            room -= about.get("size", 0)
            if room < 0 or "version" not in about:
                _delete_if_unused(folder)


def _delete_if_unused(folder: Path) -> None:
    if (descriptor := _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
        remove_tree(folder)
        os.close(descriptor)

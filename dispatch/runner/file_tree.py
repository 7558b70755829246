"""Where a container's files are on the VM."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path

from .container_options import SCRATCH
from .file_names import BadFile, covers, shown, split_glob
from .wire import Json

MAX_LINKS = 40  # as in Linux


def lay_out(spec: Json, folder: Path) -> dict[str, str]:
    """Makes in `folder` what a container needs mounted for its files. Returns those by path."""
    taken = [SCRATCH, *(_normal(path) for _, path in _own_mounts(spec))]
    mounts: dict[str, str] = {}
    for path, is_directory in sorted(dict(_needed(spec)).items()):
        if above := [it for it in mounts if covers(it, path)]:
            place = Path(mounts[above[0]], posixpath.relpath(path, above[0]))
            _make_directory(place if is_directory else place.parent)
        elif not any(covers(it, path) for it in taken):
            source = folder / str(len(mounts))
            _make_directory(source) if is_directory else source.touch()
            mounts[path] = str(source)
    return mounts


def _needed(spec: Json) -> Iterator[tuple[str, bool]]:
    """Paths, and whether each is a directory. Of two that are equal, the later counts."""
    files, workdir = spec["files"], spec["workdir"] or SCRATCH
    for each in files["inputs"]:
        if each["path"]:
            yield _normal(posixpath.join(workdir, each["path"])), each["path"].endswith("/")
    for each in files["outputs"]:
        is_absolute = each["path"].startswith("/")
        directory = each["prefix"].rstrip("/") or split_glob(each["path"])[0]
        yield _normal(directory if is_absolute else workdir), True
    for path in spec.get("volumes", ()):
        yield _normal(path), True


def _own_mounts(spec: Json) -> list[list[str]]:
    return [*spec["mounts"], *spec["read_only_mounts"]]


def _make_directory(place: Path) -> None:
    if not place.is_dir():
        _make_directory(place.parent)
        place.unlink(missing_ok=True)  # an input that was taken for a file has others inside it
        place.mkdir()
        place.chmod(0o777)  # the image chooses the user


def _normal(path: str) -> str:
    return "/" + posixpath.normpath(f"/{path}").lstrip("/")


class FileTree:
    """`mounts` maps a path of the container to one of the VM. Nothing else can be reached."""

    def __init__(self, mounts: Mapping[str, str], workdir: str) -> None:
        self._mounts = {_normal(path): os.path.realpath(it) for path, it in mounts.items()}
        self._workdir = workdir

    def locate(self, path: str) -> Path:
        """Follows links as the container would, and never as the VM would. Raises BadFile."""
        steps = posixpath.join(self._workdir, path).split("/")[::-1]
        here, links = "/", 0
        while steps:
            here = _normal(posixpath.join(here, steps.pop()))
            place = self._place(here)
            if place and os.path.islink(place):  # noqa: PTH114 (pathlib is slow, for many files)
                if (links := links + 1) > MAX_LINKS:
                    raise BadFile(f"{shown(path)} is a loop of links")
                target = str(Path(place).readlink())
                steps += target.split("/")[::-1]
                here = "/" if target.startswith("/") else posixpath.dirname(here)
        if not (place := self._place(here)):
            raise BadFile(f"{shown(path)} leads out of the container's own files, to {shown(here)}")
        return Path(place)

    def _place(self, path: str) -> str | None:
        above = path
        while above not in self._mounts:
            if above == "/":
                return None
            above = posixpath.dirname(above)
        return f"{self._mounts[above]}/{path[len(above) :]}".rstrip("/")
